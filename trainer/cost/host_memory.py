"""The host memory that a job needs on each node. Imports no torch."""

from ..config import Config
from . import memory
from .optimizer_cost import stored_bytes

_FOR_THE_JOB = 4e9  # its own process, W&B's, and tokenizing again
_FOR_A_GPU_RANK = 12e9  # the CUDA context, NCCL's buffers and the compiler's workers; a guess on the safe side
_FOR_A_CPU_RANK = 1e9
_UNEVEN = 1.25  # replicas divide a checkpoint by whole tensors
_SCORING_BYTES = 8  # for each parameter, to score eval.tasks on the CPU beside the training


def staged_bytes(config: Config) -> int:
    """Return the size of one node's part of a checkpoint, which it holds while that is written."""
    whole = stored_bytes(config)
    return int(min(whole, _UNEVEN * whole / config.launch.nodes))


def node_bytes(config: Config) -> int:
    """Return the host memory to ask a scheduler for, on each node."""
    launch = config.launch
    on_gpus = launch.device == "cuda" or any("gpu" in option for option in launch.options)
    per_rank = _FOR_A_GPU_RANK if on_gpus else _FOR_A_CPU_RANK + 2 * memory.rank_memory(config).peak
    scoring = _SCORING_BYTES * config.model.parameters if config.eval.tasks else 0
    return int(_FOR_THE_JOB + (launch.nproc or 1) * per_rank + staged_bytes(config) + scoring)
