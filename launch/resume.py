"""`widthwise resume`: the saved config, with the few changes that keep a run's meaning."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..trainer.config import Config, flatten, unknown_key
from ..trainer.data.prepare import Corpus, prepare
from ..trainer.data.shards import Shards
from ..trainer.errors import UserError
from ..trainer.schedule import decay_start
from ..trainer.tracking.folder import RunFolder
from ..trainer.tracking.recorder import Recorder
from .compose import override_values
from .job import run_job, say
from .resolve import on_this_machine, to_config

_MAY_CHANGE = (
    *(
        "launch.",
        "parallel.",
        "optim.",
        "eval.",
        "checkpoint.",
    "log.", "profile.",        "wandb.mode",
        "compile",
        "deterministic",
    ),
    *("train.micro_batch_size", "train.stop_after", "train.attention", "train.steps", "train.tokens"),
    *("data.train", "data.val", "data.cache"),  # they may move; their tokens must be the same
)


def find_run(name: str) -> RunFolder:
    for path in (Path(name), Path("runs") / name):
        if RunFolder(path).holds_run:
            return RunFolder(path.absolute())
    raise UserError(f"{name} is not a run folder: it has no config.yaml")


def _changed(saved: Config, overrides: tuple[str, ...], step: int) -> Config:
    values = asdict(saved)
    values["train"]["stop_after"] = None  # it held for one launch only
    before = flatten(values)
    for key, value in override_values(overrides).items():
        if key not in before:
            raise UserError(unknown_key(key, before))
        if value != before[key] and not key.startswith(_MAY_CHANGE):
            raise UserError(
                f"{key} is {before[key]} in this run and cannot become {value} on resume; start a new run for that"
            )
        section, _, leaf = key.rpartition(".")
        (values[section] if section else values)[leaf] = value
    config = to_config(values)
    old, new = saved.train.steps, config.train.steps
    if new != old and config.schedule.kind == "cosine":
        raise UserError(
            f"train.steps cannot go from {old} to {new}: a cosine's whole shape depends on its length. "
            "A warm-up-stable-decay run (schedule=wsd) can be extended."
        )
    if new != old and step > (stable := min(decay_start(config.schedule, steps) for steps in (old, new))):
        raise UserError(
            f"train.steps cannot go from {old} to {new} at step {step}: the stable phase ends at step {stable}"
        )
    if (config.train.stop_after or step + 1) <= step:
        raise UserError(f"train.stop_after={config.train.stop_after}, but the run is already at step {step}")
    return config


def _same_corpus(folder: RunFolder, saved: Config, config: Config) -> Corpus:
    """The run's own shards if they are still there, or else the same tokens made again."""
    corpus = folder.corpus()
    splits = (corpus.train, corpus.val)
    try:
        if config.data == saved.data and all(
            Shards(Path(s.folder)).manifest["digest"] == s.digest for s in splits
        ):
            return corpus
    except (OSError, ValueError):
        say("The run's token shards are gone from the cache, so they are made again.")
    again = prepare(config.data)
    for key, old, new in zip(("data.train", "data.val"), splits, (again.train, again.val), strict=True):
        if replace(new, folder=old.folder) != old:
            raise UserError(
                f"the text of {key} is not what this run began with; point {key}= at the original"
            )
    return again


def resume(name: str, overrides: tuple[str, ...] = ()) -> dict[str, Any]:
    folder = find_run(name)
    with folder.locked():
        saved = folder.config()
        step = max(folder.checkpoint_steps(), default=0)
        config = on_this_machine(_changed(saved, overrides, step))
        config = replace(config, run=replace(config.run, dir=str(folder.path)))
        corpus = _same_corpus(folder, saved, config)
        if folder.summary()["status"] == "finished" and step == config.train.steps:
            say("This run has finished already.")
            return folder.summary()
        before, after = flatten(asdict(saved)), flatten(asdict(config))
        changes = {key: [before[key], after[key]] for key in after if after[key] != before[key]}
        changes.pop("train.stop_after", None)
        if changes:
            message = ", ".join(f"{key} {old} -> {new}" for key, (old, new) in changes.items())
            Recorder(folder).event("config_change", step, message, changes=changes)
            say(f"Changed: {message}")
        folder.write_corpus(corpus)
        folder.write_config(config)
        return run_job(folder)
