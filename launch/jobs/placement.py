"""Settles a config for the machine or the cluster that is to run it."""

from dataclasses import replace

from ...trainer.config import Config, LaunchConfig
from ...trainer.cost import hardware
from ...trainer.errors import UserError
from ..config.resolve import fitted_to_machine, require_whole_shards
from ..views.wandb.client import require_good_names
from . import notify
from .driver import require_no_unusable_gpu
from .network import own_address
from .provenance import require_no_secret
from .schedulers import slurm


def _placed(launch: LaunchConfig) -> LaunchConfig:
    if launch.nodes > 1 and launch.address:
        own_address(launch.address)
    gpus = 0 if launch.device == "cpu" else hardware.gpu_count()
    if launch.device != "cpu" and not gpus:
        require_no_unusable_gpu()
    if launch.device == "cuda" and not gpus:
        raise UserError("launch.device is cuda, but PyTorch sees no GPU here; use launch.device=cpu")
    if gpus and (launch.nproc or 0) > gpus:
        raise UserError(f"launch.nproc={launch.nproc}, but there are {gpus} GPUs; use launch.nproc={gpus}")
    return replace(launch, device="cuda" if gpus else "cpu", nproc=launch.nproc or gpus or 2)


def on_this_machine(config: Config) -> Config:
    launch = _placed(config.launch)
    return fitted_to_machine(config, launch, hardware.installed_card() if launch.device == "cuda" else None)


def placed(config: Config) -> Config:
    """The config of a job, for wherever it is to run."""
    require_no_secret(config)
    require_good_names(config.wandb)
    notify.require_usable()
    if config.launch.engine == "local":
        if config.launch.dry_run:
            raise UserError("launch.dry_run prints a Slurm script, so it needs launch=slurm; or see --cfg job")
        return on_this_machine(config)
    config = replace(config, launch=slurm.placed(config.launch))
    require_whole_shards(config)
    return config
