"""Every rule that depends on the model's size: init, learning rates, decay, eps and forward multipliers.

Under muP with AdamW, and with m = width / base_width:

                        init std      learning rate    weight decay    eps
    embedding, head     1             1                1               1 / m
    hidden matrices     1 / sqrt(m)   1 / m            m               1 / m

The logits are multiplied by 1 / m, and attention's scores by sqrt(base_head_dim) / head_dim, which is the usual
1 / sqrt(head_dim) unless model.base_head_dim is set.
`model.without` turns single rules off, to show what each is for.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from .shape import MupRule, Shape

_USUAL_MUON_RATE = 0.04  # the best rates that were measured, in short runs, lie from 0.02 to 0.1
# Under Muon, the embedding's rate over the head's, which is optim.adamw_lr_mult x optim.lr. To keep up with Muon's
# matrices, the embedding needs a higher rate than the head can take.
_MUON_EMBEDDING_LR_MULT = 6.0


@dataclass(frozen=True)
class ParameterScaling:
    """How one parameter starts, and the factors on the optimizer's base values."""

    init_std: float | None  # None: a gain, which starts at one, or a bias, at zero
    lr: float
    weight_decay: float
    eps: float


def _follows(shape: Shape, rule: MupRule) -> bool:
    """Whether that rule of muP is in force."""
    return shape.parametrization == "mup" and rule not in shape.without


def _width_ratio(shape: Shape, rule: MupRule) -> float:
    """Return muP's m = width / base_width where that rule is in force, and 1 where it is not."""
    return shape.width / shape.base_width if _follows(shape, rule) else 1.0


def attention_scale(shape: Shape) -> float:
    """Return the factor on q . k. muP's falls as 1 / head_dim, and equals the standard one at the base head size."""
    if _follows(shape, "attention_scale"):
        return math.sqrt(shape.base_head_dim or shape.head_dim) / shape.head_dim
    return shape.head_dim**-0.5


def logit_scale(shape: Shape) -> float:
    """Return the factor on the logits."""
    return shape.output_mult / _width_ratio(shape, "logit_scale")


def branch_scale(shape: Shape) -> float:
    """Return the factor on each residual branch: CompleteP's base_depth / depth, or 1 with no base depth."""
    return shape.base_depth / shape.depth if shape.base_depth else 1.0


def base_std(shape: Shape) -> float:
    """Return the initial standard deviation before any rule scales it: `init_std`, or else 1 / sqrt(fan-in)."""
    fan_in = shape.base_width if shape.parametrization == "mup" else shape.width
    return shape.init_std or fan_in**-0.5


def usual_rate(shape: Shape, muon: bool = False) -> float:
    """Return the size of a good `optim.lr`. At Adam's, one step can change a hidden layer's output by about 1."""
    if muon:
        return _USUAL_MUON_RATE / _muon_factor(shape, "hidden_lr")
    return _width_ratio(shape, "hidden_lr") / shape.width


def _muon_factor(shape: Shape, rule: MupRule) -> float:
    """Return that rule's factor for a matrix that Muon trains.

    An orthogonal update changes a layer's output by as much at any width, so the factor is 1. Leaving the rule out
    applies Adam's 1 / m instead, to show that it is wrong here.
    """
    if shape.parametrization == "mup" and rule in shape.without:
        return shape.base_width / shape.width
    return 1.0


class HiddenMatrix(NamedTuple):
    """The size of a block's matrix, which may be several projections stacked, such as queries, keys and values."""

    splits: tuple[int, ...]  # the rows of each projection
    columns: int


def hidden_matrices(shape: Shape) -> dict[str, HiddenMatrix]:
    """Return the blocks' matrices by parameter name. Muon trains these, and orthogonalizes each projection apart."""
    block = {
        "attention.qkv": HiddenMatrix((shape.query_width, shape.kv_width, shape.kv_width), shape.width),
        "attention.out": HiddenMatrix((shape.width,), shape.query_width),
        "mlp.gate_up": HiddenMatrix((shape.mlp_width, shape.mlp_width), shape.width),
        "mlp.down": HiddenMatrix((shape.width,), shape.mlp_width),
    }
    return {f"blocks.{index}.{name}.weight": matrix for index in range(shape.depth) for name, matrix in block.items()}


def rule_for(name: str, shape: Shape, muon: bool = False) -> ParameterScaling:
    """Return the rule for the decoder's parameter of that name. With `muon`, the hidden matrices are Muon's.

    Neither optimizer's rate depends on the depth: both normalize their update, and `branch_scale` does the rest.
    """
    in_block = name.startswith("blocks.")
    # Gradients shrink with the width and with the branch scale, and eps must shrink with them.
    depth_factor = branch_scale(shape) if in_block else 1.0
    eps = depth_factor / _width_ratio(shape, "eps")

    # Gains and biases.
    if name.endswith(("norm.weight", ".bias")):
        return ParameterScaling(None, lr=1.0, weight_decay=0.0, eps=eps)

    # The embedding and the head.
    if muon and name == "embedding" and not shape.tie_embeddings:
        # Keep lr x weight decay unchanged, or the rows of rare tokens would fade between their updates.
        return ParameterScaling(
            base_std(shape), lr=_MUON_EMBEDDING_LR_MULT, weight_decay=1 / _MUON_EMBEDDING_LR_MULT, eps=eps
        )
    if not in_block:
        return ParameterScaling(base_std(shape), lr=1.0, weight_decay=1.0, eps=eps)

    # Hidden matrices.
    std = base_std(shape) / math.sqrt(_width_ratio(shape, "hidden_init"))
    if shape.scale_residual_init and name.endswith(("out.weight", "down.weight")):
        # GPT-2's 1 / sqrt(branches). Under CompleteP the branch scale does this job, so the base depth counts.
        std /= math.sqrt(2 * (shape.base_depth or shape.depth))
    # Under either optimizer, lr x weight decay is the same at every width.
    if muon:
        lr = _muon_factor(shape, "hidden_lr")
        weight_decay = 1 / _muon_factor(shape, "hidden_decay")
    else:
        lr = 1 / _width_ratio(shape, "hidden_lr")
        weight_decay = _width_ratio(shape, "hidden_decay")
    return ParameterScaling(std, lr, weight_decay, eps)
