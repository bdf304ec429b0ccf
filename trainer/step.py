"""One step's gradients: micro-batches in, one reduced measurement out. It commits nothing."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..model.decoder import Decoder
from ..model.loss import IGNORE
from .config import Config
from .data.loading.batches import Batch
from .optim import AdamW, GradientStatistics
from .parallel import fsdp
from .parallel.world import World
from .run import phase
from .run.phase import Phase

_KERNELS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}


def attention_kernels(config: Config) -> AbstractContextManager[object]:
    """On a GPU, the kernel asked for, or the fastest that takes the shape."""
    if config.launch.device != "cuda":
        return nullcontext()
    if config.train.attention != "auto":
        return _preferring([config.train.attention])
    # cuDNN's backward pass is not repeatable.
    return _preferring([name for name in _KERNELS if not (config.deterministic and name == "cudnn")])


@contextmanager
def _preferring(names: list[str]) -> Iterator[None]:
    # Compiling fixes the kernel, but torch's cache key leaves it out: a warm cache would bring back an earlier run's.
    tag = " ".join([torch.compiler.config.cache_key_tag, *names])
    with (
        sdpa_kernel([_KERNELS[name] for name in names], set_priority=True),
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
    ):
        yield


class Losses(NamedTuple):
    """One rank's part of a step's losses, still on the device."""

    means: Tensor  # [2]: its share of the mean loss and of the mean top logit
    rows: Tensor  # each of its sequences' summed loss


@dataclass(frozen=True)
class Measurement:
    """The same on every rank, so that every rank decides alike."""

    loss: float  # mean cross-entropy over the scored tokens of the whole batch
    top_logit: float
    grad_norm: float  # before clipping, without the loss scale
    wishes: list[bool]  # whether any rank had each wish
    survey: GradientStatistics
    extra: list[float] = field(default_factory=list)  # the caller's own numbers, summed over ranks
    rank_seconds: list[float] = field(default_factory=list)


def accumulate(model: Decoder, batch: Batch, world: World, loss_scale: float = 1.0) -> Losses:
    """Add to each `.grad` the gradient of the whole batch's mean loss, times `loss_scale`."""
    phase.advance(Phase.FORWARD)
    scored = world.sum((batch.targets != IGNORE).sum()).clamp(min=1)
    weight = world.size * loss_scale / scored  # FSDP2 averages over ranks, and a sum is wanted
    sums = []
    if model.fp8:
        model.fp8.begin_step()
    for index, inputs in enumerate(batch.micro_batches()):
        fsdp.before_micro_batch(model, last=index == len(batch.tokens) - 1)
        phase.advance(Phase.FORWARD)
        scores = model(*inputs)
        phase.advance(Phase.BACKWARD)
        (scores.objective * weight).backward()
        sums.append(torch.stack((scores.token_loss, scores.top_logit)).sum(dim=2, dtype=torch.float64))
        if model.fp8:
            model.fp8.after_pass()
    by_row = torch.cat(sums, dim=1)
    return Losses(by_row.sum(dim=1) / scored, by_row[0])


def measure(
    optimizer: AdamW,
    losses: Losses,
    loss_scale: float = 1.0,
    wishes: Sequence[bool] = (),
    extra: Tensor | None = None,
    rank_seconds: Tensor | None = None,
) -> Measurement:
    """The step's one reduction of metrics, and its one host read. What follows `loss_scale` rides along."""
    flags = [losses.means.new_full((1,), wish) for wish in wishes]
    riders = [rider for rider in (rank_seconds, extra) if rider is not None]
    survey = optimizer.survey(extra=torch.cat((losses.means, *flags, *riders)))
    loss, top_logit, *rest = survey.extra
    wished, rest = [count > 0 for count in rest[: len(wishes)]], rest[len(wishes) :]
    ranks = 0 if rank_seconds is None else len(rank_seconds)
    return Measurement(loss, top_logit, survey.grad_norm / loss_scale, wished, survey, rest[ranks:], rest[:ranks])


def remember_fp8_maxima(model: Decoder, world: World) -> None:
    """Taken over all ranks, so that there is one history, whatever the rank count at a resume."""
    if model.fp8:
        model.fp8.remember(world.max(model.fp8.seen))


def calibrate_fp8(model: Decoder, batch: Batch, world: World) -> None:
    """Fill the empty history. It takes two passes: a branch's first projection gets a true gradient only
    once its second has a scale."""
    for _ in range(2 if model.fp8 else 0):
        accumulate(model, batch, world)
        remember_fp8_maxima(model, world)
        model.zero_grad()
