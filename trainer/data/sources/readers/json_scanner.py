"""Walks a JSON file of any size, holding only one row of it at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from ....errors import UserError
from ..storage import File
from . import text
from .columns import SAMPLE

NumberedValues = Iterator[tuple[int, Any]]  # each value after the number of its line
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_LONGEST_WORD = 32  # a number or an escape that is cut short ends, or gives an error, this near to the buffer's end


class JsonScanner:
    """Walks the file's outer lists and objects itself, and leaves each value in them to the standard decoder.

    It goes through the file once, so only one of its public methods can be used on an instance.
    """

    def __init__(self, path: File, pieces: Iterator[str]) -> None:
        self._path = path
        self._pieces = pieces
        self._decoder = json.JSONDecoder(strict=False)
        self._buffer = ""
        self._position = 0  # in the buffer
        self._lines_counted = 1
        self._counted_up_to = 0  # the position up to which lines have been counted

    def values(self) -> NumberedValues:
        """The items of a file that is one list, or the values of a file that has them one after another."""
        if self._peek() == "[":
            yield from self._list_items()
        while self._peek():
            yield self._line(), self._value()

    def outline(self) -> dict[str, Any] | None:
        """If the file is one object, that object with only the first items of each list. Or else None."""
        if self._peek() != "{":
            return None
        outline = {key: self._abridged_value() for key in self._object_keys()}
        return None if self._peek() else outline

    def items_under(self, wanted: str) -> NumberedValues:
        """The items of the list under the key `wanted`, in a file that is one object."""
        for key in self._object_keys():
            if key == wanted:
                yield from self._list_items()
            else:
                self._abridged_value()  # to get past it

    def _list_items(self) -> NumberedValues:
        """The items of the list that begins here."""
        self._skip("[")
        while not self._skip("]"):
            yield self._line(), self._value()

    def _object_keys(self) -> Iterator[str]:
        """The keys of the object that begins here. The caller must read the value after each."""
        self._skip("{")
        while not self._skip("}"):
            key = self._value()
            if not isinstance(key, str) or not self._skip(":"):
                raise self._syntax_error("Expecting a name and a colon")
            yield key

    def _abridged_value(self) -> Any:
        """Read the next value. Of a list, keep only the first items."""
        if self._peek() != "[":
            return self._value()
        return [item for index, (_, item) in enumerate(self._list_items()) if index < SAMPLE]

    def _value(self) -> Any:
        """Read the next value whole, taking in more of the file for as long as it may be cut short."""
        self._peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or len(self._buffer) - error.pos < _LONGEST_WORD
                if cut_short and self._read_more():
                    continue
                self._position = error.pos
                raise self._syntax_error(error.msg) from None
            except (ValueError, RecursionError) as error:
                raise self._syntax_error(str(error)) from None
            is_surely_whole = len(self._buffer) - end > _LONGEST_WORD
            if is_surely_whole or not self._read_more():
                self._position = end
                return value

    def _peek(self) -> str:
        """Move past spaces and commas, and return the character there. It is empty at the file's end."""
        while True:
            self._position = _BETWEEN_VALUES.match(self._buffer, self._position).end()  # type: ignore[union-attr]
            if self._position < len(self._buffer):
                return self._buffer[self._position]
            if not self._read_more():
                return ""

    def _skip(self, character: str) -> bool:
        """Move past that character if it comes next, and return whether it did."""
        if self._peek() != character:
            return False
        self._position += 1
        return True

    def _read_more(self) -> bool:
        """Drop what has been scanned from the buffer, and add more. Returns False at the file's end."""
        line = self._line()
        unread = self._buffer[self._position :]
        if text.is_too_long(text.unescaped_length(unread)):
            raise text.too_long(f"{self._path}, line {line}")
        # The buffer grows by a quarter, so that a long value is not decoded from its start too often.
        more = list(itertools.islice(self._pieces, 1 + len(unread) // (4 * text.PIECE)))
        if not more:
            return False
        self._buffer = "".join([unread, *more])
        self._position = 0
        self._counted_up_to = 0
        return True

    def _line(self) -> int:
        """The number of the line at the current position."""
        self._lines_counted += self._buffer.count("\n", self._counted_up_to, self._position)
        self._counted_up_to = self._position
        return self._lines_counted

    def _syntax_error(self, cause: str) -> UserError:
        return UserError(f"{self._path}, line {self._line()} is not JSON ({cause}); repair it")
