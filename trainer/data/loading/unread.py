"""What an earlier run left unread of a source, as one array of tokens in the source's own order.

That run took short sequences from all over, so hardly any long stretch is untouched. Longer sequences are cut from what
is left, and skip over the gaps.
"""

import numpy as np

from ...run.corpus import Earlier
from ..tokens.held_out import Reordered, read_scattered
from .mixture import ids_at

_GROUP = 1024  # sequences that share one running count, so that a look-up scans only one group's bits
_CHUNK = 2**16  # sequences that are marked as read at a time


class Unread:
    """The first `tokens` of `whole`, without the sequences that were read `earlier`. It keeps a bit for each."""

    def __init__(self, whole: "Reordered | Unread", tokens: int, earlier: Earlier) -> None:
        self._whole = whole
        self._seq_len = earlier.seq_len  # here, a sequence is always one of the earlier length
        count = (tokens - 1) // earlier.seq_len
        groups = (count + _GROUP - 1) // _GROUP

        is_unread = np.zeros(groups * _GROUP, bool)
        is_unread[:count] = True
        for start in range(0, earlier.read, _CHUNK):
            positions = np.arange(start, min(start + _CHUNK, earlier.read))
            is_unread[ids_at(positions, count, earlier)] = False

        by_group = is_unread.reshape(groups, _GROUP)
        self._unread_bits = np.packbits(by_group, axis=1)
        self._unread_before_group = np.concatenate([[0], by_group.sum(axis=1).cumsum()])  # with the total at its end

    def _nth_unread(self, nth: int) -> int:
        """The index, among all sequences, of the one that is `nth` among the unread."""
        group = int(np.searchsorted(self._unread_before_group, nth, "right")) - 1
        unread_in_group = np.flatnonzero(np.unpackbits(self._unread_bits[group]))
        return group * _GROUP + int(unread_in_group[nth - self._unread_before_group[group]])

    def _rest_of_sequence(self, position: int) -> range:
        """The positions in the whole from that of this token to its sequence's end, where a gap may come."""
        last = int(self._unread_before_group[-1]) - 1
        nth = min(position // self._seq_len, last)  # the last sequence has the token after it too
        offset = position - nth * self._seq_len
        start = self._nth_unread(nth) * self._seq_len + offset
        return range(start, start + max(1, self._seq_len - offset))

    def read(self, start: int, stop: int) -> np.ndarray:
        return read_scattered(self._whole.read, self._rest_of_sequence, start, stop)

    def source_at(self, position: int) -> str:
        """The file that the token at `position` came from."""
        return self._whole.source_at(self._rest_of_sequence(position).start)
