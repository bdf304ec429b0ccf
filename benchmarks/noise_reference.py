"""The noise scale at a run's last checkpoint: as the trainer reads it, and from every sequence's own gradient.

`PYTHONPATH=tests python benchmarks/noise_reference.py RUN` prints both, on one rank and on two.
"""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F

from support import config_of, model_of, on_ranks, stored
from widthwise._src.trainer.batch.noise import Noise
from widthwise._src.trainer.data.loading.batches import Sequences
from widthwise._src.trainer.loop import Trainer
from widthwise._src.trainer.parallel.world import World, join
from widthwise._src.trainer.run.folder import RunFolder
from widthwise._src.trainer.step import measure


def brute_force(folder, most=4000):
    config = replace(folder.config(), precision="fp32", compile=False)
    model, sequences = model_of(config), Sequences(folder.corpus().train, config.model.seq_len)
    model.load_state_dict({name[6:]: t for name, t in stored(folder).items() if name.startswith("model/")})
    chosen, total, squares = torch.randperm(sequences.count, generator=torch.Generator().manual_seed(0))[:most], 0, 0
    for index in chosen.tolist():
        ids = torch.from_numpy(sequences.read(index))
        loss = F.cross_entropy(model(ids[None, :-1])[0], ids[1:])
        gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))]).double()
        total, squares = total + gradient, squares + gradient.square().sum().item()
    count = len(chosen)
    mean_squared = (total / count).square().sum().item()
    variance = (squares / count - mean_squared) * count / (count - 1)
    unseen = 1 - count / sequences.count  # with every sequence in it, the mean is the true gradient
    return sequences.seq_len * variance / (mean_squared - unseen * variance / count)


def as_read(folder, world, steps=300, **changes):
    """The trainer's own reading, with the weights held still."""
    config = folder.config()
    launch = config_of(f"launch.nproc={world.size}", f"launch.device={world.device.type}").launch
    noise = replace(config.noise, enabled=True, every=1, window=steps)
    trainer = Trainer(replace(config, launch=launch, noise=noise, **changes), folder, world)
    trainer.restore()
    trainer.batching.noise, trainer.progress.step = Noise(), 1
    scale = trainer.progress.loss_scale
    for _ in range(steps):
        found = measure(trainer.optimizer, trainer.backward(), scale, extra=trainer.batching.norm_probe.sums())
        trainer.batching.note(found, scale)
        trainer.progress.cursor += trainer.batch_size
    return trainer.batching.noise.plain.estimate()


if __name__ == "__main__":
    run = RunFolder(Path(sys.argv[1]))
    if "RANK" in os.environ:
        Path(sys.argv[2]).write_text(json.dumps(as_read(run, join(config_of("launch.nproc=2").launch), 600)))
    else:
        on_ranks(2, __file__, run.path, note := run.path / "two-ranks.json")
        print(
            "per-sequence", brute_force(run, None), "\none rank", as_read(run, World(), 600), "\ntwo", note.read_text()
        )
