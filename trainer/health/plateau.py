"""A learning rate far too high need not make the loss rise: the model may just never get past guessing. No torch."""

from ..config import Config

_FAR_ABOVE = 5  # times the usual learning rate
# A model that learns beats guessing by the smaller of these.
_LEAST_GAIN_NATS = 0.25
_LEAST_GAIN_SHARE = 0.1


def far_above_usual(config: Config, lr: float) -> bool:
    """Whether that learning rate is far above the usual one for this model and optimizer, where one is known."""
    return config.usual_lr is not None and lr > _FAR_ABOVE * config.usual_lr


def is_only_guessing(guessing: float, loss: float) -> bool:
    """Whether `loss` is hardly lower than the loss of `guessing` each token by its frequency."""
    return loss >= guessing - min(_LEAST_GAIN_NATS, _LEAST_GAIN_SHARE * guessing)
