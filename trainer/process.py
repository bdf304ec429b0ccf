"""What every process of a rank does first, whether it trains or checks."""

import ctypes
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from . import locks
from .config import Config
from .fallback import EXPANDABLE, SHARP

LOCK_VARIABLE = "WIDTHWISE_JOB_LOCK"  # names a lock that the job holds for as long as it wants these ranks
_PARENT_POLL_SECONDS = 0.5
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def end_with(parent_id: int) -> None:
    """End this process when that one ends. A rank must not go on writing after its job is killed."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(parent_id)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def end_with_the_job(job_id: int) -> None:
    """As `end_with`. From inside a container the job's process may not be seen, so there its lock is watched."""
    lock = os.environ.get(LOCK_VARIABLE)
    if not lock:
        end_with(job_id)
        return

    def watch() -> None:
        while locks.is_held(Path(lock)):
            time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _can_expand_segments(config: Config) -> bool:
    """Whether to turn the allocator's expandable segments on. Settings of the user's own are left as they are."""
    is_set_by_the_user = any(os.environ.get(name) for name in _ALLOCATOR_VARIABLES)
    if config.launch.device != "cuda" or EXPANDABLE in config.train.avoid or is_set_by_the_user:
        return False
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:  # some containers lack it, and torch 2.14 then crashes at its first expandable segment
        return False
    return True


def configure_libraries(config: Config) -> None:
    """Make the settings that cuBLAS, NCCL and PyTorch's allocator read as they start."""
    import torch

    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if SHARP in config.train.avoid:
        os.environ["NCCL_NVLS_ENABLE"] = "0"
    if _can_expand_segments(config):
        # Memory is mapped page by page, so what a freed tensor leaves can serve one of any size.
        # It is a call and not a variable, since a warm worker has imported torch already.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
