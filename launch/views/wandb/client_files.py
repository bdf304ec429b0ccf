"""The client's files in a run folder, and our record of which of its rows each W&B step was."""

from pathlib import Path

from ....trainer.run.folder import RunFolder
from ....trainer.run.lines import Lines
from .client import CUT_OFF, HEADER


def unsent(folder: Path) -> list[Path]:
    """The client leaves a mark beside each file that it has synced. An online launch may have been cut off."""
    logs = [log for log in sorted(folder.glob("wandb/*run-*/*.wandb")) if log.stat().st_size > HEADER]
    cut_off = (folder / CUT_OFF).exists()
    waiting = [log for log in logs if log.parent.name.startswith("offline-") or cut_off]
    return [log for log in waiting if not log.parent.is_symlink() and not log.with_suffix(".wandb.synced").exists()]


def set_aside(folder: Path, logs: list[Path]) -> None:
    """Their rows are sent from the run folder instead."""
    for log in logs:
        (aside := folder / "wandb" / "incomplete").mkdir(exist_ok=True)
        log.parent.rename(aside / log.parent.name)


def journal(folder: RunFolder) -> Lines:
    """A row for each batch that was handed over: its first W&B step, and the files' offsets before it."""
    return Lines(folder.path / "wandb" / "journal.jsonl")


def rewind(folder: RunFolder, server_step: int, metrics: Lines, events: Lines) -> None:
    """Move both files to the first rows that the server lacks. An event may go twice, but no row of metrics."""
    mark = {"step": server_step, "metrics": 0, "events": 0, "count": 0}
    for row in journal(folder).new_rows() if server_step else ():
        mark = row if row["step"] <= server_step else mark
    metrics.offset, events.offset = mark["metrics"], mark["events"]
    for _ in zip(range(min(mark["count"], server_step - mark["step"])), metrics.new_rows(), strict=False):
        pass
    journal(folder).append({"step": server_step, "metrics": metrics.offset, "events": events.offset, "count": 0})
