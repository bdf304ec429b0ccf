"""Which outliers are text that keeps coming back. Skipping those would leave it unlearned for ever. No torch."""

import math
from dataclasses import dataclass, field

from .detector import WINDOW

_UNLIKELY = 1e-3
_LONGEST_STREAK = 8  # less than the margin by which a rewind goes back before a spike


@dataclass
class HardData:
    """Plain JSON, stored in each checkpoint. Sources go by their names in the mixture."""

    outliers: list[int] = field(default_factory=list)  # steps, within the last WINDOW
    last_learned: int = 0  # the last outlier that was trained on as hard data
    last_seen: dict[str, int] = field(default_factory=dict)  # when each source last caused an outlier
    named: list[str] = field(default_factory=list)  # the sources that have had their note

    def streak_with(self, step: int) -> int:
        """Count an outlier at `step`, and return how many there have now been in a row."""
        self.outliers = [*(earlier for earlier in self.outliers if earlier > step - WINDOW), step]
        return sum(earlier == step - back for back, earlier in enumerate(reversed(self.outliers)))

    def by_chance(self, streak: int) -> bool:
        """Whether hard batches, at their recent rate, may come that many times in a row."""
        rate = min(0.5, (len(self.outliers) - streak + 1) / WINDOW)
        return streak <= min(_LONGEST_STREAK, math.ceil(math.log(_UNLIKELY) / math.log(rate)))

    def lately_confirmed(self, step: int) -> bool:
        """Looking up the source of every hard batch would cost a share of a small step."""
        return any(self.seen_within(source, step, WINDOW) for source in self.named)

    def seen_within(self, source: str, step: int, steps: int) -> bool:
        return source in self.last_seen and step - self.last_seen[source] <= steps
