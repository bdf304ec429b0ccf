"""Studies as they stand now, and `stop` and `logs` for one. A study's process keeps a job.json, as a run's does."""

import shlex
import time
from contextlib import suppress
from typing import Any, TextIO

from ...trainer.run.folder import RunFolder
from ..health import verdict
from ..jobs import control
from ..jobs.record import LOG, process_lives, read_record
from ..jobs.schedulers import scheduler_of
from ..jobs.state import standing_now
from ..stored.find import DAMAGE, runs_under
from ..stored.study_folder import StudyFolder
from ..terminal.output import printable, say
from .base.target import launched_target
from .kinds import KINDS

Standing = dict[str, Any]
_DEAD = ("diverged", "not_learning")
_TICK_SECONDS = 0.25


def _process_lives(study: StudyFolder) -> bool:
    return process_lives(study.job, read_record(study.job))


def _trial_summaries(study: StudyFolder) -> dict[str, dict[str, Any]]:
    summaries = {}
    for trial in runs_under(study.path):
        with suppress(*DAMAGE):
            summaries[trial.path.name] = trial.summary()
    return summaries


def _best_trial(study: StudyFolder, trials: dict[str, dict[str, Any]]) -> dict[str, Any] | None:
    losses = {name: one["val_loss"] for name, one in trials.items() if one["status"] == "finished" and one["val_loss"]}
    for name in sorted(losses, key=losses.__getitem__):
        if verdict.of_folder(RunFolder(study.path / name))["health"] not in _DEAD:
            return {"name": name, "loss": losses[name]}
    return None


def _targets(study: StudyFolder) -> list[dict[str, Any]]:
    launched = launched_target(study)
    targets = []
    for target in study.targets():
        with suppress(*DAMAGE):
            run = standing_now(target)
            targets.append(
                {key: run[key] for key in ("dir", "state", "alive", "step")} | {"launched": target == launched}
            )
    return targets


def study_standing(study: StudyFolder) -> Standing:
    """`state` is running, finished, stopped, failed or killed.

    `alive` is true while the study's own process works, or the target that it has launched does.
    """
    has_process = _process_lives(study)  # first: a study writes its last status, and then ends
    saved = study.saved()
    state = saved.get("status") or ("finished" if saved.get("result") else "running")
    if state == "running" and not has_process:
        state = "killed"
    targets = _targets(study)
    is_working = has_process and (state == "running" or bool(saved.get("launch")))
    standing = {
        "dir": str(study.path),
        "kind": str(saved["kind"]),
        "state": state,
        "alive": is_working or any(target["alive"] and target["launched"] for target in targets),
        "message": saved.get("message"),
        "targets": targets,
    }
    if state == "finished":
        return standing

    trials = _trial_summaries(study)
    done = {name for name, one in trials.items() if one["status"] in ("finished", "diverged", "failed")}
    planned = saved.get("planned", list(trials))
    kind = KINDS.get(saved["kind"])
    can_be_resumed = "request" in saved and state != "running"
    return standing | {
        "stage": saved.get("stage"),
        "answers": saved.get("answers", []),
        "trials_done": len(done),
        "trials_left": max(saved.get("expected", 0), len(planned)) - len(done.intersection(planned)),
        "best": _best_trial(study, trials) if kind and kind.ranks_trials else None,
        "command": f"widthwise resume {shlex.quote(str(study.path))}" if can_be_resumed else None,
    }


def progress_in_words(study: Standing) -> list[str]:
    """Sentences about a study that has not finished. The first can stand alone."""
    done = f"{study['trials_done']} trial{'' if study['trials_done'] == 1 else 's'}"
    left = f"at least {study['trials_left']}" if study["trials_left"] else "perhaps more"
    lines = [f"{study['state'].capitalize()}, with {done} done and {left} left."]
    if study["stage"] and not study["trials_done"] + study["trials_left"]:  # its work is not in trials
        lines = [f"{study['state'].capitalize()}: {study['stage']}."]
    lines += study["answers"]
    if study["state"] == "failed" and study["message"]:
        lines.append(f"The cause: {study['message']}")
    if best := study["best"]:
        lines.append(f"The best so far is {best['name']}, at a validation loss of {best['loss']:.4f}.")
    if study["state"] != "running":
        how = "To go on:" if study["command"] else "Type its command again to go on."
        lines.append(f"Its finished trials are kept. {how}" if study["trials_done"] + study["trials_left"] else how)
    return lines


def describe_standing(study: Standing) -> str:
    words = ["finished"] if study["state"] == "finished" else [*progress_in_words(study), study["command"] or ""]
    lines = [f"{study['dir']}: {' '.join(words).rstrip()}"]
    for target in study.get("targets", ()):
        line = f"Its target {target['dir']}: {target['state']}"
        if target["alive"]:
            line += f"; `widthwise stop {shlex.quote(target['dir'])}` stops it"
        lines.append(line)
    return printable("\n".join(lines))


def stop_study(study: StudyFolder, wait: bool) -> Standing:
    """Have its trials save and stop or, once those are done, the target that it has launched."""
    standing = study_standing(study)
    if not standing["alive"]:
        say(f"Nothing is running in {study.path}.")
        return standing
    # To stop a study that is being run again is not to stop the big run that an earlier command launched.
    has_trials_running = standing["state"] == "running"
    spared = launched_target(study) if has_trials_running else None
    study.job.halt_request.touch()
    say(f"Its {'trials have' if has_trials_running else 'target has'} been asked to save and stop.")
    while True:
        target = launched_target(study)  # each time, since the study may just be launching it
        if target and target != spared and standing_now(target)["alive"]:
            control.ask_to_stop(target)
            pause = scheduler_of(read_record(target)).poll_seconds
        elif _process_lives(study):
            pause = _TICK_SECONDS
        else:
            break
        if not wait:
            break
        time.sleep(pause)
    return study_standing(study)


def study_logs(study: StudyFolder, follow: bool, out: TextIO | None) -> Standing:
    """Show the study's output, which only a detached one keeps, and then that of the target that it has launched."""
    log = control.Tail(study.path / LOG, out)
    while follow and _process_lives(study):  # its result is printed last, so this waits for its process
        log.refresh()
        time.sleep(_TICK_SECONDS)
    log.refresh()
    target = launched_target(study)
    is_in_that_log = _process_lives(study) and log.bytes_shown
    if target and not is_in_that_log and standing_now(target)["alive"]:
        control.logs(target, follow, out=out)
    return study_standing(study)
