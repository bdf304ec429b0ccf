"""Runs as they stand now: what their folders say, checked against their processes and Slurm's queue."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...trainer.config import Config
from ...trainer.errors import UserError
from ...trainer.tracking.folder import RunFolder
from ..stored import DAMAGE, walk
from ..terminal.output import printable
from ..terminal.table import table
from . import slurm
from .record import JobRecord, process_lives, read_record

ACTIVE = ("queued", "running")
Queue = dict[str, slurm.Queued] | None


def slurm_queue(folders: Sequence[RunFolder]) -> Queue:
    jobs = []
    for folder in folders:
        with suppress(*DAMAGE):
            if (record := read_record(folder)) and record.slurm_id and folder.summary()["status"] != "finished":
                jobs.append(record.slurm_id)
    return slurm.queue(jobs)


def _presence(folder: RunFolder, record: JobRecord | None, queue: Queue) -> tuple[bool, str | None]:
    """Whether the job exists, and what it waits for."""
    if record and record.slurm_id and queue is not None:
        found = queue.get(record.slurm_id)
        if not found or found.name != record.slurm_name:
            return False, None
        return True, f"Slurm ({found.reason})" if found.state in ("PENDING", "CONFIGURING", "SUSPENDED") else None
    if record and record.host is None:
        return True, "Slurm, which cannot be asked from here"
    return process_lives(folder, record), record.waiting if record else None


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


def _overview(folder: RunFolder, queue: Queue, config: Config) -> dict[str, Any]:
    found, rows, events = standing(folder, queue), folder.metrics.last_rows(), folder.events.last_rows()
    last, total = rows[-1] if rows else {}, config.train.steps * config.batch_tokens
    tokens = last.get("tokens", 0)
    recent = [row for row in rows if row["attempt"] == last["attempt"]]
    speed = last.get("perf/tokens_per_s")
    if len(recent) > 1 and last["time"] > recent[0]["time"]:  # by the clock, with validation and saves
        speed = (tokens - recent[0]["tokens"]) / (last["time"] - recent[0]["time"])
    running, event = found["state"] == "running", events[-1] if events else {}
    return {
        **{key: found.get(key) for key in ("dir", "state", "alive", "slurm_id", "message", "val_loss")},
        "status": "running" if found["state"] == "queued" else found["state"],
        "step": last.get("step", 0),
        "steps": config.train.steps if running and not config.ramp.on else found.get("steps", config.train.steps),
        "tokens": tokens,
        "progress": 1.0 if found["state"] == "finished" else min(1.0, tokens / total),
        "loss": last.get("train/loss"),
        "tokens_per_s": speed if running else found.get("tokens_per_s") or speed,
        "seconds_left": max(0, total - tokens) / speed if running and speed else None,
        "last_event": found["message"] or event.get("message"),
        "updated": max(last.get("time", 0), event.get("time", 0)) or (folder.path / "config.yaml").stat().st_mtime,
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
            found = {"dir": str(folder.path), "state": "damaged", "last_event": str(error), "updated": 0}
        listed.append({"name": str(folder.path.relative_to(root)) if folder.path != root else root.name, **found})
    return sorted(listed, key=lambda run: -run["updated"])


def runs(root: str = "runs") -> dict[str, Any]:
    path = Path(root).expanduser().absolute()
    if root != "runs" and not path.is_dir():
        raise UserError(f"there is no folder {path}")
    return {"root": str(path), "runs": overviews(path, [found for found, is_run in walk(path) if is_run])}


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * size:
            return f"{seconds / size:.{int(size > 60)}f} {unit}"
    return f"{seconds:.0f} s"


def describe_runs(result: dict[str, Any]) -> str:
    if not result["runs"]:
        return f"There are no runs in {result['root']}. `widthwise train` starts one."

    def line(text: str) -> str:
        return " ".join(printable(text).split())

    forms: dict[str, Callable[[Any], str]] = {"name": line, "state": str, "step": "{:,}".format}
    forms |= {"progress": "{:.0%}".format, "loss": "{:.3f}".format, "tokens_per_s": "{:,.0f}".format}
    forms |= {"seconds_left": duration, "updated": lambda at: duration(max(0, time.time() - at)) if at else ""}
    rows = [["" if run.get(key) is None else form(run[key]) for key, form in forms.items()] for run in result["runs"]]
    lines = table(["Run", "state", "step", "done", "loss", "tokens/s", "left", "ago"], rows).splitlines()
    events = ["last event", *(line(run["last_event"] or "")[:70] for run in result["runs"])]
    return "\n".join(
        f"{row:{max(map(len, lines))}}  {event}".rstrip() for row, event in zip(lines, events, strict=True)
    )
