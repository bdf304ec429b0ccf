"""The process of a job that has no terminal: `python -m widthwise.launch.jobs.entry RUN [--slurm | --node N]`."""

import argparse
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ...trainer.errors import RunError, UserError
from ...trainer.tracking.folder import RunFolder
from ...trainer.tracking.recorder import Recorder
from ..terminal.console import describe
from ..terminal.output import say
from . import nodes, slurm
from .job import Job, stop_on_signal
from .record import JobRecord

_HANDOVER_SECONDS = 120  # for the submitting command, or the job's last life, to let go of the folder


def _under_slurm(folder: RunFolder, stopping: Callable[[], bool], record: JobRecord) -> dict:
    from .placement import on_this_machine

    if folder.summary()["status"] in ("finished", "diverged"):  # Slurm requeued it in its last moments
        return folder.summary()
    folder.write_config(on_this_machine(folder.config()))
    job = os.environ["SLURM_JOB_ID"]
    record = replace(record, slurm_id=job, slurm_name=os.environ["SLURM_JOB_NAME"])
    summary = Job(folder, stopping, record=record).run()
    signalled = folder.requeue_request.exists()
    folder.requeue_request.unlink(missing_ok=True)
    unasked = summary["status"] == "stopped" and summary["step"] != folder.config().train.stop_after
    if unasked and not folder.halt_request.exists() and (why := slurm.why_requeue(job, signalled)):
        Recorder(folder).event("requeue", summary["step"], f"saved and requeued, {why}")
        say(f"step {summary['step']}: saved and requeued, {why}")
        slurm.requeue(job)
    return summary


def _lead(folder: RunFolder, stopping: Callable[[], bool], on_slurm: bool) -> dict:
    record = JobRecord.of_process(os.getpid(), logged=True)
    with folder.locked(wait=_HANDOVER_SECONDS):
        try:
            return _under_slurm(folder, stopping, record) if on_slurm else Job(folder, stopping, record=record).run()
        except (UserError, OSError) as error:
            folder.update_summary(status="failed", message=str(error))
            raise


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("run", type=Path)
    parser.add_argument("--slurm", action="store_true")
    parser.add_argument("--node", type=int, default=0)
    parser.add_argument("--timeout", type=float)
    args = parser.parse_args()
    folder, node = RunFolder(args.run), int(os.environ["SLURM_NODEID"]) if args.slurm else args.node
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with stop_on_signal(folder) as stopping:
            if node:
                # Under Slurm, node 0 may end before it ever listens.
                def give_up() -> bool:
                    return stopping() or (
                        args.slurm and folder.summary()["status"] in ("failed", "finished", "diverged")
                    )

                nodes.follow(folder, node, args.timeout or folder.config().launch.timeout, give_up)
                return 0
            summary = _lead(folder, stopping, args.slurm)
    except (UserError, RunError, OSError) as error:
        say(f"error: {error}")
        return 1
    say(describe(summary))
    return int(summary["status"] not in ("finished", "stopped"))


if __name__ == "__main__":
    sys.exit(main())
