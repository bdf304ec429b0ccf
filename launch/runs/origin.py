"""The checkpoint that a new run begins from: held so that its own run cannot delete it, and checked."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...trainer.checkpoint import Checkpoint
from ...trainer.config import Config
from ...trainer.errors import UserError
from ..config.inherit import require_same_optimizer

HELD = ".held-"  # begins the name of the folder that a checkpoint is held in


@contextmanager
def held(source: Path | None, near: Path) -> Iterator[Checkpoint | None]:
    """A copy by hard links, in or above the folder `near`. None if `source` is no checkpoint.

    It is made at once, since tokenizing or an earlier job may take hours.
    """
    if source is None or not Checkpoint(source).exists:
        yield None
        return
    place = next(folder for folder in (near, *near.parents) if folder.is_dir())
    with tempfile.TemporaryDirectory(prefix=HELD, dir=place) as scratch:
        yield Checkpoint(source).copied_to(Path(scratch, "origin"))


@contextmanager
def held_whole(source: Path, near: Path, advice: str = "") -> Iterator[Checkpoint]:
    """As `held`, but a checkpoint that is corrupt or gone is refused, with `advice` at the end."""
    with held(source, near) as checkpoint:
        if checkpoint is None:
            raise UserError(f"{source} cannot be used: it has just been deleted{advice}")
        if problem := checkpoint.corruption():
            raise UserError(f"{source} cannot be used: {problem}{advice}")
        yield checkpoint


def source_of(config: Config) -> Path | None:
    """The folder that the config begins from, if it names one on this machine."""
    named = config.train.branch_from or config.model.init_from
    return Path(named) if named and Path(named).is_absolute() else None


def require_fitting(checkpoint: Checkpoint, config: Config, key: str) -> None:
    """The checkpoint that `key` names must hold this model and no other, and this optimizer's state."""
    from ...trainer.checkpoint.pretrained import whole_sizes  # which imports torch

    if problem := checkpoint.corruption():
        raise UserError(f"{key}: the checkpoint is corrupt: {problem}")
    if checkpoint.state().get("weights_only"):
        raise UserError(f"{key}: that checkpoint holds only weights, with no optimizer state; use model.init_from")
    shapes = checkpoint.shapes()
    of_muon = "exp_avg_sq/blocks.0.mlp.down.weight" not in shapes  # Muon keeps no second moments for its matrices
    if of_muon != config.optim.is_muon:
        require_same_optimizer("muon" if of_muon else "adamw", config.optim.algorithm, checkpoint.path)
    stored = {name.removeprefix("model/"): shape for name, shape in shapes.items() if name.startswith("model/")}
    wanted = {name: list(size) for name, size in whole_sizes(config.model).items()}
    for name in sorted(stored.keys() | wanted.keys()):
        if stored.get(name) != wanted.get(name):
            raise UserError(
                f"{key}: the checkpoint is of another model: {name} is {stored.get(name, 'absent')} there, and "
                f"{wanted.get(name, 'absent')} here. Give the model settings of the run that wrote it."
            )
