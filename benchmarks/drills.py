"""Real trouble in a real run, guarded and not. It prints the figures of docs/evidence.md, and is not a test.

python benchmarks/drills.py RANKS DRILL[,DRILL...] [overrides]
"""

import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from widthwise._src.launch.config.request import Request
from widthwise._src.launch.config.resolve import requested
from widthwise._src.launch.jobs.ranks import rank_command, rank_environment
from widthwise._src.launch.jobs.this_machine import on_this_machine
from widthwise._src.launch.runs.new_folder import create
from widthwise._src.launch.runs.train import checked
from widthwise._src.trainer.data.loading.batches import Batch
from widthwise._src.trainer.loop import Trainer
from widthwise._src.trainer.optim.shards import local
from widthwise._src.trainer.parallel.world import join
from widthwise._src.trainer.run.folder import RunFolder

ranks, drills, overrides = int(sys.argv[1]), sys.argv[2].split(","), tuple(sys.argv[3:])
request = Request(overrides).beneath(f"launch.nproc={ranks}", "eval.every=null", "eval.sample_tokens=0")
plain = on_this_machine(requested(request))
ONSET = plain.train.steps * 5 // 8


class Drilled(Trainer):
    drill = "clean"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        read = self.loader.batch

        def batch(cursor, size):
            real = read(cursor, size)
            if self.drill != "garbage" or not ONSET <= cursor // size < ONSET + 20:
                return real
            noise = torch.randint(256, (2, *real.tokens.shape), generator=torch.Generator().manual_seed(cursor))
            return Batch(*noise).to(self.world.device)

        self.loader.batch = batch

    def backward(self):
        now = self.progress.step == ONSET and not self.history.recovery.rewinds
        if now and self.drill == "weights":
            random = torch.Generator(self.world.device).manual_seed(0)
            for weight in self.model.blocks[0].mlp.parameters():
                local(weight).data.normal_(generator=random)
        losses = super().backward()
        if now and self.drill == "nan" and self.world.rank == ranks - 1:
            local(self.model.embedding.grad)[0, 0] = math.nan
        return losses


if "DRILL_FOLDER" not in os.environ:
    with tempfile.TemporaryDirectory() as scratch:
        environment = rank_environment(plain.launch) | {"DRILL_FOLDER": scratch}
        sys.exit(subprocess.run(rank_command(plain.launch, sys.argv), env=environment).returncode)

world = join(plain.launch)
for Drilled.drill in drills:
    for guarded in (True,) if Drilled.drill == "clean" else (True, False):
        rate = plain.optim.lr * (100 if Drilled.drill == "rate" else 1)
        config, corpus = checked(requested(request.plus(f"health.enabled={guarded}", f"optim.lr={rate}")))
        folder = RunFolder(Path(os.environ["DRILL_FOLDER"]) / f"{Drilled.drill}-{guarded}")
        if world.is_main:
            folder.path.mkdir()
            create(folder, config, corpus)
        world.gather_bytes(b"")
        Drilled(config, folder, world).run()
        if world.is_main:
            shown = {key: folder.summary()[key] for key in ("status", "val_loss", "skipped_steps", "rewinds")}
            print(Drilled.drill, "guarded" if guarded else "unguarded", shown, flush=True)
world.gather_bytes(b"")
