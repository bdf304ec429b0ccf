"""Settles a config for the machine that this process runs on."""

import resource
from dataclasses import replace

import psutil

from ...trainer.config import Config, LaunchConfig
from ...trainer.cost import hardware, memory
from ...trainer.errors import UserError
from ..config import feasible
from ..config.machine import fitted_to_machine
from ..terminal.output import format_bytes
from .driver import require_no_unusable_gpu
from .network import own_address

_BYTES_PER_BATCH_TOKEN = 34  # an id, a target and a mark, for the batch in hand and the next
_BYTES_PER_CPU_RANK = 2e8  # the least that a process with torch has to itself
_ESTIMATE_ERROR = 1.25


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


def to_train_here(config: Config) -> Config:
    """As `on_this_machine`, and refuses a run that this machine plainly cannot finish."""
    settled = on_this_machine(config)
    if settled.launch.device == "cpu" and config.launch.device == "auto":
        feasible.require_time_on_cpus(settled, hardware.cores(), "this machine has no GPU", "Use a machine with GPUs")
    require_room(settled)
    return settled


def _host_bytes() -> int:
    return int(psutil.virtual_memory().total + psutil.swap_memory().total)


def require_room(config: Config, what: str = "this run") -> None:
    """Refuse to train what is far too large for this machine's memory, which would bring down all else that runs here.

    A GPU that runs out harms nothing else, so there the run finds out by trying.
    """
    launch = config.launch
    rank_bytes = _BYTES_PER_BATCH_TOKEN * config.batch_tokens / config.data_ranks
    if launch.device == "cpu":
        rank_bytes += memory.rank_memory(config).peak + _BYTES_PER_CPU_RANK
    ranks = launch.nproc or 1
    room = _host_bytes()
    cap, _ = resource.getrlimit(resource.RLIMIT_AS)  # of each process, as `ulimit -v` sets it
    if cap != resource.RLIM_INFINITY:
        room = min(room, ranks * cap)
    if ranks * rank_bytes > _ESTIMATE_ERROR * room:
        raise UserError(
            f"{what} needs about {format_bytes(ranks * rank_bytes)} of memory, and this machine allows "
            f"{format_bytes(room)}; lower the model's size, the batch or launch.nproc, or see `widthwise plan`"
        )
