"""Tokens and time that Muon needs for AdamW's loss, with both tuned by `sweep`. It prints the figures of docs/muon.md.

python benchmarks/muon.py FOLDER [OVERRIDES]

The overrides name the data. Runs that are already in FOLDER are not repeated.
"""

import json
import math
import statistics
import sys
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


def measured(name, steps):
    """The mean over seeds of the validation loss, and of the seconds that the steps took."""
    losses, seconds = [], []
    for seed in SEEDS:
        if not (run := Path(root, f"{name}-{steps}-{seed}")).exists():
            words = (f"train.steps={steps}", f"seed={seed}", f"run.name={run.name}")
            widthwise.train(*words, config_dir=f"{root}/sweep-{name}", config_name="target")
        summary = json.loads((run / "summary.json").read_text())
        losses.append(summary["val_loss"])
        seconds.append(summary["tokens"] / summary["tokens_per_s"])
    shown = ", ".join(f"{loss:.4f}" for loss in losses)
    print(f"{name}: {steps} steps, {statistics.mean(seconds):.0f} s, loss {statistics.mean(losses):.4f} ({shown})")
    return statistics.mean(losses), statistics.mean(seconds)


for name in SEARCHES:
    tuned(name)
goal, adamw_seconds = measured("adamw", STEPS)
first, first_seconds = measured("muon", STEPS // 2)
other_steps = STEPS // 3 if first < goal else STEPS * 3 // 4
other, other_seconds = measured("muon", other_steps)
# Between two whole runs, each with its own cooldown, on a line in log steps.
share = (goal - first) / (other - first)
steps = math.exp(math.log(STEPS // 2) + share * math.log(other_steps / (STEPS // 2)))
seconds = steps * (first_seconds + other_seconds) / (STEPS // 2 + other_steps)
how = "interpolated" if 0 <= share <= 1 else "EXTRAPOLATED"
print(f"muon: {steps:.0f} steps, {how}; {STEPS / steps:.2f}x fewer tokens, {adamw_seconds / seconds:.2f}x less time")
