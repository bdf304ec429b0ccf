"""A source, opened: its files in order, and a key that changes whenever their text might."""

import hashlib
import itertools
import math
import os
import time
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ... import files
from ...config import Source
from ...errors import UserError
from .find import HUB
from .readers import tables, text
from .readers.documents import documents
from .readers.rows import Reading
from .storage import File, RemoteFile, file_at

_REMEMBERED_BYTES = 2**22  # a larger part is hashed again only if the file system says that it was touched
_PART_BYTES, _MOST_PARTS = 2**24, 2048
_BYTES_A_FILE = 4096  # what opening one costs, so that a part never has very many


def _stamp(path: File) -> tuple[int, ...]:
    if isinstance(path, RemoteFile):
        return 0, path.size, 0, 0
    found = path.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _hash(path: File) -> bytes:
    if isinstance(path, RemoteFile):  # the store has hashed it
        return hashlib.sha256(f"{path.size} {path.version}".encode()).digest()
    with path.open("rb", buffering=0) as file:
        hashed = hashlib.sha256()
        while block := file.read(2**16):
            hashed.update(block)
    return hashed.digest()


def own_turn_first(count: int) -> list[int]:
    """All of range(count). Each Slurm task begins at another place, so that they do not queue for the same work."""
    task, tasks = (int(os.environ.get(f"SLURM_{name}") or 0) for name in ("PROCID", "NTASKS"))
    return [(index + count * task // max(1, tasks)) % count for index in range(count)]


@dataclass(frozen=True)
class Input:
    source: Source
    paths: list[File]  # none, for a hub data set
    cache: Path
    start_token: str | None = None
    chat_template: str | None = None

    @cached_property
    def _stamps(self) -> list[tuple[int, ...]]:
        return [_stamp(path) for path in self.paths]

    @cached_property
    def parts(self) -> list[range]:
        """Runs of files that are tokenized together. Each file decides alone whether it ends one, so that an edit
        or a new file leaves the other parts as they were."""
        weights = [size + _BYTES_A_FILE for size in self.sizes]
        usual = max(_PART_BYTES, 2 ** math.ceil(math.log2(sum(weights) / _MOST_PARTS)))
        draws = (zlib.crc32(hashlib.sha256(os.fsencode(name)).digest()) / 2**32 for name in self.names)
        ends = [index + 1 for index, draw in enumerate(draws) if draw < weights[index] / usual]
        bounds = sorted({0, *(ends if sum(weights) > usual else ()), len(weights)})
        return list(itertools.starmap(range, itertools.pairwise(bounds)))

    @cached_property
    def hashes(self) -> list[bytes]:
        order = own_turn_first(len(self.parts)) if self.paths else []
        with ThreadPoolExecutor() as pool:
            found = dict(zip(order, pool.map(self._hashes_in, (self.parts[index] for index in order)), strict=True))
        return [hashed for index in sorted(found) for hashed in found[index]]

    def _hashes_in(self, part: range) -> list[bytes]:
        paths, stamps = self.paths[part.start : part.stop], self._stamps[part.start : part.stop]
        described = repr((str(paths[0]), stamps[0]) if len(part) == 1 else (list(map(str, paths)), stamps))
        note = self.cache / "hashes" / hashlib.sha256(described.encode()).hexdigest()[:24]
        past_any_tick = all(stamp[3] and time.time_ns() - stamp[3] > 5e9 for stamp in stamps)
        settled = past_any_tick and sum(stamp[1] + _BYTES_A_FILE for stamp in stamps) > _REMEMBERED_BYTES
        if settled and note.exists() and len(remembered := note.read_text().split()) == len(part):
            return [bytes.fromhex(line) for line in remembered]
        hashes = [_hash(path) for path in paths]
        if settled:
            note.parent.mkdir(parents=True, exist_ok=True)
            files.write_text(note, "\n".join(hashed.hex() for hashed in hashes))
        return hashes

    def options(self, max_tokens: int | None) -> bytes:
        """An option that is unset adds nothing, so that the keys of earlier releases stay."""
        source = self.source
        options = [source.format, source.separator, source.quoted is False, source.skip_lines, max_tokens]
        options += [] if self.paths else [source.path, source.config, source.split]
        later = [source.document_separator, source.bad_characters == "replace"]
        return b"".join(repr(some).encode() for some in (options, later, [self.start_token]) if any(some))

    @cached_property
    def files(self) -> bytes:
        return b"".join(os.fsencode(path.name) + hashed for path, hashed in zip(self.paths, self.hashes, strict=True))

    @cached_property
    def content(self) -> bytes:
        """All that decides its documents, beside the encoding and the column."""
        return self.files + self.options(self.source.max_tokens)

    def content_of(self, part: range) -> bytes:
        named = (os.fsencode(self.names[index]) + self.hashes[index] for index in part)
        return b"".join([os.fsencode(self.source.path), *named, self.options(None)])

    def require_unchanged(self, part: range | None = None) -> None:
        """A file that was only touched is unchanged."""
        for index in (part or range(len(self.paths))) if self.paths else ():
            path = self.paths[index]
            touched = isinstance(path, RemoteFile) or not path.exists() or _stamp(path) != self._stamps[index]
            if touched and not ((now := file_at(str(path))) and _hash(now) == self.hashes[index]):
                raise UserError(f"{path} changed while it was being read; try again once it is written")

    @cached_property
    def names(self) -> list[str]:
        if not self.paths:
            return [self.source.path.removeprefix(HUB)]
        places = [str(path) for path in self.paths]
        folders = [place.split("/")[:-1] for place in places]
        shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(min(folders), max(folders), strict=False))
        root = sum(len(name) + 1 for name, _ in shared)
        return [place[root:] for place in places]

    @cached_property
    def sizes(self) -> list[int]:
        return [stamp[1] for stamp in self._stamps] or [0]

    @property
    def is_in_place(self) -> bool:
        """Whether it is token files, which need no tokenizing."""
        return bool(self.paths) and text.kind_of(self.paths[0], self.source.format) == "tokens"

    @property
    def begins_with_ids(self) -> bool:
        first = next(filter(len, (next(iter(one), "") for one in itertools.islice(self.documents(0), 100))), "")
        return isinstance(first, np.ndarray)

    def documents(self, part: int, reading: Reading | None = None) -> Iterator[Iterable[Any]]:
        """Of the file of that number."""
        if self.paths:
            return documents(self.paths[part], self.source, reading)
        return ((row,) for row in tables.on_hub(self.names[0], self.source, reading))
