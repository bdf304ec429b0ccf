"""The transform from the stored gradient g to the effective gradient g~."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .checks import rounded
from .errors import ClipUnderflowError
from .gradient_statistics import GradientStatistics


class Transform(NamedTuple):
    """g~ = (g / divisor) x scale. The divisor is 1 unless one uniform scale would underflow."""

    scale: float
    divisor: float = 1.0
    clipped: bool = False

    def apply(self, gradient: Tensor) -> Tensor:
        if self.divisor == 1:
            return gradient * self.scale
        return (gradient.double() / self.divisor * self.scale).to(gradient.dtype)


def choose_transform(
    survey: GradientStatistics, scale: float, clip: float | None, dtype: torch.dtype, measure_peak: Callable[[], float]
) -> Transform:
    """Multiply by `scale`, then bring the global norm down to `clip` if it is above."""
    if clip is None or survey.peak * scale * survey.relative_norm <= clip:
        return Transform(scale)
    uniform = clip / survey.relative_norm / survey.peak
    if uniform >= torch.finfo(dtype).tiny:
        return Transform(uniform, clipped=True)
    peak = measure_peak()
    normalized = clip / (survey.relative_norm * (survey.peak / peak))
    if rounded(normalized, dtype) == 0:
        raise ClipUnderflowError(f"clip {clip} over the gradient's relative norm rounds to zero in {dtype}")
    return Transform(normalized, peak, clipped=True)
