"""The learning rate as a pure function of the position in the run."""

import math

from .batch_sizes import Sizes
from .keys import Config, ScheduleConfig


def default_warmup(steps: int) -> int:
    """Adam's second moment needs about 100 steps to settle, however short 2% of the run is."""
    return max(round(0.02 * steps), min(100, steps // 5))


def warmup_steps(schedule: ScheduleConfig, steps: int) -> int:
    if schedule.warmup is None:
        return default_warmup(steps)
    return round(schedule.warmup * steps if schedule.warmup < 1 else schedule.warmup)


def decay_start(schedule: ScheduleConfig, steps: int) -> int:
    """The last step at the peak rate."""
    warmup = warmup_steps(schedule, steps)
    if schedule.kind == "cosine":
        return warmup
    return max(warmup, steps - max(1, round(schedule.decay_fraction * steps)))


def rate_share(schedule: ScheduleConfig, step: float, steps: int) -> float:
    """The share of the peak rate at `step`, which counts from 1. It is never zero."""
    share = _planned_share(schedule, step, steps)
    if schedule.rewarmup and (first := schedule.rewarmup[0]) < step < (last := schedule.rewarmup[1]):
        before = schedule.rewarmup[2]
        return before + (share - before) * (step - first) / (last - first)
    return share


def _planned_share(schedule: ScheduleConfig, step: float, steps: int) -> float:
    warmup, start = warmup_steps(schedule, steps), decay_start(schedule, steps)
    if step <= warmup:
        return step / warmup
    if step <= start:
        return 1.0
    length = max(1, steps - start)
    # A step at a learning rate of zero would be wasted, so a floor of zero is reached just after the last one.
    done = min(step - start, length) / (length + 1 if schedule.floor == 0 else length)
    if schedule.kind == "cosine":
        left = (1 + math.cos(math.pi * done)) / 2
    else:
        left = 1 - (math.sqrt(done) if schedule.decay == "sqrt" else done)
    return schedule.floor + (1 - schedule.floor) * left


def last_warmup_step(config: Config, sizes: Sizes) -> int:
    """The warm-up is counted in steps of the first batch size, so a ramp ends it sooner."""
    return sizes.reaching(warmup_steps(config.schedule, config.train.steps) * config.train.batch_size)
