"""Which rank orthogonalizes which matrix for Muon, and in which round. Imports no torch."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

# Elements that a rank takes in one round, unless one matrix alone has more. It bounds the memory of a step.
ROUND = 2**26


class Piece(NamedTuple):
    """Rows of a stored matrix that are orthogonalized together, such as the queries of a fused QKV matrix."""

    name: str
    start: int
    rows: int
    columns: int
    stored_rows: int

    @property
    def flops(self) -> int:
        """Of one Newton-Schulz step, which is three matrix products."""
        short, long = sorted((self.rows, self.columns))
        return 4 * short * short * long + 2 * short**3

    def rows_on(self, shard: int, shards: int) -> range:
        """Its rows among those that this shard holds of the stored matrix, counted from the shard's first."""
        each = math.ceil(self.stored_rows / shards)
        start, stop = (min(each, max(0, row - shard * each)) for row in (self.start, self.start + self.rows))
        return range(start, stop)


Round = list[list[list[Piece]]]  # by the owner's replica, then by its shard


def pieces_of(name: str, splits: Sequence[int], columns: int) -> Iterator[Piece]:
    for index, rows in enumerate(splits):
        yield Piece(name, sum(splits[:index]), rows, columns, sum(splits))


def elements_on(pieces: Iterable[Piece], shard: int, shards: int) -> int:
    return sum(len(piece.rows_on(shard, shards)) * piece.columns for piece in pieces)


def rounds(pieces: Iterable[Piece], replicas: int, shards: int) -> list[Round]:
    """The costliest piece goes first, each to the rank that has the least work so far. All ranks find the same."""
    ranks = range(replicas * shards)
    work, number, taken = [0 for _ in ranks], [0 for _ in ranks], [0 for _ in ranks]
    found: list[Round] = []
    for piece in sorted(pieces, key=lambda piece: (-piece.flops, piece)):
        owner, size = min(ranks, key=work.__getitem__), piece.rows * piece.columns
        if taken[owner] and taken[owner] + size > ROUND:
            number[owner], taken[owner] = number[owner] + 1, 0
        if number[owner] == len(found):
            found.append([[[] for _ in range(shards)] for _ in range(replicas)])
        # Neighbours in this order go to different replicas, so that the replicas have equally much to send.
        found[number[owner]][owner % replicas][owner // replicas].append(piece)
        work[owner] += piece.flops
        taken[owner] += size
    return found
