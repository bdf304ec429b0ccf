"""A job: holds a run folder, launches its ranks, and shows and mirrors what they write."""

import signal
import statistics
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..trainer import hardware
from ..trainer.config import Config
from ..trainer.layout import micro_batch
from ..trainer.tracking.console import Console
from ..trainer.tracking.folder import RunFolder
from ..trainer.tracking.recorder import Recorder
from ..trainer.tracking.wandb_mirror import Mirror
from .hazards import hazards
from .ranks import Ranks


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _introduce(config: Config, folder: RunFolder) -> None:
    launch, split = config.launch, folder.corpus().train
    passes, rows = micro_batch(config)
    sequences = split.sequences(config.model.seq_len)
    tail = split.stop - split.start - 1 - sequences * config.model.seq_len
    epochs = config.train.steps * config.train.batch_size / sequences
    say(f"Run    {folder.path}")
    say(f"Model  {config.model.parameters:,} parameters, {config.model.parametrization}, {config.precision}")
    say(f"Data   {split.stop - split.start:,} tokens ({tail} left over at the end), {epochs:.2f} epochs")
    say(
        f"Batch  {config.train.batch_size} sequences: {launch.ranks} {launch.device} x {passes} passes x {rows}"
    )
    for warning in hazards(config, hardware.has_bf16(launch.device)):
        say(f"warning: {warning}")


@contextmanager
def _stop_on_signal(folder: RunFolder) -> Iterator[None]:
    """The first SIGTERM or Ctrl-C asks the ranks to save and stop. A second Ctrl-C ends them at once."""

    def ask(number: int, _: object) -> None:
        if number == signal.SIGINT and folder.stop_request.exists():
            raise KeyboardInterrupt
        folder.stop_request.touch()

    before = {number: signal.signal(number, ask) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        folder.stop_request.unlink(missing_ok=True)


def _supervise(config: Config, folder: RunFolder, console: Console) -> None:
    folder.clear_drafts()
    ranks = Ranks(folder, config.launch)
    try:
        while ranks.running(wait=0.2):
            console.refresh()
    finally:
        ranks.end()
        summary = folder.summary()
        if summary["status"] == "running":
            message = f"{ranks.failure().message} (log: {ranks.log})"
            Recorder(folder).event("failed", summary["step"], message, alert=True)
            folder.update_summary(status="failed", message=message)


def run_job(folder: RunFolder) -> dict[str, Any]:
    """Train until the run ends or stops, and return its summary. The caller holds the folder's lock."""
    config = folder.config()
    folder.logs.mkdir(exist_ok=True)
    folder.stop_request.unlink(missing_ok=True)
    facts = {"dir": str(folder.path), "steps": config.train.steps, "parameters": config.model.parameters}
    folder.update_summary(status="running", message=None, **facts)
    _introduce(config, folder)
    console = Console(folder, config.train.steps)
    this_launch = folder.metrics.from_now()
    with _stop_on_signal(folder):
        mirror = Mirror(folder, config.wandb.mode)
        try:
            _supervise(config, folder, console)
            if speeds := [row["perf/tokens_per_s"] for row in this_launch.new_rows()]:
                speed, device = statistics.median(speeds), hardware.device_name(config.launch.device)
                mfu = hardware.mfu(speed, config.model.flops_per_token, device, config.launch.ranks)
                folder.update_summary(tokens_per_s=speed, mfu=mfu)
        finally:
            console.close()
            if warning := mirror.close():
                say(f"warning: {warning}")
    return folder.summary()
