"""A Slurm job puts itself back in the queue: at its time limit, when preempted, and when it has lost a node."""

import itertools
import os
import time

from .....trainer.errors import UserError
from .....trainer.run.folder import RunFolder
from .....trainer.run.recorder import Recorder
from ....terminal.output import say
from ... import notify
from . import slurm_queue
from .commands import SilentError

_TRYING_SECONDS, _LONGEST_PAUSE = 1800, 30
_QUIET_TRIES = 4  # after which someone is told, since the time limit may end the job at any moment


def _life() -> str:
    """This job, and how often it has been requeued."""
    return f"{os.environ['SLURM_JOB_ID']} {os.environ.get('SLURM_RESTART_COUNT', 0)}"


def note_end(folder: RunFolder) -> None:
    """By node 0. A run's status may be that of an earlier life of the job, so the other nodes look for this."""
    (folder.path / ".ended").write_text(_life())


def has_ended(folder: RunFolder) -> bool:
    try:
        return (folder.path / ".ended").read_text() == _life()
    except OSError:
        return False


def may_try_again(folder: RunFolder, step: int) -> bool:
    """Whether this job has tries left after a fault. They begin anew with each checkpoint; `step` is the newest."""
    events = folder.events.rows()
    faults = [one for one in events if one["kind"] == "requeue" and one.get("job") == os.environ["SLURM_JOB_ID"]]
    return sum(one["step"] == step for one in faults) < folder.config().launch.max_restarts


def _tell_not_requeued(folder: RunFolder, step: int, error: UserError) -> None:
    message = f"saved at step {step:,}, but not requeued ({error}). If it does not come back, resume it."
    Recorder(folder).event("requeue_failed", step, message, alert=True)
    folder.update_summary(message=message)
    say(message)
    notify.send(folder, "is not requeued", message).wait()


def requeue_patiently(folder: RunFolder, step: int, signalled: bool, fault: str | None = None) -> None:
    """Requeue this job, unless it was cancelled or Slurm has requeued it already. A silent controller is outwaited."""
    job = os.environ["SLURM_JOB_ID"]
    began = time.monotonic()
    is_noted = False
    for tries in itertools.count(1):
        try:
            why = slurm_queue.why_requeue(job, signalled or bool(fault))
            if not why:
                return
            if not is_noted:  # first, since the requeue ends this process
                _note_requeue(folder, step, why, fault)
                is_noted = True
            if fault and (excluded := folder.config().launch.exclude):
                slurm_queue.requeue_without(job, excluded)
            else:
                slurm_queue.requeue(job)
            return
        except UserError as error:
            is_last = not isinstance(error, SilentError) or time.monotonic() - began > _TRYING_SECONDS
            if tries == _QUIET_TRIES or (is_last and tries < _QUIET_TRIES):
                _tell_not_requeued(folder, step, error)
            if is_last or folder.halt_request.exists():
                return
            time.sleep(min(_LONGEST_PAUSE, 2 ** (tries - 1)))


def _note_requeue(folder: RunFolder, step: int, why: str, fault: str | None) -> None:
    if fault:  # `may_try_again` counts these by their job
        message = f"requeued, since {fault}"
        Recorder(folder).event("requeue", step, message, job=os.environ["SLURM_JOB_ID"], alert=True)
    else:
        message = f"saved and requeued, {why}"
        Recorder(folder).event("requeue", step, message)
    say(f"step {step}: {message}")
