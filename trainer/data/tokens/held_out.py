"""Which tokens of a source validate, if data.val names no others."""

import bisect
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ..sources.storage import AT_ONCE
from .cache.shards import Shards

Stretches = tuple[tuple[int, int], ...]
_FEWEST, _MOST, _USUAL_LENGTH = 20, 128, 2048  # stretches, and the tokens of one
_FARTHEST = 2**14  # tokens that an end may move, to lie between two documents


def spread(shards: Shards, count: int, end: int) -> Stretches:
    """That many tokens, in stretches at even distances. Each is of whole documents where those are short enough."""
    number = min(_MOST, max(_FEWEST, count // _USUAL_LENGTH))
    length, period = count // number, len(shards) // number
    reach = min(_FARTHEST, length // 2, (period - length) // 8)
    if reach < 1:
        return ()
    middles = [len(shards) * (2 * index + 1) // (2 * number) for index in range(number)]
    windows = [(middle - length // 2 - reach, middle + length // 2 + 3 * reach + 2) for middle in middles]
    with ThreadPoolExecutor(AT_ONCE if shards.is_remote else 1) as pool:
        bounds = pool.map(lambda window: window[0] + 1 + np.flatnonzero(shards.read(*window) == end), windows)
        stretches, taken = [], 0
        for index, (window, starts) in enumerate(zip(windows, bounds, strict=True)):
            start = _nearest(starts, window[0] + reach, reach)
            stop = start + count * (index + 1) // number - taken
            stop = _nearest(starts, stop, min(reach, stop - start - 1)) if index < number - 1 else stop
            stretches.append((start, stop))
            taken += stop - start
    in_order = all(a <= b for a, b in itertools.pairwise([0, *itertools.chain(*stretches), len(shards)]))
    return tuple(stretches) if in_order else ()


def _nearest(starts: np.ndarray, wanted: int, reach: int) -> int:
    near = starts[np.abs(starts - wanted) <= reach]
    return int(near[np.abs(near - wanted).argmin()]) if len(near) else wanted


class Reordered:
    """Shards as one array in which some stretches have moved to the end."""

    def __init__(self, shards: Shards, moved: Stretches) -> None:
        bounds = [0, *itertools.chain(*moved), len(shards)]
        self.shards = shards
        self._stretches = [(a, b) for a, b in (*zip(bounds[::2], bounds[1::2], strict=True), *moved) if a < b]
        self._starts = list(itertools.accumulate((b - a for a, b in self._stretches), initial=0))

    def _place(self, position: int) -> tuple[int, int]:
        """In the shards, and where its stretch ends there."""
        index = bisect.bisect_right(self._starts, position) - 1
        return self._stretches[index][0] + position - self._starts[index], self._stretches[index][1]

    def read(self, start: int, stop: int) -> np.ndarray:
        parts = []
        while start < stop:
            first, last = self._place(start)
            parts.append(self.shards.read(first, min(last, first + stop - start)))
            start += len(parts[-1])
        return np.concatenate(parts)

    def source_at(self, position: int) -> str:
        return self.shards.source_at(self._place(min(position, self._starts[-1] - 1))[0])
