"""Tests the answer of a finished `widthwise auto` by training its target and others beside it.

    python benchmarks/auto.py STUDY [--jobs N] [--seeds N] [RUN ...]

Each RUN is `target`; `size-X`, with X times its parameters at the same compute; `lr-X`, with X times its learning rate
at the same timescale; `decay-X`, with X times its weight decay; `seed-N`; or `early-X`, which is `lr-X` stopped after
a third of its steps. The default is the target and its six neighbours. A run that has ended is not trained again.
"""

import argparse
import itertools
import json
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import widthwise
from widthwise._src.launch.config.advice import decay_factor, with_suited_decay
from widthwise._src.launch.config.config_file import as_config_file
from widthwise._src.launch.config.request import Request
from widthwise._src.launch.config.resolve import requested
from widthwise._src.launch.health.band import band_of, expected_at
from widthwise._src.launch.studies.auto.order import Order
from widthwise._src.launch.studies.base.proxy import corrections
from widthwise._src.launch.tools.budget.budget import flops_of
from widthwise._src.launch.tools.budget.design import design
from widthwise._src.trainer.config import parse
from widthwise._src.trainer.run.folder import RunFolder

DECAYS = ("decay-0.5", "decay-2")


def variant(name, target, order):
    kind, _, number = name.partition("-")
    if kind == "size":  # with the batch size and the learning rate that `auto` would give it
        asked = replace(order.budget.asked, parameters=float(number) * target.model.parameters)
        other = design(order.brief, replace(order.budget, asked=asked), flops_of(target)).config
        lr = target.optim.lr * math.prod(one.factor for one in corrections(target, other))
        return with_suited_decay(other, lr, decay_factor(target))
    if kind == "decay":
        return replace(target, optim=replace(target.optim, weight_decay=float(number) * target.optim.weight_decay))
    if kind == "seed":
        return replace(target, seed=int(number))
    if kind == "early":
        target = replace(target, train=replace(target.train, stop_after=target.train.steps // 3))
    return with_suited_decay(target, target.optim.lr * float(number), decay_factor(target)) if number else target


def trained(study, name, config):
    folder = RunFolder(study.with_name(f"{study.name}-{name}"))
    if not folder.holds_run:
        config = replace(config, run=replace(config.run, name=None, dir=str(folder.path)))
        (study / f"{name}-config.yaml").write_text(as_config_file(config))
        widthwise.train(config_dir=study, config_name=f"{name}-config")
    elif folder.summary()["status"] == "running":
        widthwise.resume(folder.path)
    return folder


def first_warning(folder, target):
    """The share of the run at which two validations in a row were first above the band."""
    config, above = folder.config(), 0
    band = band_of(folder, replace(config, forecast=target.forecast))
    for row in (row for row in folder.metrics.rows() if "val/loss" in row):
        expected = expected_at(band, row["tokens"])
        above = above + 1 if expected and row["val/loss"] > expected.high else 0
        if above == 2:
            return f"{row['step'] / config.train.steps:.0%}"
    return "never" if band else ""


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("study", type=Path)
    parser.add_argument("runs", nargs="*", default=["target", "size-0.5", "size-2", "lr-0.5", "lr-2", *DECAYS])
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_intermixed_args()
    study = args.study.absolute()
    saved = json.loads((study / "study.json").read_text())
    target, order = requested(Request((), str(study), "target")), parse(Order, saved["request"]["order"])
    configs = {}
    for seed, name in itertools.product(range(args.seeds), args.runs):
        config = variant(name, target, order)
        configs[f"{name}-again-{seed}" if seed else name] = replace(config, seed=config.seed + seed)
    with ThreadPoolExecutor(args.jobs) as pool:
        folders = list(pool.map(trained, [study] * len(configs), configs, configs.values()))
    forecast = saved["result"]["forecast"]
    print("forecast {loss:.4f}, within {low:.4f} to {high:.4f}, at {reach[compute]:.0f}x".format(**forecast))
    print("| Run | Parameters | Tokens | Loss | Over the forecast | Spikes | Above the band from |")
    for name, folder in zip(configs, folders, strict=True):
        found = folder.summary()
        error = f"{found['val_loss'] / forecast['loss'] - 1:+.2%}" if found["status"] == "finished" else ""
        cells = [name, f"{found['parameters']:,}", f"{found['tokens']:,}", f"{found['val_loss']:.4f}", error]
        print("|", " | ".join([*cells, str(found["spikes"]), first_warning(folder, target)]), "|")


if __name__ == "__main__":
    main()
