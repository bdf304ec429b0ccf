"""Checkpoints as functions of a path. The product uses `Checkpoint`."""

from pathlib import Path
from typing import Any

from .._src.trainer.checkpoint import Checkpoint

DATA_MAY_MOVE = ("data.train", "data.val", "data.cache")


def damage(path: Path, world: Any) -> str | None:
    return Checkpoint(path).corruption(world)


def read_state(path: Path) -> dict[str, Any]:
    return Checkpoint(path).state()


def load(path: Path, tensors: dict[str, Any]) -> None:
    Checkpoint(path).load(tensors)
