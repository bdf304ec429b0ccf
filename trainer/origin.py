"""What a run's step 0 is made from: the seed, or another run's checkpoint."""

from pathlib import Path

from ..model.decoder import Decoder
from . import build, checkpoint
from .config import Config
from .errors import RunError
from .optim import AdamW
from .state import Progress, tensors_of
from .world import World


def begin(model: Decoder, optimizer: AdamW, config: Config, world: World) -> Progress:
    if config.train.branch_from is None:
        build.initialise(model, config.seed)
        optimizer.forget()
        return Progress.at_start(config.precision)
    path = Path(config.train.branch_from)
    if problem := checkpoint.damage(path, world):
        raise RunError(f"train.branch_from: {path} is damaged: {problem}")
    checkpoint.load(path, tensors_of(model, optimizer))
    parent = Progress(**checkpoint.read_state(path)["progress"])
    optimizer.steps = parent.updates
    return Progress(
        cursor=parent.cursor,
        first_sample=parent.cursor,
        updates=parent.updates,
        clipped=parent.clipped,
        loss_scale=parent.loss_scale if config.precision == "fp16" else 1.0,
    )
