"""The process of a job that has no terminal: `python -m widthwise.launch.jobs.entry RUN [--slurm | --node N]`."""

import argparse
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ...trainer.errors import RunError, UserError
from ...trainer.run.folder import RunFolder
from ..stored.find import full_checkpoints
from ..terminal.output import say
from ..views.console import describe
from . import notify
from .nodes import group
from .record import JobRecord, read_record
from .schedulers import requeue, slurm
from .supervisor import Job, stop_on_signal

_HANDOVER_SECONDS = 120  # for the submitting command, or the job's last life, to let go of the folder


def _under_slurm(folder: RunFolder, stopping: Callable[[], bool], record: JobRecord) -> dict:
    from .placement import on_this_machine

    if folder.summary()["status"] in ("finished", "diverged"):  # Slurm requeued it in its last moments
        return folder.summary()
    folder.write_config(on_this_machine(folder.config()))
    cluster = (read_record(folder) or record).slurm_cluster
    job = Job(
        folder,
        stopping,
        record=replace(
            record, slurm_id=os.environ["SLURM_JOB_ID"], slurm_name=os.environ["SLURM_JOB_NAME"], slurm_cluster=cluster
        ),
    )
    summary = job.run()
    signalled = folder.requeue_request.exists()
    folder.requeue_request.unlink(missing_ok=True)
    unasked = summary["status"] == "stopped" and summary["step"] != folder.config().train.stop_after
    if unasked and not folder.halt_request.exists():
        requeue.requeue(folder, summary["step"], signalled, job.lost_node)
    return summary


def _after_a_crash(folder: RunFolder) -> None:
    """In the batch script, once every node has ended. Node 0 may have been killed, as for lack of memory."""
    if requeue.has_ended(folder) or folder.halt_request.exists():
        return
    with folder.locked(wait=_HANDOVER_SECONDS):
        if folder.summary()["status"] not in ("running", "stopped"):
            return
        step, cause = max(full_checkpoints(folder), default=0), "the job's first process was killed"
        if requeue.may_try_again(folder, step):
            requeue.requeue(folder, step, False, cause)
        else:
            _fail(folder, f"{cause}, again and again; see {folder.path / slurm.LOG}")


def _fail(folder: RunFolder, message: str) -> None:
    sending = notify.send(folder, "has failed", message)
    try:
        folder.update_summary(status="failed", message=message)
    finally:
        sending.wait()


def _lead(folder: RunFolder, stopping: Callable[[], bool], on_slurm: bool) -> dict:
    record = JobRecord.of_process(os.getpid(), logged=True)
    with folder.locked(wait=_HANDOVER_SECONDS):
        try:
            return _under_slurm(folder, stopping, record) if on_slurm else Job(folder, stopping, record=record).run()
        except (UserError, OSError) as error:
            _fail(folder, str(error))
            raise
        finally:
            if on_slurm:
                requeue.note_end(folder)


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("run", type=Path)
    parser.add_argument("--slurm", action="store_true")
    parser.add_argument("--node", type=int, default=0)
    parser.add_argument("--timeout", type=float)
    parser.add_argument("--after", action="store_true")
    args = parser.parse_args()
    folder, node = RunFolder(args.run), int(os.environ.get("SLURM_NODEID", 0)) if args.slurm else args.node
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with stop_on_signal(folder) as stopping:
            if args.after:
                _after_a_crash(folder)
                return 0
            if node:
                # Under Slurm, node 0 may end before it ever listens.
                def give_up() -> bool:
                    return stopping() or (args.slurm and requeue.has_ended(folder))

                group.follow(folder, node, args.timeout or folder.config().launch.timeout, give_up)
                return 0
            summary = _lead(folder, stopping, args.slurm)
    except (UserError, RunError, OSError) as error:
        say(f"error: {error}")
        return 1
    say(describe(summary))
    return int(summary["status"] not in ("finished", "stopped"))


if __name__ == "__main__":
    sys.exit(main())
