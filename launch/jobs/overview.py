"""Runs as they stand now: what their folders say, checked against their processes and Slurm's queue."""

import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...trainer.config import Config
from ...trainer.config.batch_sizes import planned
from ...trainer.errors import UserError
from ...trainer.run.folder import RunFolder
from ...trainer.run.lines import Row
from ...trainer.run.recorder import BEGINNINGS
from ..health.history import History
from ..health.verdict import in_words, judge, peak_learning_rate
from ..stored.find import DAMAGE, bytes_in, walk
from ..terminal.output import format_bytes, format_duration, printable
from ..terminal.table import table
from . import study_control
from .record import JobRecord, is_suspended, process_lives, read_record
from .schedulers import slurm

_DAMAGED = {"state": "damaged", "health": "unknown", "updated": 0}
ACTIVE = ("queued", "running")
_QUIET_SECONDS = 2  # after which it is worth looking at a job's processes
Queue = dict[str, slurm.Queued] | None


def slurm_queue(folders: Sequence[RunFolder]) -> Queue:
    jobs = []
    for folder in folders:
        with suppress(*DAMAGE):
            if (record := read_record(folder)) and record.slurm_id and folder.summary()["status"] != "finished":
                jobs.append(slurm.queue_key(record))
    return slurm.queue(jobs)


def _presence(folder: RunFolder, record: JobRecord | None, queue: Queue) -> tuple[bool, str | None]:
    """Whether the job exists, and what it waits for."""
    if record and record.slurm_id and queue is not None:
        found = queue.get(slurm.queue_key(record))
        if not found or found.name != record.slurm_name:
            return False, None
        return True, f"Slurm ({found.reason})" if found.state in ("PENDING", "CONFIGURING", "SUSPENDED") else None
    if record and record.host is None:
        return True, "Slurm, which cannot be asked from here"
    if process_lives(folder, record):
        return True, record.waiting if record else None
    if record and record.slurm_id and shutil.which("squeue") and _may_be_requeued(folder):
        return True, "Slurm, which does not answer"
    return False, None


def _may_be_requeued(folder: RunFolder) -> bool:
    status, last = folder.summary()["status"], History(folder).last_event("requeue", "stopped")
    return not folder.halt_request.exists() and (
        status == "running" or (status == "stopped" and (last or {}).get("kind") == "requeue")
    )


def standing(folder: RunFolder, queue: Queue) -> dict[str, Any]:
    """The summary, with `state`, which is its status made true, and `alive`."""
    record = read_record(folder)
    alive, waiting = _presence(folder, record, queue)  # first: a job writes its last summary, and then ends
    summary = folder.summary()
    state, message = summary["status"], summary.get("message")
    if alive and waiting and state in ("running", "stopped"):
        state, message = "queued", f"waiting for {waiting}"
    elif state == "running" and not alive:
        state, message = "failed", "its processes are gone; see `widthwise logs`, and resume it"
    job = {"alive": alive, "slurm_id": record and record.slurm_id}
    return {**summary, "dir": str(folder.path), "state": state, "message": message, **job}


def standing_now(folder: RunFolder) -> dict[str, Any]:
    return standing(folder, slurm_queue([folder]))


def _speed(history: History) -> float | None:
    """Tokens per second by the clock, with validation and saves."""
    last = history.last_rows[-1]
    first = next(row for row in history.last_rows if row["attempt"] == last["attempt"])
    if last["time"] > first["time"]:
        return (last["tokens"] - first["tokens"]) / (last["time"] - first["time"])
    return last.get("perf/tokens_per_s")


def _tokens_at_stop(config: Config, last: Row) -> float:
    """Where this launch ends. A batch that follows the noise scale is taken to stay as it is."""
    total, stop = config.train.steps * config.batch_tokens, config.train.stop_after
    if stop and config.ramp.follow and last:
        return min(total, last["tokens"] + (stop - last["step"]) * last["noise/batch_tokens"])
    return min(total, planned(config).before(stop + 1) * config.model.seq_len) if stop else total


def _overview(folder: RunFolder, queue: Queue, config: Config) -> dict[str, Any]:
    found, history = standing(folder, queue), History(folder)
    running, killed = found["state"] == "running", found["state"] == "failed" and found["status"] == "running"
    frozen = running and history.silence() > _QUIET_SECONDS and is_suspended(read_record(folder))
    verdict = judge(history, config, found, frozen)
    last, total = history.rows[-1] if history.rows else {}, config.train.steps * config.batch_tokens
    if (begun := history.last_event(*BEGINNINGS)) and begun["attempt"] > last.get("attempt", -1):
        last = last | {"step": begun["step"]}  # it has gone back, and has no row of its own yet
    moving = running and history.stepping and verdict["health"] != "stalled"
    speed, tokens = _speed(history) if history.last_rows else None, last.get("tokens", found.get("tokens", 0))
    event = (killed and history.kill()) or (history.events[-1] if history.events else {})
    return {
        **{key: found.get(key) for key in ("dir", "state", "alive", "slurm_id", "message", "val_loss")},
        "status": "running" if found["state"] == "queued" else found["state"],
        "health": verdict["health"],
        "verdict": verdict,
        "step": last.get("step", found["step"] if found.get("parent") or found.get("averaged") else 0),
        **{key: found.get(key) for key in ("parent", "parent_step")},
        "steps": config.train.steps if running and not config.batch_varies else found.get("steps", config.train.steps),
        "tokens": tokens,
        "progress": 1.0 if found["state"] == "finished" else min(1.0, tokens / total),
        "loss": last.get("train/loss"),
        "lr": peak_learning_rate(folder, config),
        "tokens_per_s": (speed if moving else None) if running else found.get("tokens_per_s") or speed,
        "seconds_left": max(0, _tokens_at_stop(config, last) - tokens) / speed if moving and speed else None,
        "seconds_since_step": history.silence() if running else None,
        "last_event": found["message"] or event.get("message"),
        "updated": max((row["time"] for row in (*history.last_rows[-1:], *history.events[-1:])), default=0)
        or (folder.path / "config.yaml").stat().st_mtime,
    }


def overviews(
    root: Path, paths: Sequence[Path], config_of: Callable[[RunFolder], Config] = RunFolder.config
) -> list[dict[str, Any]]:
    """Newest first. A run that cannot be read is listed as damaged."""
    folders = [RunFolder(path) for path in paths]
    queue, listed = slurm_queue(folders), []
    for folder in folders:
        try:
            found = _overview(folder, queue, config_of(folder))
        except DAMAGE as error:
            found = {"dir": str(folder.path), "last_event": str(error), **_DAMAGED}
        listed.append({"name": str(folder.path.relative_to(root)) if folder.path != root else root.name, **found})
    return sorted(listed, key=lambda run: -run["updated"])


def runs(root: str = "runs") -> dict[str, Any]:
    path = Path(root).expanduser().absolute()
    if root != "runs" and not path.is_dir():
        raise UserError(f"there is no folder {path}")
    found, studies = list(walk(path)), []
    for study in (one for one, is_run in found if not is_run):
        with suppress(*DAMAGE):
            studies.append(study_control.standing(study))
    listed = overviews(path, [one for one, is_run in found if is_run])
    return {
        "root": str(path),
        "runs": [run | {"bytes": bytes_in(Path(run["dir"]))} for run in listed],
        "studies": studies,
    }


def duration(seconds: float) -> str:
    return format_duration(seconds)


def _remark(run: dict[str, Any]) -> str:
    if run.get("verdict") and run["health"] not in ("healthy", "unknown", run["state"]):
        return in_words(run["verdict"])
    return run["last_event"] or ""


def describe_runs(result: dict[str, Any]) -> str:
    studies = [study_control.describe(study) for study in result.get("studies", ()) if study["state"] != "finished"]
    if not result["runs"]:
        return "\n".join(studies) or f"There are no runs in {result['root']}. `widthwise train` starts one."

    def line(text: str) -> str:
        return " ".join(printable(text).split())

    forms: dict[str, Callable[[Any], str]] = {"name": line, "state": str, "health": str, "step": "{:,}".format}
    forms |= {"progress": "{:.0%}".format, "loss": "{:.3f}".format, "tokens_per_s": "{:,.0f}".format}
    forms |= {
        "seconds_left": duration,
        "updated": lambda at: duration(max(0, time.time() - at)) if at else "",
        "bytes": format_bytes,
    }
    rows = [["" if run.get(key) is None else form(run[key]) for key, form in forms.items()] for run in result["runs"]]
    lines = table(
        ["Run", "state", "health", "step", "done", "loss", "tokens/s", "left", "ago", "size"], rows
    ).splitlines()
    events = ["last event, or what is wrong", *(line(_remark(run))[:70] for run in result["runs"])]
    lines = [f"{row:{max(map(len, lines))}}  {event}".rstrip() for row, event in zip(lines, events, strict=True)]
    return "\n".join([*lines, *studies])
