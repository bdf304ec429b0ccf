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

_SAMPLES, _SAMPLE_BYTES = 8, 12_000
_ENDINGS = ("finished", "stopped", "diverged", "failed", "killed", "requeue")
_LEAST_SILENCE = 30  # seconds; a validation or a save may take that long
_SILENT_STEPS = 30
_START_SECONDS = 600  # imports, a checkpoint and compiling


def _whole(rows: list[Row], *keys: str) -> list[Row]:
    return [row for row in rows if all(isinstance(row.get(key), int | float) for key in keys)]


class History:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.events = [event for event in _whole(folder.events.rows(), "step", "attempt", "time") if "kind" in event]
        self.last_rows = _whole(step_rows(folder.metrics.last_rows()), "step", "attempt", "time")  # abandoned ones too

    @cached_property
    def rows(self) -> list[Row]:
        """Those that stand, from evenly spaced places and from the end."""
        last = self.last_rows
        earlier = _whole(
            step_rows(self.folder.metrics.sampled_rows(_SAMPLES, _SAMPLE_BYTES)), "step", "attempt", "time"
        )
        by_place = {(row["attempt"], row["step"]): row for row in (*earlier, *last)}
        return standing.standing((by_place[place] for place in sorted(by_place)), self.events)

    @cached_property
    def validations(self) -> list[Row]:
        return _whole(standing.validations(self.folder.metrics, self.events), "val/loss")

    def last_event(self, *kinds: str) -> Row | None:
        return next((event for event in reversed(self.events) if event["kind"] in kinds), None)

    def standing_events(self, *kinds: str) -> list[Row]:
        return standing.standing((event for event in self.events if event["kind"] in kinds), self.events)

    @property
    def stepping(self) -> bool:
        """Whether a step has been logged since the last start, stop or crash."""
        turn = self.last_event(*standing.BEGINNINGS, *_ENDINGS, "restart")
        if not (self.last_rows and turn):
            return bool(self.last_rows)
        return turn["kind"] in standing.BEGINNINGS and self.last_rows[-1]["attempt"] >= turn["attempt"]

    def _last_sign(self) -> float:
        """Of progress, or of a launch. Not every step is logged, but each touches the heartbeat."""
        events = [event for event in self.events if not event["kind"].startswith("scores")]
        times = [row["time"] for row in (*self.last_rows[-1:], *events[-1:])]
        for path in (self.folder.heartbeat, *(() if self.stepping else (self.folder.path / "launches.jsonl",))):
            with suppress(OSError):
                times.append(path.stat().st_mtime)
        return max(times, default=time.time())

    def silence(self) -> float:
        return max(0.0, time.time() - self._last_sign())

    def step_seconds(self) -> float | None:
        pairs = [(a, b) for a, b in pairwise(self.last_rows) if a["attempt"] == b["attempt"] and b["step"] > a["step"]]
        return median((b["time"] - a["time"]) / (b["step"] - a["step"]) for a, b in pairs) if pairs else None

    def silent_for_too_long(self) -> bool:
        usual = self.step_seconds() if self.stepping else None
        return self.silence() > (_START_SECONDS if usual is None else max(_LEAST_SILENCE, _SILENT_STEPS * usual))

    def kill(self) -> Row | None:
        """For a run with no job: the event that its last one could not write, if that was killed."""
        turn = self.last_event(*standing.BEGINNINGS, *_ENDINGS, "restart")
        if turn is None or turn["kind"] in _ENDINGS:
            return None
        last = max([turn, *self.last_rows[-1:]], key=lambda row: row["time"])
        message = "the job ended without a word: it was killed, or its machine went down"
        return {**{key: last[key] for key in ("step", "attempt", "time")}, "kind": "killed", "message": message}


def note_kill(folder: RunFolder) -> None:
    """By the job that follows, which holds the folder's lock."""
    if event := History(folder).kill():
        Recorder(folder).event("killed", event["step"], event["message"], time=event["time"])


def loss_of(row: Row) -> float:
    return row["train/loss"] if isinstance(row.get("train/loss"), int | float) else math.inf
