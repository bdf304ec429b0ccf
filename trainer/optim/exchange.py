"""Brings each sharded matrix whole to the rank that owns it, and returns the result's rows to all that hold them."""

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
    """The replicas and the shards of a parameter."""
    if not isinstance(parameter, DTensor):
        return Axis(), Axis()
    mesh, placements = parameter.device_mesh, parameter.placements
    replicas = [dim for dim, placement in enumerate(placements) if placement.is_replicate()]
    shards = [dim for dim, placement in enumerate(placements) if placement.is_shard(0)]
    if len(replicas) > 1 or len(shards) > 1 or len(replicas + shards) < mesh.ndim:
        raise OptimizerError(f"{name}: Muon needs a matrix sharded by rows, as FSDP2 does, and not as {placements}")

    def axis(dims: list[int]) -> Axis:
        return Axis(mesh.size(dims[0]), mesh.get_local_rank(dims[0]), mesh.get_group(dims[0])) if dims else Axis()

    return axis(replicas), axis(shards)


class Exchange:
    """For pieces that lie over the same ranks. With one rank, it only groups them by shape."""

    def __init__(
        self, pieces: list[Piece], replicas: Axis, shards: Axis, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._replicas, self._shards, self._device, self._dtype = replicas, shards, device, dtype
        self._rounds = rounds(pieces, replicas.size, shards.size)

    def run(self, fill: Callable[[Part], None], transform: Callable[[Tensor], Tensor]) -> Iterator[list[Part]]:
        """`fill` writes a part's input, and `transform` takes a stack of whole pieces. Yields each round's results."""
        shard, shards = self._shards.rank, self._shards.size
        for owned in self._rounds:
            in_replica = owned[self._replicas.rank]
            own = in_replica[shard]
            to_each = [elements_on(pieces, shard, shards) for pieces in in_replica]
            from_each = [elements_on(own, other, shards) for other in range(shards)]
            by_replica = [list(chain(*replica)) for replica in owned]
            # Padded, since an all-gather takes as much from each replica.
            longest = max(elements_on(pieces, shard, shards) for pieces in by_replica)
            padded = torch.empty(longest, dtype=self._dtype, device=self._device)
            rows = padded[: sum(to_each)]
            for part in self._parts(rows, by_replica[self._replicas.rank], shard):
                fill(part)
            if shards == 1:
                self._transform([rows], own, transform)
            else:
                whole = rows.new_empty(sum(from_each))
                dist.all_to_all_single(whole, rows, from_each, to_each, self._shards.group)
                self._transform(list(whole.split(from_each)), own, transform)
                dist.all_to_all_single(rows, whole, to_each, from_each, self._shards.group)
            results = zip(self._from_all_replicas(padded), by_replica, strict=True)
            yield [part for flat, pieces in results for part in self._parts(flat, pieces, shard)]

    def _parts(self, flat: Tensor, pieces: list[Piece], shard: int) -> Iterator[Part]:
        """Views of a buffer that holds that shard's rows of the pieces, one after another."""
        start = 0
        for piece in pieces:
            if rows := piece.rows_on(shard, self._shards.size):
                values = flat[start : start + len(rows) * piece.columns].view(len(rows), piece.columns)
                yield Part(piece, slice(rows.start, rows.stop), values)
                start += values.numel()

    def _transform(self, by_shard: list[Tensor], own: list[Piece], transform: Callable[[Tensor], Tensor]) -> None:
        """In place. Pieces of one shape are stacked, so that they share their matrix products."""
        blocks: dict[Piece, list[Tensor]] = {piece: [] for piece in own}
        for shard, flat in enumerate(by_shard):
            for part in self._parts(flat, own, shard):
                blocks[part.piece].append(part.values)
        by_shape: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
        for piece in own:
            by_shape[piece.rows, piece.columns] += blocks[piece]
        for (rows, columns), alike in by_shape.items():
            result = transform(torch.cat(alike).view(-1, rows, columns)).reshape(-1, columns)
            torch._foreach_copy_(alike, result.split([len(block) for block in alike]))

    def _from_all_replicas(self, padded: Tensor) -> Tensor:
        if self._replicas.size == 1 or not len(padded):
            return padded.expand(self._replicas.size, -1)
        gathered = padded.new_empty(self._replicas.size * len(padded))
        dist.all_gather_into_tensor(gathered, padded, self._replicas.group)
        return gathered.view(self._replicas.size, -1)
