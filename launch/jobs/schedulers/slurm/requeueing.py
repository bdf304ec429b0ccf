"""A Slurm job puts itself back in the queue: at its time limit, when preempted, and when it has lost a node."""

import itertools
import os
import time

from .....trainer import files
from .....trainer.errors import UserError
from .....trainer.run.folder import RunFolder
from .....trainer.run.recorder import Recorder
from ....stored.checkpoints import newest_step
from ....terminal.output import say
from ... import notify
from ...record import JobRecord, read_record, write_record
from . import slurm_queue
from .commands import SilentError

_TRYING_SECONDS, _LONGEST_PAUSE = 1800, 30
_QUIET_TRIES = 4  # after which someone is told, since the time limit may end the job at any moment
_MOST_SUDDEN_ENDS = 3  # by default, Slurm holds a job whose first node it has lost five times


def _life() -> str:
    """This job, and how often it has been requeued."""
    return f"{os.environ['SLURM_JOB_ID']} {os.environ.get('SLURM_RESTART_COUNT', 0)}"


def _ended_lives(folder: RunFolder) -> list[str]:
    """The lives of this job that ended in an orderly way."""
    try:
        lives = (folder.path / ".ended").read_text().splitlines()
    except OSError:
        return []
    return [life for life in lives if life.partition(" ")[0] == os.environ["SLURM_JOB_ID"]]


def note_end(folder: RunFolder) -> None:
    """By node 0. A run's status may be that of an earlier life of the job, so the other nodes look for this."""
    files.write_text(folder.path / ".ended", "\n".join([*_ended_lives(folder), _life()]))


def has_ended(folder: RunFolder) -> bool:
    return _life() in _ended_lives(folder)


def renewed_before_a_hold(folder: RunFolder) -> bool:
    """Give the run to a new job, if Slurm has had to requeue this one so often that it may soon hold it instead."""
    sudden_ends = int(os.environ.get("SLURM_RESTART_COUNT", 0)) - len(_ended_lives(folder))
    if sudden_ends < _MOST_SUDDEN_ENDS or folder.halt_request.exists():
        return False
    job = os.environ["SLURM_JOB_ID"]
    step = newest_step(folder)
    why = f"job {job} has been cut off {sudden_ends} times, and Slurm may soon hold it"
    try:
        new_job = slurm_queue.renew(job, folder, folder.config().launch.exclude)
    except UserError as error:
        message = f"{why}. No new job could take its place ({error}). If it is held, type `scontrol release {job}`."
        Recorder(folder).event("requeue_failed", step, message, alert=True)
        say(message)
        notify.send(folder, "may be held by Slurm", message).wait()
        return False

    record = read_record(folder)
    cluster = record.slurm_cluster if record else None
    name = os.environ["SLURM_JOB_NAME"]
    write_record(folder, JobRecord(logged=True, slurm_id=new_job, slurm_name=name, slurm_cluster=cluster))
    message = f"goes on as job {new_job}, since {why}"
    Recorder(folder).event("requeue", step, message)
    say(f"step {step}: {message}")
    return True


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
