"""The learning rate as a pure function of the position in the run."""

import math

from .batch_sizes import Sizes
from .keys import Config, ScheduleConfig

_WARMUP_SHARE = 0.02
_SETTLING_STEPS = 100  # Adam's second moment needs about this many, however short that share of the run is


def default_warmup(steps: int) -> int:
    """Return the warm-up's steps: 2% of the run, but at least 100, or a fifth of a run too short for that."""
    return max(round(_WARMUP_SHARE * steps), min(_SETTLING_STEPS, steps // 5))


def warmup_steps(schedule: ScheduleConfig, steps: int) -> int:
    """Return the warm-up's steps, in a run of that many. A `schedule.warmup` under 1 is a share of the run."""
    if schedule.warmup is None:
        return default_warmup(steps)
    if schedule.warmup < 1:
        return round(schedule.warmup * steps)
    return round(schedule.warmup)


def decay_start(schedule: ScheduleConfig, steps: int) -> int:
    """Return the last step at the peak learning rate."""
    warmup = warmup_steps(schedule, steps)
    if schedule.kind == "cosine":
        return warmup
    cooldown = max(1, round(schedule.decay_fraction * steps))
    return max(warmup, steps - cooldown)


def rate_share(schedule: ScheduleConfig, step: float, steps: int) -> float:
    """Return the share of the peak learning rate at `step`, which counts from 1. It is never zero."""
    share = _planned_share(schedule, step, steps)
    if schedule.rewarmup:  # a branch moves in a line from its parent's rate to its own schedule
        first, last, parents_share = schedule.rewarmup
        if first < step < last:
            return parents_share + (share - parents_share) * (step - first) / (last - first)
    return share


def _planned_share(schedule: ScheduleConfig, step: float, steps: int) -> float:
    """Return the share under the schedule itself: a linear warm-up, the peak, and a decay to `schedule.floor`."""
    warmup = warmup_steps(schedule, steps)
    if step <= warmup:
        return step / warmup
    start = decay_start(schedule, steps)
    if step <= start:
        return 1.0

    length = max(1, steps - start)
    # A step at a learning rate of zero would be wasted, so a floor of zero is reached just after the last one.
    steps_to_floor = length + 1 if schedule.floor == 0 else length
    done = min(step - start, length) / steps_to_floor
    if schedule.kind == "cosine":
        left = (1 + math.cos(math.pi * done)) / 2
    elif schedule.decay == "sqrt":
        left = 1 - math.sqrt(done)
    else:
        left = 1 - done
    return schedule.floor + (1 - schedule.floor) * left


def last_warmup_step(config: Config, sizes: Sizes) -> int:
    """Return the step that ends the warm-up. That counts steps of the first batch size, so a ramp ends it sooner."""
    return sizes.reaching(warmup_steps(config.schedule, config.train.steps) * config.train.batch_size)
