"""Widthwise against nanochat: the loss that each reaches, and its time. It prints the figures of docs/evidence.md.

python benchmarks/race.py NANOCHAT_CHECKOUT [--rates R] [--steps N,N] [--seeds S,S] [OVERRIDES]

nanochat's own model, optimizer and schedule train for `train.steps`, at our shape and on our batches. Widthwise trains
for each of `--steps`, with a whole schedule of its own. All take their steps in turns, on one thread, so that they meet
the same load. With compile=true both are compiled, and the first steps are not timed.
"""

import argparse
import math
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

from widthwise._src.launch.config.request import Request
from widthwise._src.launch.config.resolve import requested
from widthwise._src.launch.jobs.this_machine import on_this_machine
from widthwise._src.launch.tools.bench.contenders import Ours
from widthwise._src.trainer.data.tokens.prepare import prepare
from widthwise._src.trainer.evaluate import spread_ids
from widthwise._src.trainer.parallel.world import World

SHARED = ("precision=fp32", "launch.device=cpu", "launch.nproc=1", "wandb.mode=disabled")
UNTIMED_STEPS = 10
# nanochat's defaults, which it states for this batch in tokens, and for 12 layers on 12 tokens a parameter.
RATES = {"embedding_lr": 0.3, "unembedding_lr": 0.008, "matrix_lr": 0.02, "scalar_lr": 0.5}
REFERENCE_BATCH, DECAY = 2**19, 0.28
WARMUP, COOLDOWN, FLOOR = 40, 0.65, 0.05


class Nanochat:
    """nanochat's training step, on the batches of one of our trainers."""

    def __init__(self, trainer, rates):
        from nanochat.gpt import GPT, GPTConfig

        def built(width, depth, heads):
            with torch.device("meta"):
                return GPT(GPTConfig(shape.seq_len, shape.vocab_size, depth, heads, heads, width, "L"))

        def size(model):
            counts = model.num_scaling_params()
            return counts["transformer_matrices"] + counts["lm_head"]

        self.trainer = trainer
        self.config = config = trainer.config
        shape = config.model
        torch.manual_seed(config.seed)
        self.model = built(shape.width, shape.depth, shape.heads).to_empty(device="cpu")
        self.model.init_weights()
        self.forward = torch.compile(self.model, dynamic=False) if config.compile else self.model

        # Its own rule shrinks the rates with the batch. Under other rates, rate x decay stays what that rule gives.
        by_rule = math.sqrt(config.batch_tokens / REFERENCE_BATCH)
        rates = rates or by_rule
        self.decay = DECAY * by_rule * size(built(768, 12, 6)) / size(self.model) * by_rule / rates
        self.optimizer = self.model.setup_optimizer(**{name: rate * rates for name, rate in RATES.items()})
        self.done = 0

    def _follow_schedule(self):
        steps = self.config.train.steps
        left = min(1, (steps - self.done) / round(COOLDOWN * steps))
        factor = (self.done + 1) / WARMUP if self.done < WARMUP else FLOOR + (1 - FLOOR) * left
        for group in self.optimizer.param_groups:
            group["lr"] = factor * group["initial_lr"]
            if group["kind"] == "muon":
                group["momentum"] = 0.85 + 0.12 * self.done / 400 if self.done < 400 else 0.90 + 0.07 * left
                group["weight_decay"] = self.decay * (1 + math.cos(math.pi * self.done / steps)) / 2

    def step(self):
        size = self.config.train.batch_size
        tokens, targets = self.trainer.loader.batch(self.done * size, size)
        self.forward(tokens.flatten(0, 1), targets.flatten(0, 1)).backward()
        self._follow_schedule()
        with torch.compiler.set_stance("default" if self.config.compile else "force_eager"):
            self.optimizer.step()
        self.model.zero_grad()
        self.done += 1

    @torch.no_grad()
    def validate(self):
        sequences = self.trainer.val
        batch = sequences.share(spread_ids(sequences, self.config.eval.tokens), self.trainer.rows, World())
        losses = [
            self.model(tokens, targets.clamp(min=-1), loss_reduction="sum")
            for tokens, targets in zip(*batch, strict=True)
        ]
        return float(sum(losses) / (batch.targets >= 0).sum())


def race(arguments, seed, scratch):
    """Return each contender's steps, loss and seconds, by name."""

    def ours(name, *words):
        config = on_this_machine(requested(Request((*SHARED, *arguments.overrides, f"seed={seed}", *words))))
        return Ours(config, prepare(config.data, seq_len=config.model.seq_len), scratch / name, World())

    theirs = Nanochat(ours("data").trainer, arguments.rates)
    contenders = {"nanochat": (theirs.config.train.steps, theirs.step, theirs.validate)}
    for steps in arguments.steps:
        one = ours(str(steps), f"train.steps={steps}")
        contenders[f"widthwise, {steps} steps"] = (steps, one.step, one.trainer.validate)

    seconds = {name: [] for name in contenders}
    for step in range(max(steps for steps, *_ in contenders.values())):
        for name, (steps, take_step, _) in contenders.items():
            if step < steps:
                began = time.process_time()
                take_step()
                seconds[name].append(time.process_time() - began)
    # Only the steps that all of them took side by side give the pace.
    shared = slice(UNTIMED_STEPS, min(map(len, seconds.values())))
    return {
        name: (validate(), steps * statistics.mean(seconds[name][shared]))
        for name, (steps, _, validate) in contenders.items()
    }


def main():
    def numbers(text):
        return [int(word) for word in text.split(",")]

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--rates", type=float, help="a factor on nanochat's rates, in place of its rule for the batch")
    parser.add_argument("--steps", type=numbers, default=[])
    parser.add_argument("--seeds", type=numbers, default=[0])
    arguments = parser.parse_intermixed_args()
    sys.path.append(arguments.checkout)
    os.environ["NANOCHAT_DTYPE"] = "float32"
    torch.set_num_threads(1)

    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            results = race(arguments, seed, Path(scratch))
        _, their_seconds = results["nanochat"]
        for name, (loss, seconds) in results.items():
            print(
                f"seed {seed}, {name}: loss {loss:.4f} in {seconds:.1f} s, {their_seconds / seconds:.2f}x less time",
                flush=True,
            )


main()
