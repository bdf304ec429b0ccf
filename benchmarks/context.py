"""What a model loses past its context or without its start token, and what training on brings back.

python benchmarks/context.py extend|start FOLDER

It prints the figures of docs/evidence.md. The text is Python's standard library.
"""

import json
import statistics
import sys
from pathlib import Path

import tokenizers

import widthwise
from widthwise._src.trainer.data.sources.find import standard_library
from widthwise._src.trainer.tokenizer import ByteTokenizer

root = Path(sys.argv[2]).absolute()
SHARED = ("launch.nproc=1", "launch.threads=1", "wandb.mode=disabled", "eval.every=null", f"run.root={root}")


def extend():
    def show(label, run):
        found = widthwise.eval(run, "model.seq_len=256", plot=root / f"{run.name}.html")["by_position"]
        within, past = (statistics.fmean(one["loss"] for one in part) for part in (found[:4], found[4:]))
        print(f"{label}: {within:.3f} at positions 0 to 63, and {past:.3f} at 64 to 255", flush=True)

    constant = ("schedule=wsd", "schedule.floor=1", "train.steps=1500")
    widthwise.train("model=tiny", *constant, *SHARED, "run.name=base")
    show("The parent", root / "base")
    longer = "model.seq_len=256"
    ways = {"short": (), "plain": (longer,), "yarn": (longer, "model.rope_scaling=yarn")}
    for name, words in (ways | {"base-200k": (longer, "model.rope_base=200000")}).items():
        widthwise.branch(root / "base", *words, f"run.name={name}", cooldown=100)
        show(" ".join(["--cooldown 100", *words]), root / name)


def start():
    root.mkdir(parents=True)
    inner = tokenizers.Tokenizer.from_str(ByteTokenizer().standard().inner.to_str())
    inner.add_special_tokens(["<s>"])
    inner.save(str(root / "tokenizer.json"))
    for name, paths in zip(("train", "val"), standard_library(), strict=True):
        paragraphs = (one for path in paths for one in path.read_text(errors="replace").split("\n\n"))
        (root / f"{name}.jsonl").write_text("".join(json.dumps(one) + "\n" for one in paragraphs))
    data = (f"data.train={root / 'train.jsonl'}", f"data.val={root / 'val.jsonl'}", *SHARED)
    tokens = (f"data.tokenizer={root / 'tokenizer.json'}", "data.start_token=<s>")
    widthwise.train("model=tiny", "train.steps=1500", *tokens, *data, "run.name=source")
    for token in ("<s>", "null"):
        words = (f"model.init_from={root / 'source'}", f"data.start_token={token}", "train.steps=300")
        run = widthwise.train(*words, *data)
        scores = [
            widthwise.eval(one, data[1], f"data.start_token={scored_with}")["bits_per_byte"]
            for one, scored_with in ((root / "source", token), (run["dir"], "<s>"))
        ]
        print(
            f"start_token={token}: {scores[0]:.4f} bits per byte at first; trained on, {scores[1]:.4f} when served <s>"
        )


{"extend": extend, "start": start}[sys.argv[1]]()
