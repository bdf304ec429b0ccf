"""A file to its documents. A document arrives in pieces, so that a huge text file is never held whole."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from ...config import Source
from . import records, tables, text


def documents(path: Path, source: Source) -> Iterator[Iterable[str]]:
    """A table has one document a row; any other file is one document."""
    kind = text.kind_of(path, source.format)
    if kind == "text" or not path.stat().st_size:
        return iter([text.pieces(path, source.encoding)])
    if kind == "jsonl":
        rows = records.json_lines(path, source)
    elif kind == "json":
        rows = records.json_file(path, source)
    elif kind in ("csv", "tsv"):
        rows = records.delimited(path, source, "," if kind == "csv" else "\t")
    else:
        rows = tables.columnar(path, kind, source.text_column)
    return ((row,) for row in rows)


def read_table(path: Path, column: str | None) -> Iterator[str]:
    """The text of each row; a null one is empty."""
    return map("".join, documents(path, Source(str(path), text_column=column, encoding="utf-8")))
