"""Text to token ids and back: raw bytes, or any tokenizer of the `tokenizers` library."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from . import tokenizer_files
from .errors import UserError
from .hub import cached_folder, fetched
from .tokenizer_files import blaming as _blaming

END = "<|endoftext|>"
_USUAL_ENDS = (END, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_KEPT_SETTINGS = ("bos_token", "pad_token", "unk_token", "chat_template")
FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_MOST_IDS = 2**24
_PROBE = "\0unknown"


class ByteTokenizer:
    """Ids 0 to 255 are the bytes of UTF-8. Id 256 ends a document, and no text can spell it."""

    name = fingerprint = "bytes"
    vocab_size = 257
    end = 256
    unknown = None

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), dtype=np.uint8)

    def encode_each(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [self.encode(text) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        """Text for people to read: the end of a document shows as a blank line."""
        return b"".join(b"\n\n" if i == self.end else bytes([i]) for i in ids).decode(errors="replace")

    def bytes_in(self, ids: np.ndarray) -> int:
        return int((ids != self.end).sum())

    def lost_in(self, text: str) -> int:
        return 0

    def standard(self) -> "LibraryTokenizer":
        """The same ids, as a byte-level BPE with no merges."""
        # That alphabet keeps the printable bytes as themselves, and gives the others letters from 256 on.
        letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        borrowed = (letter for letter in letters if ord(letter) > 255)
        vocab = {chr(byte) if chr(byte) in letters else next(borrowed): byte for byte in range(256)}
        return LibraryTokenizer(self.name, byte_level(tokenizers.models.BPE(vocab, []), words=False))


def byte_level(model: tokenizers.models.Model, words: bool = True) -> tokenizers.Tokenizer:
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=words)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return inner


def _spelling(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _drops_text(inner: tokenizers.Tokenizer, model: dict[str, Any]) -> bool:
    """A BPE with no unknown token skips what it has no token for, without a word."""
    if model["type"] != "BPE" or model.get("unk_token") or (model.get("byte_fallback") and "<0xD0>" in model["vocab"]):
        return False
    has_all_bytes = all(letter in model["vocab"] for letter in tokenizers.pre_tokenizers.ByteLevel.alphabet())
    return not (has_all_bytes and "ByteLevel" in str(inner.pre_tokenizer))


class LibraryTokenizer:
    """`settings` is a tokenizer_config.json. A tokenizer with no end token is given one."""

    def __init__(self, name: str, inner: tokenizers.Tokenizer, settings: dict[str, Any] | None = None) -> None:
        self.name, self.inner, settings = name, inner, settings or {}
        inner.no_truncation()
        inner.no_padding()
        if getattr(inner.model, "dropout", None):
            inner.model.dropout = None
        special = {token.content for token in inner.get_added_tokens_decoder().values() if token.special}
        by_rank = sorted(_USUAL_ENDS, key=lambda token: token not in special)  # RoBERTa has END as a mere word
        usual = (token for token in by_rank if inner.token_to_id(token) is not None)
        end = _spelling(settings.get("eos_token")) or next(usual, END)
        if end not in special:
            inner.add_special_tokens([end])
        inner.encode_special_tokens = True
        self._adds_start = bool(settings.get("add_bos_token"))
        self.settings = {key: _spelling(settings[key]) for key in _KEPT_SETTINGS if settings.get(key)}
        self.settings |= {"eos_token": end, "tokenizer_class": "PreTrainedTokenizerFast"}
        self.end: int = inner.get_vocab()[end]
        self.vocab_size: int = max(inner.get_vocab().values()) + 1
        if self.vocab_size > _MOST_IDS:
            raise ValueError(f"its ids go up to {self.vocab_size - 1:,}")
        model = json.loads(inner.to_str())["model"]
        self.unknown = inner.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        self._drops_text = _drops_text(inner, model)
        self._is_lost: dict[str, bool] = {}
        added = inner.get_added_tokens_decoder()
        self._controls = {i: token.content for i, token in added.items() if token.special and i != self.unknown}
        self._is_control = np.isin(np.arange(self.vocab_size), list(self._controls))

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self.inner.to_str()}{self.settings}".encode()).hexdigest()

    def encode(self, text: str) -> np.ndarray:
        """On this thread, so that it does not wait behind a batch."""
        with _blaming(f"{self.name} cannot tokenize the text"):
            return self._ids([self.inner.encode(text, add_special_tokens=False)])[0]

    def encode_each(self, texts: Sequence[str]) -> list[np.ndarray]:
        """On all cores."""
        with _blaming(f"{self.name} cannot tokenize the text"):
            return self._ids(self.inner.encode_batch_fast(texts, add_special_tokens=False))

    @cached_property
    def _with_unknown(self) -> tokenizers.Tokenizer:
        """A copy that gives the id `vocab_size` for what this one drops."""
        described = json.loads(self.inner.to_str())
        described["model"]["vocab"][_PROBE], described["model"]["unk_token"] = self.vocab_size, _PROBE
        return tokenizers.Tokenizer.from_str(json.dumps(described | {"added_tokens": []}))

    def lost_in(self, text: str) -> int:
        """How many of its characters leave no trace in its ids."""
        if not self._drops_text:
            return 0
        counts = Counter(text)
        for new in counts.keys() - self._is_lost.keys():
            self._is_lost[new] = self.vocab_size in self._with_unknown.encode(new, add_special_tokens=False).ids
        return sum(count for character, count in counts.items() if self._is_lost[character])

    def control(self, spelling: str) -> int:
        if spelling not in (ids := {text: number for number, text in self._controls.items()}):
            raise UserError(f"data.start_token: {self.name} has no special token {spelling!r}")
        return ids[spelling]

    def added_start(self) -> str | None:
        """The token that its post-processor puts before a text."""
        encoded = self.inner.encode("a")
        return self._controls.get(encoded.ids[0]) if encoded.special_tokens_mask[:1] == [1] else None

    def own_start(self) -> str | None:
        """The token that transformers puts before a text."""
        return self.added_start() or (self.settings.get("bos_token") if self._adds_start else None)

    def has_ids_of(self, other: "LibraryTokenizer") -> bool:
        """Tokens that were added to either do not count."""
        return bool(self.inner.get_vocab(False) == other.inner.get_vocab(False))

    def _ids(self, encoded: Sequence[tokenizers.Encoding]) -> list[np.ndarray]:
        each = [np.array(one.ids, dtype=np.uint32) for one in encoded]
        if each and self._is_control[np.concatenate(each)].any():
            return [np.array([part for i in ids.tolist() for part in self.as_text(i)], np.uint32) for ids in each]
        return each

    def as_text(self, token: int) -> list[int]:
        """Some vocabularies hold a control token as an ordinary piece too. From text, it is spelled out."""
        letters = [self.inner.token_to_id(letter) for letter in self._controls.get(token, "")]
        if None not in letters:
            return letters or [token]  # type: ignore[return-value]
        if self.unknown is None:
            raise UserError(f"the text holds {self._controls[token]}, which {self.name} cannot spell as text")
        return [self.unknown]

    def decode(self, ids: Iterable[int]) -> str:
        text = self.inner.decode([int(i) for i in ids], skip_special_tokens=False)
        return text.replace(self.settings["eos_token"], "\n\n")

    def bytes_in(self, ids: np.ndarray) -> int:
        """Of the text that the ids stand for."""
        text_ids = ids[~self._is_control[ids]].tolist()
        if isinstance(self.inner.decoder, tokenizers.decoders.ByteLevel):  # exact, even inside a character
            return sum(len(self.inner.id_to_token(i) or "") for i in text_ids)
        return len(self.inner.decode(text_ids, skip_special_tokens=False).encode())

    def standard(self) -> "LibraryTokenizer":
        return self

    def save(self, folder: Path, as_trained: bool = False) -> None:
        """For `load_tokenizer` and for transformers. `as_trained`: it adds no start token, and obeys none in text."""
        inner, settings = self.inner, dict(self.settings)
        if as_trained:
            inner = tokenizers.Tokenizer.from_str(json.dumps(json.loads(inner.to_str()) | {"post_processor": None}))
            settings = {key: value for key, value in settings.items() if key != "chat_template"}
            settings |= {"split_special_tokens": True, "pad_token": settings.get("pad_token", settings["eos_token"])}
        folder.mkdir(parents=True, exist_ok=True)
        inner.save(str(folder / FILES[0]))
        (folder / FILES[1]).write_text(json.dumps(settings, indent=2))


Tokenizer = ByteTokenizer | LibraryTokenizer


def start_ids(tokenizer: Tokenizer, start_token: str | None) -> list[int]:
    """What begins each document. If that is the end token, the one of the document before serves."""
    start = tokenizer.end if start_token is None else tokenizer.standard().control(start_token)
    return [] if start == tokenizer.end else [start]


def load_tokenizer(name: str, end_token: str | None = None) -> Tokenizer:
    """`name` is bytes, a tokenizer.json, a folder or a run that holds one, or a name on the hub."""
    if name == ByteTokenizer.name:
        return ByteTokenizer()
    path = Path(name).expanduser()
    if not path.exists():
        choices = "bytes, bpe, a tokenizer.json, a run's folder or a hub name"
        path = fetched("data.tokenizer", name, (*FILES, *tokenizer_files.OTHERS), choices)
    if path.is_dir():
        path = (path / "tokenizer" if (path / "tokenizer").is_dir() else path) / FILES[0]
    if not path.is_file() or path.name in tokenizer_files.OLDER:
        raise tokenizer_files.unconverted(name, path.parent)
    beside = (path, *(path.with_name(file) for file in (*FILES[1:], *tokenizer_files.OTHERS)))
    return _parsed(name, path, end_token, tuple(file.read_bytes() if file.is_file() else None for file in beside))


@lru_cache(maxsize=2)
def _parsed(name: str, path: Path, end_token: str | None, contents: tuple[bytes | None, ...]) -> LibraryTokenizer:
    """A command asks for its tokenizer several times, and a large one takes a second. `contents` keeps this fresh."""
    with _blaming(f"{path} is not a tokenizer.json"):
        inner = tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
    settings = tokenizer_files.settings_in(path.parent, inner) if path.name == FILES[0] else {}
    if (template := path.with_name(FILES[2])).exists():
        with _blaming(f"{template} is not UTF-8 text"):
            settings["chat_template"] = template.read_text("utf-8")
    if end_token is not None and inner.token_to_id(end_token) is None:
        raise UserError(f"data.end_token: {name} has no token {end_token!r}")
    with _blaming(f"{path} cannot be used"):
        return LibraryTokenizer(name, inner, settings | ({"eos_token": end_token} if end_token else {}))


def load_if_cached(name: str) -> Tokenizer | None:
    """Without asking the hub."""
    try:
        folder = Path(name) if Path(name).exists() else cached_folder(name, FILES[0])
        return load_tokenizer(str(folder)) if folder else None
    except (UserError, OSError, ValueError):
        return None
