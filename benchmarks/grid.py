"""Trains a grid of small runs on one core, and adds a row for each to a table that benchmarks/replay.py reads.

    python benchmarks/grid.py TABLE.csv KEY=VALUE[,VALUE...] ...

Every combination of the values is trained, unless the table has it. Besides the config's keys there are `ratio`, the
tokens per parameter, at the batch that suits them; and `tau`, the timescale, which sets the weight decay.
"""

import csv
import itertools
import sys
import tempfile
import time
from pathlib import Path

import torch

from widthwise._src.launch.config.request import Request
from widthwise._src.launch.config.resolve import requested
from widthwise._src.launch.runs.new_folder import create
from widthwise._src.launch.runs.train import checked
from widthwise._src.trainer.config.rules import suited_batch
from widthwise._src.trainer.loop import Trainer
from widthwise._src.trainer.parallel.world import World
from widthwise._src.trainer.run.folder import RunFolder

QUIET = ("launch.device=cpu", "launch.nproc=1", "launch.threads=1", "wandb.mode=disabled", "health.enabled=false")
QUIET += ("eval.every=null", "eval.sample_tokens=0", "checkpoint.every=null", "noise.enabled=false")
COLUMNS = (
    "parameters",
    "width",
    "depth",
    "tokens",
    "batch_tokens",
    "lr",
    "weight_decay",
    "loss",
    "seconds",
    "settings",
)


def config_for(settings):
    settings = dict(settings)
    ratio, tau = settings.pop("ratio", None), settings.pop("tau", None)

    def asked():
        return requested(Request(tuple(f"{key}={value}" for key, value in settings.items())).beneath(*QUIET))

    if ratio:
        shape = asked().model
        tokens = float(ratio) * shape.parameters
        batch = max(1, round(suited_batch(tokens) / shape.seq_len))
        settings |= {"train.batch_size": batch, "train.steps": round(tokens / shape.seq_len / batch)}
    if tau:
        config = asked()
        settings["optim.weight_decay"] = 1 / (float(tau) * config.optim.lr * config.train.steps)
    return asked()


def trained(settings):
    config, corpus = checked(config_for(settings))
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch))
        Trainer(create(folder, config, corpus), folder, World()).run()
        loss = folder.summary()["val_loss"]
    shape = config.model
    decay = config.optim.lr * config.optim.weight_decay / config.hidden_lr  # the hidden matrices' own
    sizes = (shape.parameters, shape.width, shape.depth, config.train.steps * config.batch_tokens, config.batch_tokens)
    return [*sizes, config.hidden_lr, decay, loss, round(time.monotonic() - began)]


def main():
    torch.set_num_threads(1)
    table = Path(sys.argv[1])
    axes = [[(key, one) for one in values.split(",")] for key, values in (word.split("=", 1) for word in sys.argv[2:])]
    if not table.exists():
        table.write_text(",".join(COLUMNS) + "\n")
    for settings in itertools.product(*axes):
        name = " ".join(f"{key}={value}" for key, value in sorted(settings))
        if name not in {row["settings"] for row in csv.DictReader(table.read_text().splitlines())}:
            row = [*trained(settings), name]
            with table.open("a") as file:
                csv.writer(file, lineterminator="\n").writerow(row)


main()
