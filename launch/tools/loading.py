"""A run's model or an open one, whole, on one device of this machine."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ...model.decoder import Decoder
from ...trainer import build, hub
from ...trainer.checkpoint import Checkpoint, pretrained
from ...trainer.checkpoint.tensors import weights_of
from ...trainer.config import Config, Trait, keys_with
from ...trainer.cost import hardware
from ...trainer.errors import UserError
from ...trainer.parallel.world import World
from ...trainer.run.folder import RunFolder
from ...trainer.tokenizer import Tokenizer, load_tokenizer
from ..config.changes import overridden
from ..config.inherit import with_weights
from ..config.request import Request, quoted
from ..config.resolve import requested
from ..jobs.this_machine import on_this_machine
from ..stored.checkpoints import whole_checkpoint
from ..stored.find import find_run, names_a_model

ONE_DEVICE = {"launch.device": "auto", "launch.nproc": 1, "launch.nodes": 1, "parallel.shard_size": None}
ONE_DEVICE |= {"parallel.context": None}


@dataclass(frozen=True)
class ChosenModel:
    """The model that a command is to use."""

    name: str
    config: Config
    path: Path  # a checkpoint, or an open model's folder
    run: RunFolder | None = None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self.run.tokenizer() if self.run else load_tokenizer(self.config.data.tokenizer)

    @property
    def about(self) -> dict[str, Any]:
        return {"dir": str(self.run.path), "step": step_of(self.path)} if self.run else {"dir": self.name, "step": None}

    def changed(self, changes: dict[str, Any], trait: Trait, command: str) -> Config:
        """For this machine."""
        config = overridden(self.config, ONE_DEVICE | changes, keys_with(trait), f"in {command}")
        return for_inference(config, "precision" in changes)


def choose_model(name: str, step: int | None) -> ChosenModel:
    """Only a name with an owner is asked of the hub, so that a mistyped run is not."""
    if names_a_model(name):
        name = str(Path(name).expanduser().absolute())
    else:
        try:
            run = find_run(name)
        except UserError:
            if not ("/" in name and hub.looks_like_name(name)):
                raise
        else:
            return ChosenModel(name, run.config(), whole_checkpoint(run, step, "--step"), run)
    if step is not None:
        raise UserError(f"--step is for a run, and {name} is a model with no checkpoints")
    precision = "auto" if hardware.gpu_count() else "fp32"
    config = with_weights(requested(Request((f"model.init_from={quoted(name)}", f"precision={precision}"))))
    return ChosenModel(name, config, Path(config.model.init_from or name))


def for_inference(config: Config, precision_asked: bool) -> Config:
    """In the run's own precision, where this machine has it."""
    config = on_this_machine(replace(config, compile=False, precision=config.precision.replace("fp8", "bf16")))  # type: ignore[arg-type]
    emulated = config.precision == "bf16" and not hardware.has_bf16(config.launch.device)
    return replace(config, precision="fp32") if emulated and not precision_asked else config


def load_model(path: Path, config: Config) -> tuple[Decoder, World]:
    world = World(device=torch.device("cuda", 0) if config.launch.device == "cuda" else torch.device("cpu"))
    model = build.empty_model(config, world)
    if Checkpoint(path).exists:
        Checkpoint(path).load(weights_of(model))
    else:
        pretrained.load(path, model)
    return model, world


def step_of(path: Path) -> int:
    return Checkpoint(path).progress().step
