"""From branches' loss curves to steps = S_min + E_min / B, and what that says about a batch. Numbers only."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

TOLERATED_WASTE = 0.2
_STUDENT = (6.31, 2.92, 2.35, 2.13, 2.02, 1.94, 1.89, 1.86)  # t for a 90% interval, from one degree of freedom
_LEAST_SCATTER = 0.03  # of log steps: a few points can lie on the curve by luck


@dataclass(frozen=True)
class Fit:
    """Batches are in tokens. With a `bound`, only `low` or `high` is known; with "none", neither."""

    critical: float | None
    low: float | None
    high: float | None
    bound: Literal["at least", "at most", "none"] | None
    fewest_steps: float  # S_min and E_min of the best curve, which is not to be trusted where there is a bound
    fewest_tokens: float
    scatter: float  # of the branches' log steps around that curve


def trend(steps: Sequence[int], losses: Sequence[float]) -> tuple[float, float]:
    """Slope and intercept of loss against log step over a curve's later half. Single losses jitter too much."""
    first = min(sum(2 * step < steps[-1] for step in steps), max(0, len(steps) - 4))
    slope, intercept = np.polyfit(np.log(steps[first:]), losses[first:], 1)
    return float(slope), float(intercept)


def steps_to(target: float, steps: Sequence[int], losses: Sequence[float]) -> float | None:
    """Where a curve comes down to `target`, or None if it does not."""
    under = [step for step, loss in zip(steps, losses, strict=True) if loss <= target]
    if not under or len(steps) < 2:
        return None
    slope, intercept = trend(steps, losses)
    log_step = (target - intercept) / slope if slope < 0 else math.inf
    if log_step > math.log(steps[-1]):  # the trend lags behind a curve that has just come down
        return steps[-1] if losses[-1] <= target else None
    return math.exp(max(log_step, math.log(under[0] / 2)))


def fit(batches: Sequence[float], steps: Sequence[float]) -> Fit | None:
    """Least squares in log steps. The interval holds each critical batch that fits nearly as well as the best."""
    if len(batches) < 3:
        return None
    smallest, largest = min(batches), max(batches)
    tried = np.geomspace(smallest / 100, largest * 100, 4001)
    offsets = np.log(steps) - np.log1p(tried[:, None] / np.array(batches))  # each an estimate of log S_min
    misfit = offsets.var(axis=1) * len(batches)
    best = int(misfit.argmin())
    freedom = len(batches) - 2
    scatter = max(misfit[best] / freedom, _LEAST_SCATTER**2)
    near = tried[misfit <= misfit[best] + _STUDENT[min(freedom, len(_STUDENT)) - 1] ** 2 * scatter]
    critical, low, high = float(tried[best]), float(near[0]), float(near[-1])
    fewest = math.exp(offsets[best].mean())
    curve = (fewest, fewest * critical, math.sqrt(scatter))
    open_below = critical < smallest or low == tried[0]
    open_above = critical > largest or high == tried[-1]
    if open_below and open_above:
        return Fit(None, None, None, "none", *curve)
    if open_above:
        return Fit(None, min(low, largest), None, "at least", *curve)
    if open_below:
        return Fit(None, None, max(high, smallest), "at most", *curve)
    return Fit(critical, low, high, None, *curve)


def waste(batch: float, critical: float) -> float:
    """The share of its tokens that a run would not need at a very small batch."""
    return batch / (batch + critical)


def thrifty_batch(critical: float) -> float:
    """The largest batch with no more than the tolerated waste."""
    return critical * TOLERATED_WASTE / (1 - TOLERATED_WASTE)
