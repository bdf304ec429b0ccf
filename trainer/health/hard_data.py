"""Which outliers are text that keeps coming back. Skipping those would leave it unlearned for ever. No torch."""

import math
from dataclasses import dataclass, field

from .detector import WINDOW

_UNLIKELY = 1e-3  # a streak of outliers with less chance than this is not luck
_LONGEST_STREAK = 8  # less than the margin by which a rewind goes back before a spike


@dataclass
class HardData:
    """What is known of a run's hard text. Each checkpoint stores it as JSON. Sources go by their mixture names."""

    outliers: list[int] = field(default_factory=list)  # steps, within the last WINDOW
    last_learned: int = 0  # the last outlier that was trained on as hard data
    last_seen: dict[str, int] = field(default_factory=dict)  # when each source last caused an outlier
    named: list[str] = field(default_factory=list)  # the sources that an event has named as hard

    def record_outlier(self, step: int) -> int:
        """Count an outlier at `step`, and return how many there have now been in a row."""
        self.outliers = [earlier for earlier in self.outliers if earlier > step - WINDOW]
        self.outliers.append(step)
        # The steps rise, so those of the streak are the ones that lie as many steps back as places back.
        return sum(outlier == step - places for places, outlier in enumerate(reversed(self.outliers)))

    def by_chance(self, streak: int) -> bool:
        """Whether hard batches, at their recent rate, may come that many times in a row."""
        rate = min(0.5, (len(self.outliers) - streak + 1) / WINDOW)
        longest_by_luck = math.ceil(math.log(_UNLIKELY) / math.log(rate))
        return streak <= min(_LONGEST_STREAK, longest_by_luck)

    def known_source_seen_recently(self, step: int) -> bool:
        """Whether a source that is known to be hard caused a recent outlier.

        A new one is then taken to be hard data too, since looking up each source would cost a share of a small step.
        """
        return any(self.seen_within(source, step, WINDOW) for source in self.named)

    def seen_within(self, source: str, step: int, steps: int) -> bool:
        """Whether that source caused an outlier in the `steps` steps before `step`."""
        return source in self.last_seen and step - self.last_seen[source] <= steps
