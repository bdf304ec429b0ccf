"""What the optimizer stores, and what Muon's step needs in memory, traffic and arithmetic. Imports no torch."""

from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from ...model.parametrization import hidden_matrices
from ...model.shape import Shape
from ..config import Config
from .layout import shard_size
from .muon_owners import Piece, elements_on, pieces_of, rounds

_NEWTON_SCHULZ_STEPS = 5


class MuonCost(NamedTuple):
    """What one step of Muon costs the first rank, which owns the largest matrix. All but `flops` are bytes."""

    all_to_all: int = 0
    all_gather: int = 0
    scratch: int = 0
    flops: int = 0


def orthogonalizes_in_bf16(config: Config) -> bool:
    return config.precision in ("bf16", "fp8")  # fp16 has too little range for gradients


def second_moments(config: Config) -> int:
    """Return the number of parameters that have a second moment. Muon's matrices have none."""
    shape = config.model
    if config.optim.is_muon:
        return shape.parameters - shape.depth * shape.block_matmul_parameters
    return shape.parameters


def stored_bytes(config: Config) -> int:
    """Return the size of a checkpoint: the weights and the moments, in fp32."""
    weights = first_moments = config.model.parameters
    return 4 * (weights + first_moments + second_moments(config))


def muon_cost(config: Config) -> MuonCost:
    """Return the cost of Muon's step, which is all zeros for any other optimizer."""
    if not config.optim.is_muon:
        return MuonCost()
    shards = shard_size(config)
    replicas = max(1, config.launch.ranks // shards)
    element_bytes = 2 if orthogonalizes_in_bf16(config) else 4
    return _muon_cost(config.model, replicas, shards, element_bytes)


@lru_cache(maxsize=64)
def _muon_cost(shape: Shape, replicas: int, shards: int, element_bytes: int) -> MuonCost:
    """Follow the rounds of optim/exchange.py on the first rank, counting elements."""
    pieces: list[Piece] = []
    for name, matrix in hidden_matrices(shape).items():
        pieces += pieces_of(name, matrix.splits, matrix.columns)

    exchanged = gathered = scratch = flops = 0
    for pieces_by_owner in rounds(pieces, replicas, shards):
        own_pieces = pieces_by_owner[0][0]
        owned = sum(piece.rows * piece.columns for piece in own_pieces)
        # The first shard's rows of the pieces that each replica works on.
        held = [elements_on(chain(*owners), 0, shards) for owners in pieces_by_owner]
        from_replicas = replicas * max(held) if replicas > 1 else 0
        if shards > 1:
            exchanged += 2 * max(held[0], owned)  # there and back
        gathered += from_replicas
        # The buffers of this round and the last, and the iteration's stack, input, output and two square matrices.
        scratch = max(scratch, 2 * (max(held) + from_replicas) + 6 * owned)
        flops += _NEWTON_SCHULZ_STEPS * sum(piece.flops for piece in own_pieces)
    return MuonCost(element_bytes * exchanged, element_bytes * gathered, element_bytes * scratch, flops)
