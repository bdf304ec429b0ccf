"""Cuts a long document into pieces that tokenize, side by side, to the ids of the whole.

Many tokenizers treat the start of a text specially. So a piece begins by repeating the end of the piece before, and the
ids of that overlap are dropped.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ....tokenizer import ByteTokenizer, Tokenizer

PIECE = 2**14  # characters; the library is slower on longer texts
_OVERLAP = 128  # characters
_SEARCH = 2048  # how far past a piece's length a place to cut is looked for
_TRIES = 16  # first at the ends of words, and then as many again anywhere
_WORD_END = re.compile(r"(?<=\w)\s|(?<=\w)\W")


class Piece(NamedTuple):
    text: str
    context: int  # how many of its first ids are of the overlap with the piece before
    ends: bool  # it is the last of its document


class _Cut(NamedTuple):
    end: int  # of the piece before it
    next_start: int  # of the piece after it, with the overlap
    overlap_ids: int


def cut(document: Iterable[str], tokenizer: Tokenizer) -> Iterator[Piece]:
    """The pieces of a document, whose text may arrive in parts of any size. An empty document gives one empty piece."""
    text = ""
    start = 0
    overlap_ids = 0
    for more in document:
        text = text[start:] + more
        start = 0
        while len(text) - start > PIECE + _SEARCH + _OVERLAP:
            place = _find_cut(text, start + PIECE, tokenizer)
            yield Piece(text[start : place.end], overlap_ids, False)
            start = place.next_start
            overlap_ids = place.overlap_ids
    yield Piece(text[start:], overlap_ids, True)


def _find_cut(text: str, earliest: int, tokenizer: Tokenizer) -> _Cut:
    """A place that no token spans: the text before it has the same ids with the text after it as without."""
    plain_cut = _Cut(end=earliest, next_start=earliest, overlap_ids=0)
    if isinstance(tokenizer, ByteTokenizer):
        return plain_cut
    word_ends = (match.start() for match in _WORD_END.finditer(text, earliest, earliest + _SEARCH))
    for end in itertools.chain(itertools.islice(word_ends, _TRIES), range(earliest, earliest + _TRIES)):
        before = tokenizer.encode(text[end - _OVERLAP : end])
        across = tokenizer.encode(text[end - _OVERLAP : end + _OVERLAP])
        if np.array_equal(before, across[: len(before)]):
            return _Cut(end, next_start=end - _OVERLAP, overlap_ids=len(before))
    return plain_cut
