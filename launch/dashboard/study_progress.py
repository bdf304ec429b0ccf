"""How far a study has come that has not finished: its stage, what it has spent, and the time that is left."""

import statistics
from typing import Any, NamedTuple

from ..terminal.output import format_duration


class Work(NamedTuple):
    """One trial's."""

    flops: float  # so far
    planned_flops: float
    flops_per_s: float | None
    is_running: bool


def _spent(flops: float, budget: dict[str, Any]) -> str:
    if whole := budget.get("whole"):
        planned = budget["planned"] / whole
        return f"{flops / whole:.1%} of {budget['whole_in_words']}; the studies should take {planned:.1%}"
    if planned := budget.get("planned"):
        return f"{flops / planned:.0%} of {planned:.3g} FLOPs"
    return f"{flops:.3g} FLOPs"


def _seconds_left(trials: list[Work], trials_left: int, planned_flops: float | None) -> float | None:
    """At the speed of the trials so far. Without `planned_flops`, each trial to come is taken to be like those."""
    timed = [(trial.flops, trial.flops / trial.flops_per_s) for trial in trials if trial.flops and trial.flops_per_s]
    if not timed:
        return None
    flops_per_s = sum(flops for flops, _ in timed) / sum(seconds for _, seconds in timed)
    running = [trial for trial in trials if trial.is_running]
    if planned_flops:
        flops_left = planned_flops - sum(trial.flops for trial in trials)
    else:
        not_begun = max(0, trials_left - len(running))
        flops_left = not_begun * statistics.fmean(trial.planned_flops for trial in trials)
        flops_left += sum(trial.planned_flops - trial.flops for trial in running)
    return flops_left / flops_per_s / max(1, len(running)) if flops_left > 0 else None


def progress_facts(standing: dict[str, Any], budget: dict[str, Any], trials: list[Work]) -> dict[str, str]:
    """By label. `budget` is what `Study.budget` has stored, or is empty."""
    facts = {"Stage": standing["stage"]} if standing["stage"] else {}
    if not trials:
        return facts
    facts["Trials"] = f"{standing['trials_done']} of {standing['trials_done'] + standing['trials_left']} or more"
    facts["Spent"] = _spent(sum(trial.flops for trial in trials), budget)
    if standing["state"] == "running":
        seconds = _seconds_left(trials, standing["trials_left"], budget.get("planned"))
        facts["Time left"] = f"about {format_duration(seconds)}" if seconds else "cannot tell yet"
    return facts
