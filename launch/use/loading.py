"""A run's model, whole, on one device of this machine."""

from dataclasses import replace
from pathlib import Path

import torch

from ...model.decoder import Decoder
from ...trainer import build
from ...trainer.checkpoint import Checkpoint
from ...trainer.checkpoint.tensors import weights_of
from ...trainer.config import Config
from ...trainer.parallel import hardware
from ...trainer.parallel.world import World
from ..jobs.placement import on_this_machine

ONE_DEVICE = {"launch.device": "auto", "launch.nproc": 1, "launch.nodes": 1, "parallel.shard_size": None}


def for_inference(config: Config, precision_asked: bool) -> Config:
    """In the run's own precision, where this machine has it."""
    config = on_this_machine(replace(config, compile=False, precision=config.precision.replace("fp8", "bf16")))  # type: ignore[arg-type]
    emulated = config.precision == "bf16" and not hardware.has_bf16(config.launch.device)
    return replace(config, precision="fp32") if emulated and not precision_asked else config


def load_model(path: Path, config: Config) -> tuple[Decoder, World]:
    world = World(device=torch.device("cuda", 0) if config.launch.device == "cuda" else torch.device("cpu"))
    model = build.empty_model(config, world)
    Checkpoint(path).load(weights_of(model))
    return model, world


def step_of(path: Path) -> int:
    return Checkpoint(path).progress().step
