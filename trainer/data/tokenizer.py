"""Text to token ids and back."""

from collections.abc import Iterable

import numpy as np

from ..errors import UserError


class ByteTokenizer:
    """Ids 0 to 255 are the bytes of UTF-8. Id 256 ends a document, and no text can spell it."""

    name = "bytes"
    vocab_size = 257
    end = 256

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), dtype=np.uint8)

    def decode(self, ids: Iterable[int]) -> str:
        """Text for people to read: the end of a document shows as a blank line."""
        return b"".join(b"\n\n" if i == self.end else bytes([i]) for i in ids).decode(errors="replace")


def load_tokenizer(name: str) -> ByteTokenizer:
    if name != ByteTokenizer.name:
        raise UserError(f"data.tokenizer={name} is not supported; use data.tokenizer=bytes")
    return ByteTokenizer()
