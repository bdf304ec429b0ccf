"""Healthy runs on awkward data, with the guard and without. It prints the figures of docs/evidence.md.

python benchmarks/healthy.py PROSE_FILE FOLDER [overrides]

A run that FOLDER already holds is not made again.
"""

import random
import statistics
import sys
import time
from collections import Counter
from pathlib import Path

import torch

from widthwise._src.launch.config.request import Request
from widthwise._src.launch.config.resolve import requested
from widthwise._src.launch.runs.new_folder import create
from widthwise._src.launch.runs.train import checked
from widthwise._src.trainer.loop import Trainer
from widthwise._src.trainer.parallel.world import World
from widthwise._src.trainer.run.folder import RunFolder

prose, root, overrides = Path(sys.argv[1]).absolute(), Path(sys.argv[2]).absolute(), tuple(sys.argv[3:])
torch.set_num_threads(1)


def write_corpora():
    rng, text = random.Random(0), prose.read_text()[:1_200_000]
    words = ["".join(chr(rng.randrange(0x4E00, 0x9FA5)) for _ in range(rng.randint(1, 3))) for _ in range(300)]
    chinese = " ".join(rng.choices(words, k=8000))
    levels = ("INFO", "INFO", "INFO", "DEBUG")
    logs = "".join(f"{rng.choice(levels)} worker: heartbeat ok, queue is empty, sleeping\n" for _ in range(8000))
    numbers = "\n".join(",".join(f"{rng.random():.4f}" for _ in range(8)) for _ in range(2000))
    half = len(text) // 2
    corpora = {
        "chinese": chinese,
        "logs": logs,
        "numbers": numbers,
        "short": text[:40_000],
        "hidden": text[:half] + chinese[:4000] + text[half:],  # rare hard text inside one file
        "sorted": logs + numbers + text,
        "lines": "".join(sorted(text.splitlines(keepends=True))),
    }
    root.mkdir(parents=True, exist_ok=True)
    for name, content in corpora.items():
        if not (root / f"{name}.txt").exists():
            (root / f"{name}.txt").write_text(content)


def data(*names, weights=None):
    paths = ",".join(str(prose if name == "prose" else root / f"{name}.txt") for name in names)
    return f"data.train=[{paths}]", f"data.weights={weights or 'null'}"


def size(batch, steps):
    return f"train.batch_size={batch}", f"train.steps={steps}"


def continued(parent):
    return f"model.init_from={root / f'{parent}-unguarded'}"


RUNS = {
    "rare-1%-batch-4": (*data("prose", "chinese", weights=[99, 1]), *size(4, 1000)),
    "rare-1%-batch-2": (*data("prose", "chinese", weights=[99, 1]), *size(2, 1500)),
    "rare-1%-batch-16": (*data("prose", "chinese", weights=[99, 1]), *size(16, 600)),
    "rare-0.2%-batch-8": (*data("prose", "chinese", weights=[499, 1]), *size(8, 1000)),
    "rare-0.5%-batch-64": (*data("prose", "chinese", weights=[199, 1]), *size(64, 300)),
    "hard-15%-batch-2": (*data("prose", "chinese", weights=[85, 15]), *size(2, 1000)),
    "rare-in-one-file": (*data("hidden"), *size(4, 1200)),
    "rare-prose-in-logs": (*data("logs", "prose", weights=[95, 5]), *size(4, 1000)),
    "prose-logs-batch-4": (*data("prose", "logs", weights=[1, 1]), *size(4, 1000)),
    "prose-logs-batch-2": (*data("prose", "logs", weights=[1, 3]), *size(2, 1200)),
    "four-sources": (*data("prose", "logs", "numbers", "chinese", weights=[60, 30, 8, 2]), *size(8, 800)),
    "sorted-by-kind": (*data("sorted"), *size(4, 1000)),
    "sorted-lines": (*data("lines"), *size(8, 800)),
    "prose-batch-2": (*data("prose"), *size(2, 2000)),
    "prose-batch-32-wsd": (*data("prose"), *size(32, 400), "schedule=wsd"),
    "14-epochs": (*data("short"), *size(8, 1000)),
    "epochs-high-lr": (*data("short", "logs", weights=[1, 1]), *size(4, 1200), "optim.lr=0.012"),
    "ramp": (*data("prose", "chinese", weights=[98, 2]), *size(2, 3000), "ramp.schedule=[[0.2,8],[0.5,32]]"),
    "ramp-follows-noise": (*data("prose", "logs", weights=[3, 1]), *size(4, 1500), "ramp.follow=true"),
    "rewarm-own-mixture": (*data("prose", "logs", weights=[1, 1]), *size(4, 600), continued("prose-logs-batch-4")),
    "rewarm-small-batch": (*data("prose"), *size(2, 800), continued("prose-batch-32-wsd"), "optim.lr=0.008"),
    "rewarm-memorized": (*data("short"), *size(4, 600), continued("14-epochs"), "optim.lr=0.01"),
    "rewarm-new-data": (*data("numbers", "logs", weights=[1, 4]), *size(4, 600), continued("prose-batch-2")),
}


class Timed(Trainer):
    judging = stepping = 0.0

    def judge(self, *arguments):
        began = time.perf_counter()
        verdict = super().judge(*arguments)
        self.judging += time.perf_counter() - began
        self.stepping += time.perf_counter() - self.step_began
        return verdict


def trained(name, guarded):
    folder = RunFolder(root / f"{name}-{'guarded' if guarded else 'unguarded'}")
    if not folder.holds_run:
        model = () if any("init_from" in word for word in RUNS[name]) else ("model=tiny",)
        quiet = ("launch.nproc=1", "launch.device=cpu", "eval.every=null", "eval.sample_tokens=0")
        request = Request((*overrides, f"health.enabled={guarded}")).beneath(*model, *RUNS[name], *quiet)
        config, corpus = checked(requested(request))
        folder.path.mkdir()
        (trainer := Timed(create(folder, config, corpus), folder, World())).run()
        folder.update_summary(guard_share=trainer.judging / trainer.stepping)
    return folder


write_corpora()
lost, rewinds, shares = [], 0, []
for name in RUNS:
    plain, folder = trained(name, False).summary(), trained(name, True)
    found, kinds = folder.summary(), Counter(event["kind"] for event in folder.events.rows())
    lost.append((found["val_loss"] or float("inf")) - plain["val_loss"])
    rewinds += found["rewinds"]
    shares.append(found["guard_share"])
    noted = {kind: count for kind, count in kinds.items() if kind not in ("start", "finished", "initial_loss")}
    print(f"{name:22} {plain['val_loss']:.4f} {lost[-1]:+.4f}  guard {shares[-1]:.2%} of a step  {noted}", flush=True)
print(f"{len(lost)} runs, {rewinds} rewinds; lost {statistics.fmean(lost):+.4f} on average, {max(lost):+.4f} at worst")
print(f"the guard took {statistics.fmean(shares):.2%} of a step on average, {max(shares):.2%} at most")
