"""A source, opened: its parts in order, and a key that changes whenever their text might."""

import hashlib
import os
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from .. import files
from ..config import Source
from ..errors import UserError
from .readers import tables
from .readers.documents import documents
from .sources import HUB

_REMEMBERED_BYTES = 2**26  # a larger file is hashed again only if the file system says that it was touched


def _stamp(path: Path) -> tuple[int, ...]:
    found = path.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


@dataclass(frozen=True)
class Input:
    source: Source
    paths: list[Path]  # none, for a hub data set
    cache: Path

    @cached_property
    def _stamps(self) -> list[tuple[int, ...]]:
        return [_stamp(path) for path in self.paths]

    @cached_property
    def content(self) -> bytes:
        """All that decides its documents, beside the encoding and the column."""
        source = self.source
        with ThreadPoolExecutor() as pool:
            hashes = pool.map(self._hash, self.paths, self._stamps)
            key = b"".join(os.fsencode(path.name) + hashed for path, hashed in zip(self.paths, hashes, strict=True))
        options = [source.format, source.separator, source.quoted is False, source.skip_lines, source.max_tokens]
        options += [] if self.paths else [source.path, source.config, source.split]
        return key + repr(options).encode() * any(options)

    def _hash(self, path: Path, stamp: tuple[int, ...]) -> bytes:
        note = self.cache / "hashes" / hashlib.sha256(repr((str(path), stamp)).encode()).hexdigest()[:24]
        settled = stamp[1] > _REMEMBERED_BYTES and time.time_ns() - stamp[3] > 5e9  # past any clock's tick
        if settled and note.exists():
            return bytes.fromhex(note.read_text())
        with path.open("rb") as file:
            hashed = hashlib.file_digest(file, "sha256").digest()
        if settled:
            note.parent.mkdir(parents=True, exist_ok=True)
            files.write_text(note, hashed.hex())
        return hashed

    def require_unchanged(self) -> None:
        for path, stamp in zip(self.paths, self._stamps, strict=True):
            if _stamp(path)[1:3] != stamp[1:3]:
                raise UserError(f"{path} changed while it was being read; try again once it is written")

    @cached_property
    def names(self) -> list[str]:
        if not self.paths:
            return [self.source.path.removeprefix(HUB)]
        root = Path(os.path.commonpath([path.parent for path in self.paths]))
        return [str(path.relative_to(root)) for path in self.paths]

    @property
    def sizes(self) -> list[int]:
        return [stamp[1] for stamp in self._stamps] or [0]

    def documents(self, part: int) -> Iterator[Iterable[str]]:
        if self.paths:
            return documents(self.paths[part], self.source)
        return ((row,) for row in tables.on_hub(self.names[0], self.source))
