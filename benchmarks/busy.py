"""A CPU run's speed alone, and beside one busy process. It prints the figure of docs/evidence.md.

python benchmarks/busy.py [OVERRIDES]
"""

import statistics
import subprocess
import sys
import tempfile

import widthwise

SHORT = ("launch.nproc=1", "train.stop_after=25", "eval.tokens=128", "wandb.mode=disabled", *sys.argv[1:])


def tokens_per_s():
    with tempfile.TemporaryDirectory() as root:
        rows = widthwise.load_run(widthwise.train(*SHORT, f"run.root={root}")["dir"]).metrics()
    return statistics.harmonic_mean(row["perf/tokens_per_s"] for row in rows[5:])


alone = tokens_per_s()
with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
    try:
        beside = tokens_per_s()
    finally:
        busy.kill()
print(f"{alone:,.0f} tokens/s alone, and {beside:,.0f} beside a busy process: {alone / beside:.1f}x slower")
