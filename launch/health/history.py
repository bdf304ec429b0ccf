"""As much of a run's record as a verdict needs. A long run costs no more to read than a short one."""

import math
import time
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from statistics import median

from ...trainer.run import standing
from ...trainer.run.folder import RunFolder
from ...trainer.run.lines import Row, step_rows
from ...trainer.run.recorder import Recorder

_SAMPLES = 8  # places in metrics.jsonl that are read, besides its end
_SAMPLE_BYTES = 12_000
_ROW_KEYS = ("step", "attempt", "time")  # a row that lacks one is damaged
_ENDINGS = ("finished", "stopped", "diverged", "failed", "killed", "requeue")
_LEAST_SILENCE = 30  # seconds; a validation or a save may take that long
_SILENT_STEPS = 30  # a run has stalled once it is silent for as long as so many steps take
_START_SECONDS = 600  # imports, a checkpoint and compiling


def _with_numbers(rows: list[Row], *keys: str) -> list[Row]:
    """The rows that have a number under each of those keys."""
    return [row for row in rows if all(isinstance(row.get(key), int | float) for key in keys)]


class History:
    """A run's events, its last rows of metrics, and a sample of the earlier ones.

    A row or an event "stands" unless a rewind, a restart or an extension has abandoned its step.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.events = [event for event in _with_numbers(folder.events.rows(), *_ROW_KEYS) if "kind" in event]
        self.last_rows = _with_numbers(step_rows(folder.metrics.last_rows()), *_ROW_KEYS)  # abandoned ones too

    @cached_property
    def rows(self) -> list[Row]:
        """The rows that stand, from evenly spaced places in the file and from its end."""
        sampled = step_rows(self.folder.metrics.sampled_rows(_SAMPLES, _SAMPLE_BYTES))
        earlier = _with_numbers(sampled, *_ROW_KEYS)
        by_place = {(row["attempt"], row["step"]): row for row in (*earlier, *self.last_rows)}
        return standing.standing((by_place[place] for place in sorted(by_place)), self.events)

    @cached_property
    def validations(self) -> list[Row]:
        return _with_numbers(standing.validations(self.folder.metrics, self.events), "val/loss")

    def last_event(self, *kinds: str) -> Row | None:
        return next((event for event in reversed(self.events) if event["kind"] in kinds), None)

    def standing_events(self, *kinds: str) -> list[Row]:
        return standing.standing((event for event in self.events if event["kind"] in kinds), self.events)

    def _last_start_or_end(self) -> Row | None:
        return self.last_event(*standing.BEGINNINGS, *_ENDINGS, "restart")

    @property
    def stepping(self) -> bool:
        """Whether a step has been logged since the last start, stop or crash."""
        if not self.last_rows:
            return False
        event = self._last_start_or_end()
        if not event:
            return True
        return event["kind"] in standing.BEGINNINGS and self.last_rows[-1]["attempt"] >= event["attempt"]

    def _last_sign_of_life(self) -> float:
        """The time of the last progress or launch. Not every step is logged, but each touches the heartbeat."""
        events = [event for event in self.events if not event["kind"].startswith("scores")]
        times = [row["time"] for row in (*self.last_rows[-1:], *events[-1:])]
        touched = [self.folder.heartbeat]
        if not self.stepping:
            touched.append(self.folder.path / "launches.jsonl")
        for path in touched:
            with suppress(OSError):
                times.append(path.stat().st_mtime)
        return max(times, default=time.time())

    def silence(self) -> float:
        """The seconds since the run's last sign of life."""
        return max(0.0, time.time() - self._last_sign_of_life())

    def step_seconds(self) -> float | None:
        """The median time of a recent step, if the last rows show any."""
        seconds = [
            (later["time"] - row["time"]) / (later["step"] - row["step"])
            for row, later in pairwise(self.last_rows)
            if row["attempt"] == later["attempt"] and later["step"] > row["step"]
        ]
        return median(seconds) if seconds else None

    def silent_for_too_long(self) -> bool:
        usual = self.step_seconds() if self.stepping else None
        limit = _START_SECONDS if usual is None else max(_LEAST_SILENCE, _SILENT_STEPS * usual)
        return self.silence() > limit

    def missing_kill_event(self) -> Row | None:
        """The event that the last job could not write, if it was killed. Ask this only of a run with no job."""
        event = self._last_start_or_end()
        if event is None or event["kind"] in _ENDINGS:
            return None
        last = max([event, *self.last_rows[-1:]], key=lambda row: row["time"])
        message = "the job ended without a word: it was killed, or its machine went down"
        return {key: last[key] for key in _ROW_KEYS} | {"kind": "killed", "message": message}


def note_kill(folder: RunFolder) -> None:
    """Record that the last job was killed, if it was. The next job calls this, while it holds the folder's lock."""
    if event := History(folder).missing_kill_event():
        Recorder(folder).event("killed", event["step"], event["message"], time=event["time"])


def loss_of(row: Row) -> float:
    """The row's training loss. One that was not finite is stored as null, and counts as infinite."""
    return row["train/loss"] if isinstance(row.get("train/loss"), int | float) else math.inf
