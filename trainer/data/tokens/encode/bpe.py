"""A byte-level BPE, trained on the user's own sources."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import tokenizers

from ....config import Source
from ....errors import UserError
from ....tokenizer import END, ByteTokenizer, LibraryTokenizer, byte_level
from ...sources.inputs import Input
from ...sources.readers.rows import Reading
from ..chats.marking import HoldsChatsError
from .cutting import Piece
from .encoding import Aside, pieces_of

NAME = "bpe"
_SAMPLE = 200_000_000  # characters; the trainer holds each distinct word in memory


def tokenizer_needed_error(source: Source) -> UserError:
    return UserError(f"{source.path} is tokenized already; name the tokenizer that made it with data.tokenizer=")


def _text_of(source: Input, part: int) -> Iterator[Piece | Aside]:
    try:
        yield from pieces_of(source, part, ByteTokenizer(), Reading(source.source))
    except HoldsChatsError:
        for (chat,) in source.documents(part):
            for message in chat.messages:
                yield Piece(f"{message['role']}:\n{message['content']}".encode(errors="replace").decode(), 0, True)


def _sample(sources: Sequence[Input]) -> Iterator[str]:
    """The start of each file: an equal part of its source's equal part, and what shorter files left over."""
    for source in sources:
        left = _SAMPLE // len(sources)
        for part in range(len(source.names)):
            floor = left - left // (len(source.names) - part)
            for piece in _text_of(source, part):
                if isinstance(piece, Aside) and piece.ids is not None:
                    raise tokenizer_needed_error(source.source)
                yield piece.text
                if (left := left - len(piece.text)) <= floor:
                    break


def train_bpe(sources: Sequence[Input], vocab_size: int) -> LibraryTokenizer:
    logging.getLogger(__name__).warning(f"Training a BPE of {vocab_size:,} tokens")
    inner, alphabet = byte_level(tokenizers.models.BPE()), tokenizers.pre_tokenizers.ByteLevel.alphabet()
    options: dict[str, Any] = {"special_tokens": [END], "initial_alphabet": alphabet, "show_progress": False}
    inner.train_from_iterator(_sample(sources), tokenizers.trainers.BpeTrainer(vocab_size=vocab_size, **options))
    return LibraryTokenizer(NAME, inner)
