"""Causal attention, by the fastest route for the device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .shape import SHORT_CONTEXT

_STRIP = 64  # queries


def _by_products(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """For queries that stand at the end of the keys."""
    rows, length, group = q.shape[2], k.shape[2], q.shape[1] // k.shape[1]
    mask = torch.full((rows, length), -torch.inf, dtype=q.dtype).triu(length - rows + 1).repeat(group, 1)
    queries = q.reshape(-1, group * rows, q.shape[3])  # those of one key head, stacked
    weights = torch.baddbmm(mask, queries, k.flatten(0, 1).mT, alpha=scale).softmax(dim=-1)
    return (weights @ v.flatten(0, 1)).view(q.shape)


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:  # [B, H or fewer, T, K] -> [B, H, T, K]
    length, dtype = q.shape[2], q.dtype
    if q.device.type == "cpu" and length <= SHORT_CONTEXT:
        if dtype == torch.bfloat16:
            return _by_products(q, k, v, scale)
        if dtype == torch.float32 and torch.compiler.is_compiling():
            # In strips, which leave out most of the masked half. Only compiled do they beat the fused kernel.
            q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
            strips = [(slice(start, start + _STRIP), slice(start + _STRIP)) for start in range(0, length, _STRIP)]
            return torch.cat([_by_products(q[:, :, a], k[:, :, b], v[:, :, b], scale) for a, b in strips], dim=2)
    if q.device.type == "cpu":  # its 16-bit backward is slower than fp32's
        q, k, v = q.float(), k.float(), v.float()
    grouped = q.shape[1] > k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=grouped).to(dtype)
