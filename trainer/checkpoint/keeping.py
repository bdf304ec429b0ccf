"""The steps that a run saves and keeps, whatever `checkpoint.every` and `checkpoint.keep` are."""

from ..config import Config
from ..config.batch_sizes import Sizes
from ..config.schedule import decay_start


def is_milestone(config: Config, step: int) -> bool:
    """Whether `checkpoint.keep_every` keeps that step for good. Step 0 is never one."""
    every = config.checkpoint.keep_every
    return bool(every and step and step % every == 0)


def last_stable_step(config: Config, sizes: Sizes) -> int | None:
    """Return the last step before a WSD schedule's cooldown, from which the run can be extended. Cosine has none."""
    if config.schedule.kind != "wsd":
        return None
    samples = decay_start(config.schedule, config.train.steps) * config.train.batch_size
    step = sizes.reaching(samples)
    # Under a ramp the cooldown may begin within that step, and then the one before is the last at the peak rate.
    return step if sizes.before(step + 1) == samples else step - 1
