"""Holds a fast path's outputs and gradients against the plain computation in high precision.

Rounding alone makes them differ, by an amount that depends on the shapes and the values. So the plain computation is
also made in the fast path's own precision, and its error is the yardstick.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from .bench import Bench
from .result import Result

Tensors = Mapping[str, Tensor]

_YARDSTICKS = 3  # that a fast path may err; FlashAttention's own tests allow two
_ROUNDING_STEPS = 0.5  # of its dtype, that are allowed besides
_LEAST_TOLERANCE = 5e-3  # in fp32, a sound fused kernel errs by 4e-4 at extreme logits, twenty times the yardstick
_GAIN_TOLERANCE = 0.01  # rounding has no direction, so a wrong factor shows even under much of it
_SWAMPED = 0.1  # but not under this much, where a few entries decide the factor


class Case(NamedTuple):
    """One set of inputs, through the three computations."""

    inputs: str  # in words, such as "with large logits"
    found: Tensors
    reference: Tensors
    yardstick: Tensors | None = None


def precise(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of the reference for a fast path in `dtype`."""
    return torch.float64 if dtype == torch.float32 else torch.float32


def with_gradients(function: Callable[..., Tensor], inputs: Tensors, d_output: Tensor, dtype: torch.dtype) -> Tensors:
    """Return the output and each input's gradient, for the inputs cast to `dtype`."""
    leaves = {name: x.detach().to(dtype).requires_grad_() for name, x in inputs.items()}
    output = function(*leaves.values())
    gradients = torch.autograd.grad(output, list(leaves.values()), d_output.to(output.dtype))
    named = {f"gradient of {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return {"output": output.detach(), **named}


def _errors(found: Tensor, reference: Tensor) -> tuple[float, float]:
    """Return the relative error, and how far the factor that best takes the reference to `found` is from 1."""
    found, reference = found.double().flatten(), reference.double().flatten()
    size = reference.square().sum()
    error = ((found - reference).square().sum() / size).sqrt()
    gain = (found * reference).sum() / size
    return error.item(), abs(gain.item() - 1)


def judged(
    bench: Bench, what: str, cases: list[Case], suspect: str | None, fix: str = "", peer: bool = False
) -> Result:
    """Return the verdict on the fast path `what`. `fix` is what the user can do, if it has no fallback.

    With `peer`, another fused kernel can take its place, so a mere warning is worth trying that one.
    """
    fix = f". {fix}" if fix else ""
    largest = 0.0
    for case in cases:
        for name, reference in case.reference.items():
            found = case.found[name]
            if not reference.isfinite().all() or not reference.any():
                return bench.result("not_checked", f"the reference's {name} is zero or not finite, {case.inputs}")
            # fp16 has too little range for some of the cases, whatever computes them.
            if case.yardstick and not case.yardstick[name].isfinite().all():
                continue
            if not found.isfinite().all():
                return bench.result(
                    "failed", f"{what} gives NaN or infinity in the {name}, {case.inputs}{fix}", suspect
                )

            error, gain = _errors(found, reference)
            usual, usual_gain = _errors(case.yardstick[name], reference) if case.yardstick else (0.0, 0.0)
            tolerance = _YARDSTICKS * usual + max(_LEAST_TOLERANCE, _ROUNDING_STEPS * torch.finfo(found.dtype).eps)
            gain_tolerance = _YARDSTICKS * usual_gain + usual / 4 + _GAIN_TOLERANCE
            if error > tolerance or (gain > gain_tolerance and usual < _SWAMPED):
                off = f"{what} is {error:.1%} off in the {name}, {case.inputs}, where rounding explains {usual:.2%}"
                status = bench.past_a_threshold
                return bench.result(status, off + fix, suspect if status == "failed" or peer else None)
            if case is cases[0]:
                largest = max(largest, error)
    return bench.result("passed", f"{what} is within {largest:.1g} of the plain computation", error=largest)
