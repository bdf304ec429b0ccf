"""Which column of a table holds the text, and what a cell of it may be."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import UserError
from .text import LONGEST_DOCUMENT, too_long

SAMPLE = 100  # rows that the choice is made from
USUAL_NAMES = ("text", "content", "body", "document")
_BOOKKEEPING = re.compile(
    r"(.*[_ ])?(id|uuid|idx|index|url|source|path|file|filename|date|timestamp|lang|language|label|split|meta)|", re.I
)


def named(names: Sequence[str], wanted: str) -> list[str]:
    return [wanted] if wanted in names else [name for name in names if name.strip().lower() == wanted.lower()]


def text_column(rows: Sequence[Mapping[str, Any]], wanted: str | None, place: str) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    matches = named(names, wanted or "text")
    if not matches and wanted is None:
        matches = [name for name in names if all(isinstance(row.get(name), str | None) for row in rows)]
        if len(matches) > 1:
            matches = [name for name in matches if not _BOOKKEEPING.fullmatch(name.strip())]
    if len(matches) != 1:
        raise unclear(names, place)
    return matches[0]


def unclear(names: Sequence[str], place: str, more: str = "") -> UserError:
    shown = [name[:60] for name in names[:50]]
    return UserError(f"{place}: name the column of text with data.text_column=, one of {shown}{more}")


def cell_text(cell: Any, column: str, place: str, unit: str, number: int) -> str:
    """A null is an empty document."""
    if cell is None:
        return ""
    if not isinstance(cell, str):
        raise UserError(
            f"{place}, {unit} {number}: column {column!r} does not hold text, but {type(cell).__name__}; "
            "mend that, or name another data.text_column"
        )
    if len(cell) > LONGEST_DOCUMENT:
        raise too_long(f"{place}, {unit} {number}")
    try:
        cell.isascii() or cell.encode()
    except UnicodeError:
        raise UserError(f"{place}, {unit} {number}: half of a surrogate pair is no character; mend it") from None
    return cell
