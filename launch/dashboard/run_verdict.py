"""A run's verdict as the page shows it, with the facts that only the page has room for."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...trainer.config import Config
from ...trainer.run.lines import Row
from ..health.history import History
from ..health.verdict import judge
from ..health.waste import batch_note
from ..views.series import Series

_SETTLED = 5  # ordinary steps after a spike, as the detector asks


def verdict(run: dict[str, Any], series: Series, config: Config, studies: Iterable[Path] = ()) -> dict[str, Any]:
    """`run` is its overview. The tone is good, warn, bad or idle. `studies` may hold a measurement of it."""
    history = History(series.folder)
    found = run.get("verdict") or judge(history, config, history.folder.summary() | run)
    details = list(found["details"])
    if lost := int(series.abandoned.sum()):
        details.append(
            f"{lost / series.count:.0%} of the logged steps were abandoned at a rewind, a restart or an extension."
        )
    if found["tone"] != "bad" and (note := batch_note(history, config, studies)) and note[1] not in details:
        details.append(note[1])
    return found | {"details": details}


def responses(events: list[Row], index: int) -> list[str]:
    """What was done about the spike at that index."""
    spike, skipped, done = events[index], [], []
    for event in events[index + 1 : index + 2000]:
        if event["kind"] == "skip":
            skipped.append(event["step"])
        elif event["kind"] in ("divergence", "rewind", "diverged"):
            if event.get("onset", 0) > max([spike["step"], *skipped]) + _SETTLED:
                break
            done.append(event["message"][:1].upper() + event["message"][1:].removesuffix(".") + ".")
        if event["kind"] in ("spike", "rewind", "resume", "diverged"):
            break
    if not skipped:
        return done or ["The step was taken, with its gradient clipped if the clip is on."]
    steps = (
        f"step {skipped[0]:,}" if len(skipped) == 1 else f"{len(skipped)} steps from {skipped[0]:,} to {skipped[-1]:,}"
    )
    return [f"Skipped {steps}, leaving the weights and moments as they were.", *done]
