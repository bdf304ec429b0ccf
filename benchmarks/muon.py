"""Tokens and time that Muon needs for AdamW's loss, with both tuned by `sweep`, for docs/evidence.md.

python benchmarks/muon.py FOLDER [OVERRIDES]

The overrides name the data. Runs that are already in FOLDER are not repeated.
"""

import itertools
import json
import statistics
import sys
import tempfile
from pathlib import Path

import widthwise

root, *overrides = sys.argv[1:]
STEPS, SEEDS = 400, range(3)
SHARED = (
    *("model=tiny", "model.width=192", "model.base_width=64", "train.batch_size=128", "schedule=wsd"),
    *("schedule.floor=0", "schedule.decay_fraction=0.8", "eval.every=null", "eval.sample_tokens=0"),
    *("launch.nproc=1", "launch.threads=1", "wandb.mode=disabled", f"run.root={root}", *overrides),
)
# AdamW gets the larger search, around the values that short runs are known to like.
SEARCHES = {
    "adamw": (
        *(f"train.steps={STEPS}", "optim.lr=0.01", "optim.embedding_lr_mult=3", "schedule.warmup=0.12"),
        *("sweep.knobs=[embedding_lr,weight_decay,warmup]", "sweep.knob_trials=8"),
    ),
    "muon": (f"train.steps={STEPS // 2}", "sweep.knobs=[adamw_lr]", "sweep.knob_trials=4"),
}


def tuned(name):
    words = (f"optim={name}", *SEARCHES[name], "sweep.width=64", "sweep.points=3", "sweep.parallel=1")
    found = widthwise.sweep(*SHARED, *words, f"sweep.dir={root}/sweep-{name}")
    print(f"{name}: lr {found['target_lr']:.3g}, {json.dumps(found['knobs'])}, from {len(found['trials'])} trials")
    return found


def trained(name, run, *words):
    if not run.exists():
        widthwise.train(*words, f"run.dir={run}", config_dir=f"{root}/sweep-{name}", config_name="target")
    return widthwise.load_run(run).metrics()


def mean_loss(name, steps):
    runs = [
        trained(name, Path(root, f"{name}-{steps}-{seed}"), f"train.steps={steps}", f"seed={seed}") for seed in SEEDS
    ]
    losses = [rows[-1]["val/loss"] for rows in runs]
    print(f"{name}: {steps} steps, loss {statistics.mean(losses):.4f} ({', '.join(f'{loss:.4f}' for loss in losses)})")
    return statistics.mean(losses)


def speeds():
    """Median tokens per second, from short runs that take turns, so that both meet the same load."""
    found = {name: [] for name in SEARCHES}
    with tempfile.TemporaryDirectory() as scratch:
        for turn, name in itertools.product(range(2), SEARCHES):
            rows = trained(name, Path(scratch, f"{name}-{turn}"), "train.stop_after=15", "eval.tokens=64")
            found[name] += [row["perf/tokens_per_s"] for row in rows[3:]]
    return {name: statistics.median(values) for name, values in found.items()}


for name in SEARCHES:
    tuned(name)
goal, first = mean_loss("adamw", STEPS), mean_loss("muon", STEPS // 2)
other_steps = STEPS // 3 if first < goal else STEPS * 3 // 4
# Between two whole runs, each with its own cooldown, on a line in log steps.
share = (goal - first) / (mean_loss("muon", other_steps) - first)
steps = STEPS // 2 * (other_steps / (STEPS // 2)) ** share
how = "interpolated" if 0 <= share <= 1 else "EXTRAPOLATED"
print(f"muon: {steps:.0f} steps, {how}: {STEPS / steps:.2f}x fewer tokens")
slower = (speed := speeds())["adamw"] / speed["muon"]
print(f"a step takes {slower:.2f}x as long, so {STEPS / steps / slower:.2f}x less time")
