"""A long curve in few points."""

import math

import numpy as np


def extremes(values: np.ndarray, buckets: int) -> np.ndarray:
    """The indices of the ends, and of each bucket's lowest and highest value, so that no spike is lost."""
    if len(values) <= 2 * buckets:
        return np.arange(len(values))
    size = math.ceil(len(values) / buckets)
    grid = np.pad(values, (0, -len(values) % size), "edge").reshape(-1, size)
    starts = np.arange(len(grid)) * size
    return np.unique(np.concatenate(([0, len(values) - 1], starts + grid.argmin(1), starts + grid.argmax(1))))


def means(values: np.ndarray, buckets: int) -> np.ndarray:
    """The mean of each bucket of consecutive values. A short curve is returned as it is."""
    if len(values) <= 2 * buckets:
        return values
    starts = np.arange(0, len(values), math.ceil(len(values) / buckets))
    return np.add.reduceat(values, starts) / np.diff(starts, append=len(values))
