"""Initial weights as a pure function of (seed, name, row), so a rank draws only the rows that it holds."""

import math
import zlib

import numpy as np
import torch
from torch import Tensor

from .parametrization import rule_for
from .shape import Shape

_BAND = 64  # rows drawn from one random stream


def initial_rows(name: str, size: torch.Size, rows: range, shape: Shape, seed: int) -> Tensor:
    """Those rows of the parameter `name`, whose whole size is `size`, in fp32 on the CPU."""
    std = rule_for(name, shape).init_std
    if std is None or not rows:
        return torch.full((len(rows), *size[1:]), 0.0 if name.endswith(".bias") else 1.0)
    bands = range(rows.start // _BAND, math.ceil(rows.stop / _BAND))
    drawn = np.empty((len(bands), _BAND, size[1]), dtype=np.float32)
    for band, out in zip(bands, drawn, strict=True):
        stream = np.random.default_rng([seed, zlib.crc32(name.encode()), band])
        stream.standard_normal(dtype=np.float32, out=out)
    first = rows.start % _BAND
    values = torch.from_numpy(drawn).flatten(0, 1)[first : first + len(rows)].mul_(std)
    if name in ("embedding", "head"):
        values[max(0, shape.vocab_size - rows.start) :] = 0
    return values
