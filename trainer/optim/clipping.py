"""The transform from the stored gradient g to the effective gradient g~."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .checks import rounded
from .errors import ClipUnderflowError
from .gradient_statistics import GradientStatistics


class Transform(NamedTuple):
    """Makes g~ = (g / divisor) x scale. The divisor is 1 unless one uniform scale would underflow."""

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
    """Return the transform that multiplies by `scale`, and then brings the global norm down to `clip` if it is above.

    `dtype` is the narrowest in which it is applied. `measure_peak` returns max |g|, and is called only if needed.
    """
    # The norm is peak x relative_norm. That product may overflow, so the two are kept apart.
    if clip is None or survey.peak * scale * survey.relative_norm <= clip:
        return Transform(scale)
    uniform_scale = clip / survey.relative_norm / survey.peak
    if uniform_scale >= torch.finfo(dtype).tiny:
        return Transform(uniform_scale, clipped=True)

    # That one factor would underflow, so the gradient is first divided by its largest entry.
    peak = measure_peak()
    scale_after_division = clip / (survey.relative_norm * (survey.peak / peak))
    if rounded(scale_after_division, dtype) == 0:
        raise ClipUnderflowError(f"clip {clip} over the gradient's relative norm rounds to zero in {dtype}")
    return Transform(scale_after_division, divisor=peak, clipped=True)
