"""`widthwise resume`: the saved config, with the few changes that keep a run's meaning."""

import re
from collections.abc import Collection
from dataclasses import asdict, replace
from typing import Any

from ...trainer.batch.progress import Progress
from ...trainer.checkpoint import Checkpoint
from ...trainer.config import Config, Trait, flatten, keys_with
from ...trainer.config.schedule import decay_start
from ...trainer.errors import UserError
from ...trainer.tracking.folder import RunFolder
from ...trainer.tracking.recorder import Recorder
from ...trainer.tracking.recovery import Recovery
from .._health import verdict
from .._health.history import note_kill
from ..config.compose import override_values
from ..config.resolve import overridden
from ..jobs import slurm
from ..jobs.control import require_idle
from ..jobs.job import run_job
from ..jobs.placement import placed
from ..stored import corpus_of, find_run, standing_steps
from ..terminal.output import say
from .train import join

_NOT_NOTED = ("train.stop_after", "launch.detach", "parallel.chosen")


def progress_at(folder: RunFolder, step: int) -> Progress:
    """What the checkpoint of `step` says, or else what a fixed batch would give."""
    try:
        return Checkpoint(folder.checkpoint(step)).progress()
    except (OSError, ValueError, KeyError, TypeError):  # the ranks name the damage, and fall back
        return Progress(step=step, tokens=step * folder.config().batch_tokens)


def _changed(saved: Config, overrides: tuple[str, ...], progress: Progress) -> Config:
    once = {"train.stop_after": None, "launch.detach": False}  # these held for one launch only
    config, step = (
        overridden(saved, once | override_values(overrides), keys_with(Trait.RESUME), "on resume"),
        progress.step,
    )
    old, new = saved.train.steps, config.train.steps
    if new != old and config.schedule.kind == "cosine":
        raise UserError(
            f"train.steps cannot go from {old} to {new}: the shape of a cosine schedule depends on its length. "
            "A warm-up-stable-decay run (schedule=wsd) can be extended."
        )
    stable = min(decay_start(config.schedule, steps) for steps in (old, new))
    if new != old and step > (stable := progress.sizes(saved).reaching(stable * saved.train.batch_size)):
        raise UserError(
            f"train.steps cannot go from {old} to {new} at step {step}: the stable phase ends at step {stable}. "
            "Go back to it with --from-step."
        )
    if (config.train.stop_after or step + 1) <= step:
        raise UserError(f"train.stop_after={config.train.stop_after}, but the run is already at step {step}")
    return config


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
        recovery = recovery.skipping(int(bounds[1]), int(bounds[2]), progress_at(folder, step).sizes(config))
    return replace(recovery, tries=0) if folder.summary()["status"] == "diverged" else recovery


def resume(
    name: str, overrides: tuple[str, ...] = (), from_step: int | None = None, skip: str | None = None
) -> dict[str, Any]:
    folder = find_run(name)
    asked = override_values(overrides)
    if asked.get("launch.node_rank") or asked.get("launch.dry_run"):
        config = _changed(folder.config(), overrides, progress_at(folder, max(standing_steps(folder), default=0)))
        if config.launch.dry_run:
            return {"script": slurm.script(placed(config).launch, folder.path)}
        return join(folder, config.launch)
    require_idle(folder)
    with folder.locked():
        saved, summary, steps = folder.config(), folder.summary(), standing_steps(folder)
        if from_step and from_step not in steps:
            raise UserError(f"there is no checkpoint of step {from_step}; --from-step can be {sorted({0, *steps})}")
        step = max(steps, default=0) if from_step is None else from_step
        progress = progress_at(folder, step)
        config = placed(_changed(saved, overrides, progress))
        config = replace(config, run=replace(config.run, dir=str(folder.path)))
        recovery = _recovery(folder, config, step, skip, asked)
        corpus = corpus_of(folder, saved, config)
        before, after = flatten(asdict(saved)), flatten(asdict(config))
        changes = {key: [before[key], after[key]] for key in after if after[key] != before[key]}
        changes = {key: pair for key, pair in changes.items() if key not in _NOT_NOTED}
        if summary["status"] == "diverged" and not (overrides or skip or from_step is not None):
            raise UserError(f"unchanged, it would fail again: {summary['message']}")
        finished = summary["status"] == "finished" and step == progress.last_step(config)
        if finished and not Checkpoint(folder.checkpoint(step)).corruption():
            say("This run has finished already; --from-step goes back into it.")
            found = verdict.of_folder(folder)
            return summary | {"health": found["health"], "verdict": found}

        note_kill(folder)
        notes = [f"{key} {old} -> {new}" for key, (old, new) in changes.items()]
        notes += [] if from_step is None else [f"from step {from_step}"]
        notes += [f"skipping steps {skip}"] if skip else []
        if notes:
            Recorder(folder).event("config_change", step, ", ".join(notes), changes=changes, skipped=recovery.skipped)
            say(f"Changed: {', '.join(notes)}")
        for later in (later for later in steps if later > step):
            folder.set_aside_checkpoint(later, "abandoned")
        folder.write_recovery(recovery)
        folder.write_corpus(corpus)
        folder.write_config(config)
        return run_job(folder)
