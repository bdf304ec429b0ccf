"""Which sequence a global sample index means: a pure function of the seed, with no table in memory."""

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
    epochs, values = np.divmod(samples.astype(np.uint64), np.uint64(sequences))
    keys = _mix(_mix(np.full_like(epochs, seed) + np.uint64(1)) + epochs)
    half = np.uint64(max(1, -(-(sequences - 1).bit_length() // 2)))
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
