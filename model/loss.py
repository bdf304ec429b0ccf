"""The output projection and cross-entropy together, a chunk of tokens at a time.

Each chunk's gradients are computed while its logits exist, so the [tokens, vocabulary] matrix is never
held whole and no matrix product is repeated in the backward pass.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .shape import chunk_rows

IGNORE = -100  # a target that is not scored

Softmax = Callable[[Tensor, Tensor, float], tuple[Tensor, Tensor, Tensor]]


class Scores(NamedTuple):
    objective: Tensor  # cross-entropy plus z-loss, summed over scored tokens; the one with a gradient
    token_loss: Tensor  # [B, T] cross-entropy, zero where not scored
    top_logit: Tensor  # [B, T] the largest logit, zero where not scored


def softmax_rows(logits: Tensor, scored: Tensor, z_loss: float) -> tuple[Tensor, Tensor, Tensor]:
    """For logits [N, V]: the largest [N], log Z [N], and the gradient of log Z + z log^2 Z [N, V]."""
    top = logits.amax(dim=1).float()
    odds = logits.to(torch.float32, copy=True).sub_(top[:, None]).exp_()
    total = odds.sum(dim=1)
    log_z = top + total.log()
    weight = scored * (1 + 2 * z_loss * log_z) / total
    return top, log_z, odds.mul_(weight[:, None]).to(logits.dtype)


def _add_product(total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    """total += a @ b, with total in fp32 and still empty if this is the `first`. Where it can, in one kernel."""
    keep = 0 if first else 1
    if a.dtype == total.dtype:
        total.addmm_(a, b, beta=keep)
    elif a.is_cuda and torch.cuda.get_device_capability(a.device) >= (8, 0):
        torch.addmm(total, a, b, total.dtype, beta=keep, out=total)
    elif first:
        total.copy_(a @ b)
    else:
        total += a @ b


def _times(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiplied in fp32 and rounded once. In place if it can be, which autograd's version check allows only once."""
    return torch.mul(x, factor.reshape(1), out=x if x.dtype == dtype else torch.empty_like(x, dtype=dtype))


class _OutputLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,  # [N, D]
        head: Tensor,  # [padded V, D]
        targets: Tensor,  # [N]
        vocab: int,
        z_loss: float,
        softmax: Softmax,
        training: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        weight = head.to(hidden.dtype)
        scored = (targets != IGNORE).float()
        index = targets.clamp(min=0)[:, None]
        loss, log_z, top = (torch.empty_like(scored) for _ in range(3))
        if training:
            d_hidden, d_head = torch.empty_like(hidden), torch.empty_like(head, dtype=torch.float32)
        size = chunk_rows(len(head), hidden.device.type)
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            logits = hidden[rows] @ weight.T
            logits[:, vocab:] = -torch.inf
            top[rows], log_z[rows], d_logits = softmax(logits, scored[rows], z_loss)
            loss[rows] = log_z[rows] - logits.gather(1, index[rows])[:, 0]
            del logits
            if training:
                # The target's entry is p - 1, which must be formed in fp32 before it is rounded.
                at_target = scored[rows] * ((-loss[rows]).exp() * (1 + 2 * z_loss * log_z[rows]) - 1)
                d_logits.scatter_(1, index[rows], at_target[:, None].to(d_logits.dtype))
                torch.mm(d_logits, weight, out=d_hidden[rows])
                _add_product(d_head, d_logits.T, hidden[rows], first=start == 0)
            del d_logits
        if training:
            ctx.save_for_backward(d_hidden, d_head)
            ctx.head_dtype = head.dtype
        loss, top = loss * scored, top * scored
        ctx.mark_non_differentiable(loss, top)
        return loss.sum() + z_loss * (log_z.square() * scored).sum(), loss, top

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_head = ctx.saved_tensors
        scaled = _times(d_hidden, upstream, d_hidden.dtype), _times(d_head, upstream, ctx.head_dtype)
        return *scaled, None, None, None, None, None


def output_loss(
    hidden: Tensor, head: Tensor, targets: Tensor, vocab: int, z_loss: float, softmax: Softmax = softmax_rows
) -> Scores:
    """Score targets [B, T] under the logits hidden [B, T, D] x head, of which the first `vocab` are real."""
    objective, loss, top = _OutputLoss.apply(
        hidden.flatten(0, 1), head, targets.flatten(), vocab, z_loss, softmax, torch.is_grad_enabled()
    )
    return Scores(objective, loss.view_as(targets), top.view_as(targets))
