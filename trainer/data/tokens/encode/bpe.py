"""A byte-level BPE, trained on the user's own sources."""

import logging
from collections.abc import Iterator, Sequence

import tokenizers

from ....config import Source
from ....errors import UserError
from ....tokenizer import END, ByteTokenizer, LibraryTokenizer, byte_level
from ...sources.inputs import Input
from ...sources.readers.rows import ReadingState
from ..chats.marking import HoldsChatsError
from .pipeline import TokenizedDocument, items_of

NAME = "bpe"  # as data.tokenizer spells it
_SAMPLE_CHARACTERS = 200_000_000  # the trainer holds each distinct word in memory
_log = logging.getLogger(__name__)


def train_bpe(sources: Sequence[Input], vocab_size: int) -> LibraryTokenizer:
    _log.warning(f"Training a BPE of {vocab_size:,} tokens")
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    inner = byte_level(tokenizers.models.BPE())
    inner.train_from_iterator(_training_sample(sources), trainer)
    return LibraryTokenizer(NAME, inner)


def tokenizer_needed_error(source: Source) -> UserError:
    return UserError(f"{source.path} is tokenized already; name the tokenizer that made it with data.tokenizer=")


def _training_sample(sources: Sequence[Input]) -> Iterator[str]:
    """The start of each file. Sources get equal shares, and a file an equal share of what its source has left."""
    for source in sources:
        remaining = _SAMPLE_CHARACTERS // len(sources)
        for file_index in range(len(source.names)):
            files_left = len(source.names) - file_index
            for_later_files = remaining - remaining // files_left
            for text in _texts_in(source, file_index):
                yield text
                remaining -= len(text)
                if remaining <= for_later_files:
                    break


def _texts_in(source: Input, file_index: int) -> Iterator[str]:
    """A file's text in pieces, or the messages of its conversations."""
    try:
        for item in items_of(source, file_index, ByteTokenizer(), ReadingState(source.source)):
            if isinstance(item, TokenizedDocument):
                raise tokenizer_needed_error(source.source)
            yield item.text
    except HoldsChatsError:
        for (chat,) in source.documents(file_index):
            for message in chat.messages:
                text = f"{message['role']}:\n{message['content']}"
                yield text.encode(errors="replace").decode()  # without lone surrogates
