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

_BLOCK = 2**24
_HEAD = ("step", "attempt", "tokens", "time", "version")


class Column(NamedTuple):
    rows: np.ndarray
    values: np.ndarray


def _table(block: bytes) -> pyarrow.Table:
    try:
        return pyarrow.json.read_json(io.BytesIO(block))
    except pyarrow.ArrowException:  # a damaged line, which is passed over as every reader of the file does
        rows: list[Row] = []
        for line in block.splitlines():
            with suppress(ValueError, AttributeError):
                rows.append({key: float(v) for key, v in json.loads(line).items() if isinstance(v, int | float)})
                rows[-1] |= {"tasks": "scored"} if b'"tasks": ' in line else {}
        return pyarrow.table({key: [row.get(key) for row in rows] for key in {key for row in rows for key in row}})


class Series:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._forget()

    def _forget(self) -> None:
        self._events, self._first_line = self.folder.events, b""
        self._parts: dict[str, list[Column]] = defaultdict(list)
        self.events: list[Row] = []
        self.scores: list[Row] = []  # of eval.tasks, whose rows come late and out of order
        self.lineage = lineage_of(self.folder.path)
        self.count = self.offset = 0

    def refresh(self) -> "Series":
        if (path := self.folder.metrics.path).exists():
            with path.open("rb") as file:
                first = file.readline(2**16)
                if self.offset and (first != self._first_line or path.stat().st_size < self.offset):
                    self._forget()  # another run has taken the folder's name
                self._first_line = first
                file.seek(self.offset)
                while block := (read := file.read(_BLOCK) + file.readline(_BLOCK))[: read.rfind(b"\n") + 1]:
                    self._take(_table(block))
                    self.offset = file.seek(self.offset + len(block))
        elif self.offset:
            self._forget()
        self.events += (event for event in self._events.new_rows() if {"step", "attempt", "kind"} <= event.keys())
        self._derive()
        return self

    def _take(self, table: pyarrow.Table) -> None:
        numeric = (pyarrow.types.is_integer, pyarrow.types.is_floating)
        names = [one.name for one in table.schema if any(test(one.type) for test in numeric)]
        if not set(_HEAD) <= set(names):
            return
        whole = np.isfinite(sum(table[name].to_numpy().astype(float) for name in _HEAD))
        if table["version"].to_numpy()[whole].max(initial=0) > VERSION:
            raise UserError(f"{self.folder.metrics.path} has a later format; upgrade Widthwise to read it")
        if "tasks" in table.column_names:
            scored = table["tasks"].is_valid().to_numpy(zero_copy_only=False)
            self.scores += table.filter(scored).to_pylist()
            whole &= ~scored
        for name in names:
            values = table[name].to_numpy().astype(float)[whole]
            rows = np.flatnonzero(np.isfinite(values))
            self._parts[name].append(Column((rows + self.count).astype(np.int32), values[rows]))
        self.count += int(whole.sum())

    def keys(self, prefix: str) -> list[str]:
        return [key for key in self._parts if key.startswith(prefix)]

    def column(self, key: str) -> Column:
        """The rows that have a finite value of it."""
        if not (parts := self._parts.get(key)):
            return Column(np.empty(0, np.int32), np.empty(0))
        if len(parts) > 1:
            parts[:] = [Column(*map(np.concatenate, zip(*parts, strict=True)))]
        return parts[0]

    def _derive(self) -> None:
        self.step, self.attempt = self.column("step").values, self.column("attempt").values
        # An attempt's rows are abandoned beyond the earliest step at which a later one began.
        begun = sorted((event["attempt"], event["step"]) for event in self.events if event["kind"] in BEGINNINGS)
        attempts, steps = np.array(begun, dtype=float).reshape(-1, 2).T
        limits = np.minimum.accumulate(np.append(steps, np.inf)[::-1])[::-1]
        self.abandoned = self.step > limits[np.searchsorted(attempts, self.attempt, "right")]

    def seconds(self) -> np.ndarray:
        """Of training, without the gaps between attempts."""
        times = self.column("time").values
        return np.cumsum(np.diff(times, prepend=times[:1]) * (np.diff(self.attempt, prepend=self.attempt[:1]) == 0))

    def row_of(self, event: Row) -> int | None:
        """The row at or just after an event, in its attempt."""
        first, end = (np.searchsorted(self.attempt, event["attempt"], side) for side in ("left", "right"))
        return int(min(end - 1, first + np.searchsorted(self.step[first:end], event["step"]))) if first < end else None

    def last(self, key: str) -> float | None:
        """In the last row that stands."""
        rows, values = self.column(key)
        standing = np.flatnonzero(~self.abandoned[rows])
        return float(values[standing[-1]]) if len(standing) else None
