"""The batch size of each step. Imports no torch.

`train.steps` and the learning rate's schedule are in steps of the first batch size, so a ramp changes neither the
run's tokens nor the shape of its schedule over them.
"""

import math
from dataclasses import dataclass, replace

from .keys import Config


@dataclass(frozen=True)
class Sizes:
    """A run's batch sizes by step. The last one holds for all later steps."""

    stages: tuple[tuple[int, int], ...]  # (first step, sequences in a batch), from step 1
    first_sample: int = 0  # the global index of step 1's first sequence

    def at(self, step: int) -> int:
        """Return the batch size of that step."""
        return next(size for first, size in reversed(self.stages) if first <= step)

    def spans(self, last_end: int) -> list[tuple[int, int, int]]:
        """Return each stage's first step, the step after its last, and its size. The last stage ends at `last_end`."""
        ends = [first for first, _ in self.stages[1:]] + [last_end]
        return [(first, end, size) for (first, size), end in zip(self.stages, ends, strict=True)]

    def before(self, step: int) -> int:
        """Return the number of sequences that the steps before `step` take."""
        sequences = 0
        for first, end, size in self.spans(step):
            steps = max(0, min(end, step) - first)
            sequences += steps * size
        return sequences

    def reaching(self, sequences: int) -> int:
        """Return the first step after which that many sequences have been taken."""
        begun = [(first, size) for first, size in self.stages if self.before(first) <= sequences]
        first, size = begun[-1]
        left = sequences - self.before(first)
        steps_in_stage = (left + size - 1) // size  # rounded up
        return first - 1 + steps_in_stage

    def then(self, first: int, size: int) -> "Sizes":
        """Return these sizes, but with `size` from the step `first` on."""
        earlier = [(start, old_size) for start, old_size in self.stages if start < first]
        return replace(self, stages=(*earlier, (first, size)))


def planned(config: Config, grown: list[list[int]] | None = None, first_sample: int = 0) -> Sizes:
    """Return the sizes under `ramp.schedule`, or with the stages that following the noise scale has `grown` so far."""
    first_stages = config.train.earlier_batches or ((1, config.train.batch_size),)
    sizes = Sizes(first_stages, first_sample)
    for tokens, size in config.ramp.schedule or ():
        sequences = math.ceil(round(tokens) / config.model.seq_len)
        sizes = sizes.then(sizes.reaching(sequences) + 1, size)
    for first, size in grown or ():
        sizes = sizes.then(first, size)
    return sizes


def last_step(config: Config, sizes: Sizes) -> int:
    """Return the step at which the run has taken all its sequences. A ramp makes that sooner than `train.steps`."""
    return sizes.reaching(config.train.steps * config.train.batch_size)


def batch_at(config: Config, sizes: Sizes, step: int) -> int:
    """Return the number of sequences in that step's batch. The run's last batch is cut to fit the run's length."""
    left = config.train.steps * config.train.batch_size - sizes.before(step)
    return min(sizes.at(step), left) if left > 0 else sizes.at(step)


def stage_sizes(config: Config) -> list[int]:
    """Return every batch size that the ramp can reach, from the smallest."""
    sizes = {config.train.batch_size}
    sizes.update(size for _, size in config.ramp.schedule or ())
    while config.ramp.follow and max(sizes) < config.largest_batch:
        sizes.add(min(2 * max(sizes), config.largest_batch))
    return sorted(sizes)
