"""`python benchmarks/first_contact.py TEXT [healthy|checks|runs|nodes]`: what is said of each injected fault.

The faults are those of tests/faults.py. `nodes` needs root, for two network namespaces.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import faults
from cluster import inside, run, two_hosts

CLI = [sys.executable, "-m", "widthwise.launch.cli"]
TEXT = Path(sys.argv[1]).absolute()
SCRATCH = Path(tempfile.mkdtemp(prefix="first-contact-"))
COMMON = ("model=tiny", f"data.train={TEXT}", "wandb.mode=disabled", "eval.sample_tokens=0", f"run.root={SCRATCH}")
NO_COMPILER = {"CXX": "/missing/g++", "TORCHINDUCTOR_CACHE_DIR": str(SCRATCH / "cold")}
HEALTHY = [
    "",
    "precision=fp32",
    "precision=fp16 launch.nproc=1",
    "optim=muon",
    "data.mask_documents=true model.kv_group=2",
    "precision=fp8 fp8.emulate=true fp8.scaling=delayed",
    "launch.nproc=4 parallel.sharding=hybrid parallel.shard_size=2 optim=muon precision=fp32",
    "parallel.context=2 model.seq_len=1024 train.batch_size=2 model.qk_norm=true",
    "model.width=384 model.depth=3 model.head_dim=64 model.vocab_size=50257 model.z_loss=1e-4 train.batch_size=4",
    "compile=true ramp.schedule=[[0.5,32]] launch.nproc=3 optim.lr=0.5",
]
CHECKS = [
    ("raises", ""),
    ("hangs", "check.deadline=10"),
    ("crashes", ""),
    ("nan_on_large_logits", ""),
    ("off", ""),
    ("ignores_mask", "data.mask_documents=true"),
    ("flipped_bit@1", ""),
    ("flipped_bit_on_arrival@1", ""),
    ("slow@1", ""),
    ("slow_link@2", "launch.nproc=4"),
    ("little_memory", ""),
    ("no compiler", "compile=true"),
]
RUNS = [
    ("", ""),
    ("nan_late", ""),
    ("", "precision=fp32"),
    ("nan_late", "precision=fp32"),
    ("raises", ""),
    ("hangs", "check.enabled=true check.deadline=10"),
    ("glitches@1", ""),
    ("broken_late@1", ""),
    ("broken_late", ""),
    ("little_memory", ""),
    ("no compiler", "compile=true data.mask_documents=true"),
    ("a_tenth_slow@1", "train.steps=600 train.batch_size=32"),
]


def start(command, fault, *words, prefix=()):
    extra = NO_COMPILER if fault == "no compiler" else faults.environment(SCRATCH, fault)
    environment = os.environ | extra | {"XDG_CACHE_HOME": tempfile.mkdtemp(dir=SCRATCH)}
    words = [*prefix, *CLI, command, *COMMON, *words, "--json"]
    return subprocess.Popen(words, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def answer(job):
    return json.loads(job.communicate()[0])


def show_check(title, job):
    began = time.monotonic()
    result = answer(job)
    print(f"{title}: passed={result['passed']}, {time.monotonic() - began:.0f} s", flush=True)
    for row in result["checks"]:
        if row["status"] != "passed" and row["message"] != "the run uses no GPU":
            print(f"    {row['name']} {row['status']}: {row['message']}", flush=True)


def healthy():
    for words in HEALTHY:
        show_check(words or "default", start("check", "", *words.split()))


def checks():
    for fault, words in CHECKS:
        show_check(fault, start("check", fault, *words.split()))


def runs():
    for fault, words in RUNS:
        words = words if "train.steps" in words else f"{words} train.steps=300"
        summary = answer(start("train", fault, "checkpoint.every=50", *words.split()))
        print(f"{fault or 'clean'} {words}: {summary['status']}, validation loss {summary['val_loss']}", flush=True)
        for event in map(json.loads, (Path(summary["dir"]) / "events.jsonl").read_text().splitlines()):
            if event["kind"] not in ("start", "resume", "finished", "skip"):
                print(f"    {event['step']} {event['kind']}: {event['message'][:400]}", flush=True)


def nodes():
    words = ("launch.nodes=2", "launch.nproc=1", "launch.threads=1", "run.name=a", "launch.timeout=30")
    words += (f"data.cache={SCRATCH / 'tokens'}",)

    def on_both(title, fault="", hidden=None):
        """Node 1 sees an empty folder in place of `hidden`."""
        hiding = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', hidden] if hidden else []
        other = start("check", fault, *words, "launch.node_rank=1", prefix=[*inside(hosts[1]), *hiding])
        show_check(title, start("check", fault, *words, prefix=inside(hosts[0])))
        other.communicate()

    with two_hosts() as hosts:
        on_both("two healthy nodes")
        on_both("a flipped bit on node 1", "flipped_bit@1")
        on_both("tokens that node 1 cannot see", hidden=SCRATCH / "tokens")
        on_both("a run folder that node 1 cannot see", hidden=SCRATCH / ".a-check")
        shaping = ("tbf", "rate", "50mbit", "burst", "64kb", "latency", "50ms")
        run(*inside(hosts[1]), "tc", "qdisc", "add", "dev", "eth0", "root", *shaping)
        on_both("a link of 50 Mbit/s")


for part in sys.argv[2:] or ("healthy", "checks", "runs", "nodes"):
    globals()[part]()
