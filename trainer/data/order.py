"""Which sequence a global sample index means: a pure function of the seed, with no table in memory."""

import math
from collections.abc import Sequence

import numpy as np

_FEISTEL_ROUNDS = 6


def _scramble(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer, a hash of uint64 values."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def sequence_ids(samples: np.ndarray, sequences: int, seed: int) -> np.ndarray:
    """Each run of `sequences` samples is an epoch, which visits every sequence once, in its own order.

    A Feistel network permutes the next power of four; applying it again to whatever lands outside the
    range makes it a permutation of the range. Resumed runs depend on these exact values.
    """
    if len(samples) and sequences < 1:
        raise ValueError("there is no sequence to choose from")
    epochs, values = np.divmod(samples.astype(np.uint64), np.uint64(sequences))
    keys = _scramble(_scramble(np.full_like(epochs, seed) + np.uint64(1)) + epochs)
    half_bits = np.uint64(max(1, math.ceil((sequences - 1).bit_length() / 2)))
    pending = np.arange(len(values))
    while len(pending):
        values[pending] = _feistel(values[pending], keys[pending], half_bits)
        pending = pending[values[pending] >= sequences]
    return values.astype(np.int64)


def _feistel(values: np.ndarray, keys: np.ndarray, half_bits: np.uint64) -> np.ndarray:
    """A permutation, for each key, of the numbers that have twice `half_bits` bits."""
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    left = values >> half_bits
    right = values & mask
    for _ in range(_FEISTEL_ROUNDS):
        keys = _scramble(keys + np.uint64(1))
        left, right = right, left ^ (_scramble(right ^ keys) & mask)
    return (left << half_bits) | right


class Mix:
    """Which source each sample comes from: a pattern that repeats, with every source at its share.

    Its turns are spread evenly and then shuffled in short stretches. A strict rotation would give each rank its
    own source, and the noise scale would read their difference as noise.
    """

    PERIOD = 2**16  # about how many samples the pattern has
    _STRETCH = 64

    def __init__(self, shares: Sequence[float], seed: int) -> None:
        self._seed = seed
        self._turns = np.maximum(1, np.rint(np.array(shares) * self.PERIOD)).astype(np.int64)  # [sources]

        # Give each source's turns evenly spaced times between 0 and 1, and sort all the turns by time.
        times = np.concatenate([(np.arange(turns) + 0.5) / turns for turns in self._turns])
        sources = np.repeat(np.arange(len(shares)), self._turns)
        self._pattern = sources[np.argsort(times, kind="stable")]

        # Shuffle each whole stretch.
        places = np.arange(len(self._pattern) // self._STRETCH * self._STRETCH)
        stretch_starts = places - places % self._STRETCH
        self._pattern[places] = self._pattern[stretch_starts + sequence_ids(places, self._STRETCH, seed)]

        # For each place in the pattern, how many turns its source has had before it.
        self._earlier_turns = np.empty_like(self._pattern)
        for source, turns in enumerate(self._turns):
            self._earlier_turns[self._pattern == source] = np.arange(turns)

    def sources(self, samples: np.ndarray) -> np.ndarray:
        """Each sample's source."""
        return self._pattern[samples % len(self._pattern)]

    def taken(self, samples: int) -> np.ndarray:
        """How many of the first `samples` come from each source."""
        periods, place = divmod(samples, len(self._pattern))
        return periods * self._turns + np.bincount(self._pattern[:place], minlength=len(self._turns))

    def sequence_ids(self, samples: np.ndarray, counts: Sequence[int]) -> np.ndarray:
        """Each sample's sequence, numbered through sources that have `counts` each. A source has epochs of its own."""
        periods, places = np.divmod(samples, len(self._pattern))
        sources = self._pattern[places]
        ids = np.empty(len(samples), dtype=np.int64)
        for source in np.unique(sources).tolist():
            own = sources == source
            turns_so_far = periods[own] * self._turns[source] + self._earlier_turns[places[own]]
            ids[own] = sum(counts[:source]) + sequence_ids(turns_so_far, counts[source], self._seed + source)
        return ids
