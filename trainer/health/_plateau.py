"""A learning rate far too high need not make the loss rise: the model may just never get past guessing. No torch."""

from ...model.parametrization import usual_rate
from ..config import Config


def far_above_usual(config: Config, lr: float) -> bool:
    return config.optim.algorithm.startswith("adam") and lr > 5 * usual_rate(config.model)


def no_better_than(guessing: float, loss: float) -> bool:
    return loss >= guessing - min(0.25, 0.1 * guessing)
