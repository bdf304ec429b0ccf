"""Every rule that depends on the model's size: init, rates, decay, eps and forward multipliers."""

import math
from dataclasses import dataclass

from .shape import MupRule, Shape

_USUAL_MUON_RATE = 0.04  # the best rates that were measured, in short runs, lie from 0.02 to 0.1
_MUON_EMBEDDING_LR = 6.0  # to keep up with Muon's matrices, the embedding needs a higher rate than the head can take


@dataclass(frozen=True)
class Rule:
    """How one parameter starts, and the factors on the optimizer's base values."""

    init_std: float | None  # None: a gain, which starts at one, or a bias, at zero
    lr: float
    weight_decay: float
    eps: float


def _follows(shape: Shape, rule: MupRule) -> bool:
    return shape.parametrization == "mup" and rule not in shape.without


def _m(shape: Shape, rule: MupRule) -> float:
    """muP's width ratio, as that rule sees it. Standard parametrization has m = 1 at every width."""
    return shape.width / shape.base_width if _follows(shape, rule) else 1.0


def attention_scale(shape: Shape) -> float:
    if _follows(shape, "attention_scale"):
        return math.sqrt(shape.base_head_dim or shape.head_dim) / shape.head_dim
    return shape.head_dim**-0.5


def logit_scale(shape: Shape) -> float:
    return shape.output_mult / _m(shape, "logit_scale")


def branch_scale(shape: Shape) -> float:
    """CompleteP's 1 / L on each residual branch."""
    return shape.base_depth / shape.depth if shape.base_depth else 1.0


def base_std(shape: Shape) -> float:
    return shape.init_std or (shape.base_width if shape.parametrization == "mup" else shape.width) ** -0.5


def usual_rate(shape: Shape, muon: bool = False) -> float:
    """The size of a good rate. Adam's is that at which one step can change a hidden layer's output by about 1."""
    if muon:
        return _USUAL_MUON_RATE / _muon_factor(shape, "hidden_lr")
    return _m(shape, "hidden_lr") / shape.width


def _muon_factor(shape: Shape, rule: MupRule) -> float:
    """An orthogonal update changes a layer's output by as much at any width, so the factor is 1.

    Leaving a rule out applies Adam's instead, to show that it is wrong here.
    """
    return shape.base_width / shape.width if shape.parametrization == "mup" and rule in shape.without else 1.0


def hidden_matrices(shape: Shape) -> dict[str, tuple[tuple[int, ...], int]]:
    """Those that Muon trains: the rows of each part that it orthogonalizes apart, and the columns."""
    width, keys, mlp = shape.width, shape.kv_heads * shape.head_dim, shape.mlp_width
    block = {
        "attention.qkv": ((shape.query_width, keys, keys), width),
        "attention.out": ((width,), shape.query_width),
        "mlp.gate_up": ((mlp, mlp), width),
        "mlp.down": ((width,), mlp),
    }
    return {f"blocks.{n}.{name}.weight": sizes for n in range(shape.depth) for name, sizes in block.items()}


def rule_for(name: str, shape: Shape, muon: bool = False) -> Rule:
    """The rule for the decoder's parameter of that name. With `muon`, the hidden matrices are Muon's.

    Neither optimizer's rate depends on the depth: both normalize their update, and `branch_scale` does the rest.
    """
    in_block = name.startswith("blocks.")
    eps = (branch_scale(shape) if in_block else 1.0) / _m(shape, "eps")
    if name.endswith(("norm.weight", ".bias")):
        return Rule(None, lr=1.0, weight_decay=0.0, eps=eps)
    if muon and name == "embedding" and not shape.tie_embeddings:
        # The decay per step stays, or the rows of rare tokens would fade between their updates.
        return Rule(base_std(shape), lr=_MUON_EMBEDDING_LR, weight_decay=1 / _MUON_EMBEDDING_LR, eps=eps)
    if not in_block:
        return Rule(base_std(shape), lr=1.0, weight_decay=1.0, eps=eps)
    std = base_std(shape) / math.sqrt(_m(shape, "hidden_init"))
    if shape.scale_residual_init and name.endswith(("out.weight", "down.weight")):
        # Under CompleteP the branch scale does this job, so the init stays that of the base depth.
        std /= math.sqrt(2 * (shape.base_depth or shape.depth))
    if muon:  # as under Adam, lr x weight decay is the same at every width
        return Rule(
            std, lr=_muon_factor(shape, "hidden_lr"), weight_decay=1 / _muon_factor(shape, "hidden_decay"), eps=eps
        )
    return Rule(std, lr=1 / _m(shape, "hidden_lr"), weight_decay=_m(shape, "hidden_decay"), eps=eps)
