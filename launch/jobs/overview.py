"""One row about each run, for `widthwise runs` and the dashboard: its state, health, progress and speed."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ...trainer.config import Config
from ...trainer.config.batch_sizes import planned
from ...trainer.run.folder import RunFolder
from ...trainer.run.lines import Row
from ...trainer.run.recorder import BEGINNINGS
from ..health.history import History
from ..health.verdict import judge, peak_learning_rate
from ..stored.find import DAMAGE
from .record import is_suspended, read_record
from .schedulers.base import JobState
from .state import job_states, standing_given

_DAMAGED = {"state": "damaged", "health": "unknown", "updated": 0}
_QUIET_SECONDS = 2  # after which it is worth looking at a job's processes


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


def _last_row(history: History) -> Row:
    """The newest metrics that stand. A run that has gone back, and has no row of its own yet, is at that step."""
    last = history.rows[-1] if history.rows else {}
    beginning = history.last_event(*BEGINNINGS)
    if beginning and beginning["attempt"] > last.get("attempt", -1):
        return last | {"step": beginning["step"]}
    return last


def _last_event(history: History, run: dict[str, Any]) -> Row:
    was_killed = run["state"] == "failed" and run["status"] == "running"
    kill = history.missing_kill_event() if was_killed else None
    return kill or (history.events[-1] if history.events else {})


def _updated(history: History) -> float:
    times = [row["time"] for row in (*history.last_rows[-1:], *history.events[-1:])]
    return max(times, default=0) or (history.folder.path / "config.yaml").stat().st_mtime


def _overview(folder: RunFolder, job: JobState | None, config: Config) -> dict[str, Any]:
    run = standing_given(folder, job)
    history = History(folder)
    is_running = run["state"] == "running"
    is_frozen = is_running and history.silence() > _QUIET_SECONDS and is_suspended(read_record(folder))
    verdict = judge(history, config, run, is_frozen)

    # How far it has come.
    last = _last_row(history)
    begins_trained = run.get("parent") or run.get("averaged")
    tokens = last.get("tokens", run.get("tokens", 0))
    planned_tokens = config.train.steps * config.batch_tokens
    steps = config.train.steps if is_running and not config.batch_varies else run.get("steps", config.train.steps)

    # How fast it goes.
    speed = _speed(history) if history.last_rows else None
    seconds_left = None
    if not is_running:
        speed = run.get("tokens_per_s") or speed
    elif not history.stepping or verdict["health"] == "stalled":
        speed = None
    elif speed:
        seconds_left = max(0, _tokens_at_stop(config, last) - tokens) / speed

    return {
        **{key: run.get(key) for key in ("dir", "state", "alive", "slurm_id", "message", "val_loss")},
        "status": "running" if run["state"] == "queued" else run["state"],
        "health": verdict["health"],
        "verdict": verdict,
        "step": last.get("step", run["step"] if begins_trained else 0),
        **{key: run.get(key) for key in ("parent", "parent_step")},
        "steps": steps,
        "tokens": tokens,
        "progress": 1.0 if run["state"] == "finished" else min(1.0, tokens / planned_tokens),
        "loss": last.get("train/loss"),
        "lr": peak_learning_rate(folder, config),
        "tokens_per_s": speed,
        "seconds_left": seconds_left,
        "seconds_since_step": history.silence() if is_running else None,
        "last_event": run["message"] or _last_event(history, run).get("message"),
        "updated": _updated(history),
    }


def overviews(
    root: Path, paths: Sequence[Path], config_of: Callable[[RunFolder], Config] = RunFolder.config
) -> list[dict[str, Any]]:
    """Newest first. A run that cannot be read is listed as damaged."""
    folders = [RunFolder(path) for path in paths]
    jobs = job_states(folders)
    listed = []
    for folder in folders:
        try:
            row = _overview(folder, jobs.get(folder), config_of(folder))
        except DAMAGE as error:
            row = {"dir": str(folder.path), "last_event": str(error), **_DAMAGED}
        name = root.name if folder.path == root else str(folder.path.relative_to(root))
        listed.append({"name": name, **row})
    return sorted(listed, key=lambda run: -run["updated"])
