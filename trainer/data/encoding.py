"""One source into shards. Reading, tokenizing and writing overlap, and a killed pass goes on where it was."""

import itertools
import os
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from .. import files
from ..errors import UserError
from ..tokenizer import Tokenizer
from .cutting import Piece, cut
from .inputs import Input
from .shards import ShardWriter

VERSION = 1  # of progress.json, which counts pieces, so that cutting them otherwise needs a new one
_NOTE_SECONDS = 2
Batch = list[tuple[int, Piece]]  # each with its part of the source


@dataclass
class _Progress:
    part: int = 0
    pieces: int = 0  # of that part, that are done
    tokens: int = 0
    in_document: bool = False
    has_text: bool = False
    documents: int = 0
    empty_documents: int = 0
    unknown_tokens: int = 0
    sources: list[dict[str, Any]] = field(default_factory=list)


def _batches(source: Input, tokenizer: Tokenizer, part: int, done: int) -> Iterator[Batch]:
    most = 2**18 * max(4, len(os.sched_getaffinity(0)))  # characters: several pieces for each core
    batch: Batch = []
    size = 0
    for index in range(part, len(source.names)):
        pieces = (piece for document in source.documents(index) for piece in cut(document, tokenizer))
        for piece in itertools.islice(pieces, done if index == part else 0, None):
            batch.append((index, piece))
            if (size := size + len(piece.text) + 32) >= most:
                yield batch
                batch, size = [], 0
    yield batch


def _encoded(batches: Iterator[Batch], tokenizer: Tokenizer) -> Iterator[tuple[Batch, list[np.ndarray]]]:
    """Two batches are in hand, so that no core waits for the last piece of one."""
    ahead: deque[tuple[Batch, Future[list[np.ndarray]]]] = deque()
    with ThreadPoolExecutor(2) as pool:
        for batch in batches:
            ahead.append((batch, pool.submit(tokenizer.encode_each, [piece.text for _, piece in batch])))
            if len(ahead) > 2:
                yield ahead[0][0], ahead.popleft()[1].result()
        yield from ((batch, ids.result()) for batch, ids in ahead)


class _Pass:
    def __init__(self, source: Input, tokenizer: Tokenizer, folder: Path) -> None:
        self._source, self._tokenizer, self._note = source, tokenizer, folder / "progress.json"
        self._end, self._budget = np.array([tokenizer.end], dtype=np.uint32), source.source.max_tokens
        try:
            self.done = _Progress(**files.read_json(self._note, VERSION))
            self.writer = ShardWriter(folder, tokenizer.vocab_size, keep=self.done.tokens)
        except (OSError, ValueError):
            self.done, self.writer = _Progress(), ShardWriter(folder, tokenizer.vocab_size)

    def take(self, part: int, piece: Piece, ids: np.ndarray) -> None:
        done, ids = self.done, ids[piece.context :]
        if not done.sources or part != done.part:
            done.part, done.pieces = part, 0
            done.sources.append({"name": self._source.names[part], "start": self.writer.tokens})
        if self._budget and self.writer.tokens + len(ids) >= self._budget - 1:
            ids, piece = ids[: self._budget - 1 - self.writer.tokens], piece._replace(ends=True)
        self.writer.add(ids)
        done.pieces += 1
        done.has_text = done.has_text or bool(piece.text.strip())
        done.in_document = done.in_document or len(ids) > 0
        if self._tokenizer.unknown is not None:
            done.unknown_tokens += int((ids == self._tokenizer.unknown).sum())
        if piece.ends and done.in_document:
            self.writer.add(self._end)
            done.documents, done.in_document = done.documents + 1, False
        elif piece.ends:
            done.empty_documents += 1

    @property
    def full(self) -> bool:
        return bool(self._budget and self.writer.tokens >= self._budget - 1)

    def run(self) -> None:
        source, done, noted = self._source, self.done, time.monotonic()
        starts, read = [0, *itertools.accumulate(source.sizes)], 0
        style: dict[str, Any] = {"unit": " tokens" if self._budget else "B", "unit_scale": True, "delay": 1}
        label = f"{'Going on with' if done.tokens else 'Tokenizing'} {source.source.name}"
        with tqdm(
            desc=label, total=self._budget or starts[-1], mininterval=0.2 if os.isatty(2) else 10, **style
        ) as bar:
            for batch, encoded in _encoded(_batches(source, self._tokenizer, done.part, done.pieces), self._tokenizer):
                for (part, piece), ids in zip(batch, encoded, strict=True):
                    read = len(piece.text) + (read if part == done.part else 0)
                    self.take(part, piece, ids)
                    if self.full:
                        return
                # A file's characters stand in for its bytes, until it is done.
                at = self.writer.tokens if self._budget else min(starts[done.part] + read, starts[done.part + 1])
                bar.update(at - bar.n)
                if time.monotonic() - noted > _NOTE_SECONDS:
                    done.tokens, noted = self.writer.sync(), time.monotonic()
                    files.write_json(self._note, VERSION, asdict(done))
            bar.update((bar.total or 0) - bar.n)

    def finish(self) -> None:
        self._note.unlink(missing_ok=True)
        self._source.require_unchanged()
        if not self.done.has_text:
            raise UserError(f"{self._source.source.path} is empty: it holds no text")
        counts = ("documents", "empty_documents", "unknown_tokens", "sources")
        self.writer.finish(tokenizer=self._tokenizer.name, **{key: getattr(self.done, key) for key in counts})


def encode(source: Input, tokenizer: Tokenizer, folder: Path) -> None:
    """The caller holds the folder's lock."""
    work = _Pass(source, tokenizer, folder)
    work.run()
    work.finish()
