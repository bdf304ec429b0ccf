"""A job's process that has no terminal: `python -m widthwise.launch.jobs.entry RUN [--slurm | --ssh] [--node N]`."""

import argparse
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...trainer.cost.hardware import host_name
from ...trainer.errors import RunError, UserError
from ...trainer.run.folder import RunFolder
from ..stored.checkpoints import newest_step
from ..terminal.output import say
from ..views.console import describe_summary
from . import notify, provenance, release
from .check_job import FILE, job_for
from .nodes.follower import follow, require_shared
from .record import HANDOVER_SECONDS, LOG, JobRecord
from .schedulers import SCHEDULERS
from .schedulers.base import Scheduler
from .signals import stop_on_signal


def _fail(folder: RunFolder, message: str) -> None:
    sending = notify.send(folder, "has failed", message)
    try:
        folder.update_summary(status="failed", message=message)
    finally:
        sending.wait()


def _train_and_requeue(folder: RunFolder, scheduler: Scheduler, stopping: Callable[[], bool]) -> dict[str, Any]:
    if not scheduler.runs_here and folder.summary()["status"] in ("finished", "diverged"):
        return folder.summary()  # it was requeued in its last moments
    if scheduler.hands_over(folder):
        return folder.summary() | {"status": "stopped"}
    record = scheduler.begin_job(folder, JobRecord.of_process(os.getpid(), logged=True))
    job = job_for(folder)(folder, stopping, record=record)
    summary = job.run()

    signalled = folder.requeue_request.exists()
    folder.requeue_request.unlink(missing_ok=True)
    was_asked_to_stop = summary["step"] == folder.config().train.stop_after or folder.halt_request.exists()
    if summary["status"] == "stopped" and not was_asked_to_stop:
        scheduler.requeue(folder, summary["step"], signalled, job.lost_node)
    return summary


def _lead(folder: RunFolder, scheduler: Scheduler, stopping: Callable[[], bool]) -> dict[str, Any]:
    """Be node 0. Returns the run's summary."""
    with folder.locked(wait=HANDOVER_SECONDS):
        try:
            return _train_and_requeue(folder, scheduler, stopping)
        except (UserError, OSError) as error:
            _fail(folder, str(error))
            raise
        finally:
            scheduler.note_end(folder)


def _after_a_crash(folder: RunFolder, scheduler: Scheduler) -> None:
    """In the batch script, once every node has ended. Node 0 may have been killed, as for lack of memory."""
    if scheduler.has_ended(folder) or folder.halt_request.exists():
        return
    with folder.locked(wait=HANDOVER_SECONDS):
        if folder.summary()["status"] not in ("running", "stopped"):
            return
        step = newest_step(folder)
        cause = "the job's first process was killed"
        if scheduler.may_requeue_after_fault(folder, step):
            scheduler.requeue(folder, step, signalled=False, fault=cause)
        else:
            _fail(folder, f"{cause}, again and again; see {folder.path / LOG}")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("run", type=Path)
    for engine in SCHEDULERS:
        parser.add_argument(f"--{engine}", dest="engine", action="store_const", const=engine, default="local")
    parser.add_argument("--node", type=int, default=0, help="which node this is, if no scheduler says")
    parser.add_argument("--timeout", type=float, help="seconds to wait for node 0; default: launch.timeout")
    parser.add_argument("--after", action="store_true", help="clean up after a job that ended with an error")
    return parser.parse_args()


def main() -> int:
    args = _arguments()
    folder = RunFolder(args.run)
    scheduler = SCHEDULERS[args.engine]
    node = scheduler.node_rank() or args.node
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    if warning := release.mismatch(host_name(), release.release(), provenance.release_of_command(folder)):
        say(f"warning: {warning}")  # before the config is read, which may fail for that reason
    try:
        with stop_on_signal(folder) as stopping:
            if not scheduler.runs_here:
                require_shared(folder, node)
            if args.after:
                _after_a_crash(folder, scheduler)
                return 0
            if node:
                timeout = args.timeout or folder.config().launch.timeout
                follow(folder, node, timeout, stopping, lambda: scheduler.has_ended(folder))
                return 0
            summary = _lead(folder, scheduler, stopping)
    except (UserError, RunError, OSError) as error:
        say(f"error: {error}")
        return 1
    if not ((folder.path / FILE).exists() or scheduler.is_followed(folder.config().launch)):
        say(describe_summary(summary))
    return 0 if summary["status"] in ("finished", "stopped") else 1


if __name__ == "__main__":
    sys.exit(main())
