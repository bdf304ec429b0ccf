"""A GPU that PyTorch cannot use stops a launch. It must not turn into days of training on the CPU."""

import os
import subprocess

from ...trainer.errors import UserError

_HIDDEN = ("", "-1", "NoDevFiles")  # CUDA_VISIBLE_DEVICES, as users and Slurm set it to give a job no GPU


def first_card() -> str | None:
    """The first GPU's name and driver, as nvidia-smi gives them, whatever PyTorch thinks."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(query, capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return None
    line = done.stdout.partition("\n")[0]
    if done.returncode == 0:
        return line.replace(", ", ", driver ") or None
    return line if "version mismatch" in line else None  # the driver was updated, and awaits a reboot


def _torch_reason() -> str:
    """Why PyTorch has no GPU."""
    import torch

    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # the second from a build without CUDA
        return str(error).partition(" Please ")[0].rstrip(".")
    return "it finds no device"


def require_no_unusable_gpu() -> None:
    """Refuse a machine that has a GPU, although PyTorch counts none."""
    import torch

    if os.environ.get("CUDA_VISIBLE_DEVICES") in _HIDDEN:
        return
    card = first_card()
    reason = _torch_reason()
    if card or "too old" in reason:
        which = f" ({card})" if card else ""
        raise UserError(
            f"this machine has a GPU{which}, but torch {torch.__version__} cannot use it: "
            f"{reason}. Install a CUDA build of torch that the driver supports, or update the driver. "
            "To go on without the GPU, use launch.device=cpu."
        )
