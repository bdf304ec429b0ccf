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
    """The rows of training steps, without those of task scores, which come whenever a milestone has been scored."""
    return [row for row in rows if "train/loss" in row]


class Lines:
    """One such file, which need not exist yet. Readers pass over a line that is half written, or that a kill tore."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path = path
        self.offset = offset  # how many bytes `new_rows` has read

    def append(self, row: Row) -> None:
        line = json.dumps(files.finite({**row, "version": VERSION})) + "\n"
        with self.path.open("a", encoding="ascii") as file:
            file.write(line)

    def mend(self) -> None:
        """Cut off a last line that a kill tore, so that the next row starts on a line of its own."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            whole_lines_end = sum(len(line) for line in file if line.endswith(b"\n"))
            is_torn = file.tell() > whole_lines_end
        if is_torn:
            os.truncate(self.path, whole_lines_end)

    def rows(self) -> list[Row]:
        """All the rows in the file."""
        return list(Lines(self.path).new_rows())

    def from_now(self) -> "Lines":
        """A reader whose `new_rows` are those that are appended after this call."""
        return Lines(self.path, offset=self._size())

    def new_rows(self) -> Iterator[Row]:
        """The whole rows that have not yet been read through this object."""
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
        """The row in each of those lines that holds one."""
        for line in lines:
            try:
                row = files.versioned(json.loads(line), VERSION, self.path)
            except ValueError:
                continue
            yield row

    # These read only a part of the file, so they stay fast in a run of any length.

    def last_rows(self, size: int = 2**15) -> list[Row]:
        """The rows in the file's last `size` bytes."""
        return list(Lines(self.path, offset=max(0, self._size() - size)).new_rows())

    def last_rows_with(self, word: bytes, most: int, size: int) -> list[Row]:
        """The last `most` rows that have `word`, within the file's last `size` bytes. Only those are parsed."""
        if not self.path.exists():
            return []
        block = self._read(max(0, self._size() - size), size)
        lines: list[bytes] = []
        search_end = block.rfind(b"\n")
        while len(lines) < most and search_end > 0:
            position = block.rfind(word, 0, search_end)
            if position < 0:
                break
            newline_before = block.rfind(b"\n", 0, position)
            newline_after = block.index(b"\n", position)
            lines.append(block[newline_before + 1 : newline_after])
            search_end = newline_before
        return list(self.parsed(lines[::-1]))

    def sampled_rows(self, places: int, size: int) -> list[Row]:
        """The rows in `size` bytes at each of a few evenly spaced places, or all the rows of a short file."""
        file_size = self._size()
        if file_size <= places * size:
            return self.rows()
        rows: list[Row] = []
        for place in range(places):
            block = self._read(place * file_size // places, size)
            rows += self.parsed(block.split(b"\n")[:-1])  # the last is cut short
        return rows

    def _size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def _read(self, start: int, size: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(size)
