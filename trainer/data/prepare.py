"""Sources to cached shards, and shards to a training and a validation split."""

import hashlib
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
from filelock import FileLock

from ..config import DataConfig
from ..errors import UserError
from . import shards, sources
from .corpus import Corpus, Split
from .shards import Shards, ShardWriter
from .tokenizer import load_tokenizer

MOST_HELD_OUT = 10_000_000


def prepare(data: DataConfig) -> Corpus:
    """Tokenize whatever is not in the cache. Safe beside other jobs that do the same."""
    if data.train is None:
        train_files, val_files = sources.standard_library()
    else:
        train_files, val_files = [sources.user_file("data.train", data.train)], []
    if data.val is not None:
        val_files = [sources.user_file("data.val", data.val)]
    train = _tokenized(train_files, data)
    if val_files:
        return Corpus(train, _tokenized(val_files, data))
    cut = train.stop - min(round(train.stop * data.val_fraction), MOST_HELD_OUT)
    return Corpus(replace(train, stop=cut), replace(train, start=cut))


def require_enough(corpus: Corpus, seq_len: int, batch_size: int) -> None:
    train, val = (split.stop - split.start for split in (corpus.train, corpus.val))
    if corpus.train.sequences(seq_len) < batch_size:
        raise UserError(
            f"too little training text: {train:,} tokens, and one batch of {batch_size} x {seq_len} needs "
            f"{batch_size * seq_len + 1:,}; add text, or lower train.batch_size or model.seq_len"
        )
    if not corpus.val.sequences(seq_len):
        raise UserError(
            f"too little validation text: {val:,} tokens, and one sequence needs {seq_len + 1:,}; "
            "give a longer data.val, raise data.val_fraction or lower model.seq_len"
        )


def _cache(data: DataConfig) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "widthwise"
    return Path(data.cache or default).absolute()


def _tokenized(paths: list[Path], data: DataConfig) -> Split:
    # The key covers all that decides the ids, so an edited file is never taken for the old one.
    key = hashlib.sha256(repr((shards.VERSION, data.tokenizer, data.encoding, data.text_column)).encode())
    for path in paths:
        with path.open("rb") as file:
            key.update(os.fsencode(path.name) + hashlib.file_digest(file, "sha256").digest())
    folder = _cache(data) / key.hexdigest()[:24]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        try:
            stored = Shards(folder)
        except (OSError, ValueError):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            _tokenize(paths, data, folder)
            stored = Shards(folder)
    return Split(str(folder), stored.manifest["digest"], 0, len(stored))


def _tokenize(paths: list[Path], data: DataConfig, folder: Path) -> None:
    tokenizer = load_tokenizer(data.tokenizer)
    writer = ShardWriter(folder, tokenizer.vocab_size)
    root = Path(os.path.commonpath([path.parent for path in paths]))
    origins, documents, empty, has_text = [], 0, 0, False
    for path in paths:
        origins.append({"name": str(path.relative_to(root)), "start": writer.tokens})
        for document in sources.read_documents(path, data) if path.stat().st_size else ():
            start = writer.tokens
            for piece in document:
                writer.add(tokenizer.encode(piece))
                has_text = has_text or bool(piece.strip())
            if writer.tokens == start:
                empty += 1
            else:
                documents += 1
                writer.add(np.array([tokenizer.end]))
    if not has_text:
        raise UserError(f"{paths[0]} is empty: it holds no text")
    writer.finish(tokenizer=tokenizer.name, documents=documents, empty_documents=empty, sources=origins)
