"""Initial weights as a pure function of (seed, name, row), so a rank draws only the rows that it holds."""

import math
import zlib

import numpy as np
import torch
from torch import Tensor

from .parametrization import rule_for
from .shape import Shape

_BAND = 64  # rows in a band, which has a random stream of its own


def initial_rows(name: str, size: torch.Size, rows: range, shape: Shape, seed: int) -> Tensor:
    """Return the initial values of those rows of the parameter `name`, whose whole size is `size`, in CPU fp32."""
    std = rule_for(name, shape).init_std
    if std is None or not rows:  # a bias starts at zero, and a norm's gain at one
        value = 0.0 if name.endswith(".bias") else 1.0
        return torch.full((len(rows), *size[1:]), value)

    # Draw every band that the rows touch.
    bands = range(rows.start // _BAND, math.ceil(rows.stop / _BAND))
    drawn = np.empty((len(bands), _BAND, size[1]), dtype=np.float32)
    for band, out in zip(bands, drawn, strict=True):
        stream = np.random.default_rng([seed, zlib.crc32(name.encode()), band])
        stream.standard_normal(dtype=np.float32, out=out)

    # Cut out the rows that were asked for.
    first = rows.start % _BAND
    values = torch.from_numpy(drawn).flatten(0, 1)[first : first + len(rows)]
    values.mul_(std)

    # The rows that only pad the vocabulary are zero.
    if name in ("embedding", "head"):
        first_padding_row = max(0, shape.vocab_size - rows.start)
        values[first_padding_row:] = 0
    return values
