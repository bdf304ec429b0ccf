"""What each part of experiment=fast_small gains, by `compare`. It prints the figures of the recipe's table.

python benchmarks/recipe.py FOLDER [OVERRIDES]

The overrides name the data and the tokenizer. Each arm adds to the one before. Trials in FOLDER are not repeated.
"""

import itertools
import sys

import widthwise

root, *overrides = sys.argv[1:]
BASELINE = (
    *("optim=muon", "optim.lr=0.03", "model.qk_norm=true", "model.depth=2", "train.steps=300"),
    *("schedule=wsd", "schedule.decay_fraction=0.65", "schedule.floor=0", "schedule.warmup=30"),
    *("eval.every=null", "eval.tokens=65536", "precision=fp32", "launch.threads=1", "wandb.mode=disabled"),
    *("compare.tune=false", "compare.parallel=1", *overrides),
)
PARTS = {
    "the initial weights": "model.zero_init=true model.init_std=0.035",
    "even neurons": "optim.muon_normalize=true",
    "small runs' settings": "optim.muon_momentum=0.9 optim.beta1=0.8 "
    "optim.adamw_lr_mult=0.2 optim.embedding_lr_mult=2.5",
}
ARMS = list(itertools.accumulate(PARTS.values(), lambda earlier, part: f"{earlier} {part}"))

for width in (64, 128):
    found = widthwise.compare(*BASELINE, f"model.width={width}", f"compare.dir={root}/width-{width}", arm=ARMS)
    for part, arm in zip(PARTS, found["arms"][-len(ARMS) :], strict=True):
        interval = f"{arm['low']:+.3f} to {arm['high']:+.3f}"
        print(f"width {width}, and {part}: {arm['difference']:+.3f} ({interval}), {arm['verdict']}", flush=True)
