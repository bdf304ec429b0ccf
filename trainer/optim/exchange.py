"""Muon's communication. Orthogonalizing needs a whole matrix, and each rank holds only some of its rows.

So each piece has an owner, which cost/muon_owners.py chooses. An all-to-all brings the owner the rows, a second one
returns the result's rows, and an all-gather passes them on to the other replicas.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..cost.muon_owners import Piece, elements_on, rounds
from .errors import OptimizerError


class Axis(NamedTuple):
    """One direction of the device mesh, and this rank's place along it."""

    size: int = 1
    rank: int = 0
    group: dist.ProcessGroup | None = None


class Part(NamedTuple):
    """This rank's rows of a piece."""

    piece: Piece
    rows: slice  # of this rank's part of the stored matrix
    values: Tensor


def axes_of(name: str, parameter: Tensor) -> tuple[Axis, Axis]:
    """Return the two axes of a parameter's mesh: that of its replicas, and that of its shards."""
    if not isinstance(parameter, DTensor):
        return Axis(), Axis()
    mesh = parameter.device_mesh
    placements = parameter.placements
    replicas = [dim for dim, placement in enumerate(placements) if placement.is_replicate()]
    shards = [dim for dim, placement in enumerate(placements) if placement.is_shard(0)]
    if len(replicas) > 1 or len(shards) > 1 or len(replicas + shards) < mesh.ndim:
        raise OptimizerError(f"{name}: Muon needs a matrix sharded by rows, as FSDP2 does, and not as {placements}")

    def axis(dims: list[int]) -> Axis:
        if not dims:
            return Axis()
        (dim,) = dims
        return Axis(mesh.size(dim), mesh.get_local_rank(dim), mesh.get_group(dim))

    return axis(replicas), axis(shards)


class Exchange:
    """Transforms whole pieces that lie over the same ranks. With one rank, it only groups them by shape."""

    def __init__(
        self, pieces: list[Piece], replicas: Axis, shards: Axis, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._replicas = replicas
        self._shards = shards
        self._device = device
        self._dtype = dtype
        self._rounds = rounds(pieces, replicas.size, shards.size)

    def run(self, fill: Callable[[Part], None], transform: Callable[[Tensor], Tensor]) -> Iterator[list[Part]]:
        """Yield this rank's parts of the transformed pieces, one round at a time.

        `fill` writes a part's input. `transform` takes a stack [count, rows, columns] of whole pieces.
        """
        replica = self._replicas.rank
        shard = self._shards.rank
        shards = self._shards.size
        for pieces_by_owner in self._rounds:
            pieces_by_shard = pieces_by_owner[replica]
            own_pieces = pieces_by_shard[shard]
            pieces_by_replica = [list(chain(*owners)) for owners in pieces_by_owner]
            # The elements that this rank sends to each owner in its replica, and that it gets from each shard.
            to_each = [elements_on(pieces, shard, shards) for pieces in pieces_by_shard]
            from_each = [elements_on(own_pieces, other, shards) for other in range(shards)]

            # Fill in this rank's rows. The buffer is padded, since an all-gather takes as much from each replica.
            longest = max(elements_on(pieces, shard, shards) for pieces in pieces_by_replica)
            padded = torch.empty(longest, dtype=self._dtype, device=self._device)
            rows = padded[: sum(to_each)]
            for part in self._parts(rows, pieces_by_replica[replica], shard):
                fill(part)

            # Send them to their owners, transform this rank's own pieces, and get the results back in their place.
            if shards == 1:
                self._transform([rows], own_pieces, transform)
            else:
                whole = rows.new_empty(sum(from_each))
                dist.all_to_all_single(whole, rows, from_each, to_each, self._shards.group)
                self._transform(list(whole.split(from_each)), own_pieces, transform)
                dist.all_to_all_single(rows, whole, to_each, from_each, self._shards.group)

            # Add what the other replicas have computed.
            results = zip(self._from_all_replicas(padded), pieces_by_replica, strict=True)
            yield [part for flat, pieces in results for part in self._parts(flat, pieces, shard)]

    def _parts(self, flat: Tensor, pieces: list[Piece], shard: int) -> Iterator[Part]:
        """Yield views of a flat buffer that holds that shard's rows of the pieces, one after another."""
        start = 0
        for piece in pieces:
            if rows := piece.rows_on(shard, self._shards.size):
                values = flat[start : start + len(rows) * piece.columns].view(len(rows), piece.columns)
                yield Part(piece, slice(rows.start, rows.stop), values)
                start += values.numel()

    def _transform(self, by_shard: list[Tensor], own: list[Piece], transform: Callable[[Tensor], Tensor]) -> None:
        """Transform this rank's `own` pieces in place. `by_shard` has the flat buffer of their rows from each shard."""
        row_blocks: dict[Piece, list[Tensor]] = {piece: [] for piece in own}
        for shard, flat in enumerate(by_shard):
            for part in self._parts(flat, own, shard):
                row_blocks[part.piece].append(part.values)

        # Pieces of one shape are stacked, so that they share their matrix products.
        by_shape: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
        for piece in own:
            by_shape[piece.rows, piece.columns] += row_blocks[piece]
        for (rows, columns), blocks in by_shape.items():
            # The stack has no name, so that it is freed as soon as it has been transformed.
            result = transform(torch.cat(blocks).view(-1, rows, columns)).reshape(-1, columns)
            torch._foreach_copy_(blocks, result.split([len(block) for block in blocks]))

    def _from_all_replicas(self, padded: Tensor) -> Tensor:
        """Return every replica's buffer, as [replicas, elements]."""
        if self._replicas.size == 1 or not len(padded):
            return padded.expand(self._replicas.size, -1)
        gathered = padded.new_empty(self._replicas.size * len(padded))
        dist.all_gather_into_tensor(gathered, padded, self._replicas.group)
        return gathered.view(self._replicas.size, -1)
