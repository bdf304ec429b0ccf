"""Which sequence a global sample index means: a pure function of the seed, with no table in memory."""

import math
from collections.abc import Sequence

import numpy as np

_ROUNDS = 6


def _mix(x: np.ndarray) -> np.ndarray:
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
    keys = _mix(_mix(np.full_like(epochs, seed) + np.uint64(1)) + epochs)
    half = np.uint64(max(1, math.ceil((sequences - 1).bit_length() / 2)))
    mask = (np.uint64(1) << half) - np.uint64(1)
    walking = np.arange(len(values))
    while len(walking):
        left, right, key = values[walking] >> half, values[walking] & mask, keys[walking]
        for _ in range(_ROUNDS):
            key = _mix(key + np.uint64(1))
            left, right = right, left ^ (_mix(right ^ key) & mask)
        values[walking] = (left << half) | right
        walking = walking[values[walking] >= sequences]
    return values.astype(np.int64)


class Mix:
    """Which source each sample comes from: a pattern that repeats, with every source at its share.

    Its turns are spread evenly and then shuffled in short stretches. A strict rotation would give each rank its
    own source, and the noise scale would read their difference as noise.
    """

    PERIOD, _STRETCH = 2**16, 64

    def __init__(self, shares: Sequence[float], seed: int) -> None:
        self._seed = seed
        self._turns = np.maximum(1, np.rint(np.array(shares) * self.PERIOD)).astype(np.int64)
        times = np.concatenate([(np.arange(turns) + 0.5) / turns for turns in self._turns])
        pattern = np.repeat(np.arange(len(shares)), self._turns)[np.argsort(times, kind="stable")]
        places = np.arange(len(pattern) // self._STRETCH * self._STRETCH)
        pattern[places] = pattern[places - places % self._STRETCH + sequence_ids(places, self._STRETCH, seed)]
        self._pattern, self._earlier = pattern, np.empty_like(pattern)
        for source, turns in enumerate(self._turns):
            self._earlier[pattern == source] = np.arange(turns)

    def sources(self, samples: np.ndarray) -> np.ndarray:
        return self._pattern[samples % len(self._pattern)]

    def taken(self, samples: int) -> np.ndarray:
        """Each source's turns among that many."""
        periods, place = divmod(samples, len(self._pattern))
        return periods * self._turns + np.bincount(self._pattern[:place], minlength=len(self._turns))

    def sequence_ids(self, samples: np.ndarray, counts: Sequence[int]) -> np.ndarray:
        """Ids run through the sources one after another. Each source has epochs of its own."""
        periods, places = np.divmod(samples, len(self._pattern))
        ids = np.empty(len(samples), dtype=np.int64)
        for source in np.unique(self._pattern[places]).tolist():
            own = self._pattern[places] == source
            nth = periods[own] * self._turns[source] + self._earlier[places[own]]
            ids[own] = sum(counts[:source]) + sequence_ids(nth, counts[source], self._seed + source)
        return ids
