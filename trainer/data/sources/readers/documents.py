"""A file to its documents. A document arrives in pieces, so that a huge text file is never held whole."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ....config import Source
from ....errors import UserError
from ..storage import File, size_of
from . import records, tables, text
from .rows import Reading


def _of_text(path: File, reading: Reading) -> Iterator[Iterable[str]]:
    source = reading.source
    pieces = text.pieces(path, source.encoding, reading.lenient)
    first = next(pieces, "")
    if first.startswith("version https://git-lfs") and len(first) < 200 and not source.as_is:
        raise UserError(f"{path} is a Git LFS pointer, and not the data; run `git lfs pull`")
    if not (source.format or source.as_is) and text.looks_like_json_lines(first, path):
        raise UserError(f"{path} seems to be JSON Lines; use data.format=jsonl, or data.format=text if it is not")
    pieces = itertools.chain([first] if first else [], pieces)
    return text.split_at(source.document_separator, pieces) if source.document_separator else iter([pieces])


def documents(path: File, source: Source, reading: Reading | None = None) -> Iterator[Iterable[Any]]:
    """A table has one document a row, of text or an array of token ids; any other file is one document."""
    kind, reading = text.kind_of(path, source.format), reading or Reading(source)
    if kind in ("text", "tokens") or not size_of(path):
        return _of_text(path, reading)
    if kind == "jsonl":
        rows = records.json_lines(path, source, reading)
    elif kind == "json":
        rows = records.json_file(path, source, reading)
    elif kind in ("csv", "tsv"):
        rows = records.delimited(path, source, "," if kind == "csv" else "\t", reading)
    else:
        rows = tables.columnar(path, kind, source.text_column, reading)
    return ((row,) for row in rows)


def read_table(path: Path, column: str | None) -> Iterator[str]:
    """The text of each row; a null one is empty."""
    return map("".join, documents(path, Source(str(path), text_column=column, encoding="utf-8")))
