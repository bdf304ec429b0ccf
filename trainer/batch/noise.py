"""The gradient noise scale, smoothed, with its band. Pure: no torch, no clock, no files.

A batch's gradient is the sum of its parts' (one for each micro-batch on each rank). With G the true gradient,
S the variance of one token's, and parts of n_i out of N tokens:

    E |sum|^2 = |G|^2 + S / N          E sum |part_i|^2 = |G|^2 sum (n_i / N)^2 + S / N

For equal parts this is the two-batch estimate of arXiv 1812.06162. The noise scale is S / |G|^2.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

_Z = 1.645  # standard errors on each side of a 90% band
_FEWEST_SAMPLES = 5  # before there is an estimate
_CRITICAL_BATCH_BOUND = 100  # tokens in a batch, over the square root of the run's tokens
FAR_ABOVE = 4  # a batch over this many times the band's top is probably wasteful, even for a proxy that reads low


class Sample(NamedTuple):
    """One step's estimates of the two terms. They are unbiased, so either may be negative, and is not clamped."""

    variance: float  # S
    signal: float  # |G|^2


class Estimate(NamedTuple):
    """The noise scale and its band, in tokens. `scale` and `high` are infinite while the signal may be zero."""

    scale: float
    low: float
    high: float


def largest_useful_batch(run_tokens: float, noise_high: float | None = None) -> float:
    """The tokens per step above which a batch is called too large, here, in `plan` and on the dashboard.

    It comes from the top of the noise scale's band. Before that is measured, it is a generous bound on the critical
    batch, which grows about as the square root of a run's tokens.
    """
    if noise_high is None:
        return _CRITICAL_BATCH_BOUND * math.sqrt(run_tokens)
    return FAR_ABOVE * noise_high


def sample(whole: float, parts: float, tokens: float, squared_tokens: float) -> Sample | None:
    """Solve the two equations above for S and |G|^2. Return None for a single part, or for a non-finite norm.

    `whole` is |sum|^2, `parts` is sum |part_i|^2, `tokens` is N, and `squared_tokens` is sum n_i^2.
    """
    if squared_tokens >= tokens**2 or not math.isfinite(whole + parts):
        return None
    signal = (whole - parts) / (1 - squared_tokens / tokens**2)
    return Sample(variance=tokens * (whole - signal), signal=signal)


class _Moments(NamedTuple):
    """What `Average.means` holds, in its order. Here s is a sample's variance, and g is its signal."""

    s: float
    g: float
    ss: float
    gg: float
    sg: float


@dataclass
class Average:
    """Moving means of the two terms, of their squares and of their product. Its fields are plain JSON."""

    count: int = 0
    means: list[float] = field(default_factory=lambda: [0.0] * len(_Moments._fields))
    squared_weights: float = 0.0  # the sum of the squares of the samples' weights: 1 / their effective number

    def add(self, new: Sample, memory: float) -> None:
        """Take a sample into the means, which remember about `memory` samples."""
        self.count += 1
        # At first only the latest quarter is remembered, or the first steps' huge gradients would rule for long.
        weight = max(1 / memory, 4 / (self.count + 3))
        s, g = new.variance, new.signal
        terms = _Moments(s=s, g=g, ss=s**2, gg=g**2, sg=s * g)
        self.means = [mean + weight * (term - mean) for mean, term in zip(self.means, terms, strict=True)]
        self.squared_weights = (1 - weight) ** 2 * self.squared_weights + weight**2

    def estimate(self) -> Estimate | None:
        """Return the ratio of the two means with its band, or None while there is too little to go by."""
        mean = _Moments(*self.means)
        s, g = mean.s, mean.g
        if self.count < _FEWEST_SAMPLES or s <= 0:
            return None

        # The band is Fieller's: the ratios r for which s - r g lies within _Z standard errors of zero.
        # Its ends are the roots of a r^2 - 2 b r + c.
        spread = _Z**2 * self.squared_weights / (1 - self.squared_weights)
        a = g * g - spread * (mean.gg - g * g)
        b = s * g - spread * (mean.sg - s * g)
        c = s * s - spread * (mean.ss - s * s)
        root = math.sqrt(max(0.0, b * b - a * c))

        scale = s / g if g > 0 else math.inf
        low = c / (b + root) if c > 0 and b + root > 0 else 0.0
        high = (b + root) / a if a > 0 and g > 0 else math.inf
        return Estimate(scale, low, high)


@dataclass
class Noise:
    """The averages of the plain gradients and of those that Adam preconditions. A checkpoint stores this."""

    plain: Average = field(default_factory=Average)
    adam: Average = field(default_factory=Average)
    far_above: int = 0  # steps in a row with the batch far above the estimate

    @classmethod
    def restored(cls, saved: dict) -> "Noise":
        return cls(Average(**saved["plain"]), Average(**saved["adam"]), saved["far_above"])

    def best(self) -> Estimate | None:
        """Return the preconditioned estimate where it is measured, since Adam sees that noise, or else the plain."""
        average = self.adam if self.adam.count else self.plain
        return average.estimate()

    def metrics(self) -> dict[str, float]:
        """Return both estimates and their bands, as metrics."""
        row: dict[str, float] = {}
        for prefix, average in (("noise/", self.plain), ("noise/adam_", self.adam)):
            if estimate := average.estimate():
                row |= {f"{prefix}{name}_tokens": value for name, value in estimate._asdict().items()}
        return row
