"""Which tokens of a source validate, if data.val names no others.

A source's end may be unlike the rest of it, so short stretches are held out from all over. `Reordered` reads the shards
as though those stretches came last, and then each split is a plain range of tokens.
"""

import bisect
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from .cache.shards import Shards

Stretches = tuple[tuple[int, int], ...]  # each is [start, stop) in the shards
_FEWEST_STRETCHES = 20
_MOST_STRETCHES = 128
_USUAL_STRETCH_TOKENS = 2048
_FARTHEST_SHIFT = 2**14  # tokens that a stretch's start or stop may move, to lie between two documents


def spread(shards: Shards, tokens: int, end_token: int) -> Stretches:
    """That many tokens, in stretches at even distances. Each is of whole documents where those are short enough.

    There are none if they do not fit, and then the source's end is held out.
    """
    count = min(_MOST_STRETCHES, max(_FEWEST_STRETCHES, tokens // _USUAL_STRETCH_TOKENS))
    length = tokens // count
    gap = len(shards) // count - length
    shift = min(_FARTHEST_SHIFT, length // 2, gap // 8)
    if shift < 1:
        return ()

    middles = [len(shards) * (2 * index + 1) // (2 * count) for index in range(count)]

    def document_starts_around(middle: int) -> np.ndarray:
        first = middle - length // 2 - shift
        # A stop moves with its start, by what the stretch before fell short, and by its own shift.
        last = middle + length // 2 + 3 * shift + 2
        return first + 1 + np.flatnonzero(shards.read(first, last) == end_token)

    with ThreadPoolExecutor(shards.parallel_reads) as pool:
        document_starts = list(pool.map(document_starts_around, middles))

    stretches = []
    taken = 0
    for index, middle in enumerate(middles):
        start = _snapped(middle - length // 2, document_starts[index], shift)
        owed = tokens * (index + 1) // count - taken
        stop = start + owed
        if index < count - 1:  # the last one makes the total exact
            stop = _snapped(stop, document_starts[index], min(shift, owed - 1))
        stretches.append((start, stop))
        taken += stop - start

    bounds = [0, *itertools.chain(*stretches), len(shards)]
    return tuple(stretches) if bounds == sorted(bounds) else ()


def _snapped(position: int, document_starts: np.ndarray, most_shift: int) -> int:
    """The nearest start of a document within `most_shift` tokens, or else the position itself."""
    near = document_starts[np.abs(document_starts - position) <= most_shift]
    if len(near) == 0:
        return position
    return int(near[np.abs(near - position).argmin()])


def read_scattered(
    read: Callable[[int, int], np.ndarray], rest_of_piece: Callable[[int], range], start: int, stop: int
) -> np.ndarray:
    """Tokens [start, stop) of an array that is stored in scattered pieces.

    `rest_of_piece` gives the stored positions from a token to the end of its piece, and `read` takes stored positions.
    """
    parts = []
    while start < stop:
        stored = rest_of_piece(start)[: stop - start]
        parts.append(read(stored.start, stored.stop))
        start += len(parts[-1])
    return np.concatenate(parts)


class Reordered:
    """Shards as one array, in which the `moved` stretches have gone to the end."""

    def __init__(self, shards: Shards, moved: Stretches) -> None:
        self.shards = shards
        bounds = [0, *itertools.chain(*moved), len(shards)]
        unmoved = zip(bounds[::2], bounds[1::2], strict=True)
        self._stretches = [(start, stop) for start, stop in (*unmoved, *moved) if start < stop]  # in their new order
        lengths = [stop - start for start, stop in self._stretches]
        self._new_starts = list(itertools.accumulate(lengths, initial=0))

    def _rest_of_stretch(self, position: int) -> range:
        """The positions in the shards from that of this token to the end of its stretch."""
        index = bisect.bisect_right(self._new_starts, position) - 1
        start, stop = self._stretches[index]
        return range(start + position - self._new_starts[index], stop)

    def read(self, start: int, stop: int) -> np.ndarray:
        return read_scattered(self.shards.read, self._rest_of_stretch, start, stop)

    def source_at(self, position: int) -> str:
        """The file that the token at `position` came from."""
        last = self._new_starts[-1] - 1
        return self.shards.source_at(self._rest_of_stretch(min(position, last)).start)
