"""job.json: who is running this run, and how to tell whether they still are."""

import os
import socket
import time
from contextlib import suppress
from dataclasses import asdict, dataclass

import psutil

from ...trainer import files, locks
from ...trainer.run.folder import RunFolder

VERSION = 1
LOG = "logs/job.log"  # in the run folder: the output of a job that has no terminal
BEAT_SECONDS = 10
HANDOVER_SECONDS = 120  # for the submitting command, or the job's last life, to let go of the folder
_SILENT_SECONDS = 120  # after which a job on another machine counts as gone


@dataclass(frozen=True)
class JobRecord:
    host: str | None = None  # none, until Slurm has started it
    pid: int | None = None
    born: float | None = None  # seconds after the machine's boot; an id alone may pass to another process
    waiting: str | None = None  # for what
    logged: bool = False  # its output goes to logs/job.log
    slurm_id: str | None = None
    slurm_name: str | None = None
    slurm_cluster: str | None = None  # if it was sent to another than the usual one
    engine: str | None = None  # "ssh" or "outside", for a process that is more than a local job

    @classmethod
    def of_process(cls, pid: int, logged: bool) -> "JobRecord":
        return cls(socket.gethostname(), pid, _born(psutil.Process(pid)), None, logged)


def _born(process: psutil.Process) -> float:
    return round(process.create_time() - psutil.boot_time(), 2)


def write_record(folder: RunFolder, record: JobRecord) -> None:
    files.write_json(folder.path / "job.json", VERSION, asdict(record))


def read_record(folder: RunFolder) -> JobRecord | None:
    path = folder.path / "job.json"
    return JobRecord(**files.read_json(path, VERSION)) if path.exists() else None


def log_size(folder: RunFolder) -> int:
    """The bytes in the job's log so far, and so the place at which its next line will begin."""
    log = folder.path / LOG
    return log.stat().st_size if log.exists() else 0


def beat(folder: RunFolder) -> None:
    """Give the sign of life that other machines look for."""
    with suppress(OSError):
        os.utime(folder.path / "job.json")


class Heartbeat:
    """Calls `beat` when that is due. A job pulses it in every wait."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._last_beat = time.monotonic()

    def pulse(self) -> None:
        if time.monotonic() - self._last_beat > BEAT_SECONDS:
            self._last_beat = time.monotonic()
            beat(self._folder)


def mark_running(folder: RunFolder) -> None:
    """Make the summary say that a job has taken the run on."""
    config = folder.config()
    folder.logs.mkdir(exist_ok=True)
    facts = {"dir": str(folder.path), "steps": config.train.steps, "parameters": config.model.parameters}
    folder.update_summary(status="running", message=None, health=None, verdict=None, **facts)


def process_lives(folder: RunFolder, record: JobRecord | None) -> bool:
    """Whether the recorded process still runs this folder's job, on this machine or on another."""
    if record is None:
        return _lock_is_held(folder)
    if record.host != socket.gethostname():
        return time.time() - (folder.path / "job.json").stat().st_mtime < _SILENT_SECONDS
    try:
        process = psutil.Process(record.pid)
        same = process.status() != psutil.STATUS_ZOMBIE and abs(_born(process) - (record.born or 0)) < 1.5
    except psutil.Error:
        return False
    # A study's process outlives each of its trials. A detached one takes the lock only once it has started.
    return same and (record.logged or _lock_is_held(folder))


def is_suspended(record: JobRecord | None) -> bool:
    """Whether the job or one of its ranks has been stopped by a signal. Only its own machine can tell."""
    if record and record.host == socket.gethostname():
        with suppress(psutil.Error):
            job = psutil.Process(record.pid)
            return any(one.status() == psutil.STATUS_STOPPED for one in (job, *job.children(recursive=True)))
    return False


def _lock_is_held(folder: RunFolder) -> bool:
    return locks.is_held(folder.path / ".job.lock")
