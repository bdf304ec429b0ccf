"""`widthwise train`: everything that can be refused is refused before the run folder is made."""

import itertools
import shutil
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...trainer.checkpoint import Checkpoint
from ...trainer.config import Config, LaunchConfig
from ...trainer.data.loading import phases
from ...trainer.data.tokens.cache import users
from ...trainer.data.tokens.cache.shards import Shards
from ...trainer.data.tokens.prepare import prepare, require_enough
from ...trainer.errors import UserError
from ...trainer.run.corpus import Corpus
from ...trainer.run.folder import RunFolder
from ..config import extension
from ..config.compose import Request, compose, expand, keys_set
from ..config.inherit import with_weights
from ..config.resolve import requested
from ..jobs import scoring
from ..jobs.nodes import group
from ..jobs.placement import placed
from ..jobs.schedulers import slurm
from ..jobs.supervisor import run_job, spawn, stop_on_signal
from ..terminal.output import say
from . import origin

_SHORTEST_CONTEXT = 128


def named_folder(config: Config) -> Path | None:
    if config.run.dir is not None:
        return Path(config.run.dir).expanduser().absolute()
    return None if config.run.name is None else Path(config.run.root).expanduser().absolute() / config.run.name


def fresh_folder(root: str, prefix: str = "") -> Path:
    """A new folder named by the time. Making it is the claim, so two jobs cannot get the same one."""
    stem = prefix + time.strftime("%Y%m%d-%H%M%S")
    Path(root).expanduser().mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        path = Path(root).expanduser().absolute() / (stem if number == 1 else f"{stem}-{number}")
        try:
            path.mkdir()
        except FileExistsError:
            continue
        break
    return path


def require_unused(path: Path | None) -> None:
    if path is None or not path.exists():
        return
    if not path.is_dir():
        raise UserError(f"run.dir: {path} is a file; name a new folder")
    if RunFolder(path).holds_run:
        raise UserError(f"{path} already holds a run; give another run.name or run.dir, or `widthwise resume` that one")
    # data.json alone is what a launch leaves if it is killed in its first moment.
    ours = ("metrics.jsonl", "events.jsonl", "summary.json", "wandb.json", "checkpoints", "milestones", "origin")
    if taken := [name for name in ours if (path / name).exists()]:
        raise UserError(f"{path} already has {taken[0]}; name another run.dir")
    if (path / "data.json").exists() and not (path / ".job.lock").exists():
        raise UserError(f"{path} already has data.json; name another run.dir")


def checked(config: Config, source: Checkpoint | None = None) -> tuple[Config, Corpus]:
    """`source` is a copy of the checkpoint that the config begins from, whose original may be gone by now."""
    require_unused(named_folder(config))
    config = placed(config)
    scoring.require_possible(config)
    if name := config.train.branch_from:
        if not (source := source or Checkpoint(Path(name))).exists:
            raise UserError(f"train.branch_from: {name} is not a checkpoint, such as RUN/checkpoints/step-00000200")
        origin.require_fitting(source, config, "train.branch_from")
    config, corpus = config if source else with_weights(config), prepare(config.data, seq_len=config.model.seq_len)
    require_enough(
        corpus, config.model.seq_len, config.largest_batch if config.ramp.schedule else config.train.batch_size
    )
    path = origin.source_of(config)
    if path and source and (parent := RunFolder(path.parent.parent)).holds_run:  # noqa: SIM102
        if name or extension.is_extension(vars(parent.config().model), vars(config.model)):
            corpus = origin.corpus_after_parent(corpus, config, parent, source.progress())
    return config, phases.planned(corpus, config)


def create(folder: RunFolder, config: Config, corpus: Corpus) -> Config:
    """Make `folder` a run. The config goes last, because it is what marks one."""
    config = replace(config, run=replace(config.run, dir=str(folder.path), name=config.run.name or folder.path.name))
    users.note(folder.path, corpus)
    folder.write_corpus(phases.planned(corpus, config))
    folder.write_config(config)
    return config


def launch(
    config: Config,
    corpus: Corpus,
    source: Checkpoint | None = None,
    prepare_folder: Callable[[RunFolder], None] | None = None,
) -> dict[str, Any]:
    """The run keeps its own copy of `source`, the checkpoint that it begins from."""
    folder = RunFolder(named_folder(config) or fresh_folder(config.run.root))
    folder.path.mkdir(parents=True, exist_ok=True)
    theirs = set(folder.path.iterdir())
    with folder.locked():
        require_unused(folder.path)
        if source:
            source.copied_to(folder.origin)
            shutil.rmtree(source.path)
        if prepare_folder:
            prepare_folder(folder)
        create(folder, config, corpus)
        try:
            return run_job(folder)
        except slurm.RejectedError:  # leave nothing, so that the mended command can be typed again
            for path in set(folder.path.iterdir()) - theirs:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            with suppress(OSError):
                folder.path.rmdir()
            raise


def _held(config: Config) -> AbstractContextManager[Checkpoint | None]:
    return origin.held(origin.source_of(config), _place(config))


def _place(config: Config) -> Path:
    """The folder that the run's folder goes in."""
    return named.parent if (named := named_folder(config)) else Path(config.run.root).expanduser().absolute()


def _dry_run(config: Config) -> dict[str, Any]:
    path = named_folder(config) or Path(config.run.root).expanduser().absolute() / time.strftime("%Y%m%d-%H%M%S")
    return {"script": slurm.script(slurm.with_memory(placed(config)), path)}


def join(folder: RunFolder, launch: LaunchConfig) -> dict[str, Any]:
    """Be a node other than the first."""
    node = launch.node_rank
    if launch.detach:
        spawn(folder, f"logs/node-{node}.log", f"--node={node}", f"--timeout={launch.timeout}")
        return {"dir": str(folder.path), "status": "running", "slurm_id": None}
    say(f"Node {node}: joining the job in {folder.path}")
    with stop_on_signal() as stopping:
        return group.follow(folder, node, launch.timeout, stopping)


def _at_a_context_that_fits(config: Config, request: Request) -> Config:
    """An open model's usual context is halved while there is too little data for a batch of it."""
    is_open = config.model.init_from and not Checkpoint(Path(config.model.init_from)).exists
    if not is_open or "model.seq_len" in keys_set(request, compose(request)):
        return config
    require_unused(named_folder(config))
    while config.model.seq_len >= 2 * _SHORTEST_CONTEXT:
        corpus = prepare(config.data, seq_len=config.model.seq_len)
        with suppress(UserError):
            require_enough(corpus, config.model.seq_len, config.largest_batch)
            break
        shorter = config.model.seq_len // 2
        if any(
            Shards(Path(split.folder)).manifest["chats"]["longest"] > shorter for split in corpus.trains if split.packed
        ):
            break
        config = requested(request.plus(f"model.seq_len={shorter}"))
    return config


def train(request: Request) -> dict[str, Any]:
    config = requested(request)
    if config.launch.dry_run:
        return _dry_run(config)
    if config.launch.nodes > 1 and config.launch.engine == "local" and not named_folder(config):
        raise UserError("the nodes find each other through the run folder, so name it with run.dir= on each")
    if config.launch.node_rank >= config.launch.nodes:
        raise UserError(f"launch.node_rank={config.launch.node_rank} must be under launch.nodes={config.launch.nodes}")
    if config.launch.node_rank and (path := named_folder(config)):
        return join(RunFolder(path), config.launch)
    with _held(config) as source:
        return launch(*checked(_at_a_context_that_fits(config, request), source), source)


def train_each(request: Request) -> list[dict[str, Any]]:
    """Hydra's multirun. Each job is its own launch, and one that fails does not end the others."""
    requests = expand(request)
    configs = [requested(one) for one in requests]
    if not any(config.launch.dry_run for config in configs):
        configs = list(map(_at_a_context_that_fits, configs, requests))
    sharing = Counter(named_folder(config) for config in configs)
    for number, config in enumerate(configs):
        if (path := named_folder(config)) and sharing[path] > 1:
            name = f"{config.run.name or path.name}-{number}"
            configs[number] = replace(config, run=replace(config.run, dir=str(path / str(number)), name=name))
    if any(config.launch.node_rank for config in configs):
        raise UserError("-m cannot take launch.node_rank; for several jobs on several nodes, use launch=slurm")
    if any(config.launch.dry_run for config in configs):
        return [{**_dry_run(c), "overrides": list(one.overrides)} for one, c in zip(requests, configs, strict=True)]
    with ExitStack() as stack:
        sources = [stack.enter_context(_held(config)) for config in configs]
        jobs = [(*checked(config, source), source) for config, source in zip(configs, sources, strict=True)]
        summaries = []
        for number, (one, (config, corpus, source)) in enumerate(zip(requests, jobs, strict=True)):
            say(f"Job {number + 1} of {len(jobs)}: {' '.join(one.overrides)}")
            summary = launch(config, corpus, source)
            summaries.append({**summary, "overrides": list(one.overrides)})
            if summary["status"] == "stopped" and summary["step"] != config.train.stop_after:
                break  # the user's Ctrl-C is meant for all of them
    return summaries
