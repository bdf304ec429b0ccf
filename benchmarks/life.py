"""What a cooldown, an anneal and a mean of checkpoints gain. It prints the figures of docs/evidence.md.

python benchmarks/life.py cooldown|anneal|average GENERAL_TEXT TARGET_TEXT FOLDER

The three share their constant-rate runs, which stay in FOLDER.
"""

import statistics
import sys
from pathlib import Path

import widthwise

question, general, target, root = sys.argv[1:]
STABLE, WHOLE = 1600, 2000
SHARED = (
    "model=tiny",
    f"data.train=[{{path:'{general}',name:general}},{{path:'{target}',name:target}}]",
    "data.weights=[97,3]",
    "schedule.warmup=100",
    "eval.every=null",
    "eval.sample_tokens=0",
    "launch.nproc=1",
    "launch.threads=1",
    "wandb.mode=disabled",
    f"run.root={root}",
)


def made(name, command, *words, **options):
    if not Path(root, name).exists():
        command(*words, f"run.name={name}", **options)
    return Path(root, name)


def losses(run):
    last = widthwise.load_run(run).metrics()[-1]
    return {key: last[key] for key in ("val/loss", "val/loss/general", "val/loss/target")}


def rows_of(seed):
    steady = ("schedule=wsd", "schedule.floor=1", f"train.steps={STABLE}", "checkpoint.every=50", "checkpoint.keep=5")
    parent = made(f"constant-{seed}", widthwise.train, *SHARED, *steady, f"seed={seed}")
    if question == "average":
        if not (mean := Path(root, f"mean-{seed}")).exists():
            widthwise.average(parent, last=5, out=mean)
        runs = {"the last checkpoint": parent, "the mean of five": mean}
        return {label: {"val/loss": widthwise.eval(run)["loss"]} for label, run in runs.items()}
    rows = {"cooldown": losses(made(f"cooldown-{seed}", widthwise.branch, parent, cooldown=True))}
    if question == "anneal":
        run = made(f"anneal-{seed}", widthwise.branch, parent, "data.weights=[50,50]", cooldown=True)
        return rows | {"cooldown on the target": losses(run)}
    for floor in (0.1, 0):
        words = (*SHARED, f"train.steps={WHOLE}", f"schedule.floor={floor}", f"seed={seed}")
        rows[f"cosine to {floor}"] = losses(made(f"cosine-{floor}-{seed}", widthwise.train, *words))
    return rows


by_seed = [rows_of(seed) for seed in range(3)]
for label, row in by_seed[0].items():
    for key in row:
        values = [rows[label][key] for rows in by_seed]
        print(f"{label:24}{key:18}{statistics.mean(values):.4f}  ({', '.join(f'{value:.4f}' for value in values)})")
