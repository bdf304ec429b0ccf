"""Which column of a table holds the text, and what a cell of it may be."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ....errors import UserError
from .text import LONGEST_DOCUMENT, too_long

SAMPLE = 100  # rows that the choice is made from
USUAL_NAMES = ("text", "content", "body", "document")
BOOKKEEPING = re.compile(
    r"(.*[_ ])?(id|uuid|idx|index|url|source|path|file|filename|date|timestamp|lang|language|label|split|meta)|", re.I
)


def named(names: Sequence[str], wanted: str) -> list[str]:
    return [wanted] if wanted in names else [name for name in names if name.strip().lower() == wanted.lower()]


def count_characters(value: Any) -> int:
    total, waiting = 0, [value]
    while waiting:
        if isinstance(one := waiting.pop(), str | bytes) or (isinstance(one, list) and one and isinstance(one[0], int)):
            total += len(one)
        elif isinstance(one, list | dict):
            waiting += one.values() if isinstance(one, dict) else one
    return total


def text_column(rows: Sequence[Mapping[str, Any]], wanted: str | None, place: str) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    matches = named(names, wanted or "text")
    if not matches and wanted is None:
        possible = [name for name in names if not BOOKKEEPING.fullmatch(name.strip())]
        texts = [name for name in names if all(isinstance(row.get(name), str | None) for row in rows)]
        matches = [name for name in texts if name in possible] or named(texts, "source")  # alone, it is code
        if len(matches) == 1 and matches[0].strip().lower() not in USUAL_NAMES:
            # A title or a version may stand beside a nested column that holds the real text.
            sizes = {name: sum(count_characters(row.get(name)) for row in rows) for name in (*matches, *possible)}
            matches = [name for name in sizes if name == matches[0] or sizes[name] > sizes[matches[0]]]
    if len(matches) != 1:
        if not {"instruction", "prompt", "question"}.isdisjoint(name.lower() for name in names):
            raise unclear(names, place, "; or, to fine-tune, name its columns prompt and completion")
        raise unclear(names, place, "; or use data.format=text to read it as it is" if place.endswith(".json") else "")
    return matches[0]


def unclear(names: Sequence[str], place: str, more: str = "") -> UserError:
    shown = [name[:60] for name in names[:50]]
    return UserError(f"{place}: name the column of text with data.text_column=, one of {shown}{more}")


def cell_text(cell: Any, column: str, place: str, unit: str, number: int, lenient: bool = False) -> str:
    """A null is an empty document."""
    if cell is None:
        return ""
    if not isinstance(cell, str):
        fix = "cast it to strings" if isinstance(cell, bytes) else "repair that"
        if isinstance(cell, dict | list) and place.endswith(".json"):
            fix = 'save one object a row, as pandas does with orient="records"'
        raise UserError(
            f"{place}, {unit} {number}: column {column!r} does not hold text, but {type(cell).__name__}; "
            f"{fix}, or name another data.text_column"
        )
    if len(cell) > LONGEST_DOCUMENT:
        raise too_long(f"{place}, {unit} {number}")
    try:
        lenient or cell.isascii() or cell.encode()
    except UnicodeError:
        fix = "repair it, or use data.bad_characters=replace"
        raise UserError(f"{place}, {unit} {number}: half of a surrogate pair is no character; {fix}") from None
    return cell
