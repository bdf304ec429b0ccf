"""Attention that stays within a document: FlexAttention's fused kernel on a GPU, and a plain mask on a CPU."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from .attend import attend

Mask = Tensor | BlockMask
_BLOCK = 128  # the kernel's own


def document_mask(tokens: Tensor, end: int, fused: bool) -> Mask:  # [B, T]
    """A token sees the earlier ones of its own document, to which the end token belongs."""
    return mask_between(tokens == end, fused)


def mask_between(ends: Tensor, fused: bool) -> Mask:  # [B, T], true at each document's last token
    document = ends.cumsum(dim=1) - ends.long()
    if not fused:
        return (document[:, None, :, None] == document[:, None, None, :]).tril()

    def sees(row: Tensor, _: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & (document[row, query] == document[row, key])

    # From each block's first and last document, since `create_block_mask` would test every pair of positions.
    length = ends.shape[1]
    starts = torch.arange(0, length, _BLOCK, device=ends.device)
    first, last = document[:, starts], document[:, (starts + _BLOCK).clamp(max=length) - 1]
    some = (first[:, :, None] <= last[:, None, :]).tril()
    whole = (last[:, :, None] == first[:, None, :]).tril(-1) & (starts + _BLOCK <= length)[:, None]
    return BlockMask.from_kv_blocks(*_listed(some & ~whole), *_listed(whole), _BLOCK, sees, (length, length))


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:  # [B, queries' blocks, keys' blocks]
    """How many blocks of keys each block of queries sees, and which, for all heads."""
    marks = blocks[:, None].int()
    return marks.sum(-1).int(), marks.argsort(dim=-1, descending=True, stable=True).int()


@cache
def _compiled() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=False)


def attend_within(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Mask) -> Tensor:  # as `attend`
    options: dict[str, Any] = {"scale": scale, "enable_gqa": q.shape[1] != k.shape[1]}
    if isinstance(mask, Tensor):
        return F.scaled_dot_product_attention(q.float(), k.float(), v.float(), mask, **options).to(q.dtype)
    if torch.compiler.is_compiling():
        return flex_attention(q, k, v, block_mask=mask, **options)
    # Only compiled is it fused, so it is, even with compile=false and in validation.
    with torch.compiler.set_stance("default"):
        return _compiled()(q, k, v, block_mask=mask, **options)


def attend_under(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Mask | None) -> Tensor:
    return attend(q, k, v, scale) if mask is None else attend_within(q, k, v, scale, mask)
