"""When a ramp grows the batch, and the learning rate that goes with a batch. Imports no torch."""

from ..config import Config
from ..config.batch_sizes import Sizes
from ..config.schedule import rate_share
from ..run.recovery import Recovery
from .noise import Estimate


def rate_factor(config: Config, batch_size: int) -> float:
    """Return the factor on the learning rate for a batch of that size. It is 1 for the run's first size."""
    return (batch_size / config.train.batch_size) ** config.ramp.lr_exponent


def learning_rate(config: Config, recovery: Recovery, position: float, batch_size: int) -> float:
    """Return a step's learning rate: optim.lr, lowered by rewinds, on the schedule, and scaled for the batch.

    `position` is in steps of the first batch size. muP's factors for each parameter come on top.
    """
    peak = recovery.applied_to(config.optim).lr
    scheduled = peak * rate_share(config.schedule, position, config.train.steps)
    return scheduled * rate_factor(config, batch_size)


def next_size(config: Config, sizes: Sizes, step: int, noise: Estimate | None, settle: int) -> int | None:
    """Return the doubled batch size, if the ramp follows the noise scale and that surely allows it. Else return None.

    Each size is kept for at least `settle` steps.
    """
    if not config.ramp.follow or noise is None:
        return None
    first_step, size = sizes.stages[-1]
    larger = min(2 * size, config.largest_batch)
    steps_at_size = step - first_step + 1
    if larger == size or steps_at_size < settle:
        return None
    allowed_tokens = config.ramp.multiple * noise.low
    return larger if allowed_tokens >= larger * config.model.seq_len else None
