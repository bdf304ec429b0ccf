"""The timings in the docs that `widthwise bench` does not give. Run on an idle machine.

python benchmarks/measure.py noise [OVERRIDES]
python benchmarks/measure.py prepare TEXT_FILE MEGABYTES
python benchmarks/measure.py dashboard RUN
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CLI = [sys.executable, "-m", "widthwise.launch.cli"]
GPT2 = "openai-community/gpt2"


def noise(scratch, *overrides):
    """Two trainers take turns of eight steps, which hold one split where a step has one part."""
    from widthwise.launch.bench.contenders import Ours
    from widthwise.launch.bench.timing import alternate
    from widthwise.launch.config.compose import Request
    from widthwise.launch.config.resolve import requested
    from widthwise.launch.jobs.placement import on_this_machine
    from widthwise.trainer.data.prepare import prepare
    from widthwise.trainer.parallel.world import World

    works = {}
    for name in ("enabled=false", "enabled=true", "preconditioned=true"):
        config = on_this_machine(requested(Request((*overrides, "launch.nproc=1", f"noise.{name}"))))
        ours = Ours(config, prepare(config.data), scratch / name, World())
        works[name] = lambda ours=ours: [ours.step() for _ in range(8)]
    off, *others = (times := alternate(works, 2, 100, World().device)).values()
    for name, taken in zip(list(times)[1:], others, strict=True):
        ratios = statistics.quantiles([a / b - 1 for a, b in zip(taken, off, strict=True)])
        print(f"noise.{name}: {ratios[1]:+.1%} (quartiles {ratios[0]:+.1%}, {ratios[2]:+.1%})")


def prepare(scratch, text, megabytes):
    """The text is repeated to that size: as one file, and as JSON Lines of 2,000 characters."""
    import huggingface_hub
    import tokenizers

    story, size = Path(text).read_text(), int(megabytes) * 10**6
    documents = [story[at : at + 2000] for at in range(0, len(story), 2000)]
    library = tokenizers.Tokenizer.from_file(huggingface_hub.hf_hub_download(GPT2, "tokenizer.json"))

    def library_rate():
        began = time.perf_counter()
        for _ in range(10):
            library.encode_batch_fast(documents * 4, add_special_tokens=False)
        return 40 * len(story) / (time.perf_counter() - began)

    for name, unit in (("a.txt", story), ("a.jsonl", "".join(json.dumps({"text": d}) + "\n" for d in documents))):
        with (scratch / name).open("w") as file:
            file.writelines([unit] * (copies := round(size / len(story))))
        command = [*CLI, "prepare", f"data.train={scratch / name}", f"data.cache={scratch}", f"data.tokenizer={GPT2}"]
        # From a small process, since a child's peak starts at its parent's size.
        watch = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=2);"
        watch += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
        before, began = library_rate(), time.perf_counter()
        peak = int(subprocess.check_output([sys.executable, "-c", watch, *command], stderr=subprocess.DEVNULL))
        rate = copies * len(story) / (time.perf_counter() - began)
        theirs = (before + library_rate()) / 2
        print(f"{name}: {rate / 1e6:.2f} MB/s, {rate / theirs:.0%} of {theirs / 1e6:.2f}; peak {peak / 1e3:.0f} MB")


def dashboard(scratch, run):
    """200 copies of the run, and one whose rows are repeated to a million steps."""
    from playwright.sync_api import sync_playwright

    for name in (*map(str, range(200)), "long"):
        shutil.copytree(run, scratch / name, ignore=shutil.ignore_patterns("checkpoints", "wandb"))
    rows = [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]
    with (scratch / "long" / "metrics.jsonl").open("w") as file:
        for step in range(1, 10**6 + 1):
            head = {"step": step, "tokens": 1024 * step, "time": 1.8e9 + step, "attempt": rows[-1]["attempt"]}
            file.write(json.dumps(rows[step % len(rows)] | head) + "\n")
    os.sync()
    command = [*CLI, "dashboard", str(scratch), "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server, sync_playwright() as driver:
        try:
            url = json.loads(server.stdout.readline())["url"]
            browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
            for view, drawn in (("", "tbody tr:nth-child(201)"), ("#/run?name=long", "[data-id=layers] image")):
                seconds = []
                for _ in range(6):
                    page, began = browser.new_page(), time.perf_counter()  # with nothing in its cache
                    page.goto(url + view)
                    page.wait_for_selector(drawn, timeout=120_000)
                    seconds.append(time.perf_counter() - began)
                    page.close()
                print(f"{view or 'runs'}: first {seconds[0]:.2f} s, then {statistics.median(seconds[1:]):.2f} s")
        finally:
            server.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        {"noise": noise, "prepare": prepare, "dashboard": dashboard}[sys.argv[1]](Path(folder), *sys.argv[2:])
