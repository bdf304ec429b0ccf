"""What the optimizer stores, and what Muon's step needs in memory, traffic and arithmetic. Imports no torch."""

from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from ...model.parametrization import hidden_matrices
from ...model.shape import Shape
from ..config import Config
from .layout import shard_size
from .muon_owners import elements_on, pieces_of, rounds

_NEWTON_SCHULZ_STEPS = 5


class MuonCost(NamedTuple):
    """Of one step on the first rank, which owns the largest matrix."""

    all_to_all: int = 0
    all_gather: int = 0
    scratch: int = 0
    flops: int = 0


def orthogonalizes_in_bf16(config: Config) -> bool:
    return config.precision in ("bf16", "fp8")  # fp16 has too little range for gradients


def second_moments(config: Config) -> int:
    """The parameters that have one. Muon's matrices do not."""
    shape = config.model
    return shape.parameters - (shape.depth * shape.block_matmul_parameters if config.optim.is_muon else 0)


def stored_bytes(config: Config) -> int:
    """The weights and the moments: what a checkpoint holds."""
    return 8 * config.model.parameters + 4 * second_moments(config)


def muon_cost(config: Config) -> MuonCost:
    if not config.optim.is_muon:
        return MuonCost()
    shards = shard_size(config)
    size = 2 if orthogonalizes_in_bf16(config) else 4
    return _muon_cost(config.model, max(1, config.launch.ranks // shards), shards, size)


@lru_cache(maxsize=64)
def _muon_cost(shape: Shape, replicas: int, shards: int, size: int) -> MuonCost:
    pieces = [
        piece for name, (rows, columns) in hidden_matrices(shape).items() for piece in pieces_of(name, rows, columns)
    ]
    exchanged = gathered = scratch = flops = 0
    for owned in rounds(pieces, replicas, shards):
        held = [elements_on(chain(*replica), 0, shards) for replica in owned]
        whole = sum(piece.rows * piece.columns for piece in owned[0][0])
        from_replicas = replicas * max(held) if replicas > 1 else 0
        exchanged += 2 * max(held[0], whole) if shards > 1 else 0
        gathered += from_replicas
        # The buffers of this round and the last, and the iteration's stack, input, output and two square matrices.
        scratch = max(scratch, 2 * (max(held) + from_replicas) + 6 * whole)
        flops += _NEWTON_SCHULZ_STEPS * sum(piece.flops for piece in owned[0][0])
    return MuonCost(size * exchanged, size * gathered, size * scratch, flops)
