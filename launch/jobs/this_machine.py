"""Settles a config for the machine that this process runs on."""

from dataclasses import replace

from ...trainer.config import Config, LaunchConfig
from ...trainer.cost import hardware
from ...trainer.errors import UserError
from ..config.machine import fitted_to_machine
from .driver import require_no_unusable_gpu
from .network import own_address


def _with_device(launch: LaunchConfig) -> LaunchConfig:
    if launch.nodes > 1 and launch.address:
        own_address(launch.address)  # to refuse one that is not ours
    gpus = 0 if launch.device == "cpu" else hardware.gpu_count()
    if launch.device != "cpu" and not gpus:
        require_no_unusable_gpu()
    if launch.device == "cuda" and not gpus:
        raise UserError("launch.device is cuda, but PyTorch sees no GPU here; use launch.device=cpu")
    if gpus and (launch.nproc or 0) > gpus:
        raise UserError(f"launch.nproc={launch.nproc}, but there are {gpus} GPUs; use launch.nproc={gpus}")
    return replace(launch, device="cuda" if gpus else "cpu", nproc=launch.nproc or gpus or 2)


def on_this_machine(config: Config) -> Config:
    """With the device, the number of ranks and all that depends on them decided."""
    launch = _with_device(config.launch)
    return fitted_to_machine(config, launch, hardware.installed_card() if launch.device == "cuda" else None)
