"""`widthwise train`: everything that can be refused is refused before the run folder is made."""

import itertools
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..trainer.config import Config
from ..trainer.data.corpus import Corpus
from ..trainer.data.prepare import prepare, require_enough
from ..trainer.errors import UserError
from ..trainer.tracking.folder import RunFolder
from .compose import Request, expand
from .inherit import with_weights
from .job import run_job, say
from .resolve import on_this_machine, requested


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
        raise UserError(f"{path} already holds a run; go on with `widthwise resume`, or name another run.dir")
    # data.json alone is what a launch leaves if it is killed in its first moment.
    ours = ("metrics.jsonl", "events.jsonl", "summary.json", "wandb.json", "checkpoints")
    if taken := [name for name in ours if (path / name).exists()]:
        raise UserError(f"{path} already has {taken[0]}; name another run.dir")
    if (path / "data.json").exists() and not (path / ".job.lock").exists():
        raise UserError(f"{path} already has data.json; name another run.dir")


def checked(config: Config) -> tuple[Config, Corpus]:
    require_unused(named_folder(config))
    config, corpus = with_weights(config), prepare(config.data)
    require_enough(
        corpus, config.model.seq_len, config.largest_batch if config.ramp.schedule else config.train.batch_size
    )
    if config.train.branch_from and not (Path(config.train.branch_from) / "manifest.json").is_file():
        raise UserError(
            f"train.branch_from: {config.train.branch_from} is not a checkpoint, such as RUN/checkpoints/step-00000200"
        )
    return on_this_machine(config), corpus


def create(folder: RunFolder, config: Config, corpus: Corpus) -> Config:
    """Make `folder` a run. The config goes last, because it is what marks one."""
    config = replace(config, run=replace(config.run, dir=str(folder.path), name=config.run.name or folder.path.name))
    folder.write_corpus(corpus)
    folder.write_config(config)
    return config


def launch(config: Config, corpus: Corpus) -> dict[str, Any]:
    folder = RunFolder(named_folder(config) or fresh_folder(config.run.root))
    folder.path.mkdir(parents=True, exist_ok=True)
    with folder.locked():
        require_unused(folder.path)
        create(folder, config, corpus)
        return run_job(folder)


def train(request: Request) -> dict[str, Any]:
    return launch(*checked(requested(request)))


def train_each(request: Request) -> list[dict[str, Any]]:
    """Hydra's multirun. Each job is its own launch, and one that fails does not end the others."""
    requests = expand(request)
    configs = [requested(one) for one in requests]
    sharing = Counter(named_folder(config) for config in configs)
    for number, config in enumerate(configs):
        if (path := named_folder(config)) and sharing[path] > 1:
            name = f"{config.run.name or path.name}-{number}"
            configs[number] = replace(config, run=replace(config.run, dir=str(path / str(number)), name=name))
    jobs = [checked(config) for config in configs]
    summaries = []
    for number, (one, (config, corpus)) in enumerate(zip(requests, jobs, strict=True)):
        say(f"Job {number + 1} of {len(jobs)}: {' '.join(one.overrides)}")
        summary = launch(config, corpus)
        summaries.append({**summary, "overrides": list(one.overrides)})
        if summary["status"] == "stopped" and summary["step"] != config.train.stop_after:
            break  # the user's Ctrl-C is meant for all of them
    return summaries
