"""What starts a job and knows whether it lives. base.py is the interface, and this is the table of schedulers."""

from ....trainer.config import LaunchConfig
from ..record import JobRecord
from .base import Scheduler
from .local import Local
from .outside import Outside
from .slurm.scheduler import Slurm
from .ssh.scheduler import Ssh

# By the value of launch.engine.
SCHEDULERS: dict[str, Scheduler] = {"local": Local(), "slurm": Slurm(), "ssh": Ssh()}
_OUTSIDE = Outside()  # no config asks for it


def scheduler_for(launch: LaunchConfig) -> Scheduler:
    """The one that a config asks for."""
    return SCHEDULERS[launch.engine]


def scheduler_of(record: JobRecord | None) -> Scheduler:
    """The one that started a job. The run's config may have been changed since."""
    owners = (scheduler for scheduler in (*SCHEDULERS.values(), _OUTSIDE) if record and scheduler.has_started(record))
    return next(owners, SCHEDULERS["local"])
