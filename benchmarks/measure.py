"""The timings in the docs that `widthwise bench` does not give. Run on an idle machine.

python benchmarks/measure.py noise [OVERRIDES]
python benchmarks/measure.py prepare TEXT_FILE MEGABYTES
python benchmarks/measure.py files COUNT
python benchmarks/measure.py trillion
python benchmarks/measure.py checks [OVERRIDES]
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
    from widthwise._src.launch.config.request import Request
    from widthwise._src.launch.config.resolve import requested
    from widthwise._src.launch.jobs.this_machine import on_this_machine
    from widthwise._src.launch.tools.bench.contenders import Ours
    from widthwise._src.launch.tools.bench.timing import alternate
    from widthwise._src.trainer.data.tokens.prepare import prepare
    from widthwise._src.trainer.parallel.world import World

    works = {}
    for name in ("enabled=false", "enabled=true", "preconditioned=true"):
        config = on_this_machine(requested(Request((*overrides, "launch.nproc=1", f"noise.{name}"))))
        ours = Ours(config, prepare(config.data), scratch / name, World())
        works[name] = lambda ours=ours: [ours.step() for _ in range(8)]
    off, *others = (times := alternate(works, 2, 100, World().device)).values()
    for name, taken in zip(list(times)[1:], others, strict=True):
        ratios = statistics.quantiles([a / b - 1 for a, b in zip(taken, off, strict=True)])
        print(f"noise.{name}: {ratios[1]:+.1%} (quartiles {ratios[0]:+.1%}, {ratios[2]:+.1%})")


def timed(command):
    """Its seconds, and the peak MB of its largest process."""
    # From a small process, since a child's peak starts at its parent's size.
    watch = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=2);"
    watch += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    began = time.perf_counter()
    peak = int(subprocess.check_output([sys.executable, "-c", watch, *command], stderr=subprocess.DEVNULL))
    return time.perf_counter() - began, peak / 1e3


def files(scratch, count):
    """A tenth of that many small files, and then all."""
    for part in (range(int(count) // 10), range(int(count) // 10, int(count))):
        for index in part:
            (folder := scratch / "corpus" / str(index // 1000)).mkdir(parents=True, exist_ok=True)
            (folder / f"{index}.txt").write_text(f"Story {index} is about a heron. " * 10)
        os.sync()
        seconds, peak = timed([*CLI, "prepare", f"data.train={scratch}/corpus", f"data.cache={scratch}/{part.stop}"])
        print(f"{part.stop:,} files: {seconds:.1f} s, peak {peak:.0f} MB")


def trillion(scratch):
    """4,000 sparse token files: the first `prepare`, and a run of one step beside one on a small file."""
    (scratch / "corpus").mkdir()
    for index in range(4000):
        with (scratch / "corpus" / f"{index}.npy").open("wb") as file:
            file.truncate(2 * 10**12 // 4000)
    (scratch / "small.npy").write_bytes(bytes(10**6))
    options = ["data.tokenizer=bytes", f"data.cache={scratch}/cache", f"run.root={scratch}/runs", "launch.nproc=1"]
    options += ["model=tiny", "train.steps=1", "wandb.mode=disabled", "eval.tokens=4096", "eval.sample_tokens=0"]
    for command, source in (("prepare", "corpus"), ("train", "corpus"), ("train", "small.npy")):
        seconds, peak = timed([*CLI, command, f"data.train={scratch / source}", *options])
        print(f"{command} on {source}: {seconds:.1f} s, peak {peak:.0f} MB")


def checks(scratch, *overrides):
    """What the checksums add to reading a batch, beside the time of a step."""
    from widthwise._src.launch.config.request import Request
    from widthwise._src.launch.config.resolve import requested
    from widthwise._src.launch.jobs.this_machine import on_this_machine
    from widthwise._src.launch.tools.bench.contenders import Ours
    from widthwise._src.launch.tools.bench.timing import alternate
    from widthwise._src.trainer.data.tokens.prepare import prepare
    from widthwise._src.trainer.parallel.world import World

    config = on_this_machine(requested(Request((*overrides, "launch.nproc=1"))))
    ours = Ours(config, prepare(config.data), scratch / "run", World())
    shards, length = ours.trainer.loader.sequences.shards[0].shards, config.model.seq_len + 1
    starts = [(len(shards) - length) * row // config.train.batch_size for row in range(config.train.batch_size)]
    works = {"step": ours.step, "checked": lambda: [shards.read(at, at + length) for at in starts]}
    works["unchecked"] = lambda: [shards._unchecked(at, at + length) for at in starts]
    step, checked, unchecked = map(statistics.median, alternate(works, 5, 50, World().device).values())
    added = checked - unchecked
    print(f"{1e6 * added / len(starts):.0f} us a sequence, {added / step:.2%} of a step of {1e3 * step:.0f} ms")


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
        before = library_rate()
        seconds, peak = timed(command)
        rate = copies * len(story) / seconds
        theirs = (before + library_rate()) / 2
        print(f"{name}: {rate / 1e6:.2f} MB/s, {rate / theirs:.0%} of {theirs / 1e6:.2f}; peak {peak:.0f} MB")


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
        timings = {one.__name__: one for one in (noise, prepare, files, trillion, checks, dashboard)}
        timings[sys.argv[1]](Path(folder), *sys.argv[2:])
