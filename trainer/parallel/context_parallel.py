"""Context parallelism, by DeepSpeed-Ulysses' exchange.

Each of N ranks holds T/N positions of a sequence. For attention, an all-to-all trades that for all T positions of H/N
heads, so the kernels and the masks are those of one rank. A second one trades back. FSDP2 sums the gradients, as it
does over any ranks.
"""

from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...model.decoder import Attention, Decoder
from ...model.documents import Mask, attend_with_mask
from ..config import Config
from .world import World

_GROUPS: dict[int, dist.ProcessGroup] = {}  # this rank's, by its size


def joined(world: World, config: Config) -> World:
    """All ranks call this together."""
    if (ranks := config.context_ranks) == 1:
        return world
    if ranks not in _GROUPS:
        _GROUPS[ranks], _ = dist.new_subgroups(ranks, timeout=timedelta(seconds=config.launch.timeout))
    return replace(world, context_size=ranks, context_group=_GROUPS[ranks])


# An operator of our own, so that it stays inside a block's one compiled graph, on gloo as on NCCL.
@torch.library.custom_op("widthwise::exchange", mutates_args=())
def _exchange(parts: Tensor) -> Tensor:  # [N, ...]: what goes to each rank -> what came from each
    received = torch.empty_like(parts, memory_format=torch.contiguous_format)
    dist.all_to_all_single(received, parts.contiguous(), group=_GROUPS[len(parts)])
    return received


def _backward(_: Any, gradient: Tensor) -> Tensor:
    return _exchange(gradient.contiguous())


_exchange.register_fake(lambda parts: torch.empty_like(parts, memory_format=torch.contiguous_format))
_exchange.register_autograd(_backward)


class _Exchanging:
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Mask | None) -> Tensor:  # [B, H, T/N, K]
        # With positions before sequences, what arrives is in order already, and attention reads it where it lies.
        parts = [x.unflatten(1, (self._ranks, -1)).permute(1, 3, 0, 2, 4) for x in (q, k, v)]  # [N, T/N, B, H/N, K]
        whole = _exchange(torch.cat(parts, dim=3)).flatten(0, 1).permute(1, 2, 0, 3)  # [B, heads, T, K]
        q, k, v = whole.split([part.shape[3] for part in parts], dim=1)
        y = attend_with_mask(q, k, v, scale, mask).permute(2, 0, 1, 3).unflatten(0, (self._ranks, -1))
        return _exchange(y.contiguous()).permute(2, 1, 0, 3, 4).flatten(2, 3).transpose(1, 2)


def split(model: Decoder, world: World) -> None:
    """From now on it takes this rank's positions of each sequence."""
    if world.context_size > 1:
        model.first_position = world.own_positions(model.shape.seq_len).start
        exchanging = _Exchanging(world.context_size)
        for layer in model.modules():
            if isinstance(layer, Attention):
                layer.attend = exchanging
