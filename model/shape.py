"""A model's settings, and the sizes and costs that follow from them. Imports no torch."""

import math
from dataclasses import dataclass, field
from enum import Flag, auto
from fractions import Fraction
from typing import Annotated, Any, Literal, get_args

from annotated_types import Ge, Gt

from .anatomy import Anatomy, Role, parsed

Count = Annotated[int, Gt(0)]
Positive = Annotated[float, Gt(0)]
MupRule = Literal["hidden_init", "hidden_lr", "hidden_decay", "logit_scale", "attention_scale", "eps"]


class Trait(Flag):
    """What holds for a config key, besides its type. It is given in `Annotated`, for a key or for a whole section."""

    TEXT = auto()  # taken as typed, where Hydra would read brackets as a list and 007 as a number
    RESUME = auto()  # `resume` may change it
    BRANCH = auto()  # `critical-batch` may change it for its branches
    EVAL = auto()  # `eval` may change it
    SAMPLE = auto()  # `sample` may change it
    INCIDENTAL = auto()  # it changes how a study's trial is run, and not what the trial finds
    RETUNE = auto()  # a change to it outdates what tuning chose
    FIXED = auto()  # `branch` may not change it, since the stored state would mean something else
    ANY_COMMAND = RESUME | BRANCH | EVAL | SAMPLE


Text = Annotated[str | None, Trait.TEXT]

# Keys of `Shape` that say where a token stands. A run that goes on from another may change them, to read longer text.
ROPE_KEYS = ("rope_base", "rope_scaling", "rope_factor", "rope_original_len", "rope_turns", "rope_gain")
# The default `rope_turns`: the fewest and the most turns between which each kind of scaling blends. See rope.py.
USUAL_TURNS = {"llama3": (1.0, 4.0), "yarn": (1.0, 32.0)}
# Tensor cores want the output matrix's rows in whole tiles.
VOCAB_MULTIPLE = 64
# fp8 products need sizes that are multiples of this.
MLP_MULTIPLE = 16
# Up to this context, a CPU does bf16 attention faster by plain products than by the fused kernel.
SHORT_CONTEXT = 512
_LEAST_ATTENTION_RATIO = 0.001

# A chunk of the loss fits the cache on a CPU, and on a GPU is large enough to keep the products efficient.
_CPU_CHUNK_LOGITS = 2**21
_GPU_CHUNK_LOGITS = 2**28
_CHUNK_ROWS_MULTIPLE = 256
_FEWEST_CHUNK_ROWS = 512


def chunk_rows(vocab: int, device_type: str) -> int:
    """Return how many tokens the loss takes in one chunk."""
    logits = _GPU_CHUNK_LOGITS if device_type == "cuda" else _CPU_CHUNK_LOGITS
    rows = logits // vocab
    return max(_FEWEST_CHUNK_ROWS, rows - rows % _CHUNK_ROWS_MULTIPLE)


@dataclass(frozen=True)
class Shape:
    """The `model` section of the config; conf/config.yaml explains each key."""

    width: Count
    depth: Count
    head_dim: Count
    seq_len: Annotated[Count, Trait.EVAL | Trait.RETUNE]
    kv_group: Count
    mlp_ratio: Positive
    vocab_size: Count
    rope_base: Positive
    norm_eps: Positive
    qk_norm: bool
    tie_embeddings: bool
    z_loss: Annotated[float, Ge(0)]
    parametrization: Literal["mup", "standard"]
    base_width: Count
    base_head_dim: Count | None
    init_std: Positive | None
    scale_residual_init: bool
    input_mult: Positive
    output_mult: Positive
    base_depth: Count | None
    without: tuple[MupRule, ...]
    init_from: Text = None
    attention_ratio: Positive = 1.0
    qkv_bias: bool = False
    no_rope_every: Count | None = None
    rope_scaling: Literal["yarn", "llama3", "linear"] | None = None
    rope_factor: Annotated[float, Ge(1)] | None = None
    rope_original_len: Count | None = None
    rope_turns: tuple[Positive, Positive] | None = None
    rope_gain: Positive | None = None
    max_len: Count | None = None
    source: Text = None
    grown_from: Count | None = None
    config: Text = None
    module: Text = None
    options: dict[str, Any] | None = field(default=None, hash=False)
    roles: tuple[str, ...] = ()
    anatomy: Text = None
    zero_init: bool = False

    def __post_init__(self) -> None:
        self._check_rope_keys()
        self._check_architecture_keys()
        if self.base_depth and self.parametrization != "mup":
            raise ValueError("depth transfer (model.base_depth, sweep.depth) needs model.parametrization=mup")
        if self.head_dim % 2 and not (self.config or self.module):
            raise ValueError(f"model.head_dim={self.head_dim} must be even, because RoPE rotates pairs")
        if self.attention_ratio < _LEAST_ATTENTION_RATIO:
            raise ValueError(
                f"model.attention_ratio={self.attention_ratio} is under the limit of {_LEAST_ATTENTION_RATIO}"
            )
        if self.width % self.width_step:
            below = self.width // self.width_step * self.width_step
            nearest = " or ".join(str(width) for width in (below, below + self.width_step) if width)
            formula = "model.head_dim x model.kv_group"
            if self.attention_ratio != 1:
                formula += " / model.attention_ratio"
            raise ValueError(
                f"model.width={self.width} must be a multiple of {formula} = {self.width_step}; try {nearest}"
            )

    def _check_rope_keys(self) -> None:
        for key in ("rope_factor", "rope_original_len", "rope_turns", "rope_gain"):
            if not self.rope_scaling and getattr(self, key) is not None:
                raise ValueError(f"model.{key} needs model.rope_scaling, such as yarn")
        if self.rope_scaling and not (self.rope_factor and self.rope_original_len):
            raise ValueError("model.rope_scaling needs model.rope_factor and model.rope_original_len")
        if self.rope_gain and self.rope_scaling != "yarn":
            raise ValueError("model.rope_gain is for model.rope_scaling=yarn")
        if self.rope_turns and (self.rope_scaling == "linear" or self.rope_turns[0] >= self.rope_turns[1]):
            raise ValueError("model.rope_turns is [FEWEST,MOST], for model.rope_scaling=yarn or llama3")

    def _check_architecture_keys(self) -> None:
        for entry in self.roles:
            if entry.rpartition(":")[2] not in get_args(Role) or ":" not in entry:
                raise ValueError(f"model.roles: write {entry} as NAME:ROLE, with one of {', '.join(get_args(Role))}")
        if self.config and self.module:
            raise ValueError("model.config and model.module both name the architecture; give one")
        if not (self.config or self.module):
            if self.options or self.anatomy:
                raise ValueError("model.options and model.anatomy are for model.config or model.module")
            return
        if self.zero_init:  # another network may put a norm after a branch, where a zero has a huge gradient
            raise ValueError("model.zero_init is only for our own decoder; add model.zero_init=false")
        if self.base_depth:
            raise ValueError("depth transfer (model.base_depth, sweep.depth) is only for our own decoder")
        found = self.architecture
        if found and found.has_position_table and self.seq_len > found.context:
            raise ValueError(
                f"model.seq_len={self.seq_len}: {found.name} has a table of only {found.context} positions"
            )

    @property
    def architecture(self) -> Anatomy | None:
        """What was measured of the model, if it is not our decoder."""
        return parsed(self.anatomy) if self.anatomy else None

    @property
    def width_step(self) -> int:
        """The number that every width is a multiple of, since a model widens by whole groups of heads."""
        ratio = Fraction(self.attention_ratio).limit_denominator(2**16)
        return (self.head_dim * self.kv_group / ratio).numerator

    @property
    def heads(self) -> int:
        return self.query_width // self.head_dim

    @property
    def query_width(self) -> int:
        """The channels of all query heads together."""
        return round(self.width * self.attention_ratio)

    @property
    def max_context(self) -> int:
        """The longest text that the model is taken to handle."""
        return max(self.seq_len, self.max_len or 0)

    @property
    def kv_heads(self) -> int:
        return self.heads // self.kv_group

    @property
    def kv_width(self) -> int:
        """The channels of all key heads together. The value heads have as many."""
        return self.kv_heads * self.head_dim

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def mlp_width(self) -> int:
        return MLP_MULTIPLE * max(1, round(self.width * self.mlp_ratio / MLP_MULTIPLE))

    @property
    def padded_vocab(self) -> int:
        if self.architecture:
            return self.vocab_size
        return math.ceil(self.vocab_size / VOCAB_MULTIPLE) * VOCAB_MULTIPLE

    @property
    def block_matmul_parameters(self) -> int:
        """The weights in one block's matrices: q, k and v, attention's output, and the MLP's gate, up and down."""
        if self.architecture:
            return self.architecture.count(self.width, self.depth, only="hidden") // self.depth
        return self.width * (self.qkv_width + self.query_width + 3 * self.mlp_width)

    @property
    def parameters(self) -> int:
        """The number of stored weights, vocabulary padding included. A tied matrix counts once."""
        if self.architecture:
            return self.architecture.count(self.width, self.depth)
        block = self.block_matmul_parameters + 2 * self.width  # with its two norms
        if self.qk_norm:
            block += 2 * self.head_dim
        if self.qkv_bias:
            block += self.qkv_width
        embedding = self.padded_vocab * self.width
        head = 0 if self.tie_embeddings else embedding
        last_norm = self.width
        return embedding + self.depth * block + last_norm + head

    @property
    def active_parameters(self) -> int:
        """The weights that one token uses: all of them, but for the experts that it does not choose."""
        return self.architecture.count(self.width, self.depth, active=True) if self.architecture else self.parameters

    @property
    def block_forward_flops(self) -> int:
        """A token's FLOPs in one block's forward pass."""
        if self.architecture:
            return self.architecture.costs.flops.at(self.width, self.seq_len)
        return 2 * self.block_matmul_parameters + 4 * self.query_width * self.seq_len

    @property
    def flops_per_token(self) -> int:
        """A token's FLOPs, forward and backward. Padding and recomputation are not useful work, and do not count."""
        if self.architecture:
            return self.architecture.flops_per_token(self.width, self.depth, self.seq_len)
        matmul_parameters = self.depth * self.block_matmul_parameters + self.vocab_size * self.width
        attention = 12 * self.depth * self.query_width * self.seq_len
        return 6 * matmul_parameters + attention
