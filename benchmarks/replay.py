"""What the product's rules would have lost on a table of runs. It prints the figures of docs/evidence.md.

    python benchmarks/replay.py TABLE.csv [--muon] [--each]

The table has the columns parameters, width, depth, tokens, batch_tokens, lr, weight_decay and loss, where lr and
weight_decay are the hidden matrices' own. Step Law's tables are read as they are published.

A setting is one size at one length. Each rule is scored on the line of runs through that setting's best one, by
interpolating in the logarithm. Advice beyond the runs that finished cannot be measured. It is estimated from its
distance to the best run, at the table's mean loss for that distance squared.
"""

import argparse
import csv
import math
import statistics
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from widthwise._src.launch.config.request import Request
from widthwise._src.launch.config.resolve import requested
from widthwise._src.launch.config.warnings import hazards
from widthwise._src.launch.studies.base.proxy import corrections_between
from widthwise._src.launch.studies.base.rates import Point, fit
from widthwise._src.trainer.config import rules

DIVERGED = 1.25  # times the best loss


class Run(NamedTuple):
    parameters: float
    width: float
    depth: float
    tokens: float
    batch_tokens: float
    lr: float
    weight_decay: float
    loss: float

    def size(self, muon):
        return rules.RunSize(self.parameters, self.width, self.tokens, self.batch_tokens, muon)


def run_in(row):
    if "smooth loss" in row:
        batch = float(row["bs"]) * float(row.get("seq_len", 2048))
        values = (row["N"], row["h"], row["numl"], row["D"], batch, f"{float(row['lr']):.2g}", 0.1, row["smooth loss"])
        return Run(*map(float, values))
    return Run(*(float(row[name]) for name in Run._fields))


def line(runs, best, axis):
    """The finished runs that differ from the best only in `axis`, as its values and their losses."""
    fixed = [name for name in ("lr", "weight_decay", "batch_tokens") if name != axis]
    if axis == "batch_tokens":  # each batch at its best learning rate, where the table has several
        fixed.remove("lr")
    losses = defaultdict(lambda: math.inf)
    for run in runs:
        if getattr(run, axis) and all(math.isclose(getattr(run, name), getattr(best, name)) for name in fixed):
            losses[getattr(run, axis)] = min(losses[getattr(run, axis)], run.loss)
    return sorted((value, loss) for value, loss in losses.items() if loss < DIVERGED * best.loss)


class Score(NamedTuple):
    lost: float | None  # None where the advice lies beyond the runs
    octaves: float  # from the best run to the advice
    curvatures: list[float]  # the loss of the best run's neighbours, over their octaves squared


def regret(points, advice):
    values, losses = np.transpose(points)
    index = losses.argmin()
    octaves = np.log2(values / values[index])
    neighbours = [other for other in (index - 1, index + 1) if 0 <= other < len(values)]
    curvatures = [(losses[other] - losses[index]) / octaves[other] ** 2 for other in neighbours]
    lost = None
    if len(points) > 1 and values[0] / 1.05 <= advice <= values[-1] * 1.05:
        lost = float(np.interp(math.log(advice), np.log(values), losses) - losses[index])
    return Score(lost, math.log2(advice / values[index]), curvatures)


def summary(scores):
    curvatures = [curvature for score in scores for curvature in score.curvatures]
    if not curvatures:
        return "not varied"
    curvature = statistics.fmean(curvatures)
    measured = [score.lost for score in scores if score.lost is not None]
    every = [curvature * score.octaves**2 if score.lost is None else score.lost for score in scores]
    words = f"loses {statistics.fmean(every):.4f}, at worst {max(every):.4f}, in {len(every)} settings"
    return f"{words}; {statistics.fmean(measured or [math.nan]):.4f} in the {len(measured)} that are measured"


def best_rate(points):
    return fit([Point(value, loss, "finished") for value, loss in points]).best_lr


def alarms(best, muon):
    """What `train` would warn of, for that run."""
    per_block = best.parameters / best.depth / best.width**2
    words = [f"model.width={best.width:.0f}", f"model.depth={best.depth:.0f}", "model.head_dim=16", "model.seq_len=64"]
    words += [f"model.mlp_ratio={max(1, (per_block - 4) / 3):.3f}", "model.parametrization=standard", "precision=bf16"]
    words += [f"train.batch_size={best.batch_tokens / 64:.0f}", f"train.tokens={best.tokens}", *["optim=muon"] * muon]
    config = requested(Request((*words, "launch.nproc=1", "train.micro_batch_size=1")))
    return hazards(replace(config, optim=replace(config.optim, lr=best.lr, weight_decay=best.weight_decay)), True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("table", type=argparse.FileType())
    parser.add_argument("--muon", action="store_true")
    parser.add_argument("--each", action="store_true", help="print each setting too")
    args = parser.parse_args()
    settings = defaultdict(list)
    for run in map(run_in, csv.DictReader(args.table)):
        if math.isfinite(run.loss):
            settings[run.parameters, run.tokens, run.width].append(run)

    regrets, ratios, warnings, proxy = defaultdict(list), [], [], None
    for _, runs in sorted(settings.items()):
        best = min(runs, key=lambda run: run.loss)
        size, rates = best.size(args.muon), line(runs, best, "lr")
        proxy = proxy or (size, best_rate(rates))
        carried = proxy[1] * math.prod(one.factor for one in corrections_between(proxy[0], size, standard=True))
        decay = best.batch_tokens / (best.lr * best.tokens * rules.suited_timescale(size))
        found = {
            "untuned learning rate": regret(rates, rules.untuned_rate(size)),
            "learning rate carried from the smallest run": None if size is proxy[0] else regret(rates, carried),
            "weight decay": regret(line(runs, best, "weight_decay"), decay),
            "batch size": regret(line(runs, best, "batch_tokens"), rules.suited_batch(best.tokens)),
        }
        for name, value in found.items():
            regrets[name].append(value)
        ratios.append(rules.untuned_rate(size) / best_rate(rates))
        warnings += alarms(best, args.muon)
        if args.each:
            over = f"untuned {ratios[-1]:.2f}x, carried {carried / best_rate(rates):.2f}x"
            over += f", decay {decay / best.weight_decay:.2f}x"
            lost = " ".join(f"{one.lost:.4f}" if one and one.lost is not None else "     -" for one in found.values())
            print(f"{best.parameters:.2e} {best.tokens / best.parameters:5.0f} per parameter: {over}; lost {lost}")

    for name, values in regrets.items():
        print(f"{name}: {summary([score for score in values if score])}")
    print(f"the untuned learning rate is {min(ratios):.2f}x to {max(ratios):.2f}x the best")
    print(f"the best runs raise {len(warnings)} warnings", *warnings, sep="\n")


main()
