"""`widthwise stop` and `logs`. Stopping is a file that the job looks for, so no process is ever signalled."""

import codecs
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any, TextIO

from ...trainer.errors import UserError
from ...trainer.run.folder import RunFolder
from ...trainer.run.recorder import Recorder
from ..terminal.output import printable, say, show
from ..views.console import Console
from .record import LOG, read_record
from .schedulers import scheduler_of
from .signals import stop_on_signal
from .state import ACTIVE, standing_now

_TICK_SECONDS = 0.25


def require_idle(folder: RunFolder) -> None:
    run = standing_now(folder)
    if not run["alive"]:
        return
    if run["state"] in ACTIVE:
        raise UserError(f"another job is {run['state']} in {folder.path}; stop it first")
    if run["slurm_id"] and run["state"] == "stopped" and not folder.halt_request.exists():
        raise UserError(f"Slurm job {run['slurm_id']} is ending or being requeued; see `widthwise runs` shortly")
    record = read_record(folder)
    if record and record.engine:
        raise UserError(f"the job in {folder.path} is ending or starting again; see `widthwise runs` shortly")


def wait_for_end(folder: RunFolder, meanwhile: Callable[[], object] = lambda: None) -> dict[str, Any]:
    """Calls `meanwhile` several times a second until the job has ended. Returns the run's standing."""
    run = standing_now(folder)
    while run["alive"]:
        for _ in range(round(scheduler_of(read_record(folder)).poll_seconds / _TICK_SECONDS)):
            meanwhile()
            time.sleep(_TICK_SECONDS)
        run = standing_now(folder)
    meanwhile()
    return run


def ask_to_stop(folder: RunFolder) -> None:
    if not folder.halt_request.exists():
        folder.halt_request.touch()
        folder.stop_request.touch()
    record = read_record(folder)
    if not record or standing_now(folder)["state"] != "queued":
        return
    scheduler_of(record).cancel(record)
    run = standing_now(folder)
    if not run["alive"] and run["status"] == "running":  # it never started, so it cannot say so itself
        Recorder(folder).event("stopped", run["step"], "stopped in the queue")
        folder.update_summary(status="stopped")


def stop(folder: RunFolder, wait: bool = True) -> dict[str, Any]:
    """Have the run's job save and stop. Returns the run's standing."""
    run = standing_now(folder)
    if not run["alive"]:
        say(f"Nothing is running in {folder.path}.")
        return run
    ask_to_stop(folder)
    if not wait:
        return standing_now(folder)
    say("Waiting for the job to save and stop. Ctrl-C ends only the waiting.")
    return wait_for_end(folder)


class Tail:
    """Shows what has been added to a log file since it last looked."""

    def __init__(self, path: Path, out: TextIO | None, start: int = 0) -> None:
        self._path = path
        self._out = out
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.bytes_shown = start

    def refresh(self) -> None:
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            file.seek(self.bytes_shown)
            while block := file.read(2**20):
                self.bytes_shown += len(block)
                show(printable(self._decoder.decode(block).replace("\r", "\n")), end="", out=self._out)


def logs(folder: RunFolder, follow: bool = True, ranks: bool = False, out: TextIO | None = None) -> dict[str, Any]:
    """Show the job's output, or with `ranks` that of its ranks. Returns the run's standing."""
    out = out or sys.stdout
    record = read_record(folder)
    view: Tail | Console
    if ranks:
        view = Tail(folder.logs / "ranks.log", out)
    elif record and record.logged:
        view = Tail(folder.path / LOG, out)
    else:  # a job in a terminal keeps no log, so its events and progress are shown again from the run folder
        view = Console(folder, folder.config().train.steps, replay=True)
    with redirect_stderr(out):
        view.refresh()
        run = wait_for_end(folder, view.refresh) if follow else standing_now(folder)
        if isinstance(view, Console):
            view.close()
    if ranks and isinstance(view, Tail) and not view.bytes_shown:
        say("The ranks have printed nothing.")
    return run


def watch(folder: RunFolder, log_start: int) -> dict[str, Any]:
    """Show a job's log from that byte on, as if the job were this process: Ctrl-C stops it. Returns its summary."""
    tail = Tail(folder.path / LOG, sys.stderr, log_start)
    with stop_on_signal() as signalled:

        def meanwhile() -> None:
            tail.refresh()
            if signalled() and not folder.halt_request.exists():
                ask_to_stop(folder)

        run = wait_for_end(folder, meanwhile)
    return folder.summary() | {"status": run["state"], "message": run["message"]}
