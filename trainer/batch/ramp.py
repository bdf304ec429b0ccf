"""When a ramp grows the batch, and the learning rate that goes with a batch. Imports no torch."""

from ..config import Config
from ..config.batch_sizes import Sizes
from ..config.schedule import rate_share
from ..run.recovery import Recovery
from .noise import Estimate


def rate_factor(config: Config, batch_size: int) -> float:
    return (batch_size / config.train.batch_size) ** config.ramp.lr_exponent


def learning_rate(config: Config, recovery: Recovery, position: float, batch_size: int) -> float:
    """The one that a step uses: optim.lr, lowered by rewinds, on the schedule, and scaled for the batch.

    `position` is in steps of the first batch size. muP's factors for each parameter come on top.
    """
    scheduled = recovery.applied_to(config.optim).lr * rate_share(config.schedule, position, config.train.steps)
    return scheduled * rate_factor(config, batch_size)


def next_size(config: Config, sizes: Sizes, step: int, noise: Estimate | None, settle: int) -> int | None:
    """Twice the batch, once the estimate surely allows it and the last change is `settle` steps old."""
    first, size = sizes.stages[-1]
    larger = min(2 * size, config.largest_batch)
    if not config.ramp.follow or noise is None or larger == size or step - first + 1 < settle:
        return None
    return larger if config.ramp.multiple * noise.low >= larger * config.model.seq_len else None
