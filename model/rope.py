"""RoPE's wavelengths, and the ways of stretching them to a longer context.

A pair of channels that turns many times within the original context keeps its wavelength. One that turns less than
once is slowed by `rope_factor`, so that it meets no new angle. Those between are blended.
"""

import math

import torch
from torch import Tensor

from .shape import USUAL_TURNS, Shape


def _kept_share(shape: Shape, periods: Tensor) -> Tensor | float:
    """Of each pair's frequency. Llama 3 blends by the number of turns, and YaRN by the pair's index."""
    if shape.rope_scaling not in USUAL_TURNS:
        return 0.0
    fewest, most = shape.rope_turns or USUAL_TURNS[shape.rope_scaling]
    one_turn = (shape.rope_original_len or 1) / (2 * math.pi)
    if shape.rope_scaling == "llama3":
        return ((one_turn / periods - fewest) / (most - fewest)).clamp(0, 1)
    first, last = (shape.head_dim / 2 * math.log(one_turn / turns, shape.rope_base) for turns in (most, fewest))
    first, last = max(0, math.floor(first)), min(shape.head_dim - 1, math.ceil(last))
    index = torch.arange(len(periods), device=periods.device)
    return 1 - ((index - first) / (last - first or 0.001)).clamp(0, 1)


def angles(shape: Shape, first: int, length: int, device: torch.device) -> Tensor:  # [T, 1, K/2]
    """In fp32, since bf16 cannot tell 256 from 257."""
    exponents = torch.arange(0, shape.head_dim, 2, device=device, dtype=torch.float32) / shape.head_dim
    positions = torch.arange(first, first + length, device=device, dtype=torch.float32)[:, None, None]
    periods = shape.rope_base**exponents  # positions for one radian
    if not shape.rope_factor:
        return positions / periods
    kept = _kept_share(shape, periods)
    return positions * ((kept + (1 - kept) / shape.rope_factor) / periods)


def gain(shape: Shape) -> float:
    """YaRN enlarges queries and keys, since attention would flatten over more positions."""
    if shape.rope_scaling != "yarn":
        return 1.0
    return shape.rope_gain or 1 + 0.1 * math.log(shape.rope_factor or 1)
