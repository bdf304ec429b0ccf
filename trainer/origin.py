"""What a run's step 0 is made from: the seed, another model's weights, or another run's whole state."""

from pathlib import Path

from ..model.decoder import Decoder
from . import build, checkpoint, pretrained
from .config import Config
from .errors import RunError
from .optim import AdamW
from .state import Progress, tensors_of, weights_of
from .world import World


def _whole(key: str, path: Path, world: World) -> Path:
    if problem := checkpoint.damage(path, world):
        raise RunError(f"{key}: {path} is damaged: {problem}")
    return path


def begin(model: Decoder, optimizer: AdamW, config: Config, world: World) -> Progress:
    if config.train.branch_from:
        return _branch(_whole("train.branch_from", Path(config.train.branch_from), world), model, optimizer, config)
    if config.model.init_from is None:
        build.initialise(model, config.seed)
    elif ((source := Path(config.model.init_from)) / "config.json").exists():
        pretrained.load(source, model)
    else:
        checkpoint.load(_whole("model.init_from", source, world), weights_of(model))
        for buffer in model.buffers():
            buffer.zero_()
    optimizer.forget()
    return Progress.at_start(config.precision)


def _branch(path: Path, model: Decoder, optimizer: AdamW, config: Config) -> Progress:
    checkpoint.load(path, tensors_of(model, optimizer))
    for state in optimizer.state.values():
        if "exp_avg_sq" in state:
            state["exp_avg_sq"].mul_(config.train.branch_v_scale)
    parent = Progress(**checkpoint.read_state(path)["progress"])
    optimizer.steps = parent.updates
    return Progress(
        cursor=parent.cursor,
        first_sample=parent.cursor,
        updates=parent.updates,
        clipped=parent.clipped,
        loss_scale=parent.loss_scale if config.precision == "fp16" else 1.0,
    )
