"""`widthwise stop` and `logs`. Stopping is a file that the job looks for, so no process is ever signalled."""

import codecs
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stderr
from typing import Any, TextIO

from ...trainer.errors import UserError
from ...trainer.run.folder import RunFolder
from ...trainer.run.recorder import Recorder
from ..terminal.output import printable, say, show
from ..views.console import Console
from .overview import ACTIVE, standing_now
from .record import read_record
from .schedulers import slurm

_SLURM_SECONDS = 5  # between two questions to its controller


def require_idle(folder: RunFolder) -> None:
    found = standing_now(folder)
    if found["alive"] and found["state"] in ACTIVE:
        raise UserError(f"another job is {found['state']} in {folder.path}; stop it first")
    if found["alive"] and found["slurm_id"] and found["state"] == "stopped" and not folder.halt_request.exists():
        raise UserError(f"Slurm job {found['slurm_id']} is ending or being requeued; see `widthwise runs` shortly")


def wait_for_end(folder: RunFolder, meanwhile: Callable[[], object] = lambda: None) -> dict[str, Any]:
    while (found := standing_now(folder))["alive"]:
        for _ in range(4 * _SLURM_SECONDS if found["slurm_id"] else 1):
            meanwhile()
            time.sleep(0.25)
    meanwhile()
    return found


def ask_to_stop(folder: RunFolder) -> None:
    if not folder.halt_request.exists():
        folder.halt_request.touch()
        folder.stop_request.touch()
    if (record := read_record(folder)) and record.slurm_id and standing_now(folder)["state"] == "queued":
        slurm.cancel_if_waiting(record)
        if not (found := standing_now(folder))["alive"] and found["status"] == "running":
            Recorder(folder).event("stopped", found["step"], "stopped in the queue")
            folder.update_summary(status="stopped")


def stop(folder: RunFolder, wait: bool = True) -> dict[str, Any]:
    if not (found := standing_now(folder))["alive"]:
        say(f"Nothing is running in {folder.path}.")
        return found
    ask_to_stop(folder)
    if not wait:
        return standing_now(folder)
    say("Waiting for the job to save and stop. Ctrl-C ends only the waiting.")
    return wait_for_end(folder)


def logs(folder: RunFolder, follow: bool = True, ranks: bool = False, out: TextIO | None = None) -> dict[str, Any]:
    """A job in a terminal keeps no log of its own, so its events and progress are shown from the run folder."""
    record, path = read_record(folder), folder.logs / "ranks.log" if ranks else folder.path / slurm.LOG
    out = out or sys.stdout
    decoder, offset = codecs.getincrementaldecoder("utf-8")("replace"), 0

    def show_new_text() -> None:
        nonlocal offset
        if path.exists():
            with path.open("rb") as file:
                file.seek(offset)
                while block := file.read(2**20):
                    offset += len(block)
                    show(printable(decoder.decode(block).replace("\r", "\n")), end="", out=out)

    console = None if ranks or (record and record.logged) else Console(folder, folder.config().train.steps, replay=True)
    refresh = console.refresh if console else show_new_text
    with redirect_stderr(out):
        refresh()
        found = wait_for_end(folder, refresh) if follow else standing_now(folder)
        if console:
            console.close()
    if ranks and not offset:
        say("The ranks have printed nothing.")
    return found
