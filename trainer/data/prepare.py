"""Sources to cached shards, and shards to training and validation splits."""

import hashlib
import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ..config import DataConfig, Source
from ..errors import UserError
from ..tokenizer import LibraryTokenizer, Tokenizer, load_tokenizer
from ..tracking.corpus import Corpus, Split
from . import _cache, _findings, _held_out, _in_place, _packing, bpe, sources
from ._building import Building
from ._chats import ChatTokenizer, HoldsChatsError
from ._packing import Packing
from ._storage import File
from .inputs import Input
from .shards import Shards

MOST_HELD_OUT = 10_000_000
_USUAL_LENGTH = 2048
_log = logging.getLogger(__name__)
_T = TypeVar("_T")


def prepare(data: DataConfig, tokenizer: Tokenizer | None = None, seq_len: int = _USUAL_LENGTH) -> Corpus:
    """Tokenize whatever is not in the cache. Other jobs that do the same share the work.

    `tokenizer` is a run's own, in place of the one that `data` names. Conversations are packed to `seq_len`.
    """
    train = inputs(data, "train") or [_standard_library(data, "train")]
    trained_on = _places(train) if data.val else set()
    val = [_opened(data, "val", source, trained_on) for source in sources.listed(data, "val")]
    if data.train is None and not val:
        val = [_standard_library(data, "val")]
    tokenizer = tokenizer or _tokenizer(data, train, val)
    trains = _splits(train, tokenizer, _packing_of(data, "train", seq_len))
    vals = tokenized(val, tokenizer, seq_len)
    copies = [warning for source in train for warning in _findings.copies(source)]
    for warning in (*copies, *_findings.overlaps(train, val if data.val else [])):
        _log.warning(f"warning: {warning}")
    if not vals:
        pairs = [_with_held_out(split, data, tokenizer.end) for split in trains]
        trains, vals = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    kept = None
    if isinstance(tokenizer, LibraryTokenizer):
        kept = str(_cache.made(_cache.root(data) / f"tokenizer-{tokenizer.fingerprint[:24]}", tokenizer.save))
    return Corpus(trains[0], vals[0], tuple(trains[1:]), tuple(vals[1:]), kept)


def _packing_of(data: DataConfig, key: str, seq_len: int) -> Packing:
    holds_out = key == "train" and not data.val
    return Packing(seq_len, data.val_fraction, data.hold_out == "end") if holds_out else Packing(seq_len)


def _with_held_out(split: Split, data: DataConfig, end: int) -> tuple[Split, Split]:
    """One long document keeps its end for validation, since any other stretch would be seen from both sides."""
    if split.packed:
        cut = Shards(Path(split.folder)).manifest["chats"]["sequences"] * split.packed
        return replace(split, stop=cut + 1), replace(split, start=cut)
    count = min(round(split.stop * data.val_fraction), MOST_HELD_OUT)
    if data.hold_out != "end":
        shards = Shards(Path(split.folder))
        is_one_document = shards.manifest["documents"] == 1 and len(shards.manifest["sources"]) == 1
        if data.hold_out == "spread" or not is_one_document:
            split = replace(split, moved=_held_out.spread(shards, count, end))
    return replace(split, stop=split.stop - count), replace(split, start=split.stop - count)


def _standard_library(data: DataConfig, key: str) -> Input:
    train, val = sources.standard_library()
    return _input(data, Source("stdlib", name="stdlib"), list(train if key == "train" else val))


def _input(data: DataConfig, source: Source, paths: list[File]) -> Input:
    return Input(source, paths, _cache.root(data), data.start_token, data.chat_template)


def _places(found: Sequence[Input]) -> set[str]:
    return {sources._place(path) for one in found for path in one.paths}


def _places_of(data: DataConfig, key: str) -> set[str]:
    """Of the files that are there. One that is not is refused when it is opened."""
    places: set[str] = set()
    for source in sources.listed(data, key):
        with suppress(UserError):
            paths = [] if sources._on_hub(source.path) else sources.files_of(f"data.{key}", source)[0]
            places.update(map(sources._place, paths))
    return places


def _opened(data: DataConfig, key: str, source: Source, taken: Collection[str]) -> Input:
    if sources._on_hub(source.path):
        if key == "val":
            source = replace(source, max_tokens=min(source.max_tokens or MOST_HELD_OUT, MOST_HELD_OUT))
        return _input(data, source, [])
    selection = sources._selected(f"data.{key}", source, taken)
    for note in selection.notes:
        _log.warning(note)
    return _input(data, source, list(selection.files.values()))


def inputs(data: DataConfig, key: str) -> list[Input]:
    taken = _places_of(data, "val") if key == "train" else set()
    return [_opened(data, key, source, taken) for source in sources.listed(data, key)]


def require_enough(corpus: Corpus, seq_len: int, batch_size: int) -> None:
    def where(split: Split) -> str:
        return f" in {split.name}" if corpus.more_train or corpus.more_val else ""

    least = 1 if corpus.more_train else batch_size
    for split in (split for split in corpus.trains if split.sequences(seq_len) < least):
        if split.packed:
            raise UserError(
                f"too few conversations: they fill {split.sequences(seq_len)} sequences of {seq_len}, and a batch has "
                f"{least}; add some, or lower train.batch_size or model.seq_len"
            )
        raise UserError(
            f"too little training text{where(split)}: {split.tokens:,} tokens, and one batch of {least} x {seq_len} "
            f"needs {least * seq_len + 1:,}; add text, or lower train.batch_size or model.seq_len"
        )
    for split in (split for split in corpus.vals if not split.sequences(seq_len)):
        raise UserError(
            f"too little validation text{where(split)}: {split.tokens:,} tokens, and one sequence needs "
            f"{seq_len + 1:,}; give a longer data.val, raise data.val_fraction or lower model.seq_len"
        )


def _tokenizer(data: DataConfig, train: Sequence[Input], val: Sequence[Input]) -> Tokenizer:
    if data.tokenizer != bpe.NAME:
        return load_tokenizer(data.tokenizer, data.end_token)
    for one in (one for one in (*train, *val) if one._is_in_place or (one.paths and one._begins_with_ids)):
        raise bpe._needs_its_own(one.source)
    keys = "".join(_cache.key(one.source, f"bpe {data.vocab_size}", one.content) for one in train)
    folder = _cache.root(data) / f"bpe-{hashlib.sha256(keys.encode()).hexdigest()[:24]}"
    return load_tokenizer(str(_cache.made(folder, lambda draft: bpe.train_bpe(train, data.vocab_size).save(draft))))


def _as_text_or_chats(source: Input, tokenizer: Tokenizer, work: Callable[[Building], _T]) -> tuple[_T, bool]:
    """Only reading a source shows which it holds. Returns the work's result, and whether that is conversations."""
    chats = Building(source, ChatTokenizer(tokenizer, source.chat_template, source.start_token))
    if not chats._exists:
        with suppress(HoldsChatsError):
            return work(Building(source, tokenizer)), False
    return work(chats), True


def _finished(source: Input, tokenizer: Tokenizer, packing: Packing) -> Path:
    if source._is_in_place:
        return _in_place.indexed(source, tokenizer)
    folder, holds_chats = _as_text_or_chats(source, tokenizer, Building.finished)
    return _packing.packed(source, folder, packing, tokenizer.end) if holds_chats else folder


def _stored(found: Sequence[Input], tokenizer: Tokenizer, packing: Packing) -> list[Path]:
    """Each source's folder. It waits for another job only once there is nothing else to do."""
    for one in (one for one in found if not one._is_in_place):
        with _cache.naming_shortages(one.cache, one.source.path):
            _as_text_or_chats(one, tokenizer, Building.take_free_work)
    folders = []
    for one in found:
        with _cache.naming_shortages(one.cache, one.source.path):
            folders.append(_finished(one, tokenizer, packing))
    return folders


def tokenized(found: Sequence[Input], tokenizer: Tokenizer, seq_len: int = _USUAL_LENGTH) -> list[Split]:
    """Each source whole, with its share: by weight, or else by size."""
    return _splits(found, tokenizer, Packing(seq_len))


def _splits(found: Sequence[Input], tokenizer: Tokenizer, packing: Packing) -> list[Split]:
    splits = []
    for source, folder in zip(found, _stored(found, tokenizer, packing), strict=True):
        stored = Shards(folder)
        if warning := _findings.padding(source.source.name or "", stored):
            _log.warning(f"warning: {warning}")
        weight = len(stored) if source.source.weight is None else source.source.weight
        split = Split(str(folder), stored.manifest["digest"], 0, len(stored), source.source.name or "", weight)
        splits.append(replace(split, packed=packing.seq_len) if "chats" in stored.manifest else split)
    if splits and not sum(split.share for split in splits):
        raise UserError("every source has a weight of 0, or no text")
    return [replace(split, share=split.share / sum(one.share for one in splits)) for split in splits]
