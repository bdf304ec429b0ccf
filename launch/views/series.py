"""A run's metrics as arrays. A refresh reads only what was appended since the last."""

import io
import json
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow
import pyarrow.json

from ...trainer.errors import UserError
from ...trainer.run.folder import RunFolder
from ...trainer.run.lineage import lineage_of
from ...trainer.run.lines import VERSION, Row
from ...trainer.run.recorder import BEGINNINGS

_BLOCK = 2**24  # bytes that are parsed at a time
_REQUIRED_KEYS = ("step", "attempt", "tokens", "time", "version")


class Column(NamedTuple):
    """A metric's values, and the indices of the rows that have them."""

    rows: np.ndarray
    values: np.ndarray


def _table(block: bytes) -> pyarrow.Table:
    """Parse whole lines of metrics.jsonl."""
    try:
        return pyarrow.json.read_json(io.BytesIO(block))
    except pyarrow.ArrowException:
        return _table_line_by_line(block)


def _table_line_by_line(block: bytes) -> pyarrow.Table:
    """The slow way, for a block with a damaged line. That line is passed over, as every reader of the file does."""
    rows: list[Row] = []
    for line in block.splitlines():
        with suppress(ValueError, AttributeError):
            row: Row = {key: float(value) for key, value in json.loads(line).items() if isinstance(value, int | float)}
            if b'"tasks": ' in line:
                row["tasks"] = "scored"
            rows.append(row)
    keys = {key for row in rows for key in row}
    return pyarrow.table({key: [row.get(key) for row in rows] for key in keys})


def _is_numeric(field: pyarrow.Field) -> bool:
    return pyarrow.types.is_integer(field.type) or pyarrow.types.is_floating(field.type)


class Series:
    """A run's metrics by column, and its events. It is empty until `refresh` is called.

    `step`, `attempt` and `abandoned` are arrays with a value for each of the `count` rows.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._forget()

    def _forget(self) -> None:
        self._events = self.folder.events
        self._first_line = b""  # of metrics.jsonl, by which the run is recognized
        self._parts: dict[str, list[Column]] = defaultdict(list)
        self.events: list[Row] = []
        self.scores: list[Row] = []  # of eval.tasks, whose rows come late and out of order
        self.lineage = lineage_of(self.folder.path)
        self.count = 0
        self.offset = 0  # bytes of metrics.jsonl that have been read

    def refresh(self) -> "Series":
        """Read what has been appended to the run's files."""
        if self.folder.metrics.path.exists():
            self._read_new_metrics()
        elif self.offset:
            self._forget()
        self.events += (event for event in self._events.new_rows() if {"step", "attempt", "kind"} <= event.keys())
        self.step = self.column("step").values
        self.attempt = self.column("attempt").values
        self.abandoned = self._abandoned_rows()
        return self

    def _read_new_metrics(self) -> None:
        path = self.folder.metrics.path
        with path.open("rb") as file:
            first_line = file.readline(2**16)
            if self.offset and (first_line != self._first_line or path.stat().st_size < self.offset):
                self._forget()  # another run has taken the folder's name
            self._first_line = first_line
            while True:
                file.seek(self.offset)
                block = file.read(_BLOCK) + file.readline(_BLOCK)
                whole_lines = block[: block.rfind(b"\n") + 1]  # the last line may be half written
                if not whole_lines:
                    return
                self._append(_table(whole_lines))
                self.offset += len(whole_lines)

    def _append(self, table: pyarrow.Table) -> None:
        names = [field.name for field in table.schema if _is_numeric(field)]
        if not set(_REQUIRED_KEYS) <= set(names):
            return
        is_step = np.isfinite(sum(table[name].to_numpy().astype(float) for name in _REQUIRED_KEYS))
        if table["version"].to_numpy()[is_step].max(initial=0) > VERSION:
            raise UserError(f"{self.folder.metrics.path} has a later format; upgrade Widthwise to read it")
        if "tasks" in table.column_names:
            scored = table["tasks"].is_valid().to_numpy(zero_copy_only=False)
            self.scores += table.filter(scored).to_pylist()
            is_step &= ~scored
        for name in names:
            values = table[name].to_numpy().astype(float)[is_step]
            rows = np.flatnonzero(np.isfinite(values))
            self._parts[name].append(Column((rows + self.count).astype(np.int32), values[rows]))
        self.count += int(is_step.sum())

    def keys(self, prefix: str) -> list[str]:
        return [key for key in self._parts if key.startswith(prefix)]

    def column(self, key: str) -> Column:
        """That metric, in the rows that have a finite value of it."""
        parts = self._parts.get(key)
        if not parts:
            return Column(np.empty(0, np.int32), np.empty(0))
        if len(parts) > 1:  # joined once, when first asked for
            rows = np.concatenate([part.rows for part in parts])
            values = np.concatenate([part.values for part in parts])
            parts[:] = [Column(rows, values)]
        return parts[0]

    def _abandoned_rows(self) -> np.ndarray:
        """A mask of the rows that lie beyond the earliest step at which a later attempt began."""
        beginnings = sorted((event["attempt"], event["step"]) for event in self.events if event["kind"] in BEGINNINGS)
        attempts, steps = np.array(beginnings, dtype=float).reshape(-1, 2).T
        earliest_from_here_on = np.minimum.accumulate(np.append(steps, np.inf)[::-1])[::-1]
        next_beginning = np.searchsorted(attempts, self.attempt, "right")
        return self.step > earliest_from_here_on[next_beginning]

    def seconds(self) -> np.ndarray:
        """The seconds of training up to each row, without the gaps between attempts."""
        times = self.column("time").values
        same_attempt = np.diff(self.attempt, prepend=self.attempt[:1]) == 0
        return np.cumsum(np.diff(times, prepend=times[:1]) * same_attempt)

    def row_of(self, event: Row) -> int | None:
        """The row at or just after an event, in its attempt. None if that attempt has no rows."""
        first = np.searchsorted(self.attempt, event["attempt"], "left")
        end = np.searchsorted(self.attempt, event["attempt"], "right")
        if first >= end:
            return None
        return int(min(end - 1, first + np.searchsorted(self.step[first:end], event["step"])))

    def last(self, key: str) -> float | None:
        """That metric's last value in a row that is not abandoned."""
        rows, values = self.column(key)
        standing = np.flatnonzero(~self.abandoned[rows])
        return float(values[standing[-1]]) if len(standing) else None
