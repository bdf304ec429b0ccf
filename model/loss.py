"""The output projection and cross-entropy together, a chunk of tokens at a time.

Each chunk's gradients are computed while its logits exist, so the [tokens, vocabulary] matrix is never
held whole and no matrix product is repeated in the backward pass.

With Z the sum of exp(logits), a token's objective is log Z - logits[target] + z_loss * (log Z)^2. Its gradient for
the logits is softmax * (1 + 2 * z_loss * log Z), less 1 at the target. In the shapes, N counts tokens.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .shape import chunk_rows

IGNORE = -100  # a target that is not scored

Softmax = Callable[[Tensor, Tensor, float], tuple[Tensor, Tensor, Tensor]]


class Scores(NamedTuple):
    """What the model returns when it is given targets."""

    objective: Tensor  # cross-entropy plus z-loss, summed over scored tokens; the one with a gradient
    token_loss: Tensor  # [B, T] cross-entropy, zero where not scored
    top_logit: Tensor  # [B, T] the largest logit, zero where not scored


def softmax_rows(logits: Tensor, scored: Tensor, z_loss: float) -> tuple[Tensor, Tensor, Tensor]:
    """For logits [N, V], return the largest [N], log Z [N], and the gradient of log Z + z_loss * (log Z)^2 [N, V].

    `scored` [N] is 1 or 0, and the gradient of a row that is not scored is zero.
    """
    top = logits.amax(dim=1).float()
    odds = logits.to(torch.float32, copy=True).sub_(top[:, None]).exp_()  # in place, to hold one fp32 copy only
    total = odds.sum(dim=1)
    log_z = top + total.log()
    row_factor = scored * (1 + 2 * z_loss * log_z) / total
    d_logits = odds.mul_(row_factor[:, None]).to(logits.dtype)
    return top, log_z, d_logits


@cache
def _sums_products_into_fp32(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def _add_product(total: Tensor, a: Tensor, b: Tensor, first: bool) -> None:
    """Add a @ b to the fp32 `total`, in one kernel where there is one. The `first` product overwrites it."""
    beta = 0 if first else 1
    if a.dtype == total.dtype:
        total.addmm_(a, b, beta=beta)
    elif _sums_products_into_fp32(a.device):
        torch.addmm(total, a, b, total.dtype, beta=beta, out=total)
    elif first:
        total.copy_(a @ b)
    else:
        total += a @ b


def _times(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return x * factor, multiplied in fp32 and rounded once to `dtype`.

    It overwrites x if that has the dtype, so autograd's version check refuses a second backward pass.
    """
    out = x if x.dtype == dtype else torch.empty_like(x, dtype=dtype)
    return torch.mul(x, factor.reshape(1), out=out)  # a factor with no dimension would not promote x to fp32


class _OutputLoss(torch.autograd.Function):
    """Computes the loss and its gradients in the forward pass. The backward pass only scales them."""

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
        scored = (targets != IGNORE).float()  # [N]
        target_index = targets.clamp(min=0)[:, None]  # [N, 1]
        chunk = chunk_rows(len(head), hidden.device.type)
        if training:
            d_hidden = torch.empty_like(hidden)
            d_head = torch.empty_like(head, dtype=torch.float32)
            d_hidden_chunks = d_hidden.split(chunk)

        losses, log_zs, tops = [], [], []
        chunks = zip(hidden.split(chunk), target_index.split(chunk), scored.split(chunk), strict=True)
        for number, (x, target, is_scored) in enumerate(chunks):
            # This chunk's cross-entropy. The vocabulary's padding gets no probability.
            logits = F.linear(x, weight)  # [chunk, padded V]
            if vocab < len(weight):
                logits[:, vocab:] = -torch.inf
            top, log_z, d_logits = softmax(logits, is_scored, z_loss)
            log_probability = logits.gather(1, target).squeeze(1) - log_z
            del logits
            losses.append(-log_probability)
            log_zs.append(log_z)
            tops.append(top)

            # This chunk's gradients. The target's entry is p - 1, which must be formed in fp32 before it is rounded.
            if training:
                probability = log_probability.exp()
                if z_loss:
                    probability *= 1 + 2 * z_loss * log_z
                d_target = is_scored * (probability - 1)
                d_logits.scatter_(1, target, d_target.unsqueeze(1).to(d_logits.dtype))
                torch.mm(d_logits, weight, out=d_hidden_chunks[number])
                _add_product(d_head, d_logits.T, x, first=number == 0)
            del d_logits

        if training:
            ctx.save_for_backward(d_hidden, d_head)
            ctx.head_dtype = head.dtype
        loss = torch.cat(losses) * scored
        top = torch.cat(tops) * scored
        log_z = torch.cat(log_zs)
        ctx.mark_non_differentiable(loss, top)
        objective = loss.sum() + z_loss * (log_z.square() * scored).sum()
        return objective, loss, top

    @staticmethod
    def backward(ctx: Any, d_objective: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        d_hidden, d_head = ctx.saved_tensors
        d_hidden = _times(d_hidden, d_objective, d_hidden.dtype)
        d_head = _times(d_head, d_objective, ctx.head_dtype)
        return d_hidden, d_head, None, None, None, None, None


def output_loss(
    hidden: Tensor, head: Tensor, targets: Tensor, vocab: int, z_loss: float, softmax: Softmax = softmax_rows
) -> Scores:
    """Score targets [B, T] under the logits hidden [B, T, D] @ head.T. Rows of `head` from `vocab` on are padding."""
    objective, loss, top = _OutputLoss.apply(
        hidden.flatten(0, 1), head, targets.flatten(), vocab, z_loss, softmax, torch.is_grad_enabled()
    )
    return Scores(objective, loss.view_as(targets), top.view_as(targets))


def whole_loss(logits: Tensor, targets: Tensor, z_loss: float) -> Scores:
    """Score targets [B, T] under logits [B, T, V], for a head that is more than one product."""
    logits = logits.float()
    scored = targets != IGNORE
    log_z = logits.logsumexp(dim=-1) * scored
    loss = log_z - logits.gather(-1, targets.clamp(min=0)[..., None])[..., 0] * scored
    objective = loss.sum() + z_loss * log_z.square().sum()
    return Scores(objective, loss.detach(), logits.detach().amax(dim=-1) * scored)
