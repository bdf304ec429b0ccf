"""Files into shards. Reading, tokenizing and writing overlap, and a killed pass goes on where it was."""

import itertools
import os
import re
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from .... import files
from ....errors import UserError
from ....tokenizer import END, Tokenizer, start_ids
from ...sources.inputs import Input
from ...sources.readers.conversations import Conversation
from ...sources.readers.rows import Reading
from ..cache.shards import ShardWriter
from ..chats.marking import ChatTokenizer, HoldsChatsError
from .cutting import Piece, cut

VERSION = 1  # of progress.json, which counts pieces, so that cutting them otherwise needs a new one
_NOTE_SECONDS = 2
PROGRESS, STREAM = "progress.json", "stream.json"
COUNTS = ("documents", "empty_documents", "unknown_tokens", "lost_characters", "replaced_characters", "separators")
_BAD_CHARACTER = re.compile("[\0\ud800-\udfff]")


class Aside(NamedTuple):
    """What travels in order with the text, and needs no tokenizing."""

    ids: np.ndarray | None = None  # a whole document, with its end token
    replaced: int = 0
    mark: dict[str, Any] | None = None
    text: str = ""


AnyTokenizer = Tokenizer | ChatTokenizer
Batch = list[tuple[int, Piece | Aside]]  # each with the number of its file


@dataclass
class _Progress:
    part: int = 0  # the file in hand
    pieces: int = 0  # that are done, of that file or since the mark
    mark: dict[str, Any] | None = None  # the place in a hub stream
    tokens: int = 0
    in_document: bool = False
    has_text: bool = False
    documents: int = 0
    empty_documents: int = 0
    unknown_tokens: int = 0
    lost_characters: int = 0
    replaced_characters: int = 0
    separators: int = 0  # spellings of an end token, in text files
    columns: list[str] = field(default_factory=list)
    splits: list[str] = field(default_factory=list)
    sources: list[dict[str, Any]] = field(default_factory=list)


def _mended(texts: Iterable[str], counts: list[int]) -> Iterator[str]:
    for text in texts:
        text, count = _BAD_CHARACTER.subn("\ufffd", text)
        counts.append(count)
        yield text


def pieces_of(source: Input, file: int, tokenizer: AnyTokenizer, reading: Reading) -> Iterator[Piece | Aside]:
    mark = None
    for document in source.documents(file, reading):
        if reading.mark is not mark:
            yield Aside(mark=(mark := reading.mark))
        cell = document[0] if isinstance(document, tuple) else None
        if isinstance(tokenizer, ChatTokenizer):
            if isinstance(cell, Conversation):
                yield Aside(ids=tokenizer.marked(cell, reading.lenient))
            elif source.sizes[file] or cell is not None:
                raise UserError(
                    f"{source.source.path} holds conversations, but {source.names[file]} holds plain text; "
                    "list them as two sources, as in 'data.train=[A,B]'"
                )
        elif isinstance(cell, Conversation):
            raise HoldsChatsError
        elif isinstance(cell, np.ndarray):
            yield Aside(ids=cell)
        elif reading.lenient:
            counts: list[int] = []
            yield from cut(_mended(document, counts), tokenizer)
            yield from [Aside(replaced=sum(counts))] if any(counts) else []
        else:
            yield from cut(document, tokenizer)


def _in_batches(pieces: Iterator[tuple[int, Piece | Aside]]) -> Iterator[Batch]:
    """What was read before an error is given first, so that it need not be read again."""
    most = 2**18 * min(16, max(4, len(os.sched_getaffinity(0))))  # characters: several pieces for each core
    batch: Batch = []
    size = 0
    try:
        for file, piece in pieces:
            batch.append((file, piece))
            size += 32 + (len(piece.ids) if isinstance(piece, Aside) and piece.ids is not None else len(piece.text))
            if size >= most:
                yield batch
                batch, size = [], 0
    except UserError:
        yield batch
        raise
    yield batch


def _encoded(batches: Iterator[Batch], tokenizer: AnyTokenizer) -> Iterator[tuple[Batch, list[np.ndarray]]]:
    """Two batches are in hand, so that no core waits for the last piece of one."""
    ahead: deque[tuple[Batch, Future[list[np.ndarray]]]] = deque()
    failure = None
    with ThreadPoolExecutor(2) as pool:
        while True:
            try:
                batch = next(batches, None)
            except UserError as error:
                batch, failure = None, error
            if batch is None:
                break
            ahead.append((batch, pool.submit(tokenizer.encode_each, [piece.text for _, piece in batch])))
            if len(ahead) > 2:
                yield ahead[0][0], ahead.popleft()[1].result()
        yield from ((batch, ids.result()) for batch, ids in ahead)
    if failure:
        raise failure


def progress_bar(source: Input) -> tqdm:
    budget, interval = source.source.max_tokens, 0.2 if os.isatty(2) else 10
    style: dict[str, Any] = {"unit": " tokens" if budget else "B", "unit_scale": True, "mininterval": interval}
    return tqdm(desc=f"Tokenizing {source.source.name}", total=budget or sum(source.sizes), delay=1, **style)


class EncodingPass:
    """Over the files of one part of a source, or over all of them."""

    def __init__(self, source: Input, tokenizer: AnyTokenizer, folder: Path, part: range | None = None) -> None:
        self._source, self._tokenizer, self._folder = source, tokenizer, folder
        self._files = part or range(len(source.names))
        self._end, self._budget = np.array([tokenizer.end], dtype=np.uint32), source.source.max_tokens
        start = [] if isinstance(tokenizer, ChatTokenizer) else start_ids(tokenizer, source.start_token)
        self._start = np.array(start, dtype=np.uint32)
        try:
            self.done = _Progress(**files.read_json(folder / PROGRESS, VERSION))
            self.writer = ShardWriter(folder, tokenizer.vocab_size, keep=self.done.tokens)
        except (OSError, ValueError):
            self.done, self.writer = _Progress(), ShardWriter(folder, tokenizer.vocab_size)
        done = self.done
        self._reading = Reading(source.source, tokenizer.end, tokenizer.vocab_size, set(done.columns), done.mark)
        self._reading.splits.update(done.splits)
        self._before_the_cut: dict[str, Any] | None = None

    def _unread(self) -> Iterator[tuple[int, Piece | Aside]]:
        first, skip = self.done.part, self.done.pieces
        for number in range(first, len(self._files)):
            pieces = pieces_of(self._source, self._files[number], self._tokenizer, self._reading)
            yield from ((number, piece) for piece in itertools.islice(pieces, skip if number == first else 0, None))

    def _state(self) -> dict[str, Any]:
        self.done.tokens, self.done.columns = self.writer.tokens, sorted(self._reading.columns)
        self.done.splits = sorted(self._reading.splits)
        return vars(self.done) | {"sources": list(self.done.sources)}

    def take(self, part: int, piece: Piece | Aside, ids: np.ndarray) -> None:
        done = self.done
        if not done.sources or part != done.part:
            done.part, done.pieces = part, 0
            done.sources.append({"name": self._source.names[self._files[part]], "start": self.writer.tokens})
        if isinstance(piece, Piece):
            ids = ids[piece.context :]
            begins = len(self._start) and len(ids) and not done.in_document
            self._add(np.concatenate([self._start, ids]) if begins else ids, piece.ends)
            self._count(piece.text, ids)
        elif piece.ids is not None:
            self._add(piece.ids, False)
            done.documents, done.in_document, done.has_text = done.documents + (not self.full), False, True
        elif piece.mark:
            done.mark, done.pieces = piece.mark, 0
        else:
            done.replaced_characters += piece.replaced
        done.pieces += 1

    def _add(self, ids: np.ndarray, ends: bool) -> None:
        done = self.done
        if self._budget and self.writer.tokens + len(ids) + ends >= self._budget - 1:
            self._before_the_cut = self._state()
            ids = ids[: self._budget - 1 - self.writer.tokens]
        self.writer.add(ids)
        done.in_document = done.in_document or len(ids) > 0
        if self.full and len(ids) and ids[-1] == self._tokenizer.end:
            done.documents, done.in_document = done.documents + 1, False
        elif (ends or self.full) and done.in_document:
            self._end_document()
        elif ends:
            done.empty_documents += 1

    def _end_document(self) -> None:
        self.writer.add(self._end)
        self.done.documents, self.done.in_document = self.done.documents + 1, False

    def _count(self, text: str, ids: np.ndarray) -> None:
        done, tokenizer = self.done, self._tokenizer
        done.has_text = done.has_text or bool(text.strip())
        if tokenizer.unknown is not None:
            done.unknown_tokens += int((ids == tokenizer.unknown).sum())
        done.lost_characters += 0 if isinstance(tokenizer, ChatTokenizer) else tokenizer.lost_in(text)
        if not self._reading.columns:
            done.separators += text.count(END)

    @property
    def full(self) -> bool:
        return bool(self._budget and self.writer.tokens >= self._budget - 1)

    def _note(self) -> None:
        self.writer.sync()
        files.write_json(self._folder / PROGRESS, VERSION, self._state())

    def run(self, bar: tqdm) -> None:
        done, noted, read = self.done, time.monotonic(), 0
        if self.full:  # all came from a longer stream
            return self._end_document() if done.in_document else None
        starts = list(itertools.accumulate((self._source.sizes[file] for file in self._files), initial=bar.n))
        try:
            for batch, encoded in _encoded(_in_batches(self._unread()), self._tokenizer):
                for (part, piece), ids in zip(batch, encoded, strict=True):
                    read = len(piece.text) + (read if part == done.part else 0)
                    self.take(part, piece, ids)
                    if self.full:
                        return None
                # A file's characters stand in for its bytes, until it is done.
                at = self.writer.tokens if self._budget else min(starts[done.part] + read, starts[done.part + 1])
                bar.update(at - bar.n)
                if time.monotonic() - noted > _NOTE_SECONDS:
                    self._note()
                    noted = time.monotonic()
        except UserError:  # as from a stream that broke off
            self._note()
            self._require_unchanged()
            raise
        self._before_the_cut = self._state() if self._budget else None
        bar.update(0 if self._budget else starts[-1] - bar.n)
        return None

    def _require_unchanged(self) -> None:
        try:
            self._source.require_unchanged(self._files)
        except UserError:
            (self._folder / PROGRESS).unlink(missing_ok=True)
            raise

    def finish(self) -> None:
        self._require_unchanged()
        state = self._state()
        if len(self._files) == len(self._source.names):
            require_tokens(self._source, state)
        if self._before_the_cut:  # from which a larger budget can go on
            files.write_json(self._folder / STREAM, VERSION, self._before_the_cut)
        about = {key: state[key] for key in (*COUNTS, "has_text", "columns", "splits", "sources")}
        self.writer.finish(tokenizer=self._tokenizer.name, **about)
        (self._folder / PROGRESS).unlink(missing_ok=True)


def require_tokens(source: Input, found: dict[str, Any]) -> None:
    if not found["has_text"]:
        raise UserError(f"{source.source.path} is empty: it holds no text")
    if not found["tokens"]:
        raise UserError(f"the tokenizer drops all the text of {source.source.path}; use another data.tokenizer")


def encode(source: Input, tokenizer: AnyTokenizer, folder: Path) -> None:
    """The caller holds the folder's lock."""
    work = EncodingPass(source, tokenizer, folder)
    with progress_bar(source) as bar:
        work.run(bar)
    work.finish()
