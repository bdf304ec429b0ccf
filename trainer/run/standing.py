"""Which of a run's rows still stand, after its rewinds and restarts."""

from collections.abc import Iterable

from .lines import Lines, Row

BEGINNINGS = ("start", "resume", "rewind")  # the events that open an attempt
_SEARCHED_BYTES = 2**25
_MOST_VALIDATIONS = 200


def standing(rows: Iterable[Row], events: Iterable[Row]) -> list[Row]:
    """Without the metrics or events beyond a step at which a later attempt began."""
    begun = [(event["attempt"], event["step"]) for event in events if event["kind"] in BEGINNINGS]
    limits: dict[int, float] = {}
    kept = []
    for row in rows:
        if (own := row["attempt"]) not in limits:
            limits[own] = min((step for attempt, step in begun if attempt > own), default=float("inf"))
        if row["step"] <= limits[own]:
            kept.append(row)
    return kept


def validations(metrics: Lines, events: Iterable[Row]) -> list[Row]:
    """The latest rows with a validation loss that stand, oldest first."""
    return standing(metrics.last_rows_with(b'"val/loss"', _MOST_VALIDATIONS, _SEARCHED_BYTES), events)


def task_scores(metrics: Lines, events: Iterable[Row]) -> list[Row]:
    """The rows of eval.tasks that stand, by rising step. They may lie anywhere in the file."""
    if not metrics.path.exists():
        return []
    with metrics.path.open("rb") as file:
        lines = [line for line in file if b'"tasks": ' in line]
    return sorted(standing(metrics.parsed(lines), events), key=lambda row: row["step"])
