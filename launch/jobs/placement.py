"""A config's last checks before it becomes a job, wherever that is to run."""

from pathlib import Path

from ...trainer.config import Config
from ..config import feasible
from ..terminal.output import say
from ..views.wandb.client import require_good_names
from . import notify
from .provenance import require_no_secret
from .schedulers import scheduler_for


def placed(config: Config) -> Config:
    """The config of a job, with all settled that its scheduler can settle from here."""
    require_no_secret(config)
    require_good_names(config.wandb)
    notify.require_usable()
    return scheduler_for(config.launch).place(config)


def dry_run(config: Config, folder: Path) -> dict[str, str]:
    """The result of launch.dry_run for a run in that folder: the script that would be submitted."""
    config = placed(config)
    for warning in (*feasible.data_warnings(config), *feasible.gpu_warnings(config)):
        say(f"warning: {warning}")
    return {"script": scheduler_for(config.launch).script(config, folder)}
