"""A table's rows to documents: text, token ids, or conversations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ....config import Source
from ....errors import UserError
from .columns import BOOKKEEPING, USUAL_NAMES, cell_text, count_characters, named, text_column
from .conversations import Conversation, chat_columns, conversation

IDS, MASK, SPLIT = "input_ids", "attention_mask", "split"
_MOST_SPLITS = 5  # that are remembered
Cell = str | np.ndarray | Conversation


@dataclass
class Reading:
    """What a reader needs beside its source's options, and what it found out."""

    source: Source
    end: int | None = None  # the tokenizer's
    vocab_size: int = 2**32
    columns: set[str] = field(default_factory=set)
    mark: dict[str, Any] | None = None  # the place in a hub stream of the rows now being read
    splits: set[str] = field(default_factory=set)  # what the rows' own column of that name holds

    def note_split(self, cell: Any) -> None:
        if cell and isinstance(cell, str) and len(self.splits) < _MOST_SPLITS:
            self.splits.add(cell[:40])

    @property
    def lenient(self) -> bool:
        return self.source.bad_characters == "replace"


def beyond_vocabulary(place: str, token: int, vocab_size: int) -> UserError:
    return UserError(
        f"{place}: the id {token:,} is not among the tokenizer's {vocab_size:,}; "
        "name the tokenizer that made these tokens with data.tokenizer="
    )


def _holds_ids(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and isinstance(cell[0], int)


def _unpadded(row: Mapping[str, Any], column: str) -> np.ndarray:
    ids, mask = np.asarray(row[column]), row.get(MASK)
    return ids[np.asarray(mask) != 0] if mask is not None and np.shape(mask) == ids.shape else ids


def _has_ends(rows: list[np.ndarray], end: int | None) -> bool:
    """Most rows hold the end token, or they are cut to one length from a stream that does."""
    lengths = [len(row) for row in rows[:-1]] or [0]
    is_packed = max(lengths) - min(lengths) <= 1 and any(end in row[:-1] for row in rows)
    return is_packed or 2 * sum(end in row for row in rows) > len(rows)


@dataclass(frozen=True)
class Choice:
    """How a table is read, as its first rows decide."""

    column: str
    of_ids: bool = False
    has_ends: bool = False  # its rows of ids are packed, or end in the end token already
    chat: Sequence[str] = ()  # the columns of its conversations

    @classmethod
    def of(cls, sample: Sequence[Mapping[str, Any]], wanted: str | None, end: int | None, place: str) -> "Choice":
        """Text comes before ids, since it is right for any tokenizer."""
        names = list(dict.fromkeys(name for row in sample for name in row))
        has_text = any(named(names, name) for name in USUAL_NAMES)
        if (wanted or not (has_text or IDS in names)) and (chat := chat_columns(sample, wanted, place)):
            return cls(chat[0], chat=chat)
        column = text_column(sample, wanted or (IDS if IDS in names and not has_text else None), place)
        rows = [row for row in sample if _holds_ids(row.get(column))]
        plain = [row for row in rows if all(isinstance(token, int) for token in row[column])]
        return cls(column, bool(rows) or column == IDS, _has_ends([_unpadded(row, column) for row in plain], end))


class Rows:
    def __init__(self, choice: Choice, reading: Reading, place: str, unit: str) -> None:
        self._choice, self._reading, self._place, self._unit = choice, reading, place, unit
        self._is_a_guess = not (reading.source.text_column or choice.column.lower() in (IDS, *USUAL_NAMES))
        reading.columns.add(choice.column)

    def cell(self, row: Mapping[str, Any], number: int) -> Cell:
        """Ids come with their end token."""
        column = self._choice.column
        self._reading.note_split(row.get(SPLIT))
        if self._choice.chat:
            return conversation(row, self._choice.chat, f"{self._place}, {self._unit} {number}")
        if (cell := row.get(column)) is None:
            return ""
        if self._choice.of_ids:
            return self._ids(row, f"{self._place}, {self._unit} {number}")
        return cell_text(cell, column, self._place, self._unit, number, self._reading.lenient)

    def _ids(self, row: Mapping[str, Any], place: str) -> Cell:
        column, reading = self._choice.column, self._reading
        try:
            ids = _unpadded(row, column)
        except ValueError:  # lists within the list
            ids = np.array(None)
        if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
            raise UserError(f"{place}: column {column!r} does not hold a list of token ids; repair it")
        if not len(ids):
            return ""
        if ids.min() < 0 or ids.max() >= reading.vocab_size:
            at = int(np.flatnonzero((ids < 0) | (ids >= reading.vocab_size))[0])
            raise beyond_vocabulary(f"{place}, position {at:,}", int(ids[at]), reading.vocab_size)
        ends = [] if self._choice.has_ends or reading.end in (None, ids[-1]) else [reading.end]
        return np.concatenate([ids, ends], dtype=np.uint32, casting="unsafe")

    def require_same_shape(self, row: Mapping[str, Any], number: int, usual: set[str]) -> None:
        """A row's text must not be in another column. `usual` has those that ordinary rows fill."""
        column, source = self._choice.column, self._reading.source
        is_empty = row.get(column) is None or (not self._choice.of_ids and row[column] == "")
        if self._choice.chat or (not is_empty and not self._is_a_guess):
            return
        others = [name for name in row if name.lower() in (column.lower(), *USUAL_NAMES) and column not in row]
        if not source.as_is:
            filled = [name for name in row if name not in usual and count_characters(row[name])]
            others += [name for name in filled if name.lower() in USUAL_NAMES]
            others += [name for name in filled if row.get(column) is None and not BOOKKEEPING.fullmatch(name)]
        if others:
            raise UserError(
                f"{self._place}, {self._unit} {number} has {others[0]!r} where others have {column!r}; rename one, "
                "or see data.text_column and data.as_is"
            )
