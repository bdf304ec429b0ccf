"""What a step must know before it writes, gathered in one reduction and one host read."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .errors import LayoutError, MissingGradientError, NonFiniteError
from .shards import Spread, squared_norms
from .update import TAME, Slot

# Flags are summed over ranks; each is larger than any sum of the ones before it.
_MISSING, _GRADIENT_LAYOUT, _PARAMETER_LAYOUT = 1.0, 2.0**16, 2.0**32
_UNDERFLOW = 1e-12  # under this norm, fp32 squares of single entries may have vanished


@dataclass(frozen=True)
class GradientStatistics:
    """The same on every rank. Norms are of the stored gradients, before any scaling or clipping."""

    grad_norms: dict[str, float]
    weight_norms: dict[str, float]
    peak: float  # s: max |g| where the squares left the dtype's range, else 1
    relative_norm: float  # r = |g / s|
    non_finite: str | None  # the first parameter whose gradient has a NaN or an infinity
    tame_moments: bool
    extra: list[float]  # the caller's own numbers, summed over ranks

    @property
    def grad_norm(self) -> float:
        return self.peak * self.relative_norm

    def require_finite(self) -> None:
        if self.non_finite is not None:
            raise NonFiniteError(self.non_finite, "gradient")


def _alike(a: Tensor, b: Tensor) -> bool:
    if isinstance(a, DTensor) and (not isinstance(b, DTensor) or a.placements != b.placements):
        return False
    return a.shape == b.shape and a.device == b.device and b.layout == torch.strided


def layout_flag(parameter: Tensor, moment: Tensor, dtype: torch.dtype) -> float:
    if parameter.dtype != dtype or not _alike(moment, parameter):
        return _PARAMETER_LAYOUT
    if (grad := parameter.grad) is None:
        return _MISSING
    return 0.0 if grad.dtype == dtype and _alike(moment, grad) else _GRADIENT_LAYOUT


def _wild(slot: Slot) -> Tensor:
    return ~((slot.first.abs() <= TAME).all() & ((slot.second >= 0) & (slot.second <= TAME**2)).all())


def gather_statistics(
    slots: dict[str, Slot], flags: list[float], unverified: list[str], spread: Spread, extra: Tensor | None
) -> GradientStatistics:
    """Raises on all ranks if any has a `layout_flag`. Only the moments named `unverified` are read."""
    names, count, device = list(slots), len(slots), spread.device
    parts = torch.zeros(3 * count + 1, dtype=torch.float64, device=device)
    if any(flags):
        parts[2 * count : 3 * count] = torch.tensor(flags)
    else:
        tensors = [slot.grad for slot in slots.values()] + [slot.value for slot in slots.values()]
        parts[: 2 * count] = (squared_norms(tensors, device).view(2, count) * spread.shares).flatten()
        for name in unverified:
            parts[-1] += _wild(slots[name]).to(device)
    sums = spread.sum(parts if extra is None else torch.cat((parts, extra.detach().to(parts))))

    for name, flag in zip(names, sums[2 * count : 3 * count], strict=True):
        if flag >= _GRADIENT_LAYOUT:
            raise LayoutError(name, "parameter" if flag >= _PARAMETER_LAYOUT else "gradient")
        if flag:
            raise MissingGradientError(name, "gradient")
    peak, squares, non_finite = 1.0, sums[:count], None
    if not _UNDERFLOW**2 < sum(squares) < math.inf:
        # The rare second look: find the non-finite gradient, or else measure g / max |g|.
        peaks = gradient_peaks(slots, spread)
        if math.inf in peaks:
            non_finite = names[peaks.index(math.inf)]
        elif max(peaks):
            peak = max(peaks)
            relative = [squared_norms([slot.grad.double() / peak], device) for slot in slots.values()]
            squares = spread.sum(torch.cat(relative) * spread.shares)
    return GradientStatistics(
        grad_norms={name: peak * math.sqrt(square) for name, square in zip(names, squares, strict=True)},
        weight_norms=dict(zip(names, map(math.sqrt, sums[count : 2 * count]), strict=True)),
        peak=peak,
        relative_norm=math.sqrt(sum(squares)),
        non_finite=non_finite,
        tame_moments=not sums[3 * count],
        extra=sums[3 * count + 1 :],
    )


def gradient_peaks(slots: dict[str, Slot], spread: Spread) -> list[float]:
    """Each parameter's max |g| over all ranks. A NaN reads as infinity, which no reduction drops."""
    grads = [slot.grad for slot in slots.values()]
    largest = [g.abs().nan_to_num(math.inf, math.inf).amax() if g.numel() else g.new_zeros(()) for g in grads]
    return spread.max(torch.stack([value.to(spread.device, torch.float64) for value in largest]))
