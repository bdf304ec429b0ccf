"""A run's verdict as the page shows it, with the facts that only the page has room for."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ...trainer.config import Config
from ...trainer.run.lines import Row
from ..config.advice import describe_decay
from ..health.history import History
from ..health.verdict import CALM_STEPS, judge
from ..health.waste import batch_note
from ..views.series import Series

_MOST_EVENTS_OF_A_SPIKE = 2000


def verdict(run: dict[str, Any], series: Series, config: Config, studies: Iterable[Path] = ()) -> dict[str, Any]:
    """The run's verdict, with more details. `run` is its overview, and `studies` may hold a measurement of it."""
    history = History(series.folder)
    brief = run.get("verdict") or judge(history, config, history.folder.summary() | run)
    details = list(brief["details"])
    if abandoned := int(series.abandoned.sum()):
        share = abandoned / series.count
        details.append(f"{share:.0%} of the logged steps were abandoned at a rewind, a restart or an extension.")
    if brief["tone"] != "bad":
        note = batch_note(history, config, studies)
        if note and note.facts not in details:
            details.append(note.facts)
    if history.rows:
        details.append(_as_sentence(describe_decay(config)))
    return brief | {"details": details}


def _as_sentence(message: str) -> str:
    return message[:1].upper() + message[1:].removesuffix(".") + "."


def responses(events: list[Row], index: int) -> list[str]:
    """What was done about the spike at that index, in sentences."""
    spike = events[index]
    skipped = []
    done = []
    for event in events[index + 1 : index + _MOST_EVENTS_OF_A_SPIKE]:
        if event["kind"] == "skip":
            skipped.append(event["step"])
        elif event["kind"] in ("divergence", "rewind", "diverged"):
            began_after_the_spike = event.get("onset", 0) > max([spike["step"], *skipped]) + CALM_STEPS
            if began_after_the_spike:
                break
            done.append(_as_sentence(event["message"]))
        if event["kind"] in ("spike", "rewind", "resume", "diverged"):
            break
    if not skipped:
        return done or ["The step was taken, with its gradient clipped if the clip is on."]
    if len(skipped) == 1:
        steps = f"step {skipped[0]:,}"
    else:
        steps = f"{len(skipped)} steps from {skipped[0]:,} to {skipped[-1]:,}"
    return [f"Skipped {steps}, leaving the weights and moments as they were.", *done]
