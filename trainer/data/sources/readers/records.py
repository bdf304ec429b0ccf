"""The text in JSON, JSON Lines, CSV and TSV, exactly as written. What is broken or ambiguous is named by its line.

The JSON and CSV loaders of `datasets` will not do: they turn 007 into 7, NA into null and a date into a timestamp.
"""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from ....config import Source
from ....errors import UserError
from ..storage import File
from . import text
from .columns import SAMPLE, USUAL_NAMES, count_characters, named, text_column, unclear
from .conversations import chat_columns, conversation, is_messages
from .json_rows import Scanner
from .rows import SPLIT, Choice, Reading, Rows

Numbered = Iterator[tuple[int, Any]]  # each with its line
_NUMBER = re.compile(r"[\d\s.,:/+%eTZ-]*\d[\d\s.,:/+%eTZ-]*|true|false|", re.I)


def _lines(path: File, source: Source) -> Iterator[str]:
    return itertools.islice(text.lines(path, source.encoding, Reading(source).lenient), source.skip_lines or 0, None)


def json_lines(path: File, source: Source, reading: Reading | None = None) -> Iterator[Any]:
    """Each row's text, or its array of token ids."""

    def values() -> Numbered:
        decoder = json.JSONDecoder(strict=False)
        for number, line in enumerate(_lines(path, source), 1 + (source.skip_lines or 0)):
            if line := line.lstrip("\ufeff").strip():  # files that were joined keep their marks
                try:
                    yield number, decoder.decode(line)
                except (ValueError, RecursionError) as error:
                    fix = "repair or delete it; if the file is not one value per line, use data.format=json or text"
                    cause = getattr(error, "msg", error)
                    raise UserError(f"{path}, line {number} is not JSON ({cause}); {fix}") from None

    return _json_cells(values(), path, source.text_column, reading or Reading(source))


def _wanted(source: Source) -> tuple[str, ...]:
    return (source.text_column,) if source.text_column else USUAL_NAMES


def _list_of_rows(whole: dict[str, Any], path: File, source: Source) -> str | None:
    """For a file that is one object, as {"data": [...]}: the key of its rows. None if the object is the one row."""
    if isinstance(whole.get(source.text_column or ""), list):
        return source.text_column
    lists = [key for key, value in whole.items() if isinstance(value, list) and value]
    texts = [key for key, value in whole.items() if isinstance(value, str)]
    if own := [key for name in _wanted(source) for key in named(texts, name)]:
        longer = [key for key in lists if count_characters(whole[key]) > len(whole[own[0]])]
        if longer and not (source.text_column or source.as_is):
            raise unclear([own[0], *longer], str(path))
        return None
    return lists[0] if len(lists) == 1 and (isinstance(whole[lists[0]][0], dict) or not texts) else None


def json_file(path: File, source: Source, reading: Reading | None = None) -> Iterator[Any]:
    reading = reading or Reading(source)

    def scanner() -> Scanner:
        return Scanner(path, text.pieces(path, source.encoding, Reading(source).lenient))

    if (whole := scanner().outline()) and (key := _list_of_rows(whole, path, source)) is not None:
        in_rows = any(isinstance(row, dict) and key in row for row in whole[key])
        wanted = None if key == source.text_column and not in_rows else source.text_column
        return _json_cells(scanner().items_under(key), path, wanted, reading)
    return _json_cells(scanner().values(), path, source.text_column, reading)


def _json_cells(values: Numbered, path: File, wanted: str | None, reading: Reading) -> Iterator[Any]:
    values = ((line, {"messages": one} if isinstance(one, list) and is_messages(one) else one) for line, one in values)
    first, place = list(itertools.islice(values, SAMPLE)), str(path)
    records = [value for _, value in first if isinstance(value, dict)]
    choice = Choice.of(records, wanted, reading.end, place) if records else Choice("text")
    rows, column = Rows(choice, reading, place, "line"), choice.column
    usual = {column} | {name for row in records if row.get(column) for name in row if row[name] not in (None, "")}
    for number, value in itertools.chain(first, values):
        row = value if isinstance(value, dict) else {column: value}
        rows.require_same_shape(row, number, usual)
        yield rows.cell(row, number)


def _rows(path: File, source: Source, separator: str) -> Numbered:
    lines, skipped = _lines(path, source), source.skip_lines or 0
    head = list(itertools.islice(lines, 1))
    csv.field_size_limit(text.LONGEST_DOCUMENT)
    reader = csv.reader(
        itertools.chain(head, lines),
        delimiter=separator,
        strict=True,
        quoting=csv.QUOTE_NONE if source.quoted is False else csv.QUOTE_MINIMAL,
        skipinitialspace=bool(head)
        and separator in head[0]
        and head[0].count(separator) == head[0].count(f"{separator} "),
    )
    begins = 1 + skipped
    try:
        for cells in reader:
            if cells:
                yield begins, cells
            begins = reader.line_num + 1 + skipped
    except csv.Error as error:
        if "field limit" in str(error):
            raise text.too_long(f"{path}, line {begins}") from None
        fix = (
            _other_separator("".join(head), separator) or "repair it, or use data.quoted=false if quotes are only text"
        )
        raise UserError(f"{path}, line {begins}: a quote is not closed where its cell ends ({error}); {fix}") from None


def _other_separator(header: str, separator: str) -> str | None:
    others = [other for other in ",;\t|" if other != separator and other in header]
    if others and separator not in header:
        spelled = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "bar"}[others[0]]
        return f"its cells seem to be separated by {others[0]!r}; use data.separator={spelled}"
    return None


def _is_title(line: list[str], below: list[str]) -> bool:
    """One cell above several is no header, unless the other column is an index with no name, as pandas writes."""
    if sum(map(bool, line)) != 1:
        return False
    words = [cell for cell in below[: len(line)] if not _NUMBER.fullmatch(cell)]
    return sum(map(bool, below)) > 2 or (bool(line[0]) and len(words) > 1)


def _text_index(first: list[tuple[int, list[str]]], path: File, source: Source, separator: str) -> int:
    """From the first rows, of which the very first should be the header."""
    (_, header), *body = first
    wanted = _wanted(source)
    if header[0].lower().startswith("sep=") and len(header[0]) <= 5:
        raise UserError(f"{path} begins with a sep= line; use data.skip_lines=1, and data.separator= if not a comma")
    if not any(named(header, name) for name in wanted):
        for number, cells in body[:20]:
            parts = re.split(r"[,;\t|]", cells[0]) if len(cells) == 1 else cells
            if any(named(parts, name) for name in wanted) or _is_title(header, cells):
                raise UserError(f"{path}: the header seems to be on line {number}; use data.skip_lines={number - 1}")
        if fix := _other_separator(separator.join(header), separator):
            raise UserError(f"{path}: {fix}")
        # Were it a row of data, taking it for a header would lose a document.
        if not source.text_column and (len(header) == 1 or any(name and _NUMBER.fullmatch(name) for name in header)):
            raise unclear(header, str(path), "; if that line is not a header, add one")
    typed = [
        {name: 0 if cell and _NUMBER.fullmatch(cell) else cell for name, cell in zip(header, cells, strict=False)}
        for _, cells in body
    ]
    columns = {name: 0 if {row.get(name) for row in typed} <= {0, ""} else "" for name in header}
    column = text_column([columns], source.text_column, str(path))
    if column == "input_ids":
        raise UserError(f"{path}: token ids are not read from CSV, where they are text; save them as Parquet")
    if header.count(column) > 1:
        raise UserError(f"{path} has two columns named {column!r}; rename one")
    return header.index(column)


def delimited(path: File, source: Source, usual_separator: str, reading: Reading | None = None) -> Iterator[Any]:
    words = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "bar": "|"}
    separator = words.get(source.separator or "", source.separator or usual_separator)
    if len(separator) != 1 or separator in '"\n\r':
        raise UserError(f"data.separator={separator} should be one character, or tab, comma, semicolon or bar")
    rows = _rows(path, source, separator)
    rows = itertools.dropwhile(lambda row: not any(row[1]), rows)
    if not (first := list(itertools.islice(rows, SAMPLE))):
        return
    header, chat = first[0][1], []
    if source.text_column or not any(named(header, name) for name in USUAL_NAMES):
        sample = [dict(zip(header, cells, strict=False)) for _, cells in first[1:]]
        chat = chat_columns(sample, source.text_column, str(path))
    index = header.index(chat[0]) if chat else _text_index(first, path, source, separator)
    reading = reading or Reading(source)
    reading.columns.add(header[index])
    width = max(at for at, name in enumerate(header) if name) + 1
    for number, cells in itertools.chain(first[1:], rows):
        if not "".join(cells).strip() and len(cells) != len(header):
            continue
        if len(cells) < width or any(cells[len(header) :]):
            raise UserError(
                f"{path}, line {number} has {len(cells)} cells, and the header {len(header)}; put quotes around a "
                f"cell that holds {separator!r}, or see data.separator and data.skip_lines"
            )
        if cells == header and width > 1:
            raise UserError(f"{path}, line {number} repeats the header; delete it")
        row = dict(zip(header, cells, strict=False))
        reading.note_split(row.get(SPLIT))
        yield conversation(row, chat, f"{path}, line {number}") if chat else cells[index]
