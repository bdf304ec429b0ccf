"""Sources to cached shards, and shards to training and validation splits."""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from ..config import DataConfig, Source
from ..errors import UserError
from ..tokenizer import LibraryTokenizer, Tokenizer, load_tokenizer
from ..tracking.corpus import Corpus, Split
from . import bpe, shards, sources
from .encoding import encode
from .inputs import Input
from .shards import Shards

MOST_HELD_OUT = 10_000_000


def prepare(data: DataConfig, tokenizer: Tokenizer | None = None) -> Corpus:
    """Tokenize whatever is not in the cache. Safe beside other jobs that do the same.

    `tokenizer` is a run's own, in place of the one that `data` names.
    """
    train, val = inputs(data, "train"), inputs(data, "val")
    if data.train is None:
        train, held_out = (
            [Input(Source("stdlib", name="stdlib"), p, _cache(data))] for p in sources.standard_library()
        )
        val = val or held_out
    tokenizer = tokenizer or _tokenizer(data, train)
    trains, vals = tokenized(train, tokenizer), tokenized(val, tokenizer)
    if not vals:
        cuts = [split.stop - min(round(split.stop * data.val_fraction), MOST_HELD_OUT) for split in trains]
        vals = [replace(split, start=cut) for split, cut in zip(trains, cuts, strict=True)]
        trains = [replace(split, stop=cut) for split, cut in zip(trains, cuts, strict=True)]
    kept = None
    if isinstance(tokenizer, LibraryTokenizer):
        kept = str(_made(_cache(data) / f"tokenizer-{tokenizer.fingerprint[:24]}", tokenizer.save))
    return Corpus(trains[0], vals[0], tuple(trains[1:]), tuple(vals[1:]), kept)


def inputs(data: DataConfig, key: str) -> list[Input]:
    found = []
    for source in sources.listed(data, key):
        on_hub = source.path.startswith(sources.HUB)
        paths, left_out = ([], []) if on_hub else sources.files_of(f"data.{key}", source)
        if on_hub and key == "val":
            source = replace(source, max_tokens=min(source.max_tokens or MOST_HELD_OUT, MOST_HELD_OUT))
        if left_out:
            logging.getLogger(__name__).warning(f"Not data, so left out: {', '.join(map(str, left_out[:10]))}")
        found.append(Input(source, paths, _cache(data)))
    return found


def require_enough(corpus: Corpus, seq_len: int, batch_size: int) -> None:
    def where(split: Split) -> str:
        return f" in {split.name}" if corpus.more_train or corpus.more_val else ""

    least = 1 if corpus.more_train else batch_size
    for split in (split for split in corpus.trains if split.sequences(seq_len) < least):
        raise UserError(
            f"too little training text{where(split)}: {split.tokens:,} tokens, and one batch of {least} x {seq_len} "
            f"needs {least * seq_len + 1:,}; add text, or lower train.batch_size or model.seq_len"
        )
    for split in (split for split in corpus.vals if not split.sequences(seq_len)):
        raise UserError(
            f"too little validation text{where(split)}: {split.tokens:,} tokens, and one sequence needs "
            f"{seq_len + 1:,}; give a longer data.val, raise data.val_fraction or lower model.seq_len"
        )


def _default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "widthwise"


def _cache(data: DataConfig) -> Path:
    return Path(data.cache or _default_cache()).absolute()


@contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        lock.acquire(timeout=2)
    except Timeout:
        logging.getLogger(__name__).warning(f"Waiting for another job that is making {folder}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _made(folder: Path, write: Callable[[Path], None]) -> Path:
    with _claimed(folder):
        if not folder.exists():
            shutil.rmtree(draft := folder.with_suffix(".draft"), ignore_errors=True)
            write(draft)
            draft.rename(folder)
    return folder


def _key(source: Input, tokenizer: str) -> str:
    """It covers all that decides the ids, so an edited file is never taken for the old one."""
    settings = (shards.VERSION, tokenizer, source.source.encoding or "utf-8", source.source.text_column)
    return hashlib.sha256(repr(settings).encode() + source.content).hexdigest()[:24]


def _tokenizer(data: DataConfig, train: Sequence[Input]) -> Tokenizer:
    if data.tokenizer != bpe.NAME:
        return load_tokenizer(data.tokenizer, data.end_token)
    key = hashlib.sha256("".join(_key(source, f"bpe {data.vocab_size}") for source in train).encode()).hexdigest()
    folder = _made(_cache(data) / f"bpe-{key[:24]}", lambda draft: bpe.train_bpe(train, data.vocab_size).save(draft))
    return load_tokenizer(str(folder))


def tokenized(found: Sequence[Input], tokenizer: Tokenizer) -> list[Split]:
    """Each source whole, with its share: by weight, or else by size."""
    splits = []
    for source in found:
        folder = source.cache / _key(source, tokenizer.fingerprint)
        with _claimed(folder):
            try:
                stored = Shards(folder)
            except (OSError, ValueError):
                folder.mkdir(exist_ok=True)
                encode(source, tokenizer, folder)
                stored = Shards(folder)
        weight = len(stored) if source.source.weight is None else source.source.weight
        splits.append(Split(str(folder), stored.manifest["digest"], 0, len(stored), source.source.name or "", weight))
    if splits and not sum(split.share for split in splits):
        raise UserError("every source has a weight of 0, or no text")
    return [replace(split, share=split.share / sum(one.share for one in splits)) for split in splits]
