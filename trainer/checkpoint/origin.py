"""What a run's step 0 is made from: the seed, another model's weights, or another run's whole state."""

from pathlib import Path

from ...model.decoder import Decoder
from .. import build
from ..batch.progress import Progress
from ..config import Config
from ..errors import RunError
from ..optim import AdamW
from ..parallel.world import World
from . import Checkpoint, pretrained
from .tensors import tensors_of, weights_of


def verified(key: str, path: Path, world: World) -> Checkpoint:
    if problem := (checkpoint := Checkpoint(path)).corruption(world):
        raise RunError(f"{key}: {path} is corrupt: {problem}")
    return checkpoint


def begin(model: Decoder, optimizer: AdamW, config: Config, world: World, copy: Path | None = None) -> Progress:
    """`copy` is the run's own, of the checkpoint that its config names."""
    copy = copy if copy and copy.exists() else None
    if config.train.branch_from:
        checkpoint = verified("train.branch_from", copy or Path(config.train.branch_from), world)
        return _branch(checkpoint, model, optimizer, config)
    if config.model.init_from is None:
        build.initialise(model, config.seed)
    elif ((source := Path(config.model.init_from)) / "config.json").exists():
        pretrained.load(source, model)
    else:
        verified("model.init_from", copy or source, world).load(weights_of(model))
        for buffer in model.buffers():
            buffer.zero_()
    optimizer.forget()
    return Progress.at_start(config.precision)


def _branch(checkpoint: Checkpoint, model: Decoder, optimizer: AdamW, config: Config) -> Progress:
    checkpoint.load(tensors_of(model, optimizer))
    for state in optimizer.state.values():
        if "exp_avg_sq" in state:
            state["exp_avg_sq"].mul_(config.train.branch_v_scale)
    parent = checkpoint.progress()
    optimizer.steps = parent.updates
    return Progress(
        cursor=parent.cursor,
        first_sample=parent.cursor,
        updates=parent.updates,
        clipped=parent.clipped,
        loss_scale=parent.loss_scale if config.precision == "fp16" else 1.0,
    )
