"""Causal attention, by the fastest route for the device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .shape import SHORT_CONTEXT


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:  # [B, H or fewer, T, K] -> [B, H, T, K]
    length, group = q.shape[2], q.shape[1] // k.shape[1]
    if q.device.type == "cpu" and q.dtype == torch.bfloat16 and length <= SHORT_CONTEXT:
        mask = torch.full((length, length), -torch.inf, dtype=q.dtype).triu(1).repeat(group, 1)
        queries = q.reshape(-1, group * length, q.shape[3])  # those of one key head, stacked
        weights = torch.baddbmm(mask, queries, k.flatten(0, 1).mT, alpha=scale).softmax(dim=-1)
        return (weights @ v.flatten(0, 1)).view(q.shape)
    dtype = q.dtype
    if q.device.type == "cpu":  # its 16-bit backward is slower than fp32's
        q, k, v = q.float(), k.float(), v.float()
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=group > 1).to(dtype)
