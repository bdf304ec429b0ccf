"""Benchmarks of single parts: the optimizer, the bookkeeping, and the machine's matrix products."""

import itertools
import statistics
from typing import Any

import torch

from ....trainer.optim import AdamW
from .contenders import Ours
from .timing import Work, alternate, seconds, spread

_MATRICES = 32  # over which the optimizer's parameters are spread


def large_product(dtype: torch.dtype, device: torch.device) -> tuple[Work, int]:
    """One large matrix product, whose speed is the machine's ceiling, and its FLOPs."""
    size = 8192 if device.type == "cuda" else 2048
    a, b = torch.randn(2, size, size, device=device).to(dtype)
    out = torch.empty_like(a)
    return lambda: torch.mm(a, b.T, out=out), 2 * size**3


def optimizer_times(parameters: int, rounds: int, device: torch.device) -> dict[str, Any]:
    """Time our optimizer's clip, check and step, beside `clip_grad_norm_` and fused AdamW."""
    side = round((parameters / _MATRICES) ** 0.5)

    def weights() -> dict[str, torch.Tensor]:
        matrices = {f"w{i}": torch.randn(side, side, device=device).requires_grad_() for i in range(_MATRICES)}
        for weight in matrices.values():
            weight.grad = torch.randn_like(weight)
        return matrices

    ours = AdamW(weights().items())
    ours_keeping = AdamW(weights().items())
    theirs = list(weights().values())
    # A step leaves its gradients at the clip, so only a lower one makes the next step clip too.
    clips = (1 / turn for turn in itertools.count(1))
    reference = torch.optim.AdamW(theirs, betas=(0.9, 0.95), weight_decay=0.1, fused=True)

    def reference_step() -> None:
        torch.nn.utils.clip_grad_norm_(theirs, 1.0)
        reference.step()

    works = {
        "clipping": lambda: ours.step(clip=next(clips), keep_gradients=False),  # as the trainer calls it
        "keeping_gradients": lambda: ours_keeping.step(clip=1.0),
        "under_clip": lambda: ours_keeping.step(clip=10.0 * side),  # the norm is about 5.7 x side
        "torch": reference_step,
    }
    times = alternate(works, warmup=3, rounds=rounds, device=device)
    medians = {name: statistics.median(values) for name, values in times.items()}
    return {
        "parameters": _MATRICES * side**2,
        "seconds": {name: spread(values) for name, values in times.items()},
        "ratio": medians["clipping"] / medians["torch"],
        "ratio_keeping_gradients": medians["keeping_gradients"] / medians["torch"],
        "ratio_under_clip": medians["under_clip"] / medians["torch"],
    }


def bookkeeping_seconds(ours: Ours, rounds: int, device: torch.device) -> float:
    """What a step does after backward, less a bare fused AdamW step on tensors of the same sizes.

    That is the norms, the checks, the host read, clipping, health tracking and logging.
    """
    loss = ours.backward()
    copies = [weight.detach().clone() for weight in ours.trainer.optimizer.parameters.values()]
    for copy, weight in zip(copies, ours.trainer.optimizer.parameters.values(), strict=True):
        copy.grad = weight.grad
    bare = torch.optim.AdamW(copies, fused=True)
    bare.step()
    extra = [seconds(lambda: ours.update(loss), device) - seconds(bare.step, device) for _ in range(rounds)]
    ours.trainer.optimizer.zero_grad()
    return statistics.median(extra)
