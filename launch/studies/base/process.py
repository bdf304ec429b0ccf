"""A study's process: its status in study.json, what it needs to be resumed, and detaching it."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec

from ....trainer import files
from ....trainer.config import Config
from ....trainer.run.folder import RunFolder
from ...jobs import notify
from ...jobs.record import BEAT_SECONDS, JobRecord, beat, read_record, write_record
from ...jobs.schedulers.slurm import LOG
from ...jobs.supervisor import stop_on_signal
from ...stored.find import STUDY_VERSION

Arguments = ParamSpec("Arguments")
_writing = threading.Lock()


def update(path: Path, **changes: Any) -> None:
    with _writing:
        listing = path / "study.json"
        files.write_json(listing, STUDY_VERSION, files.read_json(listing, STUDY_VERSION) | changes)


def request_of(config: Config, settings: Any) -> dict[str, Any]:
    """What `resume` starts the study with, from any folder and whatever has become of the user's config files."""
    named = config.run.dir and str(Path(config.run.dir).expanduser().absolute())
    run = replace(config.run, root=str(Path(config.run.root).expanduser().absolute()), dir=named)
    attached = replace(config, run=run, launch=replace(config.launch, detach=False))
    return {"config": asdict(attached), "settings": asdict(settings)}


class _DetachedError(Exception):
    """Leaves the study's code, which another process now runs."""

    def __init__(self, path: Path) -> None:
        self.path = path


def detachable(study: Callable[Arguments, dict[str, Any]]) -> Callable[Arguments, dict[str, Any]]:
    @wraps(study)
    def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> dict[str, Any]:
        try:
            return study(*arguments, **options)
        except _DetachedError as detached:
            return {"dir": str(detached.path), "status": "running"}

    return run


def detach(path: Path) -> None:
    (path / LOG).parent.mkdir(exist_ok=True)
    RunFolder(path).halt_request.unlink(missing_ok=True)
    command = [sys.executable, "-P", "-m", "widthwise.launch.cli", "resume", str(path)]
    with (path / LOG).open("ab") as out:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=out, start_new_session=True)
    write_record(RunFolder(path), JobRecord.of_process(child.pid, logged=True))
    update(path, status="running", message=None)
    raise _DetachedError(path)


@contextmanager
def running(path: Path) -> Iterator[Callable[[], bool]]:
    """Yields whether it has been asked to stop. The caller holds the folder's lock."""
    folder, beaten = RunFolder(path), time.monotonic()
    detached = bool((record := read_record(folder)) and record.logged and record.pid == os.getpid())
    if not detached:  # or else a stop may have come since it was spawned
        folder.halt_request.unlink(missing_ok=True)
    write_record(folder, JobRecord.of_process(os.getpid(), logged=detached))
    update(path, status="running", message=None, planned=[], expected=0)
    with stop_on_signal() as signalled:

        def stopping() -> bool:
            """Asked in every wait, so it also gives the sign of life that other machines look for."""
            nonlocal beaten
            if time.monotonic() - beaten > BEAT_SECONDS:
                beaten = time.monotonic()
                beat(folder)
            return signalled() or folder.halt_request.exists()

        try:
            yield stopping
        except BaseException as error:
            update(path, status="stopped" if stopping() else "failed", message=str(error))
            if not stopping():
                notify.send(folder, "has failed", str(error)).wait()
            raise
    update(path, status="finished")
    notify.send(folder, "has finished", "`widthwise dashboard` shows its result.").wait()
