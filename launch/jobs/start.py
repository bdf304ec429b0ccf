"""Starting the job of a run whose folder is ready."""

from typing import Any

from ...trainer.run.folder import RunFolder
from ..terminal.output import printable, say
from . import provenance
from .banner import warnings_from_afar
from .check_job import job_for
from .control import watch
from .schedulers import scheduler_for
from .signals import stop_on_signal


def announce(folder: RunFolder) -> None:
    """Note that a new command is in charge of the run, and withdraw the requests made of its last job."""
    folder.halt_request.unlink(missing_ok=True)
    folder.requeue_request.unlink(missing_ok=True)
    folder.logs.mkdir(exist_ok=True)
    provenance.note_command(folder)


def run_job(folder: RunFolder) -> dict[str, Any]:
    """Returns the run's summary: at its end if the job is this process, and else as the job begins."""
    launch = folder.config().launch
    scheduler = scheduler_for(launch)
    announce(folder)
    if scheduler.attaches(launch):
        with stop_on_signal() as stopping:
            return job_for(folder)(folder, stopping).run()
    record = scheduler.submit(folder)
    return folder.summary() | {"slurm_id": record.slurm_id}


def attended(folder: RunFolder, summary: dict[str, Any], log_start: int = 0) -> dict[str, Any]:
    """What a command does once `run_job` has returned `summary`, and it has let go of the folder's lock.

    It follows the job, from that byte of its log, or else gives the warnings that only the log would have.
    """
    if summary["status"] != "running":
        return summary
    config = folder.config()
    if scheduler_for(config.launch).is_followed(config.launch):
        return watch(folder, log_start)
    for warning in warnings_from_afar(config, folder):
        say(printable(f"warning: {warning}"))
    return summary
