"""Long documents in pieces that tokenize, side by side, to the ids of the whole."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ....tokenizer import ByteTokenizer, Tokenizer

PIECE = 2**14  # characters; the library is slower on longer texts
_CONTEXT = 128
_REACH = 2048  # how far past a piece's length a place to cut is looked for
_WORD_END = re.compile(r"(?<=\w)\s|(?<=\w)\W")


class Piece(NamedTuple):
    text: str
    context: int  # the first ids belong to the end of the piece before, which `text` repeats
    ends: bool  # its document


def _cut(text: str, start: int, tokenizer: Tokenizer) -> tuple[int, int, int]:
    """Where a piece ends, where the next one's text begins, and the ids between the two.

    The next piece repeats some text, since many tokenizers treat the start of a text specially.
    """
    if not isinstance(tokenizer, ByteTokenizer):
        word_ends = (found.start() for found in _WORD_END.finditer(text, start, start + _REACH))
        for at in itertools.chain(itertools.islice(word_ends, 16), range(start, start + 16)):
            before, across = (tokenizer.encode(text[at - _CONTEXT : end]) for end in (at, at + _CONTEXT))
            if np.array_equal(before, across[: len(before)]):
                return at, at - _CONTEXT, len(before)
    return start, start, 0


def cut(document: Iterable[str], tokenizer: Tokenizer) -> Iterator[Piece]:
    """An empty document gives one empty piece."""
    text, start, context = "", 0, 0
    for more in document:
        text, start = text[start:] + more, 0
        while len(text) - start > PIECE + _REACH + _CONTEXT:
            end, next_start, next_context = _cut(text, start + PIECE, tokenizer)
            yield Piece(text[start:end], context, False)
            start, context = next_start, next_context
    yield Piece(text[start:], context, True)
