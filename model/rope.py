"""RoPE's wavelengths, and the ways of stretching them to a longer context.

A pair of channels that turns many times within the original context keeps its wavelength. One that turns less than
once is slowed by `rope_factor`, so that it meets no new angle. Those between are blended.
"""

import math

import torch
from torch import Tensor

from .shape import USUAL_TURNS, Shape


def _kept_share(shape: Shape, periods: Tensor) -> Tensor | float:
    """Return for each pair of channels [K/2] how far it keeps its frequency: 1 is unchanged, and 0 fully slowed."""
    if shape.rope_scaling not in USUAL_TURNS:  # linear scaling slows all pairs
        return 0.0
    fewest_turns, most_turns = shape.rope_turns or USUAL_TURNS[shape.rope_scaling]
    one_turn_period = (shape.rope_original_len or 1) / (2 * math.pi)

    # Llama 3 blends by the number of turns within the original context.
    if shape.rope_scaling == "llama3":
        turns = one_turn_period / periods
        return ((turns - fewest_turns) / (most_turns - fewest_turns)).clamp(0, 1)

    # YaRN blends by the pair's index, between the pairs that make the most and the fewest turns.
    def index_with(turns: float) -> float:
        return shape.head_dim / 2 * math.log(one_turn_period / turns, shape.rope_base)

    first = max(0, math.floor(index_with(most_turns)))
    last = min(shape.head_dim - 1, math.ceil(index_with(fewest_turns)))
    span = (last - first) or 0.001  # as transformers avoids dividing by zero
    index = torch.arange(len(periods), device=periods.device)
    return 1 - ((index - first) / span).clamp(0, 1)


def angles(shape: Shape, first: int, length: int, device: torch.device) -> Tensor:
    """Return each pair's angle [T, 1, K/2] at `length` positions from `first` on."""
    # In fp32, since bf16 cannot tell position 256 from 257.
    exponents = torch.arange(0, shape.head_dim, 2, device=device, dtype=torch.float32) / shape.head_dim  # [K/2]
    positions = torch.arange(first, first + length, device=device, dtype=torch.float32)[:, None, None]  # [T, 1, 1]
    periods = shape.rope_base**exponents  # positions for one radian
    if not shape.rope_factor:
        return positions / periods
    kept = _kept_share(shape, periods)
    frequencies = (kept + (1 - kept) / shape.rope_factor) / periods
    return positions * frequencies


def gain(shape: Shape) -> float:
    """Return the factor on queries and keys. YaRN enlarges them, since attention would flatten over more positions."""
    if shape.rope_scaling != "yarn":
        return 1.0
    return shape.rope_gain or 1 + 0.1 * math.log(shape.rope_factor or 1)
