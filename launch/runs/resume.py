"""`widthwise resume`: the saved config, with the few changes that keep a run's meaning."""

import re
import time
from collections.abc import Collection
from dataclasses import asdict, replace
from typing import Any

from ...trainer.batch.progress import Progress
from ...trainer.checkpoint import Checkpoint
from ...trainer.checkpoint.keeping import last_stable_step
from ...trainer.config import Config, Trait, flatten, keys_with
from ...trainer.data.loading import phases
from ...trainer.data.tokens.cache import users
from ...trainer.errors import UserError
from ...trainer.run.folder import RunFolder, set_aside
from ...trainer.run.lineage import lineage_of
from ...trainer.run.recorder import Recorder
from ...trainer.run.recovery import Recovery
from ..config import unused
from ..config.compose import Request, override_values
from ..config.resolve import overridden
from ..health import verdict
from ..health.history import note_kill
from ..jobs import scoring
from ..jobs.control import require_idle
from ..jobs.placement import placed
from ..jobs.schedulers import slurm
from ..jobs.supervisor import run_job
from ..stored.find import corpus_of, find_run, full_checkpoints, standing_steps
from ..terminal.output import say
from .branch_config import steps_ending_at
from .train import join

_NOT_NOTED = ("train.stop_after", "launch.detach", "parallel.chosen")


def progress_at(folder: RunFolder, step: int) -> Progress:
    """What the checkpoint of `step` says, or else what a fixed batch would give."""
    try:
        return Checkpoint(full_checkpoints(folder).get(step, folder.checkpoint(step))).progress()
    except (OSError, ValueError, KeyError, TypeError):  # the ranks name the damage, and fall back
        return Progress(step=step, tokens=step * folder.config().batch_tokens)


def _changed(saved: Config, overrides: tuple[str, ...], progress: Progress) -> Config:
    once = {"train.stop_after": None, "launch.detach": False}  # these held for one launch only
    changes: dict[str, Any] = once | override_values(overrides)
    if saved.train.earlier_batches and isinstance(changes.get("train.steps"), int):
        changes["train.steps"] = steps_ending_at(changes["train.steps"], saved, progress)
    config = overridden(saved, changes, keys_with(Trait.RESUME), "on resume")
    unused.warn_of_idle(config, Request(overrides).keys())
    if config.train.steps != saved.train.steps and config.schedule.kind == "cosine":
        raise UserError(
            f"train.steps cannot go from {saved.train.steps} to {config.train.steps}: the shape of a cosine schedule "
            "depends on its length. A warm-up-stable-decay run (schedule=wsd) can be extended, and `widthwise branch` "
            "gives any run a new length."
        )
    return config


def _stable_step(saved: Config, config: Config, progress: Progress, steps: list[int], may_go_back: bool) -> int:
    """The step to go on from with a new length: one that both schedules reach at the peak learning rate."""
    old, new, step = saved.train.steps, config.train.steps, progress.step
    stable = min(last_stable_step(one, progress.sizes(one)) or 0 for one in (saved, config))
    if new == old or step <= stable:
        return step
    usable = [earlier for earlier in steps if earlier <= stable]
    if may_go_back and new > old and any(usable):
        return usable[-1]
    raise UserError(
        f"train.steps cannot go from {old} to {new} at step {step}: the stable phase ends at step {stable}. "
        f"--from-step can be {usable or [0]}, and `widthwise branch` can go on from any checkpoint."
    )


def _recovery(folder: RunFolder, config: Config, step: int, skip: str | None, changed: Collection[str]) -> Recovery:
    recovery = folder.recovery().with_typed(changed)
    if skip is not None:
        bounds = re.fullmatch(r"(\d+)[:-](\d+)", skip)
        if not bounds or not step < int(bounds[1]) <= int(bounds[2]):
            raise UserError(f"--skip takes FIRST:LAST, both after step {step}, where the run goes on (--from-step)")
        recovery = recovery.skipping(int(bounds[1]), int(bounds[2]), progress_at(folder, step).sizes(config))
    return replace(recovery, tries=0) if folder.summary()["status"] == "diverged" else recovery


def _go_back(folder: RunFolder, step: int, finished_at: int | None) -> None:
    """Later checkpoints are set aside. That of `finished_at` is a finished model, which stays in use."""
    if finished_at is not None and finished_at > step and (last := folder.checkpoint(finished_at)).exists():
        (kept := folder.path / "finished" / last.name).parent.mkdir(exist_ok=True)
        if kept.exists():
            kept.rename(last.with_suffix(f".abandoned-{time.time_ns()}"))
        last.rename(kept)
    for place in ("checkpoints", "milestones"):
        for later, path in folder.saved_in(place).items():
            if later > step:
                set_aside(path, "abandoned")


def resume(
    name: str, overrides: tuple[str, ...] = (), from_step: int | None = None, skip: str | None = None
) -> dict[str, Any]:
    folder = find_run(name)
    asked = override_values(overrides)
    if asked.get("launch.node_rank") or asked.get("launch.dry_run"):
        config = _changed(folder.config(), overrides, progress_at(folder, max(standing_steps(folder), default=0)))
        if config.launch.dry_run:
            return {"script": slurm.script(slurm.with_memory(placed(config)), folder.path)}
        return join(folder, config.launch)
    require_idle(folder)
    with folder.locked():
        saved, summary, steps = folder.config(), folder.summary(), list(full_checkpoints(folder))
        if summary.get("averaged"):
            raise UserError(f"{folder.path} is a mean of weights, with no optimizer state; use train model.init_from=")
        if from_step and from_step not in steps:
            raise UserError(f"there is no checkpoint of step {from_step}; --from-step can be {sorted({0, *steps})}")
        first = lineage.step if (lineage := lineage_of(folder.path)) else 0
        progress = progress_at(folder, max(steps, default=0) if from_step is None else from_step or first)
        config = placed(_changed(saved, overrides, progress))
        scoring.require_possible(config)
        step = _stable_step(saved, config, progress, steps, may_go_back=from_step is None)
        extended, progress = step != progress.step, progress_at(folder, step)
        if (config.train.stop_after or step + 1) <= step:
            raise UserError(f"train.stop_after={config.train.stop_after}, but the run is already at step {step}")
        config = replace(config, run=replace(config.run, dir=str(folder.path)))
        recovery = _recovery(folder, config, step, skip, asked)
        corpus = corpus_of(folder, saved, config)
        if config.train.steps != saved.train.steps:
            corpus = phases.replanned(corpus, config, progress.tokens // config.model.seq_len)
        before, after = flatten(asdict(saved)), flatten(asdict(config))
        changes = {key: [before[key], after[key]] for key in after if after[key] != before[key]}
        changes = {key: pair for key, pair in changes.items() if key not in _NOT_NOTED}
        if summary["status"] == "diverged" and not (overrides or skip or from_step is not None):
            raise UserError(f"unchanged, it would fail again: {summary['message']}")
        finished = summary["status"] == "finished" and step == progress.last_step(config)
        if finished and not Checkpoint(folder.checkpoint(step)).corruption():
            if config.eval.tasks:
                folder.write_config(replace(saved, eval=config.eval))
                scoring.score_finished(folder, config)
            say("This run has finished already; --from-step goes back into it.")
            found = verdict.of_folder(folder)
            return folder.summary() | {"health": found["health"], "verdict": found}

        note_kill(folder)
        notes = [f"{key} {old} -> {new}" for key, (old, new) in changes.items()]
        notes += [] if from_step is None else [f"from step {from_step}"]
        notes += [f"from step {step}, before the cooldown"] if extended else []
        notes += [f"skipping steps {skip}"] if skip else []
        if notes:
            Recorder(folder).event("config_change", step, ", ".join(notes), changes=changes, skipped=recovery.skipped)
            say(f"Changed: {', '.join(notes)}")
        lengthened = summary["status"] == "finished" and config.train.steps != saved.train.steps
        _go_back(folder, step, summary["step"] if lengthened else None)
        users.note(folder.path, corpus)
        folder.write_recovery(recovery)
        folder.write_corpus(corpus)
        folder.write_config(config)
        return run_job(folder)
