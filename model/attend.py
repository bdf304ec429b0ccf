"""Causal attention, by the fastest route for the device. decoder.py explains the letters in the shapes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import kernel, strips
from .shape import SHORT_CONTEXT

_QUERIES_PER_STRIP = 64


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Causal attention of queries [B, H, T, K] over keys and values [B, G, T, K]. Returns [B, H, T, K]."""
    if kernel.causal == kernel.PLAIN:
        return strips.attend_in_strips(q, k, v, scale, None, strips.plainly)
    if kernel.causal == "efficient":  # which takes no grouped queries
        k = strips.with_a_copy_for_each_query_head(k, q.shape[1])
        v = strips.with_a_copy_for_each_query_head(v, q.shape[1])
    dtype = q.dtype
    if q.device.type == "cpu":
        is_short = q.shape[2] <= SHORT_CONTEXT
        if is_short and dtype == torch.bfloat16:
            return _attend_by_matmuls(q, k, v, scale)
        if is_short and dtype == torch.float32 and torch.compiler.is_compiling():
            return _attend_skipping_the_future(q, k, v, scale)  # only when compiled does this beat the fused kernel
        # On a CPU, the fused kernel's backward is slower in 16 bits than in fp32.
        q, k, v = q.float(), k.float(), v.float()
    grouped = q.shape[1] > k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=grouped).to(dtype)


def _attend_by_matmuls(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Attention written out. There may be fewer queries (Q) than keys (T); they then stand at the last positions."""
    _, heads, query_count, head_dim = q.shape
    _, kv_heads, key_count, _ = k.shape
    group = heads // kv_heads

    # Minus infinity wherever the key comes after the query.
    mask = torch.full((query_count, key_count), -torch.inf, dtype=q.dtype)
    mask = mask.triu(key_count - query_count + 1).repeat(group, 1)  # [group * Q, T]

    # The queries that share a key head are stacked, so the keys need no copies.
    queries = q.reshape(-1, group * query_count, head_dim)  # [B * G, group * Q, K]
    weights = torch.baddbmm(mask, queries, k.flatten(0, 1).mT, alpha=scale)  # [B * G, group * Q, T]
    weights = weights.softmax(dim=-1)
    return (weights @ v.flatten(0, 1)).view(q.shape)


def _attend_skipping_the_future(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Attention for a few queries at a time, over only the keys up to them. That skips most of the masked half."""
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    strips = []
    for start in range(0, q.shape[2], _QUERIES_PER_STRIP):
        stop = start + _QUERIES_PER_STRIP
        strips.append(_attend_by_matmuls(q[:, :, start:stop], k[:, :, :stop], v[:, :, :stop], scale))
    return torch.cat(strips, dim=2)
