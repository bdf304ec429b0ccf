"""JSON Lines files that one process appends to while others read."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import files

VERSION = 1
Row = dict[str, Any]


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
                try:
                    row = files.versioned(json.loads(line), VERSION, self.path)
                except ValueError:
                    continue
                yield row

    def last_rows(self, size: int = 2**15) -> list[Row]:
        """Those in the file's last `size` bytes."""
        return list(Lines(self.path, max(0, self.from_now().offset - size)).new_rows())

    def rows(self) -> list[Row]:
        return list(Lines(self.path).new_rows())
