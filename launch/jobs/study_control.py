"""Studies as they stand now, and stopping and following one. A study's process keeps a job.json, as a run's does."""

import shlex
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from ...trainer import files
from ...trainer.run.folder import RunFolder
from ..health import verdict
from ..stored.find import DAMAGE, STUDY_VERSION, walk
from ..terminal.output import printable, say, show
from .record import process_lives, read_record
from .schedulers.slurm import LOG

_RANKED = ("sweep", "ablate", "transfer")  # whose trials compete by their final loss
_DEAD = ("diverged", "not_learning")


def _trials(path: Path) -> dict[str, dict[str, Any]]:
    found = {}
    for trial in (trial for trial, is_run in walk(path) if is_run):
        with suppress(*DAMAGE):
            found[trial.name] = RunFolder(trial).summary()
    return found


def _best(path: Path, trials: dict[str, dict[str, Any]]) -> dict[str, Any] | None:
    losses = {name: one["val_loss"] for name, one in trials.items() if one["status"] == "finished" and one["val_loss"]}
    for name in sorted(losses, key=losses.__getitem__):
        if verdict.of_folder(RunFolder(path / name))["health"] not in _DEAD:
            return {"name": name, "loss": losses[name]}
    return None


def standing(path: Path) -> dict[str, Any]:
    """`state` is running, finished, stopped, failed or killed."""
    folder = RunFolder(path)
    alive = process_lives(folder, read_record(folder))  # first: a study writes its last status, and then ends
    saved = files.read_json(path / "study.json", STUDY_VERSION)
    state = saved.get("status") or ("finished" if saved.get("result") else "running")
    state = "killed" if state == "running" and not alive else state
    found = {"dir": str(path), "kind": str(saved["kind"]), "state": state, "alive": alive and state == "running"}
    found["message"] = saved.get("message")
    if state == "finished":
        return found
    trials = _trials(path)
    done = {name for name, one in trials.items() if one["status"] in ("finished", "diverged", "failed")}
    planned = saved.get("planned", list(trials))
    left = max(saved.get("expected", 0), len(planned)) - len(done.intersection(planned))
    return found | {
        "trials_done": len(done),
        "trials_left": left,
        "best": _best(path, trials) if found["kind"] in _RANKED else None,
        "command": f"widthwise resume {shlex.quote(str(path))}" if "request" in saved and state != "running" else None,
    }


def in_words(study: dict[str, Any]) -> list[str]:
    """Of a study that has not finished. The first sentence can stand alone."""
    done, left, best = study["trials_done"], study["trials_left"], study["best"]
    counts = f"{done} trial{'' if done == 1 else 's'} done and {f'at least {left}' if left else 'perhaps more'} left"
    lines = [f"{study['state'].capitalize()}, with {counts}."]
    if study["state"] == "failed" and study["message"]:
        lines.append(f"The cause: {study['message']}")
    if best:
        lines.append(f"The best so far is {best['name']}, at a validation loss of {best['loss']:.4f}.")
    if study["state"] != "running":
        how = "To go on:" if study["command"] else "Type its command again to go on."
        lines.append(f"Its finished trials are kept. {how}")
    return lines


def describe(study: dict[str, Any]) -> str:
    words = ["finished"] if study["state"] == "finished" else [*in_words(study), study["command"] or ""]
    return printable(f"{study['dir']}: {' '.join(words).rstrip()}")


def stop(path: Path, wait: bool) -> dict[str, Any]:
    if not standing(path)["alive"]:
        say(f"Nothing is running in {path}.")
        return standing(path)
    RunFolder(path).halt_request.touch()
    say("Its trials have been asked to save and stop.")
    while (found := standing(path))["alive"] and wait:
        time.sleep(0.25)
    return found


def logs(path: Path, follow: bool, out: TextIO | None) -> dict[str, Any]:
    """Only a detached study keeps a log. Its result is printed last, so this waits for its process."""
    folder, shown = RunFolder(path), 0
    while True:
        alive = process_lives(folder, read_record(folder))
        text = (path / LOG).read_text("utf-8", "replace") if (path / LOG).exists() else ""
        show(printable(text[shown:]), end="", out=out)
        shown = len(text)
        if not (follow and alive):
            return standing(path)
        time.sleep(0.5)
