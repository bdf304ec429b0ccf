"""Every rule that depends on the model's size: init, learning rates, decay, eps and forward multipliers.

Under muP with AdamW, and with m = width / base_width:

                        init std      learning rate    weight decay    eps
    embedding, head     1             1                1               1 / m
    hidden matrices     1 / sqrt(m)   1 / m            m               1 / m
    other outputs       1 / m         1 / m            m               1 / m

The logits are multiplied by 1 / m, and attention's scores by sqrt(base_head_dim) / head_dim, which is the usual
1 / sqrt(head_dim) unless model.base_head_dim is set.
`model.without` turns single rules off, to show what each is for.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import NamedTuple, cast

from .anatomy import ArchitectureError, Role
from .shape import MupRule, Shape

NETWORK = "network."  # how the name of each parameter of an adopted network begins
_USUAL_MUON_RATE = 0.04  # the best rates that were measured, in short runs, lie from 0.02 to 0.1
# Under Muon, the embedding's rate over the head's, which is optim.adamw_lr_mult x optim.lr. To keep up with Muon's
# matrices, the embedding needs a higher rate than the head can take.
_MUON_EMBEDDING_LR_MULT = 6.0
# An output such as a router starts near zero. It would in a wide model anyway, and so a narrow one behaves alike.
_OUTPUT_INIT = 0.125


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
    of_a_smaller_head = _embedding_shrinkage(shape) if shape.tie_embeddings else 1.0
    return shape.output_mult * of_a_smaller_head / _width_ratio(shape, "logit_scale")


def _embedding_shrinkage(shape: Shape) -> float:
    """Return what the embedding's init and rate are divided by, in a network that multiplies it by a growing factor."""
    if not shape.architecture or shape.parametrization != "mup":
        return 1.0
    return float((shape.width / shape.base_width) ** shape.architecture.embedding_growth)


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


def as_hidden_matrix(size: Sequence[int]) -> HiddenMatrix:
    """A tensor of more than two axes is a stack of matrices, such as one for each expert."""
    *stack, rows, columns = size
    return HiddenMatrix((rows,) * math.prod(stack), columns)


def hidden_matrices(shape: Shape) -> dict[str, HiddenMatrix]:
    """Return the blocks' matrices by parameter name. Muon trains these, and orthogonalizes each projection apart."""
    if anatomy := shape.architecture:
        return {
            NETWORK + weight.name.replace("*", str(index)): as_hidden_matrix(anatomy.size_of(weight, shape.width))
            for weight in anatomy.weights
            if weight.role == "hidden"
            for index in range(round(weight.copies * (shape.depth if weight.in_block else 1)))
        }
    block = {
        "attention.qkv": HiddenMatrix((shape.query_width, shape.kv_width, shape.kv_width), shape.width),
        "attention.out": HiddenMatrix((shape.width,), shape.query_width),
        "mlp.gate_up": HiddenMatrix((shape.mlp_width, shape.mlp_width), shape.width),
        "mlp.down": HiddenMatrix((shape.width,), shape.mlp_width),
    }
    return {f"blocks.{index}.{name}.weight": matrix for index in range(shape.depth) for name, matrix in block.items()}


def role_asked(name: str, shape: Shape) -> Role | None:
    """Return the role that model.roles gives that parameter. The last entry that matches it counts."""
    entries = (entry.rpartition(":") for entry in reversed(shape.roles))
    return next((cast(Role, role) for pattern, _, role in entries if fnmatchcase(name, pattern)), None)


def unknown_role(name: str) -> ArchitectureError:
    return ArchitectureError(
        f"the role of the parameter {name} under muP cannot be told. Give it, as in 'model.roles=[{name}:vector]'. "
        "It is input if only its outputs grow with the width, output if only its inputs do, hidden if both do, and "
        "vector if it is applied to each channel apart"
    )


def role_of(name: str, shape: Shape) -> Role:
    """Return the role of the model's parameter of that name. One that is not known is an error."""
    if shape.architecture:
        return shape.architecture.weight(name.removeprefix(NETWORK)).role
    if asked := role_asked(name, shape):
        return asked
    if name.endswith(("norm.weight", ".bias")):
        return "vector"
    if name == "embedding":
        return "tied" if shape.tie_embeddings else "input"
    if name == "head":
        return "head"
    if name.startswith("blocks.") and name.endswith(".weight"):
        return "hidden"
    raise unknown_role(name)


def is_token_table(name: str, shape: Shape) -> bool:
    """Whether that parameter is the embedding."""
    if not shape.architecture:
        return name == "embedding"
    weight = shape.architecture.weight(name.removeprefix(NETWORK))
    return weight.role in ("input", "tied") and weight.size[0] == shape.vocab_size


def _ends_a_branch(name: str, shape: Shape) -> bool:
    if shape.architecture:
        return shape.architecture.weight(name.removeprefix(NETWORK)).ends_a_branch
    return name.endswith(("out.weight", "down.weight"))


def hidden_rule(shape: Shape, muon: bool = False, ends_a_branch: bool = False) -> ParameterScaling:
    """Return the rule for a hidden matrix. With `muon`, it is Muon's."""
    std = base_std(shape) / math.sqrt(_width_ratio(shape, "hidden_init"))
    if shape.zero_init and ends_a_branch:
        std = 0.0
    elif shape.scale_residual_init and ends_a_branch:
        # GPT-2's 1 / sqrt(branches). Under CompleteP the branch scale does this job, so the base depth counts.
        std /= math.sqrt(2 * (shape.base_depth or shape.depth))
    # Under either optimizer, lr x weight decay is the same at every width.
    if muon:
        lr = _muon_factor(shape, "hidden_lr")
        weight_decay = 1 / _muon_factor(shape, "hidden_decay")
    else:
        lr = 1 / _width_ratio(shape, "hidden_lr")
        weight_decay = _width_ratio(shape, "hidden_decay")
    return ParameterScaling(std, lr, weight_decay, eps=branch_scale(shape) / _width_ratio(shape, "eps"))


def rule_for(name: str, shape: Shape, muon: bool = False) -> ParameterScaling:
    """Return the rule for the model's parameter of that name. With `muon`, the hidden matrices are Muon's.

    Neither optimizer's rate depends on the depth: both normalize their update, and `branch_scale` does the rest.
    """
    role = role_of(name, shape)
    if role == "hidden":
        return hidden_rule(shape, muon, _ends_a_branch(name, shape))

    # Gradients shrink with the width and with the branch scale, and eps must shrink with them.
    depth_factor = branch_scale(shape) if name.startswith("blocks.") else 1.0
    eps = depth_factor / _width_ratio(shape, "eps")
    if role == "vector":
        return ParameterScaling(None, lr=1.0, weight_decay=0.0, eps=eps)
    if role == "output":  # it has no factor in the forward pass, as the head has
        ratio = _width_ratio(shape, "logit_scale")
        return ParameterScaling(_OUTPUT_INIT * base_std(shape) / ratio, lr=1 / ratio, weight_decay=ratio, eps=eps)
    if not is_token_table(name, shape):
        return ParameterScaling(base_std(shape), lr=1.0, weight_decay=1.0, eps=eps)

    # The embedding keeps lr x weight decay unchanged, or the rows of rare tokens would fade between their updates.
    shrinkage = _embedding_shrinkage(shape)
    lr = (_MUON_EMBEDDING_LR_MULT if muon and role == "input" else 1.0) / shrinkage
    return ParameterScaling(base_std(shape) / shrinkage, lr=lr, weight_decay=1 / lr, eps=eps * shrinkage)
