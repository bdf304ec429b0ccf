"""`widthwise resume`: the saved config, with the few changes that keep a run's meaning."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ...trainer import files
from ...trainer.batch.progress import Progress
from ...trainer.checkpoint import Checkpoint
from ...trainer.checkpoint.keeping import last_stable_step
from ...trainer.config import Config, Trait, keys_with
from ...trainer.data.loading import phases
from ...trainer.data.tokens.cache import users
from ...trainer.errors import UserError
from ...trainer.run.folder import RunFolder
from ...trainer.run.lineage import lineage_of
from ...trainer.run.recorder import Recorder
from ...trainer.run.recovery import Recovery
from ..config import unused
from ..config.changes import differences, overridden
from ..config.request import Values, override_values
from ..health import verdict
from ..health.history import note_kill
from ..jobs import scoring
from ..jobs.control import require_idle
from ..jobs.placement import dry_run, placed
from ..jobs.record import log_size
from ..jobs.start import attended, run_job
from ..stored.checkpoints import full_checkpoints, standing_steps
from ..stored.find import find_run
from ..stored.run_at_step import changeable_settings
from ..stored.tokens import corpus_of
from ..terminal.output import say
from . import going_back
from .branch_config import steps_ending_at
from .train import Start, Summary, join

_NOT_NOTED = ("train.stop_after", "launch.detach", "parallel.chosen")


def resume(
    name: str, overrides: tuple[str, ...] = (), from_step: int | None = None, skip: str | None = None
) -> Summary:
    """Go on from the newest checkpoint or that of `from_step`, with the run's latest settings and these changes."""
    folder = find_run(name)
    asked = override_values(overrides)
    if asked.get("launch.node_rank") or asked.get("launch.dry_run"):  # neither changes the folder
        config = changed_config(folder, asked)
        return dry_run(config, folder.path) if config.launch.dry_run else join(folder, config.launch)
    if not files.may_write_in(folder.path):
        raise UserError(f"you may not write in {folder.path}; `widthwise branch` goes on from it in a run of your own")
    require_idle(folder)
    log_start = log_size(folder)
    with folder.locked():
        summary = go_on(folder, asked, from_step, skip)
    return attended(folder, summary, log_start)


def changed_config(folder: RunFolder, asked: Values) -> Config:
    """The config that a resume with those changes would have. It writes nothing."""
    return _changed(folder.config(), asked, progress_at(folder, max(standing_steps(folder), default=0)))


def go_on(
    folder: RunFolder, asked: Values, from_step: int | None = None, skip: str | None = None, start: Start = run_job
) -> Summary:
    """As `resume`, for a caller that holds the folder's lock. `start` runs or submits the job."""
    saved, summary = folder.config(), folder.summary()
    if summary.get("averaged"):
        raise UserError(f"{folder.path} is a mean of weights, with no optimizer state; use train model.init_from=")

    # Decide the config, and the step to go on from. A longer run may have to go back to before its cooldown.
    asked_progress = progress_at(folder, _step_asked(folder, from_step))
    config = placed(_changed(saved, asked, asked_progress))
    config = replace(config, run=replace(config.run, dir=str(folder.path)))
    scoring.require_possible(config)
    step = _stable_step(saved, config, asked_progress, list(full_checkpoints(folder)), may_go_back=from_step is None)
    progress = progress_at(folder, step)
    if config.train.stop_after and config.train.stop_after <= step:
        raise UserError(f"train.stop_after={config.train.stop_after}, but the run is already at step {step}")
    recovery = _recovery(folder, config, step, skip, asked)
    corpus = corpus_of(folder, saved, config)
    has_new_length = config.train.steps != saved.train.steps
    if has_new_length:
        corpus = phases.replanned(corpus, config, progress.tokens // config.model.seq_len)

    if summary["status"] == "diverged" and not (asked or skip or from_step is not None):
        raise UserError(f"unchanged, it would fail again: {summary['message']}")
    was_finished = summary["status"] == "finished"
    if was_finished and step == progress.last_step(config) and not Checkpoint(folder.checkpoint(step)).corruption():
        return _already_finished(folder, config)

    going_back.require_possible(folder, config, step)

    # Nothing has been written so far.
    note_kill(folder)
    notes = []
    if from_step is not None:
        notes.append(f"from step {from_step}")
    if step != asked_progress.step:
        notes.append(f"from step {step}, before the cooldown")
    if skip:
        notes.append(f"skipping steps {skip}")
    with going_back.undone_if_rejected(folder) as moves:
        _record_changes(folder, config, recovery, step, notes)
        moves += going_back.go_back(folder, step, summary["step"] if was_finished and has_new_length else None)
        users.record_run(folder.path, corpus, config.data)
        folder.write_recovery(recovery)
        folder.write_corpus(corpus)
        folder.write_config(config)
        return start(folder)


def _step_asked(folder: RunFolder, from_step: int | None) -> int:
    """--from-step 0 means the run's beginning, which in a branch is its parent's step."""
    steps = list(full_checkpoints(folder))
    if from_step is None:
        return max(steps, default=0)
    if from_step == 0:
        lineage = lineage_of(folder.path)
        return lineage.step if lineage else 0
    if from_step not in steps:
        raise UserError(f"there is no checkpoint of step {from_step}; --from-step can be {sorted({0, *steps})}")
    return from_step


def _already_finished(folder: RunFolder, config: Config) -> Summary:
    """All that is left to do is to score it on any tasks that it lacks."""
    if config.eval.tasks:
        folder.write_config(replace(folder.config(), eval=config.eval))
        scoring.score_finished(folder, config)
    say("This run has finished already; --from-step goes back into it.")
    health = verdict.of_folder(folder)
    return folder.summary() | {"health": health["health"], "verdict": health}


def _record_changes(folder: RunFolder, config: Config, recovery: Recovery, step: int, notes: list[str]) -> None:
    """Write the event from which `RunAtStep` knows the settings on each side of this resume."""
    saved = folder.config()
    changes = {key: pair for key, pair in differences(saved, config).items() if key not in _NOT_NOTED}
    # Typing a value that the config has already is a change too, if a rewind had lowered that setting.
    before, after = changeable_settings(saved, folder.recovery()), changeable_settings(config, recovery)
    restored = {f"optim.{key}": [before[key], value] for key, value in after.items() if value != before[key]}
    notes = [*(f"{key} {old} -> {new}" for key, (old, new) in (restored | changes).items()), *notes]
    if notes:
        message = ", ".join(notes)
        Recorder(folder).event("config_change", step, message, changes=changes, skipped=recovery.skipped, optim=after)
        say(f"Changed: {message}")


def progress_at(folder: RunFolder, step: int) -> Progress:
    """What the checkpoint of `step` says, or else what a fixed batch would give."""
    try:
        return Checkpoint(full_checkpoints(folder).get(step, folder.checkpoint(step))).progress()
    except (OSError, ValueError, KeyError, TypeError):  # the ranks name the damage, and fall back
        return Progress(step=step, tokens=step * folder.config().batch_tokens)


def _changed(saved: Config, asked: Values, progress: Progress) -> Config:
    """The saved config with the user's changes."""
    once = {"train.stop_after": None, "launch.detach": False}  # these held for one launch only
    changes: dict[str, Any] = once | asked
    if saved.train.earlier_batches and isinstance(changes.get("train.steps"), int):
        changes["train.steps"] = steps_ending_at(changes["train.steps"], saved, progress)
    may_change = keys_with(Trait.RESUME)
    if saved.precision == "fp8" and changes.get("precision") == "bf16":  # all but the projections is in bf16 already
        may_change += ("precision",)
    if "train.avoid" not in changes:  # to ask for a kernel by name is to give it another try
        changes["train.avoid"] = [name for name in saved.train.avoid if name != changes.get("train.attention")]
    config = overridden(saved, changes, may_change, "on resume")
    unused.warn_of_idle(config, asked.keys())
    if config.train.steps != saved.train.steps and config.schedule.kind == "cosine":
        raise UserError(
            f"train.steps cannot go from {saved.train.steps} to {config.train.steps}: the shape of a cosine schedule "
            "depends on its length. A warm-up-stable-decay run (schedule=wsd) can be extended, and `widthwise branch` "
            "gives any run a new length."
        )
    return config


def _stable_step(saved: Config, config: Config, progress: Progress, steps: list[int], may_go_back: bool) -> int:
    """The step to go on from with a new length: one that both schedules reach at the peak learning rate."""
    old, new = saved.train.steps, config.train.steps
    step = progress.step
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
    """The run's recovery state, with the batches of --skip left out, and with new tries if it had diverged."""
    recovery = folder.recovery().with_typed(changed)
    if skip is not None:
        bounds = re.fullmatch(r"(\d{1,12})[:-](\d{1,12})", skip)
        if not bounds or not step < int(bounds[1]) <= int(bounds[2]):
            raise UserError(f"--skip takes FIRST:LAST, both after step {step}, where the run goes on (--from-step)")
        recovery = recovery.skipping(int(bounds[1]), int(bounds[2]), progress_at(folder, step).sizes(config))
    return replace(recovery, tries=0) if folder.summary()["status"] == "diverged" else recovery
