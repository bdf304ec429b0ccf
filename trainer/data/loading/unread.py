"""What an earlier run left unread of a source, as one array of tokens in the source's own order.

That run took short sequences from all over, so hardly any long stretch is untouched. Longer sequences are cut from what
is left, and skip over the gaps.
"""

import numpy as np

from ...run.corpus import Earlier
from ..tokens.held_out import Reordered
from .mixture import ids_at

_GROUP = 1024  # sequences under one count
_AT_ONCE = 2**16


class Unread:
    def __init__(self, whole: "Reordered | Unread", tokens: int, earlier: Earlier) -> None:
        self._whole, self._seq_len, count = whole, earlier.seq_len, (tokens - 1) // earlier.seq_len
        is_left = np.arange(0, count + _GROUP, _GROUP)[:-1, None] < count - np.arange(_GROUP)  # [groups, _GROUP]
        for start in range(0, earlier.read, _AT_ONCE):
            is_left.flat[ids_at(np.arange(start, min(start + _AT_ONCE, earlier.read)), count, earlier)] = False
        self._before = np.concatenate([[0], is_left.sum(axis=1).cumsum()])
        self._is_left = np.packbits(is_left, axis=1)

    def _place(self, position: int) -> tuple[int, int]:
        """In the whole, and how many tokens follow it there before a gap may come."""
        nth = min(position // self._seq_len, self._before[-1] - 1)  # the last sequence has the token after it too
        group = int(np.searchsorted(self._before, nth, "right")) - 1
        sequence = group * _GROUP + np.flatnonzero(np.unpackbits(self._is_left[group]))[nth - self._before[group]]
        offset = position - nth * self._seq_len
        return int(sequence * self._seq_len + offset), int(max(1, self._seq_len - offset))

    def read(self, start: int, stop: int) -> np.ndarray:
        parts = []
        while start < stop:
            first, length = self._place(start)
            parts.append(self._whole.read(first, first + min(length, stop - start)))
            start += len(parts[-1])
        return np.concatenate(parts)

    def source_at(self, position: int) -> str:
        return self._whole.source_at(self._place(position)[0])
