"""A loss curve without the notes on how it was read, which the product always shows."""

from pathlib import Path

from .._src.launch.tools import curves


def read_curve(
    path: Path, step: str | None, loss: str | None, grad_norm: str | None, encoding: str
) -> list[curves.Sample]:
    """The rows that have a loss, in the file's order. With no step column, they count from 1."""
    return curves.read_curve(path, step, loss, grad_norm, encoding).samples
