"""The text in JSON, JSON Lines, CSV and TSV, exactly as written. What is broken or ambiguous is named by its line.

The JSON and CSV loaders of `datasets` will not do: they turn 007 into 7, NA into null and a date into a timestamp.
"""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...config import Source
from ...errors import UserError
from . import text
from .columns import SAMPLE, USUAL_NAMES, cell_text, named, text_column, unclear

Numbered = Iterator[tuple[int, Any]]  # each with its line
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_NUMBER = re.compile(r"[\d\s.,:/+%eTZ-]*\d[\d\s.,:/+%eTZ-]*|true|false|", re.I)


def _lines(path: Path, source: Source) -> Iterator[str]:
    return itertools.islice(text.lines(path, source.encoding), source.skip_lines or 0, None)


def json_lines(path: Path, source: Source) -> Iterator[str]:
    def values() -> Numbered:
        for number, line in enumerate(_lines(path, source), 1 + (source.skip_lines or 0)):
            if line := line.lstrip("\ufeff").strip():  # files that were joined keep their marks
                try:
                    yield number, json.loads(line, strict=False)
                except (ValueError, RecursionError) as error:
                    fix = "repair or delete it; if the file is not one value per line, use data.format=json or text"
                    raise UserError(f"{path}, line {number} is not JSON ({_cause(error)}); {fix}") from None

    return _json_texts(values(), path, source)


def _wanted(source: Source) -> tuple[str, ...]:
    return (source.text_column,) if source.text_column else USUAL_NAMES


def _cause(error: Exception) -> str:
    return getattr(error, "msg", str(error))


def _json_values(path: Path, source: Source) -> Numbered:
    """The items of one array, or values one after another, each with its line. The file's text is held whole."""
    content, decoder = "".join(text.pieces(path, source.encoding)), json.JSONDecoder(strict=False)
    array = re.match(r"\s*\[", content)
    in_array, at, line, counted = bool(array), array.end() if array else 0, 1, 0
    while (at := _BETWEEN_VALUES.match(content, at).end()) < len(content) or in_array:  # type: ignore[union-attr]
        line, counted = line + content.count("\n", counted, at), at
        if in_array and content.startswith("]", at):
            in_array, at = False, at + 1
            continue
        try:
            value, at = decoder.raw_decode(content, at)
        except (ValueError, RecursionError) as error:
            where = getattr(error, "lineno", line)
            raise UserError(f"{path}, line {where} is not JSON ({_cause(error)}); repair it") from None
        yield line, value


def json_file(path: Path, source: Source) -> Iterator[str]:
    values = _json_values(path, source)
    first = list(itertools.islice(values, 2))
    if len(first) == 1 and isinstance(whole := first[0][1], dict):
        lists = [value for value in whole.values() if isinstance(value, list) and value]
        texts = [name for name, value in whole.items() if isinstance(value, str)]
        own_text = any(named(texts, name) for name in _wanted(source))
        if isinstance(chosen := whole.get(source.text_column), list):  # {"name": ..., "texts": [...]}
            first = [(1, row) for row in chosen]
        elif len(lists) == 1 and not own_text and (isinstance(lists[0][0], dict) or not texts):  # {"data": [...]}
            first = [(1, row) for row in lists[0]]
    return _json_texts(itertools.chain(first, values), path, source)


def _json_texts(values: Numbered, path: Path, source: Source) -> Iterator[str]:
    first, place = list(itertools.islice(values, SAMPLE)), str(path)
    records = [value for _, value in first if isinstance(value, dict)]
    column = text_column(records, source.text_column, place) if records else "text"
    for number, value in itertools.chain(first, values):
        lacks = isinstance(value, dict) and column not in value
        if lacks and (others := [name for name in value if name.lower() in (column.lower(), *USUAL_NAMES)]):
            raise UserError(f"{path}, line {number} has {others[0]!r} where others have {column!r}; rename one")
        yield cell_text(value.get(column) if isinstance(value, dict) else value, column, place, "line", number)


def _rows(path: Path, source: Source, separator: str) -> Numbered:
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


def _text_index(first: list[tuple[int, list[str]]], path: Path, source: Source, separator: str) -> int:
    """From the first rows, of which the very first should be the header."""
    (_, header), *body = first
    wanted = _wanted(source)
    if header[0].lower().startswith("sep=") and len(header[0]) <= 5:
        raise UserError(f"{path} begins with a sep= line; use data.skip_lines=1, and data.separator= if not a comma")
    if not any(named(header, name) for name in wanted):
        for number, cells in body[:20]:
            parts = re.split(r"[,;\t|]", cells[0]) if len(cells) == 1 else cells
            if any(named(parts, name) for name in wanted) or sum(map(bool, header)) == 1 < sum(map(bool, cells)) - 1:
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
    if header.count(column) > 1:
        raise UserError(f"{path} has two columns named {column!r}; rename one")
    return header.index(column)


def delimited(path: Path, source: Source, usual_separator: str) -> Iterator[str]:
    words = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "bar": "|"}
    separator = words.get(source.separator or "", source.separator or usual_separator)
    if len(separator) != 1 or separator in '"\n\r':
        raise UserError(f"data.separator={separator} should be one character, or tab, comma, semicolon or bar")
    rows = _rows(path, source, separator)
    rows = itertools.dropwhile(lambda row: not any(row[1]), rows)
    if not (first := list(itertools.islice(rows, SAMPLE))):
        return
    header, index = first[0][1], _text_index(first, path, source, separator)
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
        yield cells[index]
