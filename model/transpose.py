"""A matrix transposed on a GPU, tile by tile. PyTorch's own copy would read or write single bytes, far apart."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 128  # whole 128-byte lines are both read and written


@triton.jit
def _transpose(source, target, rows, columns, tile: tl.constexpr):  # type: ignore[no-untyped-def]
    row = (tl.program_id(0) * tile + tl.arange(0, tile)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * tile + tl.arange(0, tile)).to(tl.int64)[None, :]
    inside = (row < rows) & (column < columns)
    values = tl.load(source + row * columns + column, inside)
    tl.store(target + column * rows + row, values, inside)


def transposed(x8: Tensor) -> Tensor:
    """Return a contiguous copy [K, M] of the fp8 matrix [M, K]."""
    rows, columns = x8.shape
    out = torch.empty(columns, rows, dtype=x8.dtype, device=x8.device)
    tiles = (triton.cdiv(rows, _TILE), triton.cdiv(columns, _TILE))
    _transpose[tiles](x8.contiguous(), out, rows, columns, _TILE, num_warps=8)
    return out
