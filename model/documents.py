"""Attention that stays within a document: FlexAttention's fused kernel on a GPU, and a plain mask on a CPU."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from . import kernel, strips
from .attend import attend

Mask = Tensor | BlockMask
_BLOCK = 128  # positions in one of FlexAttention's blocks


def document_mask(tokens: Tensor, end: int, fused: bool) -> Mask:
    """Return the mask for tokens [B, T] whose documents each finish with the token `end`. See `mask_between`."""
    return mask_between(tokens == end, fused)


def mask_between(ends: Tensor, fused: bool) -> Mask:
    """Return the mask under which a token sees only itself and the earlier tokens of its own document.

    `ends` [B, T] is true at each document's last token. The mask is FlexAttention's if `fused`, and else [B, 1, T, T].
    After a fallback it is only the documents' numbers [B, T], from which each strip makes its own part.
    """
    document = ends.cumsum(dim=1) - ends.long()  # [B, T]: the number of each token's document
    if kernel.masked in (kernel.PLAIN, "efficient"):
        return document
    if fused:
        return _block_mask(document)
    same_document = document[:, None, :, None] == document[:, None, None, :]
    return same_document.tril()


def _block_mask(document: Tensor) -> BlockMask:
    """Build FlexAttention's mask from each block's first and last document.

    PyTorch's `create_block_mask` would test every pair of positions.
    """

    def sees(row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & (document[row, query] == document[row, key])

    length = document.shape[1]
    starts = torch.arange(0, length, _BLOCK, device=document.device)  # [blocks]
    first = document[:, starts]  # [B, blocks]
    last = document[:, (starts + _BLOCK).clamp(max=length) - 1]

    # For each block of queries and block of keys: does some query see some key, and does every query see every key?
    sees_some = (first[:, :, None] <= last[:, None, :]).tril()  # [B, blocks, blocks]
    sees_all = (last[:, :, None] == first[:, None, :]).tril(-1)
    sees_all = sees_all & (starts + _BLOCK <= length)[:, None]  # a short last block always needs the mask

    # The kernel calls `sees` only in the partial blocks.
    partial_counts, partial_indices = _counts_and_indices(sees_some & ~sees_all)
    full_counts, full_indices = _counts_and_indices(sees_all)
    return BlockMask.from_kv_blocks(
        partial_counts, partial_indices, full_counts, full_indices, _BLOCK, sees, (length, length)
    )


def _counts_and_indices(visible: Tensor) -> tuple[Tensor, Tensor]:
    """Turn flags [B, query blocks, key blocks] into how many key blocks each query block sees, and which."""
    flags = visible[:, None].int()  # with one entry for all heads
    counts = flags.sum(-1).int()
    indices = flags.argsort(dim=-1, descending=True, stable=True).int()  # the visible blocks come first
    return counts, indices


@cache
def _compiled_flex_attention() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=False)


def attend_within(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Mask) -> Tensor:
    """Attend under a document mask. The shapes are those of `attend`."""
    options: dict[str, Any] = {"scale": scale, "enable_gqa": q.shape[1] != k.shape[1]}
    if isinstance(mask, Tensor) and mask.dim() == 2:
        strip_kernel = strips.plainly if kernel.masked == kernel.PLAIN else strips.efficiently
        return strips.attend_in_strips(q, k, v, scale, mask, strip_kernel)
    if isinstance(mask, Tensor):
        return F.scaled_dot_product_attention(q.float(), k.float(), v.float(), mask, **options).to(q.dtype)
    if torch.compiler.is_compiling():
        return flex_attention(q, k, v, block_mask=mask, **options)
    # FlexAttention is a fused kernel only when compiled, so it is compiled even with compile=false and in validation.
    with torch.compiler.set_stance("default"):
        return _compiled_flex_attention()(q, k, v, block_mask=mask, **options)


def attend_with_mask(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Mask | None) -> Tensor:
    """Attend causally and, if there is a mask, only within documents."""
    if mask is None:
        return attend(q, k, v, scale)
    return attend_within(q, k, v, scale, mask)
