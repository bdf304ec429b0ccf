"""The batch size of each step. Imports no torch.

`train.steps` and the learning rate's schedule are in steps of the first batch size, so a ramp changes neither the
run's tokens nor the shape of its schedule over them.
"""

import math
from dataclasses import dataclass, replace

from .keys import Config


@dataclass(frozen=True)
class Sizes:
    """Batch sizes by step. The last one holds for all later steps."""

    stages: tuple[tuple[int, int], ...]  # (first step, sequences), from step 1
    first_sample: int = 0

    def at(self, step: int) -> int:
        return next(size for first, size in reversed(self.stages) if first <= step)

    def before(self, step: int) -> int:
        """The sequences that the steps before `step` take."""
        ends = [*(first for first, _ in self.stages[1:]), step]
        return sum(size * max(0, min(end, step) - first) for (first, size), end in zip(self.stages, ends, strict=True))

    def reaching(self, sequences: int) -> int:
        """The first step after which that many sequences have been taken."""
        first, size = [stage for stage in self.stages if self.before(stage[0]) <= sequences][-1]
        return first - 1 - (self.before(first) - sequences) // size

    def then(self, first: int, size: int) -> "Sizes":
        return replace(self, stages=(*(stage for stage in self.stages if stage[0] < first), (first, size)))


def planned(config: Config, grown: list[list[int]] | None = None, first_sample: int = 0) -> Sizes:
    """The explicit schedule, or else the stages that following the noise scale has `grown` so far."""
    sizes = Sizes(config.train.earlier_batches or ((1, config.train.batch_size),), first_sample)
    for tokens, size in config.ramp.schedule or ():
        sizes = sizes.then(sizes.reaching(math.ceil(round(tokens) / config.model.seq_len)) + 1, size)
    for first, size in grown or ():
        sizes = sizes.then(first, size)
    return sizes


def last_step(config: Config, sizes: Sizes) -> int:
    return sizes.reaching(config.train.steps * config.train.batch_size)


def batch_at(config: Config, sizes: Sizes, step: int) -> int:
    """The run's last batch is cut to fit its length."""
    left = config.train.steps * config.train.batch_size - sizes.before(step)
    return min(sizes.at(step), left) if left > 0 else sizes.at(step)


def stage_sizes(config: Config) -> list[int]:
    """Every batch size that the ramp can reach, from the smallest."""
    sizes = {config.train.batch_size, *(size for _, size in config.ramp.schedule or ())}
    while config.ramp.follow and max(sizes) < config.largest_batch:
        sizes.add(min(2 * max(sizes), config.largest_batch))
    return sorted(sizes)


def suited_batch(tokens: float) -> float:
    """The best batch, in tokens, for a run so long, by Step Law's published fit."""
    return float(0.58 * tokens**0.571)
