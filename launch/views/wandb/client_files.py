"""The client's files in a run folder, and our record of which of its rows each W&B step was."""

from itertools import islice
from pathlib import Path

from ....trainer.run.folder import RunFolder
from ....trainer.run.lines import Lines
from .client import CUT_OFF, HEADER


def unsent(folder: Path) -> list[Path]:
    """The client's files whose rows the server may lack: an offline launch's or, after a cut-off, any launch's."""
    cut_off = (folder / CUT_OFF).exists()
    logs = []
    for log in sorted(folder.glob("wandb/*run-*/*.wandb")):
        has_rows = log.stat().st_size > HEADER
        may_be_unsent = cut_off or log.parent.name.startswith("offline-")
        is_synced = log.with_suffix(".wandb.synced").exists()  # the client's own mark
        if has_rows and may_be_unsent and not is_synced and not log.parent.is_symlink():
            logs.append(log)
    return logs


def set_aside(folder: Path, logs: list[Path]) -> None:
    """Move those launches' files out of the client's sight. Their rows are sent from the run folder instead."""
    aside = folder / "wandb" / "incomplete"
    for log in logs:
        aside.mkdir(exist_ok=True)
        log.parent.rename(aside / log.parent.name)


def journal(folder: RunFolder) -> Lines:
    """A row for each batch that was handed over: its first W&B step, and the files' offsets before it."""
    return Lines(folder.path / "wandb" / "journal.jsonl")


def rewind(folder: RunFolder, server_step: int, metrics: Lines, events: Lines) -> None:
    """Move both files to the first rows that the server lacks. An event may go twice, but no row of metrics."""
    # Go back to the last batch that the server has begun.
    batch = {"step": server_step, "metrics": 0, "events": 0, "count": 0}
    if server_step:
        for row in journal(folder).new_rows():
            if row["step"] <= server_step:
                batch = row
    metrics.offset = batch["metrics"]
    events.offset = batch["events"]

    # Read past those of its rows that arrived.
    arrived = min(batch["count"], server_step - batch["step"])
    for _ in islice(metrics.new_rows(), arrived):
        pass
    journal(folder).append({"step": server_step, "metrics": metrics.offset, "events": events.offset, "count": 0})
