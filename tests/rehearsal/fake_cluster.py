"""Rank 0 of the real trainer on the stand-in GPU, among ranks that do not exist.

What the stand-in cannot do is replaced here and in no_cudnn.py.
"""

import json
import os

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from no_cudnn import replace_cudnn
from widthwise._src.launch.config.machine import fitted_to_machine
from widthwise._src.launch.config.request import Request
from widthwise._src.launch.config.resolve import requested
from widthwise._src.launch.runs.new_folder import create
from widthwise._src.launch.tools.plan import _spread_over
from widthwise._src.trainer import build, process
from widthwise._src.trainer.cost import hardware
from widthwise._src.trainer.data.tokens.prepare import prepare
from widthwise._src.trainer.health.witness import Witness
from widthwise._src.trainer.loop import Trainer
from widthwise._src.trainer.optim.shards import Spread
from widthwise._src.trainer.parallel.world import World
from widthwise._src.trainer.run.folder import RunFolder


def _replace_readings(loss):
    """The device reads as zeros. The step's one read is made, and then given norms above the clip and `loss()`."""
    read = Spread._reduce

    def plausible(spread, values, operation):
        found, weights = read(spread, values, operation), len(spread.shares)
        if (
            len(found) > 3 * weights + 1
        ):  # the gradient statistics: two norms and a flag a weight, one flag, and then the loss
            found[: 2 * weights] = [1.0] * (2 * weights)
            found[3 * weights + 1] = loss()
        return found

    Spread._reduce = plausible


class _Alone(World):
    def gather_bytes(self, own):
        """So a checkpoint is whole with this rank's rows, which are all that it will load."""
        return [own]


def trainer_among(ranks, overrides, path, loss=lambda: 5.0):
    config = requested(Request(("wandb.mode=disabled", *overrides)))
    config = fitted_to_machine(config, _spread_over(config.launch, ranks), hardware.installed_card())
    process.configure_libraries(config)
    if ranks > 1:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
        dist.ProcessGroup.set_timeout = lambda *_: None  # torch 2.11's fake groups refuse one
    replace_cudnn()
    _replace_readings(loss)
    Witness._those_with = lambda *_: []  # a read of whether a tensor is finite gives zero too
    # These two only save time: nothing reads the weights, and every kernel is equally fast.
    build.initialise = lambda model, seed: None
    torch._inductor.config.triton.autotune_pointwise = False
    folder = RunFolder(path)
    return Trainer(create(folder, config, prepare(config.data)), folder, _Alone(0, ranks, torch.device("cuda", 0)))


def report(found):
    """Print the result and leave, without waiting for threads that expect other ranks."""
    print(json.dumps(found, indent=1), flush=True)
    os._exit(0)
