"""JSON Lines files that one process appends to while others read."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from .. import files

VERSION = 1
Row = dict[str, Any]


def step_rows(rows: Iterable[Row]) -> list[Row]:
    """Without the rows of task scores, which come whenever a milestone has been scored."""
    return [row for row in rows if "train/loss" in row]


class Lines:
    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path = path
        self.offset = offset  # how far `new_rows` has read

    def append(self, row: Row) -> None:
        line = json.dumps(files.finite({**row, "version": VERSION})) + "\n"
        with self.path.open("a", encoding="ascii") as file:
            file.write(line)

    def mend(self) -> None:
        """Cut off a last line that a kill tore, so that the next row starts on a line of its own."""
        if self.path.exists():
            with self.path.open("rb") as file:
                whole = sum(len(line) for line in file if line.endswith(b"\n"))
                torn = file.tell() > whole
            if torn:
                os.truncate(self.path, whole)

    def from_now(self) -> "Lines":
        return Lines(self.path, self.path.stat().st_size if self.path.exists() else 0)

    def new_rows(self) -> Iterator[Row]:
        """The whole rows not yet read through this object. A torn line is passed over."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for line in file:
                if not line.endswith(b"\n"):
                    return
                self.offset += len(line)
                yield from self.parsed([line])

    def parsed(self, lines: list[bytes]) -> Iterator[Row]:
        for line in lines:
            try:
                row = files.versioned(json.loads(line), VERSION, self.path)
            except ValueError:
                continue
            yield row

    def _read(self, start: int, size: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(size)

    def sampled_rows(self, places: int, size: int) -> list[Row]:
        """Those in `size` bytes at each of a few evenly spaced places, or all the rows of a short file."""
        if (length := self.from_now().offset) <= places * size:
            return self.rows()
        blocks = (self._read(place * length // places, size) for place in range(places))
        return [row for block in blocks for row in self.parsed(block.split(b"\n")[:-1])]

    def last_rows_with(self, word: bytes, most: int, size: int) -> list[Row]:
        """Of those in the file's last `size` bytes. Searching bytes is far faster than parsing them."""
        block = self._read(max(0, self.from_now().offset - size), size) if self.path.exists() else b""
        lines: list[bytes] = []
        end = block.rfind(b"\n")
        while len(lines) < most and (at := block.rfind(word, 0, max(0, end))) >= 0:
            end = block.rfind(b"\n", 0, at)
            lines.append(block[end + 1 : block.index(b"\n", at)])
        return list(self.parsed(lines[::-1]))

    def last_rows(self, size: int = 2**15) -> list[Row]:
        """Those in the file's last `size` bytes."""
        return list(Lines(self.path, max(0, self.from_now().offset - size)).new_rows())

    def rows(self) -> list[Row]:
        return list(Lines(self.path).new_rows())
