"""The verdicts that another trainer's run would have had as it went. docs/evidence.md has them for a published one.

    python benchmarks/verdicts.py CURVE.csv UNIGRAM_LOSS OVERRIDES...

The curve has the columns step, loss and grad_norm, and the overrides describe its run.
"""

import csv
import sys
import tempfile
from pathlib import Path

from widthwise._src.launch.config.request import Request
from widthwise._src.launch.config.resolve import requested
from widthwise._src.launch.health import verdict
from widthwise._src.trainer.run.folder import RunFolder
from widthwise._src.trainer.run.recorder import Recorder

config = requested(Request(tuple(sys.argv[3:])))
rows = list(csv.DictReader(Path(sys.argv[1]).read_text().splitlines()))
with tempfile.TemporaryDirectory() as scratch:
    folder = RunFolder(Path(scratch))
    folder.write_config(config)
    folder.update_summary(status="running", unigram_loss=float(sys.argv[2]))
    record = Recorder(folder)
    record.begin_attempt("start", 0, "started")
    last, next_look = None, 1
    for step, row in enumerate(rows, 1):
        numbers = {"train/loss": float(row["loss"]), "train/grad_norm": float(row["grad_norm"])}
        record.metrics(step, step * config.batch_tokens, numbers)
        if step >= next_look:
            next_look = 1.03 * step
            found = verdict.of_folder(folder)
            if found["headline"] != last:
                last = found["headline"]
                print(f"from step {step}: {verdict.in_words(found)}")
