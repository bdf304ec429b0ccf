"""The gradient noise scale, smoothed, with its band. Pure: no torch, no clock, no files.

A batch's gradient is the sum of its parts' (one for each micro-batch on each rank). With G the true gradient,
S the variance of one token's, and parts of n_i out of N tokens:

    E |sum|^2 = |G|^2 + S / N          E sum |part_i|^2 = |G|^2 sum (n_i / N)^2 + S / N

For equal parts this is the two-batch estimate of arXiv 1812.06162. The noise scale is S / |G|^2.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

_Z = 1.645  # a 90% band
_FEWEST = 5  # samples before there is an estimate
FAR_ABOVE = 4  # a batch over this many times the band's top is probably wasteful, even for a proxy that reads low


class Sample(NamedTuple):
    """Unbiased, so either may be negative. Clamping one would bias the ratio."""

    variance: float
    signal: float


class Estimate(NamedTuple):
    """In tokens. `scale` and `high` are infinite while the signal cannot be told from zero."""

    scale: float
    low: float
    high: float


def largest_useful_batch(run_tokens: float, noise_high: float | None = None) -> float:
    """The tokens per step above which a batch is called too large, here, in `plan` and on the dashboard.

    It comes from the top of the noise scale's band. Before that is measured, it is a generous bound on the critical
    batch, which grows about as the square root of a run's tokens.
    """
    return 100 * math.sqrt(run_tokens) if noise_high is None else FAR_ABOVE * noise_high


def sample(whole: float, parts: float, tokens: float, squared_tokens: float) -> Sample | None:
    """From the sum's squared norm, the sum of the parts' squared norms, sum n_i and sum n_i^2."""
    if squared_tokens >= tokens**2 or not math.isfinite(whole + parts):
        return None
    signal = (whole - parts) / (1 - squared_tokens / tokens**2)
    return Sample(tokens * (whole - signal), signal)


@dataclass
class Average:
    """Moving means of the two terms, of their squares and of their product. Its fields are plain JSON."""

    count: int = 0
    means: list[float] = field(default_factory=lambda: [0.0] * 5)
    squared_weights: float = 0.0

    def add(self, new: Sample, memory: float) -> None:
        """`memory` is in samples. It starts shorter, or the first steps' huge gradients would rule for long."""
        self.count += 1
        weight = max(1 / memory, 4 / (self.count + 3))
        terms = (new.variance, new.signal, new.variance**2, new.signal**2, new.variance * new.signal)
        self.means = [mean + weight * (term - mean) for mean, term in zip(self.means, terms, strict=True)]
        self.squared_weights = (1 - weight) ** 2 * self.squared_weights + weight**2

    def estimate(self) -> Estimate | None:
        """The band is Fieller's: the ratios r for which variance - r x signal could be zero."""
        s, g, ss, gg, sg = self.means
        if self.count < _FEWEST or s <= 0:
            return None
        spread = _Z**2 * self.squared_weights / (1 - self.squared_weights)
        a, b, c = g * g - spread * (gg - g * g), s * g - spread * (sg - s * g), s * s - spread * (ss - s * s)
        root = math.sqrt(max(0.0, b * b - a * c))
        low = c / (b + root) if c > 0 and b + root > 0 else 0.0
        return Estimate(s / g if g > 0 else math.inf, low, (b + root) / a if a > 0 and g > 0 else math.inf)


@dataclass
class Noise:
    """What a checkpoint keeps of the estimate."""

    plain: Average = field(default_factory=Average)
    adam: Average = field(default_factory=Average)
    far_above: int = 0  # steps in a row with the batch far above the estimate

    @classmethod
    def restored(cls, saved: dict) -> "Noise":
        return cls(Average(**saved["plain"]), Average(**saved["adam"]), saved["far_above"])

    def best(self) -> Estimate | None:
        """The preconditioned form where it is measured, since that is the noise which Adam sees."""
        return (self.adam if self.adam.count else self.plain).estimate()

    def metrics(self) -> dict[str, float]:
        row: dict[str, float] = {}
        for prefix, average in (("noise/", self.plain), ("noise/adam_", self.adam)):
            if found := average.estimate():
                row |= {f"{prefix}{name}_tokens": value for name, value in found._asdict().items()}
        return row
