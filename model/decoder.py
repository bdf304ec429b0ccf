"""A pre-norm decoder: RMSNorm, RoPE, grouped-query attention, SwiGLU.

Shapes: B sequences, T positions, D width, H query heads, G key-value heads, K head size, M MLP width, V vocabulary.

Each layer casts its weight to the dtype of its input. Under FSDP2 the gathered weight has that dtype
already, so one rank and many ranks do the same arithmetic, with no autocast.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import init, rope, unfused
from .documents import Mask, attend_with_mask, mask_between
from .interface import LanguageModel
from .kv_cache import key_value_cache
from .loss import Scores, output_loss, softmax_rows
from .parametrization import attention_scale, branch_scale, logit_scale
from .recompute import Recompute, recomputed
from .shape import Shape


class Linear(nn.Linear):
    """A linear layer that computes in the dtype of its input."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.to(x.dtype)
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return F.linear(x, weight, bias)


class RMSNorm(nn.Module):
    """RMSNorm with a learned gain, in the dtype of its input."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        gain = self.weight.to(x.dtype)
        if unfused.applies(x):
            return unfused.RmsNorm.apply(x, gain, self.eps)
        return F.rms_norm(x, gain.shape, gain, self.eps)


def rope_tables(
    shape: Shape, length: int, device: torch.device, dtype: torch.dtype, first: int = 0
) -> tuple[Tensor, Tensor]:
    """Return RoPE's cosines and sines, each [T, 1, K/2], for `length` positions from `first` on."""
    angles = rope.angles(shape, first, length, device)
    cos, sin = angles.cos(), angles.sin()
    gain = rope.gain(shape)
    if gain != 1:
        cos, sin = gain * cos, gain * sin
    return cos.to(dtype), sin.to(dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to x [B, T, H, K]. Channel i is paired with channel i + K/2, as in transformers' Llama."""
    if unfused.applies(x):
        return unfused.Rotation.apply(x, cos, sin)
    x1, x2 = x.chunk(2, dim=-1)  # each [B, T, H, K/2]
    y1 = x1 * cos - x2 * sin
    y2 = x2 * cos + x1 * sin
    return torch.cat((y1, y2), dim=-1)


class Attention(nn.Module):
    """Causal self-attention, in which groups of query heads share a key-value head."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_counts = [shape.heads, shape.kv_heads, shape.kv_heads]
        self.head_dim = shape.head_dim
        self.scale = attention_scale(shape)
        self.qkv = Linear(shape.width, shape.qkv_width, shape.qkv_bias)
        self.q_norm = RMSNorm(shape.head_dim, shape.norm_eps) if shape.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(shape.head_dim, shape.norm_eps) if shape.qk_norm else nn.Identity()
        self.out = Linear(shape.query_width, shape.width)
        # A key-value cache and context parallelism replace this function, to reach the positions that `x` lacks.
        self.attend: Callable[[Tensor, Tensor, Tensor, float, Mask | None], Tensor] = attend_with_mask

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Mask | None = None) -> Tensor:  # [B, T, D] -> same
        # One projection makes the queries, the keys and the values.
        qkv = self.qkv(x).unflatten(-1, (-1, self.head_dim))  # [B, T, H + 2G, K]
        q, k, v = qkv.split(self.head_counts, dim=2)  # [B, T, H, K], and twice [B, T, G, K]

        # Normalize queries and keys, and rotate them by their positions.
        q = rotate(self.q_norm(q), cos, sin)
        k = rotate(self.k_norm(k), cos, sin)

        # Attend, with heads before positions.
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        y = self.attend(q, k, v, self.scale, mask)  # [B, H, T, K]

        # Put the heads side by side, and project back to the residual stream.
        y = y.transpose(1, 2).flatten(2)  # [B, T, H * K]
        return self.out(y)


def swiglu(gate_up: Tensor) -> Tensor:  # [B, T, 2M] -> [B, T, M]
    if unfused.applies(gate_up):
        return unfused.SwiGlu.apply(gate_up)
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


class MLP(nn.Module):
    """A SwiGLU feed-forward layer. Its gate and up projections are stored as one matrix."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_up = Linear(shape.width, 2 * shape.mlp_width)
        self.down = Linear(shape.mlp_width, shape.width)

    def forward(self, x: Tensor) -> Tensor:  # [B, T, D] -> the same
        return self.down(swiglu(self.gate_up(x)))


class Block(nn.Module):
    """One layer: attention and then the MLP, each reading a norm of the residual stream and adding to it."""

    def __init__(self, shape: Shape, recompute: Recompute) -> None:
        super().__init__()
        self.recompute = recompute
        self.branch_scale = branch_scale(shape)
        self.attention_norm = RMSNorm(shape.width, shape.norm_eps)
        self.attention = Attention(shape)
        self.mlp_norm = RMSNorm(shape.width, shape.norm_eps)
        self.mlp = MLP(shape)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Mask | None = None) -> Tensor:  # [B, T, D] -> same
        if self.recompute and torch.is_grad_enabled():
            return recomputed(self.recompute, self._branches, x, cos, sin, mask)
        return self._branches(x, cos, sin, mask)

    def _branches(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Mask | None) -> Tensor:
        # x + branch_scale * branch, in one kernel.
        x = x.add(self.attention(self.attention_norm(x), cos, sin, mask), alpha=self.branch_scale)
        x = x.add(self.mlp(self.mlp_norm(x)), alpha=self.branch_scale)
        return x


class Decoder(LanguageModel):
    """The language model: an embedding, the blocks, a last norm and the output head. Its weights start empty."""

    def __init__(self, shape: Shape, dtype: torch.dtype = torch.float32, recompute: Recompute = False) -> None:
        super().__init__(shape, dtype)
        self.embedding = nn.Parameter(torch.empty(shape.padded_vocab, shape.width))
        self.blocks = nn.ModuleList(Block(shape, recompute) for _ in range(shape.depth))
        self.norm = RMSNorm(shape.width, shape.norm_eps)
        # A tied model has no second name for the matrix, so nothing can untie it or count it twice.
        self.head = None if shape.tie_embeddings else nn.Parameter(torch.empty_like(self.embedding))
        self._softmax = softmax_rows  # `compile_parts` replaces it
        self.head_unit: nn.Module | None = None  # gathers the head, where FSDP2 shards it apart from the embedding

    def forward(self, tokens: Tensor, targets: Tensor | None = None, ends: Tensor | None = None) -> Tensor | Scores:
        """Return the logits [B, T, V] for tokens [B, T] or, given targets [B, T], their losses."""
        shape = self.shape

        # Embed the tokens.
        x = F.embedding(tokens, self.embedding).to(self.dtype) * shape.input_mult  # [B, T, D]

        # All blocks share the rotations and the document mask.
        cos, sin = rope_tables(shape, tokens.shape[1], x.device, x.dtype, self.first_position)
        if ends is None and self.document_end is not None:
            ends = tokens == self.document_end
        mask = None if ends is None else mask_between(ends, fused=x.is_cuda)

        # Run the blocks. One without RoPE rotates by zero, so that all blocks share one compiled graph.
        for number, block in enumerate(self.blocks, start=1):
            if shape.no_rope_every and number % shape.no_rope_every == 0:
                x = block(x, torch.ones_like(cos), torch.zeros_like(sin), mask)
            else:
                x = block(x, cos, sin, mask)

        # Project to the vocabulary. muP's factor on the logits is applied to x, which is much smaller.
        x = self.norm(x) * logit_scale(shape)
        if self.head_unit is not None:
            return self.head_unit(x, partial(self._output, targets=targets))
        head = self.embedding if self.head is None else self.head  # [padded V, D]
        return self._output(x, head, targets)

    def _output(self, x: Tensor, head: Tensor, targets: Tensor | None) -> Tensor | Scores:
        """Return the logits without the vocabulary's padding or, given targets, their losses."""
        shape = self.shape
        if targets is None:
            return F.linear(x, head.to(x.dtype))[..., : shape.vocab_size]
        return output_loss(x, head, targets, shape.vocab_size, shape.z_loss, self._softmax)

    def compile_parts(self) -> None:
        """Compile one block's graph, which all blocks share, and the loss's softmax.

        Only `forward` is replaced, so parameter names stay and FSDP2's hooks run outside the graph.
        """
        # Each stage of a batch ramp may bring a new shape, and the default limit of 8 would end the run.
        torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
        for part in (*self.blocks, self.norm):
            part.forward = torch.compile(part.forward, fullgraph=True, dynamic=False)  # type: ignore[method-assign]
        self._softmax = torch.compile(softmax_rows, fullgraph=True, dynamic=False)

    def initial_rows(self, name: str, size: torch.Size, rows: range, seed: int) -> Tensor:
        return init.initial_rows(name, size, rows, self.shape, seed)

    def caching(self, capacity: int) -> AbstractContextManager[None]:
        return key_value_cache(self, capacity)

    def branches(self) -> dict[str, nn.Module]:
        return {name: module for name, module in self.named_modules() if isinstance(module, Attention | MLP)}
