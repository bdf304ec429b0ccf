"""Whether a run is really running: what its folder says, checked with the scheduler of its job."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ...trainer.run.failure import failure_in_log
from ...trainer.run.folder import RunFolder
from ..stored.find import DAMAGE
from .record import LOG, JobRecord, log_size, read_record
from .schedulers import scheduler_of
from .schedulers.base import JobState, Scheduler

ACTIVE = ("queued", "running")
_LAST_BYTES = 600


def job_states(folders: Sequence[RunFolder]) -> dict[RunFolder, JobState]:
    """With one question to each scheduler. A run whose folder cannot be read is left out."""
    jobs: dict[Scheduler, dict[RunFolder, JobRecord | None]] = defaultdict(dict)
    for folder in folders:
        with suppress(*DAMAGE):
            record = read_record(folder)
            jobs[scheduler_of(record)][folder] = record
    return {folder: state for scheduler, own in jobs.items() for folder, state in scheduler.states(own).items()}


def standing_given(folder: RunFolder, job: JobState | None) -> dict[str, Any]:
    """The run's summary, with `state`, which is its status made true, and `alive`.

    `job` must have been asked for first, because a job writes its last summary and then ends.
    """
    record = read_record(folder)
    summary = folder.summary()
    alive, waiting_for = job or JobState(False)
    state, message = summary["status"], summary.get("message")
    if alive and waiting_for and state in ("running", "stopped"):
        state, message = "queued", f"waiting for {waiting_for}"
    elif state == "running" and not alive:
        state = "failed"
        message = _last_failure(folder) or "its processes are gone; see `widthwise logs`, and resume it"
    facts = {"state": state, "message": message, "alive": alive, "slurm_id": record and record.slurm_id}
    return {**summary, "dir": str(folder.path), **facts}


def _last_failure(folder: RunFolder) -> str | None:
    """What the job's log ends by reporting. A job whose Python could not start has no other way to say so."""
    failure = failure_in_log(folder.path / LOG, max(0, log_size(folder) - _LAST_BYTES))
    return failure.message if failure else None


def standing_now(folder: RunFolder) -> dict[str, Any]:
    """As `standing_given`, for one run."""
    return standing_given(folder, job_states([folder]).get(folder))
