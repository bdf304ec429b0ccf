"""A learning rate far too high need not make the loss rise: the model may just never get past guessing. No torch."""

from ..config import Config


def far_above_usual(config: Config, lr: float) -> bool:
    return config.usual_lr is not None and lr > 5 * config.usual_lr


def no_better_than(guessing: float, loss: float) -> bool:
    return loss >= guessing - min(0.25, 0.1 * guessing)
