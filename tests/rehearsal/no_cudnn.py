"""cuDNN cannot start without a card, so on the stand-in its attention only allocates its results."""

import time
import warnings
from collections import Counter

import torch
from torch import _meta_registrations

_operators = torch.library.Library("aten", "IMPL")
cudnn_shapes = set()  # the real one builds a plan for each
own_cost = Counter()  # the CPU seconds that each of these replacements has taken


def _timed(function):
    def call(*arguments, **options):
        began = time.thread_time()
        results = function(*arguments, **options)
        own_cost[function.__name__] += time.thread_time() - began
        return results

    return call


def replace_cudnn():
    @_timed
    def forward(q, *others, **options):
        cudnn_shapes.add(tuple(q.shape))
        results = _meta_registrations.meta__scaled_dot_product_cudnn_attention(q, *others, **options)
        return tuple(torch.empty_like(x, device=q.device) if getattr(x, "is_meta", False) else x for x in results)

    @_timed
    def backward(grad, q, k, v, *others, **options):
        return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)

    with warnings.catch_warnings(action="ignore"):
        _operators.impl("_scaled_dot_product_cudnn_attention", forward, "CUDA")
        _operators.impl("_scaled_dot_product_cudnn_attention_backward", backward, "CUDA")
