"""`widthwise resume`: the saved config, with the few changes that keep a run's meaning."""

import re
from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..trainer.checkpoint import damage
from ..trainer.config import Config, flatten, unknown_key
from ..trainer.data.corpus import Corpus
from ..trainer.data.prepare import prepare
from ..trainer.data.shards import Shards
from ..trainer.errors import UserError
from ..trainer.health.recovery import Recovery
from ..trainer.schedule import decay_start
from ..trainer.tracking.folder import RunFolder
from ..trainer.tracking.recorder import Recorder
from ..trainer.world import World
from .compose import override_values
from .job import run_job, say
from .resolve import on_this_machine, to_config

_MAY_CHANGE = (
    *(
        "launch.",
        "parallel.",
        "optim.lr",
        "optim.clip",
        "optim.beta2",
        "optim.weight_decay",
        "eval.",
        "checkpoint.",
        "log.",
        "profile.",
        "health.",
        "wandb.mode",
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
            f"train.steps cannot go from {old} to {new} at step {step}: the stable phase ends at step {stable}. "
            "Go back to it with --from-step."
        )
    if (config.train.stop_after or step + 1) <= step:
        raise UserError(f"train.stop_after={config.train.stop_after}, but the run is already at step {step}")
    return config


def _same_corpus(folder: RunFolder, saved: Config, config: Config) -> Corpus:
    """The run's own shards if they are still there, or else the same tokens made again."""
    corpus = folder.corpus()
    splits = (corpus.train, corpus.val)
    try:
        if config.data == saved.data and all(Shards(Path(s.folder)).manifest["digest"] == s.digest for s in splits):
            return corpus
    except (OSError, ValueError):
        say("The run's token shards are gone from the cache, so they are made again.")
    again = prepare(config.data)
    for key, old, new in zip(("data.train", "data.val"), splits, (again.train, again.val), strict=True):
        if replace(new, folder=old.folder) != old:
            raise UserError(f"the text of {key} is not what this run began with; point {key}= at the original")
    return again


def _recovery(folder: RunFolder, config: Config, step: int, skip: str | None, changed: Collection[str]) -> Recovery:
    """A value that the user gives replaces whatever the run had made of that setting by itself."""
    recovery = folder.recovery()
    for key, scale in (("optim.lr", "lr_scale"), ("optim.clip", "clip_scale"), ("optim.beta2", "beta2_gap_scale")):
        if key in changed:
            recovery = replace(recovery, **{scale: 1.0})  # type: ignore[arg-type]
    if skip is not None:
        bounds = re.fullmatch(r"(\d+)[:-](\d+)", skip)
        if not bounds or not step < int(bounds[1]) <= int(bounds[2]):
            raise UserError(f"--skip takes FIRST:LAST, both after step {step}, where the run goes on (--from-step)")
        recovery = recovery.skipping(int(bounds[1]), int(bounds[2]), config.train.batch_size)
    return replace(recovery, tries=0) if folder.summary()["status"] == "diverged" else recovery


def resume(
    name: str, overrides: tuple[str, ...] = (), from_step: int | None = None, skip: str | None = None
) -> dict[str, Any]:
    folder = find_run(name)
    with folder.locked():
        saved, summary, back_to = folder.config(), folder.summary(), folder.recovery().back_to
        steps = [step for step in folder.checkpoint_steps() if back_to is None or step <= back_to]
        if from_step and from_step not in steps:
            raise UserError(f"there is no checkpoint of step {from_step}; --from-step can be {sorted({0, *steps})}")
        step = max(steps, default=0) if from_step is None else from_step
        config = on_this_machine(_changed(saved, overrides, step))
        config = replace(config, run=replace(config.run, dir=str(folder.path)))
        recovery = _recovery(folder, config, step, skip, override_values(overrides))
        corpus = _same_corpus(folder, saved, config)
        before, after = flatten(asdict(saved)), flatten(asdict(config))
        changes = {key: [before[key], after[key]] for key in after if after[key] != before[key]}
        changes.pop("train.stop_after", None)
        if summary["status"] == "diverged" and not (overrides or skip or from_step is not None):
            raise UserError(f"unchanged, it would fail again: {summary['message']}")
        finished = summary["status"] == "finished" and step == config.train.steps
        if finished and not damage(folder.checkpoint(step), World()):
            say("This run has finished already; --from-step goes back into it.")
            return summary

        notes = [f"{key} {old} -> {new}" for key, (old, new) in changes.items()]
        notes += [f"from step {from_step}"] * (from_step is not None) + [f"skipping steps {skip}"] * bool(skip)
        if notes:
            Recorder(folder).event("config_change", step, ", ".join(notes), changes=changes, skipped=recovery.skipped)
            say(f"Changed: {', '.join(notes)}")
        for later in (later for later in steps if later > step):
            folder.set_aside_checkpoint(later, "abandoned")
        folder.write_recovery(recovery)
        folder.write_corpus(corpus)
        folder.write_config(config)
        return run_job(folder)
