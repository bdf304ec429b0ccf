"""What every process of a rank does first, whether it trains or checks."""

import os
import threading
import time
from contextlib import suppress

import psutil

from .config import Config
from .fallback import SHARP

_PARENT_POLL_SECONDS = 0.5


def end_with(parent_id: int) -> None:
    """End this process when that one ends. A rank must not go on writing after its job is killed."""

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(parent_id)
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def configure_libraries(config: Config) -> None:
    """Make the settings that cuBLAS and NCCL read as they start."""
    import torch

    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if SHARP in config.train.avoid:
        os.environ["NCCL_NVLS_ENABLE"] = "0"
