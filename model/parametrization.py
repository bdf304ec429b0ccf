"""Every rule that depends on the model's size: init, rates, decay, eps and forward multipliers."""

import math
from dataclasses import dataclass

from .shape import Shape


@dataclass(frozen=True)
class Rule:
    """How one parameter starts, and the factors on the optimizer's base values."""

    init_std: float | None  # None: a gain, which starts at one
    lr: float
    weight_decay: float
    eps: float


def width_ratio(shape: Shape) -> float:
    """muP's m. Standard parametrization is muP with m = 1 at every width."""
    return shape.width / shape.base_width if shape.parametrization == "mup" else 1.0


def attention_scale(shape: Shape) -> float:
    if shape.parametrization == "mup":
        return math.sqrt(shape.base_head_dim or shape.head_dim) / shape.head_dim
    return shape.head_dim**-0.5


def logit_scale(shape: Shape) -> float:
    return shape.output_mult / width_ratio(shape)


def rule_for(name: str, shape: Shape) -> Rule:
    """The rule for the decoder's parameter of that name."""
    m = width_ratio(shape)
    std = shape.init_std or math.sqrt(m / shape.width)
    if name.endswith("norm.weight"):
        return Rule(None, lr=1.0, weight_decay=0.0, eps=1 / m)
    if not name.startswith("blocks."):
        return Rule(std, lr=1.0, weight_decay=1.0, eps=1 / m)
    if shape.scale_residual_init and name.endswith(("out.weight", "down.weight")):
        std /= math.sqrt(2 * shape.depth)
    return Rule(std / math.sqrt(m), lr=1 / m, weight_decay=m, eps=1 / m)
