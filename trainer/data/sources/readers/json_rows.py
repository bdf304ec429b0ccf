"""A JSON file's rows, each with its line. Only one row is held at a time."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from ....errors import UserError
from ..storage import File
from . import text
from .columns import SAMPLE

_BETWEEN_VALUES = re.compile(r"[\s,]*")
_LONGEST_WORD = 32  # a number or an escape that is cut short gives an error this near to the end of the text in hand


class Scanner:
    """Walks the file's outer lists and objects itself, and leaves each value in them to the standard decoder."""

    def __init__(self, path: File, pieces: Iterator[str]) -> None:
        self._path, self._pieces, self._decoder = path, pieces, json.JSONDecoder(strict=False)
        self._text, self._at, self._line, self._counted = "", 0, 1, 0

    @property
    def line(self) -> int:
        self._line, self._counted = self._line + self._text.count("\n", self._counted, self._at), self._at
        return self._line

    def _read_more(self) -> bool:
        """A quarter as much again, so that a long value is not decoded from its start too often."""
        line, rest = self.line, self._text[self._at :]
        if text.is_too_long(max(len(rest) // 6, text.unescaped_length(rest))):
            raise text.too_long(f"{self._path}, line {line}")
        if more := list(itertools.islice(self._pieces, 1 + len(rest) // (4 * text.PIECE))):
            self._text, self._at, self._counted = "".join([rest, *more]), 0, 0
        return bool(more)

    def next_character(self) -> str:
        """Past spaces and commas. Empty at the file's end."""
        while True:
            self._at = _BETWEEN_VALUES.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _broken(self, cause: str) -> UserError:
        return UserError(f"{self._path}, line {self.line} is not JSON ({cause}); repair it")

    def value(self) -> Any:
        self.next_character()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or len(self._text) - error.pos < _LONGEST_WORD
                if cut_short and self._read_more():
                    continue
                self._at = error.pos
                raise self._broken(error.msg) from None
            except (ValueError, RecursionError) as error:
                raise self._broken(str(error)) from None
            if len(self._text) - end > _LONGEST_WORD or not self._read_more():
                self._at = end
                return value

    def _passes(self, character: str) -> bool:
        if found := self.next_character() == character:
            self._at += 1
        return found

    def items(self) -> Iterator[tuple[int, Any]]:
        """Of the list that begins here."""
        self._passes("[")
        while not self._passes("]"):
            yield self.line, self.value()

    def keys(self) -> Iterator[str]:
        """Of the object that begins here. The caller reads each one's value."""
        self._passes("{")
        while not self._passes("}"):
            if not isinstance(key := self.value(), str) or not self._passes(":"):
                raise self._broken("Expecting a name and a colon")
            yield key

    def values(self) -> Iterator[tuple[int, Any]]:
        """The items of one list, or values one after another."""
        if self.next_character() == "[":
            yield from self.items()
        while self.next_character():
            yield self.line, self.value()

    def _start_of_value(self) -> Any:
        if self.next_character() != "[":
            return self.value()
        return [item for index, (_, item) in enumerate(self.items()) if index < SAMPLE]

    def outline(self) -> dict[str, Any] | None:
        """If the file is one object: that, with only the start of each list."""
        if self.next_character() != "{":
            return None
        whole = {key: self._start_of_value() for key in self.keys()}
        return None if self.next_character() else whole

    def items_under(self, wanted: str) -> Iterator[tuple[int, Any]]:
        for key in self.keys():
            if key == wanted:
                yield from self.items()
            else:
                self._start_of_value()
