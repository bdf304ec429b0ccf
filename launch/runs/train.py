"""`widthwise train`: everything that can be refused is refused before the run folder is made."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ...trainer.checkpoint import Checkpoint
from ...trainer.config import Config, LaunchConfig
from ...trainer.data.loading import phases
from ...trainer.data.tokens.cache.shards import Shards
from ...trainer.data.tokens.prepare import prepare, require_enough
from ...trainer.errors import UserError
from ...trainer.run.corpus import Corpus
from ...trainer.run.folder import RunFolder
from ..config import architecture, extension
from ..config.compose import ComposedRequest, composed
from ..config.inherit import with_weights
from ..config.request import Request, expand
from ..config.resolve import config_from, requested, warn_of_no_effect
from ..jobs import scoring
from ..jobs.nodes.follower import follow
from ..jobs.placement import dry_run, placed
from ..jobs.schedulers import scheduler_for
from ..jobs.schedulers.base import JobRejectedError
from ..jobs.schedulers.local import spawn
from ..jobs.signals import stop_on_signal
from ..jobs.start import attended, run_job
from ..stored import half_made, holding
from ..stored.find import run_holding
from ..stored.run_at_step import RunAtStep
from ..stored.study_folder import StudyFolder
from ..terminal.output import say
from . import origin
from .continuing import corpus_after, reads_as_the_parent
from .new_folder import (
    create,
    fresh_folder,
    named_folder,
    require_no_other_tokenizer,
    require_unused,
    runs_root,
    time_as_name,
)

Summary = dict[str, Any]
FolderStep = Callable[[RunFolder], None]
Start = Callable[[RunFolder], Summary]
_SHORTEST_CONTEXT = 128


def train(request: Request, when_created: FolderStep | None = None, start: Start = run_job) -> Summary:
    """`when_created` is called once the run's folder is whole, and then `start`, which runs or submits its job."""
    request = composed(request)
    config = requested(request)
    if config.launch.dry_run:
        return _dry_run(config)
    require_nodes_can_meet(config)
    path = named_folder(config)
    if config.launch.node_rank and path:
        return join(RunFolder(path), config.launch)

    def link_to_study(folder: RunFolder) -> None:
        _link_to_its_study(folder, request)
        if when_created:
            when_created(folder)

    with _source_held(config, request) as (config, source):
        config, corpus = checked(_at_a_context_that_fits(config, request), source)
        return launch(config, corpus, source, when_created=link_to_study, start=start)


def train_each(request: Request) -> list[Summary]:
    """Hydra's multirun. Each job is its own launch, and one that fails does not end the others."""
    requests = [composed(one) for one in expand(request)]
    configs = [config_from(one) for one in requests]
    warn_of_no_effect(requests[0], configs[0])
    if any(config.launch.node_rank for config in configs):
        raise UserError(
            "-m cannot take launch.node_rank; for several jobs on several nodes, use launch=slurm or launch.hosts"
        )
    if any(config.launch.dry_run for config in configs):
        scripts = map(_dry_run, _in_folders_of_their_own(configs))
        return [script | {"overrides": list(one.overrides)} for one, script in zip(requests, scripts, strict=True)]
    configs = _in_folders_of_their_own(list(map(_at_a_context_that_fits, configs, requests)))

    summaries = []
    with ExitStack() as stack:
        # Every job is checked before the first one starts.
        sources = [stack.enter_context(_held(config)) for config in configs]
        jobs = list(map(checked, configs, sources))
        for number, (one, (config, corpus), source) in enumerate(zip(requests, jobs, sources, strict=True), 1):
            say(f"Job {number} of {len(jobs)}: {' '.join(one.overrides)}")
            summary = launch(config, corpus, source, when_created=partial(_link_to_its_study, request=one))
            summaries.append(summary | {"overrides": list(one.overrides)})
            if summary["status"] == "stopped" and summary["step"] != config.train.stop_after:
                break  # the user's Ctrl-C is meant for all of them
    return summaries


def checked(config: Config, source: Checkpoint | None = None) -> tuple[Config, Corpus]:
    """The config as it will run, and its tokens. Raises a UserError for all that can be known to go wrong.

    `source` is a copy of the checkpoint that the config begins from, whose original may be gone by now.
    """
    require_unused(named_folder(config))
    config = placed(config)
    scoring.require_possible(config)
    if name := config.train.branch_from:
        source = source or Checkpoint(Path(name))
        if not source.exists:
            raise UserError(f"train.branch_from: {name} is not a checkpoint, such as RUN/checkpoints/step-00000200")
        origin.require_fitting(source, config, "train.branch_from")
    if not source:
        parameters = config.model.parameters
        config = with_weights(config)
        if config.model.parameters != parameters:  # its files have a head that its config did not tell of
            config = placed(config)

    corpus = prepare(config.data, seq_len=config.model.seq_len)
    architecture.require_possible(config, corpus)
    largest_batch = config.largest_batch if config.ramp.schedule else config.train.batch_size
    require_enough(corpus, config.model.seq_len, largest_batch)
    if source:
        corpus = _after_its_parent(corpus, config, source)
    return config, phases.planned(corpus, config)


def launch(
    config: Config,
    corpus: Corpus,
    source: Checkpoint | None = None,
    prepare_folder: FolderStep | None = None,
    when_created: FolderStep | None = None,
    start: Start = run_job,
) -> Summary:
    """Make the run's folder and start its job. Every new run starts here, from nothing or from a checkpoint.

    `source`, a held checkpoint, becomes the run's own. `prepare_folder` is called before the folder counts as a run,
    and `when_created` after.
    """
    folder = RunFolder(named_folder(config) or fresh_folder(config.run.root))
    require_unused(folder.path)  # first without the lock, whose file would mark what is there as ours
    require_no_other_tokenizer(folder, corpus)
    folder.path.mkdir(parents=True, exist_ok=True)
    users_files = set(folder.path.iterdir()).difference(half_made.parts_of(folder.path))
    with folder.locked():
        require_unused(folder.path)
        half_made.clear(folder.path)
        if source:
            source.copied_to(folder.origin)
            shutil.rmtree(source.path)
        if prepare_folder:
            prepare_folder(folder)
        create(folder, config, corpus)
        if when_created:
            when_created(folder)
        try:
            summary = start(folder)
        except JobRejectedError:  # leave nothing, so that the mended command can be typed again
            _remove_all_but(users_files, folder.path)
            raise
    return attended(folder, summary)


def join(folder: RunFolder, launch: LaunchConfig) -> Summary:
    """Be a node other than the first."""
    node = launch.node_rank
    if launch.detach:
        spawn(folder, f"logs/node-{node}.log", f"--node={node}", f"--timeout={launch.timeout}")
        return {"dir": str(folder.path), "status": "running", "slurm_id": None}
    say(f"Node {node}: joining the job in {folder.path}")
    with stop_on_signal() as stopping:
        return follow(folder, node, launch.timeout, stopping)


def require_nodes_can_meet(config: Config) -> None:
    launch = config.launch
    if launch.nodes > 1 and scheduler_for(launch).runs_here and not named_folder(config):
        raise UserError("the nodes find each other through the run folder, so name it with run.dir= on each")
    if launch.node_rank and launch.hosts:
        raise UserError("launch.hosts starts every node, so leave out launch.node_rank")
    if launch.node_rank >= launch.nodes:
        raise UserError(f"launch.node_rank={launch.node_rank} must be under launch.nodes={launch.nodes}")


def _dry_run(config: Config) -> Summary:
    return dry_run(config, named_folder(config) or runs_root(config) / time_as_name())


def _held(config: Config) -> AbstractContextManager[Checkpoint | None]:
    """The checkpoint that the config begins from, if any, held where the run will be. Tokenizing may take hours."""
    source = origin.source_of(config)
    if source is None or (source.exists() and not Checkpoint(source).exists):  # as an open model's folder is
        return nullcontext()
    require_unused(named_folder(config))
    return holding.as_a_copy(source, named_folder(config) or runs_root(config))


@contextmanager
def _source_held(config: Config, request: ComposedRequest) -> Iterator[tuple[Config, Checkpoint | None]]:
    """As `_held`, with the config. If a live run has replaced the checkpoint by now, the config names the new one."""
    with ExitStack() as stack:
        source = None
        for _ in range(holding.TRIES):
            with suppress(holding.GoneError):
                source = stack.enter_context(_held(config))
                break
            if config.train.branch_from:  # which the user has named, and `checked` refuses
                break
            config = config_from(request)
        yield config, source


def _link_to_its_study(folder: RunFolder, request: Request) -> None:
    """A config file in a study's folder is that study's answer."""
    if request.config_file:
        study = StudyFolder(request.config_file.parent.absolute())
        if study.exists:
            study.link_target(folder, request.config_file.stem)


def _after_its_parent(corpus: Corpus, config: Config, source: Checkpoint) -> Corpus:
    """train.branch_from, and an extension of the context, read on in the parent's data. Other runs begin it anew."""
    path = origin.source_of(config)
    run = run_holding(path) if path else None
    if not run:
        return corpus
    parent = RunAtStep.of(run, source)
    if config.train.branch_from:
        has_phases = parent.corpus.phases or config.data.phases
        if reads_as_the_parent(parent, corpus, config) and not has_phases:
            return corpus  # the checkpoint's own place in the data holds
    elif not extension.is_extension(vars(parent.config.model), vars(config.model)):
        return corpus
    return corpus_after(parent, replace(corpus, phases=()), config, trained=0)


def _at_a_context_that_fits(config: Config, request: ComposedRequest) -> Config:
    """An open model's usual context is halved while there is too little data for a batch of it."""
    is_open_model = config.model.init_from and not Checkpoint(Path(config.model.init_from)).exists
    if not is_open_model or "model.seq_len" in request.user_keys:
        return config
    require_unused(named_folder(config))
    while config.model.seq_len >= 2 * _SHORTEST_CONTEXT:
        corpus = prepare(config.data, seq_len=config.model.seq_len)
        shorter = config.model.seq_len // 2
        if _fills_a_batch(corpus, config) or _longest_chat(corpus) > shorter:
            break
        config = config_from(request.with_value("model.seq_len", shorter))
    return config


def _fills_a_batch(corpus: Corpus, config: Config) -> bool:
    try:
        require_enough(corpus, config.model.seq_len, config.largest_batch)
    except UserError:
        return False
    return True


def _longest_chat(corpus: Corpus) -> int:
    """In tokens; 0 if there are no conversations."""
    manifests = (Shards(Path(split.folder)).manifest for split in corpus.trains if split.packed)
    return max((manifest["chats"]["longest"] for manifest in manifests), default=0)


def _in_folders_of_their_own(configs: list[Config]) -> list[Config]:
    """The jobs of a multirun that name the same folder get numbered folders inside it."""
    sharing = Counter(named_folder(config) for config in configs)
    separate = []
    for number, config in enumerate(configs):
        path = named_folder(config)
        if path and sharing[path] > 1:
            name = f"{config.run.name or path.name}-{number}"
            config = replace(config, run=replace(config.run, dir=str(path / str(number)), name=name))
        separate.append(config)
    return separate


def _remove_all_but(kept: set[Path], folder: Path) -> None:
    for path in set(folder.iterdir()) - kept:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    with suppress(OSError):  # unless something was kept
        folder.rmdir()
