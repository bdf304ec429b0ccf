"""Attention without the fast kernels, for when one of them fails. decoder.py explains the letters in the shapes.

It takes a strip of queries at a time, and computes each strip again in backward. So at any context it holds only one
strip's scores, and fits where the fused kernels did.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

_MOST_SCORES = 2**26  # that one strip holds

# From queries [B, H, Q, K], keys and values [B, H, T, K], a scale, and what each query sees [B, 1, Q, T].
StripKernel = Callable[[Tensor, Tensor, Tensor, float, Tensor], Tensor]


def written_out(q: Tensor, k: Tensor, v: Tensor, scale: float, sees: Tensor) -> Tensor:
    """The definition of attention, in the dtype of its inputs."""
    scores = (q @ k.mT) * scale  # [B, H, Q, T]
    weights = scores.masked_fill(~sees, -torch.inf).softmax(dim=-1)
    return weights @ v


def plainly(q: Tensor, k: Tensor, v: Tensor, scale: float, sees: Tensor) -> Tensor:
    """The definition in fp32, since large scores need more than 16 bits."""
    return written_out(q.float(), k.float(), v.float(), scale, sees).to(q.dtype)


def efficiently(q: Tensor, k: Tensor, v: Tensor, scale: float, sees: Tensor) -> Tensor:
    """PyTorch's memory-efficient kernel. cuDNN's takes a mask too, but is known to give NaN gradients with one."""
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return F.scaled_dot_product_attention(q, k, v, sees, scale=scale)


def with_a_copy_for_each_query_head(x: Tensor, heads: int) -> Tensor:  # [B, G, T, K] -> [B, H, T, K]
    return x.repeat_interleave(heads // x.shape[1], dim=1)


def attend_in_strips(
    q: Tensor, k: Tensor, v: Tensor, scale: float, document: Tensor | None, kernel: StripKernel
) -> Tensor:
    """Causal attention. With `document` [B, T], the number of each token's document, it stays within documents."""
    batch, heads, length, _ = q.shape
    k = with_a_copy_for_each_query_head(k, heads)
    v = with_a_copy_for_each_query_head(v, heads)
    positions = torch.arange(length, device=q.device)

    def strip(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The queries are those of the keys' last positions."""
        stop = k.shape[2]
        start = stop - q.shape[2]
        sees = positions[start:stop, None] >= positions[:stop]  # [Q, stop]
        if document is not None:
            sees = sees & (document[:, None, start:stop, None] == document[:, None, None, :stop])  # [B, 1, Q, stop]
        return kernel(q, k, v, scale, sees)

    scores_per_query = batch * length * (1 if kernel is efficiently else heads)  # that one holds only its mask
    queries_per_strip = max(1, _MOST_SCORES // scores_per_query)
    results = []
    for start in range(0, length, queries_per_strip):
        stop = start + queries_per_strip
        inputs = (q[:, :, start:stop], k[:, :, :stop], v[:, :, :stop])
        results.append(checkpoint(strip, *inputs, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(results, dim=2)
