"""A study's process: its status in study.json, and detaching it from the terminal."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import NoReturn, ParamSpec

from ...jobs import notify
from ...jobs.record import LOG, Heartbeat, JobRecord, read_record, write_record
from ...jobs.signals import stop_on_signal
from ...processes import CLI, python_module, start_detached
from ...stored.study_folder import StudyFolder
from ..kinds import Result

Arguments = ParamSpec("Arguments")


class _DetachedError(Exception):
    """Leaves the study's code, which another process now runs."""

    def __init__(self, path: Path) -> None:
        self.path = path


def detachable(run_study: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a function that opens a study. If the study is detached there, the function returns that it is running."""

    @wraps(run_study)
    def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        try:
            return run_study(*arguments, **options)
        except _DetachedError as detached:
            return {"dir": str(detached.path), "status": "running"}

    return run


def detach(study: StudyFolder) -> NoReturn:
    """Hand the study to a new process, which resumes it from its stored request."""
    study.job.halt_request.unlink(missing_ok=True)
    pid = start_detached(python_module(CLI, "resume", str(study.path)), study.path / LOG)
    write_record(study.job, JobRecord.of_process(pid, logged=True))
    study.update(status="running", message=None)
    raise _DetachedError(study.path)


def take_charge(study: StudyFolder) -> None:
    """Record this process as the study's. The caller holds the folder's lock."""
    record = read_record(study.job)
    was_detached = record is not None and record.logged and record.pid == os.getpid()
    if not was_detached:  # or else a stop may have come since it was spawned
        study.job.halt_request.unlink(missing_ok=True)
    write_record(study.job, JobRecord.of_process(os.getpid(), logged=was_detached))


@contextmanager
def running(study: StudyFolder) -> Iterator[Callable[[], bool]]:
    """Keeps the study's status true, and yields whether it has been asked to stop. The caller holds the lock."""
    take_charge(study)
    study.update(status="running", message=None, planned=[], expected=0, stage=None, answers=[])
    heartbeat = Heartbeat(study.job)
    with stop_on_signal() as signalled:

        def stopping() -> bool:
            heartbeat.pulse()  # every wait asks this
            return signalled() or study.job.halt_request.exists()

        try:
            yield stopping
        except BaseException as error:
            if stopping():
                study.update(status="stopped", message=str(error))
            else:
                study.update(status="failed", message=str(error))
                notify.send(study.job, "has failed", str(error)).wait()
            raise
    study.update(status="finished")
    notify.send(study.job, "has finished", "`widthwise dashboard` shows its result.").wait()
