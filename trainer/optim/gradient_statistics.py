"""What a step must know before it writes, gathered in one reduction and one host read."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .errors import LayoutError, MissingGradientError, NonFiniteError
from .shards import Spread, squared_norms
from .update import TAME, Slot

# What can be wrong with a parameter. Flags are summed over ranks, so each is larger than any sum of those before it.
_MISSING_GRADIENT = 1.0
_GRADIENT_LAYOUT = 2.0**16
_PARAMETER_LAYOUT = 2.0**32
_UNDERFLOW = 1e-12  # under this norm, fp32 squares of single entries may have vanished


@dataclass(frozen=True)
class GradientStatistics:
    """The norms of the gradients and the weights, which are the same on every rank.

    They are of the stored gradients g, before any scaling or clipping. The global norm is kept as two factors, since
    it may be too large or too small for its square to be represented.
    """

    grad_norms: dict[str, float]
    weight_norms: dict[str, float]
    peak: float  # max |g| where the squares left the dtype's range, else 1
    relative_norm: float  # the norm of g / peak
    non_finite: str | None  # the first parameter whose gradient has a NaN or an infinity
    tame_moments: bool  # whether all moments are within the bounds of `update.TAME`
    extra: list[float]  # the caller's extra values, summed over ranks

    @property
    def grad_norm(self) -> float:
        return self.peak * self.relative_norm

    def require_finite(self) -> None:
        if self.non_finite is not None:
            raise NonFiniteError(self.non_finite, "gradient")


class _Fields(NamedTuple):
    """Where each field lies in the one vector that is summed over ranks."""

    squares: slice  # the next two together
    grad_squares: slice  # one for each parameter
    weight_squares: slice
    flags: slice
    untamed: int  # a count of the parameters whose moments are not tame
    extra: slice

    @classmethod
    def for_parameters(cls, count: int) -> "_Fields":
        return cls(
            squares=slice(0, 2 * count),
            grad_squares=slice(0, count),
            weight_squares=slice(count, 2 * count),
            flags=slice(2 * count, 3 * count),
            untamed=3 * count,
            extra=slice(3 * count + 1, None),
        )


def _same_layout(moment: Tensor, other: Tensor) -> bool:
    if isinstance(moment, DTensor) and (not isinstance(other, DTensor) or moment.placements != other.placements):
        return False
    return moment.shape == other.shape and moment.device == other.device and other.layout == torch.strided


def layout_flag(parameter: Tensor, moment: Tensor, dtype: torch.dtype) -> float:
    """Return 0 if the parameter and its gradient fit the optimizer's `moment` and `dtype`, or else the fault's flag."""
    if parameter.dtype != dtype or not _same_layout(moment, parameter):
        return _PARAMETER_LAYOUT
    grad = parameter.grad
    if grad is None:
        return _MISSING_GRADIENT
    if grad.dtype != dtype or not _same_layout(moment, grad):
        return _GRADIENT_LAYOUT
    return 0.0


def _raise_if_flagged(names: list[str], summed_flags: list[float]) -> None:
    for name, flag in zip(names, summed_flags, strict=True):
        if flag >= _PARAMETER_LAYOUT:
            raise LayoutError(name, "parameter")
        if flag >= _GRADIENT_LAYOUT:
            raise LayoutError(name, "gradient")
        if flag:
            raise MissingGradientError(name, "gradient")


def _is_untamed(slot: Slot) -> Tensor:
    """Whether a moment is out of bounds or NaN, as a flag on the device."""
    first_is_tame = (slot.first.abs() <= TAME).all()
    second_is_tame = ((slot.second >= 0) & (slot.second <= TAME**2)).all()
    return ~(first_is_tame & second_is_tame)


def gather_statistics(
    slots: dict[str, Slot], flags: list[float], unverified: list[str], spread: Spread, extra: Tensor | None
) -> GradientStatistics:
    """Return the statistics of those parameters, or raise on all ranks if any rank has a `layout_flag` in `flags`.

    Only the moments of the parameters named `unverified` are read.
    """
    names = list(slots)
    device = spread.device
    fields = _Fields.for_parameters(len(names))

    # Fill in this rank's terms. With a flag its tensors cannot be trusted, but it still takes part in the reduction.
    terms = torch.zeros(fields.extra.start, dtype=torch.float64, device=device)
    if any(flags):
        terms[fields.flags] = torch.tensor(flags)
    else:
        grads = [slot.grad for slot in slots.values()]
        weights = [slot.value for slot in slots.values()]
        squares = squared_norms(grads + weights, device).view(2, len(names))
        terms[fields.squares] = (squares * spread.shares).flatten()
        for name in unverified:
            terms[fields.untamed] += _is_untamed(slots[name]).to(device)
    if extra is not None:
        terms = torch.cat((terms, extra.detach().to(terms)))

    sums = spread.sum(terms)
    _raise_if_flagged(names, sums[fields.flags])

    # Rarely, the squares are out of range. Then find the non-finite gradient, or else measure g / max |g|.
    grad_squares = sums[fields.grad_squares]
    peak = 1.0
    non_finite = None
    if not _UNDERFLOW**2 < sum(grad_squares) < math.inf:
        peaks = gradient_peaks(slots, spread)
        if math.inf in peaks:
            non_finite = names[peaks.index(math.inf)]
        elif max(peaks) > 0:
            peak = max(peaks)
            relative = [squared_norms([slot.grad.double() / peak], device) for slot in slots.values()]
            grad_squares = spread.sum(torch.cat(relative) * spread.shares)

    weight_squares = sums[fields.weight_squares]
    return GradientStatistics(
        grad_norms={name: peak * math.sqrt(square) for name, square in zip(names, grad_squares, strict=True)},
        weight_norms={name: math.sqrt(square) for name, square in zip(names, weight_squares, strict=True)},
        peak=peak,
        relative_norm=math.sqrt(sum(grad_squares)),
        non_finite=non_finite,
        tame_moments=sums[fields.untamed] == 0,
        extra=sums[fields.extra],
    )


def _abs_max(grad: Tensor) -> Tensor:
    """Return max |grad|. A NaN reads as infinity, which no reduction drops."""
    if not grad.numel():  # this rank holds none of its rows
        return grad.new_zeros(())
    return grad.abs().nan_to_num(nan=math.inf, posinf=math.inf).amax()


def gradient_peaks(slots: dict[str, Slot], spread: Spread) -> list[float]:
    """Return each parameter's max |g| over all ranks, which is infinite if the gradient is not finite."""
    peaks = [_abs_max(slot.grad) for slot in slots.values()]
    return spread.max(torch.stack([peak.to(spread.device, torch.float64) for peak in peaks]))
