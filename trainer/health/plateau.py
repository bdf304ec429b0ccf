"""A learning rate far too high need not make the loss rise: the model may just never get past guessing. No torch."""

from ..config import Config
from ..config.rules import REAL_SIZE

# Times the usual learning rate of a short run, and times the untuned one. Published best runs have up to twice that.
_FAR_ABOVE_USUAL, _FAR_ABOVE_UNTUNED = 5, 3
# A model that learns beats guessing by the smaller of these.
_LEAST_GAIN_NATS = 0.25
_LEAST_GAIN_SHARE = 0.1


def far_above_usual(config: Config, lr: float) -> bool:
    """Whether that learning rate is far above the usual one for this model and optimizer, where one is known."""
    if config.usual_lr is None:
        return False
    if config.optim.is_muon and config.model.parameters >= REAL_SIZE:  # where Muon wants less than in a small run
        return lr > _FAR_ABOVE_UNTUNED * config.untuned_lr
    return lr > _FAR_ABOVE_USUAL * config.usual_lr and lr > _FAR_ABOVE_UNTUNED * config.untuned_lr


def is_only_guessing(guessing: float, loss: float) -> bool:
    """Whether `loss` is hardly lower than the loss of `guessing` each token by its frequency."""
    return loss >= guessing - min(_LEAST_GAIN_NATS, _LEAST_GAIN_SHARE * guessing)
