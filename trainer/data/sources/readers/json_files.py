"""The documents in JSON and JSON Lines, exactly as written. What is broken or ambiguous is named by its line."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

from ....config import Source
from ....errors import UserError
from ..storage import File
from . import text
from .columns import SAMPLE, USUAL_NAMES, count_characters, matching_names, unclear_column_error
from .conversations import is_messages
from .json_scanner import JsonScanner, NumberedValues
from .rows import ColumnChoice, ReadingState, RowReader, choose_columns, is_lenient, table_lines

_BYTE_ORDER_MARK = "\ufeff"


def json_lines(path: File, source: Source, reading: ReadingState | None = None) -> Iterator[Any]:
    """The document in each line of a JSON Lines file."""
    values = _decoded_lines(path, source)
    return _documents_in(values, path, source.text_column, reading or ReadingState(source))


def _decoded_lines(path: File, source: Source) -> NumberedValues:
    decoder = json.JSONDecoder(strict=False)
    for number, line in enumerate(table_lines(path, source), start=1 + (source.skip_lines or 0)):
        line = line.lstrip(_BYTE_ORDER_MARK).strip()  # files that were concatenated keep their marks
        if not line:
            continue
        try:
            yield number, decoder.decode(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            fix = "repair or delete it; if the file is not one value per line, use data.format=json or text"
            raise UserError(f"{path}, line {number} is not JSON ({cause}); {fix}") from None


def json_file(path: File, source: Source, reading: ReadingState | None = None) -> Iterator[Any]:
    """The document in each row of a JSON file: a list of rows, an object that holds such a list, or a single row."""
    reading = reading or ReadingState(source)
    column = source.text_column
    outline = _scanner(path, source).outline() or {}
    key = _key_of_rows(outline, path, source)
    if key is None:
        return _documents_in(_scanner(path, source).values(), path, column, reading)

    # data.text_column may have named the list, and not a column of the rows in it.
    if key == column and not any(isinstance(row, dict) and key in row for row in outline[key]):
        column = None
    return _documents_in(_scanner(path, source).items_under(key), path, column, reading)


def _scanner(path: File, source: Source) -> JsonScanner:
    return JsonScanner(path, text.pieces(path, source.encoding, is_lenient(source)))


def _key_of_rows(outline: dict[str, Any], path: File, source: Source) -> str | None:
    """The key of the rows in a file such as {"data": [...]}, or None if the object is itself the one row."""
    if isinstance(outline.get(source.text_column or ""), list):
        return source.text_column
    list_keys = [key for key, value in outline.items() if isinstance(value, list) and value]
    string_keys = [key for key, value in outline.items() if isinstance(value, str)]

    # With a text of its own it is a row, though a list that holds more text than that puts this in doubt.
    wanted = [source.text_column] if source.text_column else USUAL_NAMES
    text_keys = [key for name in wanted for key in matching_names(string_keys, name)]
    if text_keys:
        longer_lists = [key for key in list_keys if count_characters(outline[key]) > len(outline[text_keys[0]])]
        if longer_lists and not (source.text_column or source.as_is):
            raise unclear_column_error([text_keys[0], *longer_lists], str(path))
        return None

    if len(list_keys) != 1:
        return None
    (key,) = list_keys
    holds_objects = isinstance(outline[key][0], dict)
    return key if holds_objects or not string_keys else None


def _with_messages_in_rows(values: NumberedValues) -> NumberedValues:
    """A bare list of messages becomes a row with the one column "messages"."""
    for number, value in values:
        if isinstance(value, list) and is_messages(value):
            value = {"messages": value}
        yield number, value


def _documents_in(values: NumberedValues, path: File, wanted: str | None, reading: ReadingState) -> Iterator[Any]:
    """The document in each value. An object is a row, and any other value is taken for the text itself."""
    place = str(path)
    values = _with_messages_in_rows(values)
    head = list(itertools.islice(values, SAMPLE))
    sample = [value for _, value in head if isinstance(value, dict)]
    choice = choose_columns(sample, wanted, reading.end, place) if sample else ColumnChoice("text")

    usual_columns = {choice.column}
    for row in sample:
        if row.get(choice.column):
            usual_columns.update(name for name, cell in row.items() if cell not in (None, ""))

    reader = RowReader(choice, reading, place, unit="line")
    for number, value in itertools.chain(head, values):
        row = value if isinstance(value, dict) else {choice.column: value}
        reader.require_no_text_elsewhere(row, number, usual_columns)
        yield reader.document(row, number)
