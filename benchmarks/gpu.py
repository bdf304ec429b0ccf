"""`python benchmarks/gpu.py [SECONDS]`, or `make gpu`: tests, checks and times one GPU, and prints the manual's table.

Each part is ended at its share of the time, with what earlier ones have left, so the table always comes in time.
Everything that the parts print is kept in build/gpu-results.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "build" / "gpu-results"
SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 460
BEGAN = time.monotonic()
WIDTHWISE = ("-m", "widthwise.launch.cli")
COMMON = ("launch.device=cuda", "launch.nproc=1", "--json")
SMALL = ("model=124m", "train.batch_size=128", "train.micro_batch_size=32")
LARGE = ("model=1b", "train.batch_size=16", "train.micro_batch_size=2")
BRIEFLY = ("bench.rounds=5", "bench.warmup=2", "bench.optimizer_parameters=0")


def part(name, until, *words):
    """Returns its exit code and its output, or None if it is not done by that share of the time."""
    began = time.monotonic()
    output = RESULTS / f"{name}.out"
    with output.open("w") as out, output.with_suffix(".log").open("w") as log:
        process = subprocess.Popen([sys.executable, *words], stdout=out, stderr=log, cwd=ROOT, start_new_session=True)
    try:
        code = process.wait(max(0, BEGAN + until * SECONDS - began))
    except subprocess.TimeoutExpired:
        code = None
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    print(f"{name}: {time.monotonic() - began:.0f} s", file=sys.stderr, flush=True)
    return None if code is None else (code, output.read_text())


def row(what, name, outcome, in_words):
    """Returns a row of the table, and whether its part went well."""
    if outcome is None:
        return f"| {what} | not done in its time |", False
    code, output = outcome
    try:
        return f"| {what} | {in_words(output)} |", code == 0
    except (ValueError, LookupError, TypeError):
        return f"| {what} | failed; see {RESULTS.relative_to(ROOT) / name}.log |", False


def of_the_check(output):
    rows = json.loads(output)["checks"]
    others = [f"{row['name']} {row['status']}: {row['message']}" for row in rows if row["status"] != "passed"]
    return "; ".join([f"{len(rows) - len(others)} of {len(rows)} passed", *others])


def of_the_speed(output):
    found = json.loads(output)
    speed = found["tokens_per_s"]
    mfu = f"{found['mfu']:.1%} MFU" if found["mfu"] else "MFU unknown"
    eager, compiled = (speed / found[f"{kind}baseline_tokens_per_s"] for kind in ("", "compiled_"))
    ratios = f"{eager:.2f}x the eager baseline, {compiled:.2f}x the compiled one"
    machine = f"{found['hardware']}, torch {found['versions']['torch']}"
    return f"{mfu}, {speed:,.0f} tokens/s; {ratios}; bookkeeping {found['bookkeeping_share']:.1%} ({machine})"


def of_fp8(output):
    fp8 = json.loads(output)["fp8"]
    if fp8 is None:
        return "this GPU has no fp8"
    return f"{fp8['ratio']:.2f}x our bf16; loss {fp8['loss_gap']:+.2%} after {fp8['steps']} steps"


def main():
    RESULTS.mkdir(parents=True, exist_ok=True)
    workers = max(1, min(8, len(os.sched_getaffinity(0)) // 2))  # the tests are small, and mostly compile
    tests = part("tests", 0.22, "-m", "pytest", "-q", "--show-capture=no", "-n", str(workers), "tests/gpu")
    check = part("check", 0.40, *WIDTHWISE, "check", *SMALL, f"run.root={RESULTS}", *COMMON)
    small = part("124m", 0.56, *WIDTHWISE, "bench", *SMALL, *BRIEFLY, "bench.fp8_steps=0", *COMMON)
    large = part("1b", 0.8, *WIDTHWISE, "bench", *LARGE, *BRIEFLY, "bench.fp8_steps=0", *COMMON)
    only_fp8 = ("bench.fp8_steps=100", "bench.compiled_baseline=false", "fp8.scaling=delayed")
    fp8 = part("fp8", 1.0, *WIDTHWISE, "bench", *LARGE, *BRIEFLY, *only_fp8, *COMMON)

    rows = [
        row("`tests/gpu`", "tests", tests, lambda output: output.splitlines()[-1]),
        row("`widthwise check model=124m`", "check", check, of_the_check),
        row("124M, context 1,024, bf16", "124m", small, of_the_speed),
        row("1B, context 4,096, bf16", "1b", large, of_the_speed),
        row("1B, fp8", "fp8", fp8, of_fp8),
    ]
    print("| By `make gpu` | Result |\n|---|---|", *(text for text, _ in rows), sep="\n")
    sys.exit(0 if all(went_well for _, went_well in rows) else 1)


main()
