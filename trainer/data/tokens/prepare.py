"""Sources to cached shards, and shards to training and validation splits."""

import hashlib
import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from ...config import DataConfig, Source
from ...errors import UserError
from ...run.corpus import Corpus, Split
from ...tokenizer import LibraryTokenizer, Tokenizer, load_tokenizer
from ..sources.find import files_of, is_on_hub, list_sources, real_path, select_files, standard_library
from ..sources.inputs import Input
from ..sources.storage import File
from . import findings, held_out
from .cache.folders import cache_key, made, naming_shortages, root
from .cache.shards import Shards
from .chats.marking import ChatTokenizer, HoldsChatsError
from .chats.packing import Packing, packed
from .encode import bpe, in_place
from .encode.building import Building

MOST_HELD_OUT = 10_000_000
_USUAL_LENGTH = 2048
_log = logging.getLogger(__name__)
_T = TypeVar("_T")


def prepare(data: DataConfig, tokenizer: Tokenizer | None = None, seq_len: int = _USUAL_LENGTH) -> Corpus:
    """Tokenize whatever is not in the cache. Other jobs that do the same share the work.

    `tokenizer` is a run's own, in place of the one that `data` names. Conversations are packed to `seq_len`.
    """
    train = inputs(data, "train") or [standard_library_input(data, "train")]
    trained_on = real_paths(train) if data.val else set()
    val = [open_source(data, "val", source, trained_on) for source in list_sources(data, "val")]
    if data.train is None and not val:
        val = [standard_library_input(data, "val")]
    tokenizer = tokenizer or _tokenizer(data, train, val)
    trains = _splits(train, tokenizer, packing_of(data, "train", seq_len))
    vals = tokenized(val, tokenizer, seq_len)
    copies = [warning for source in train for warning in findings.copies(source)]
    for warning in (*copies, *findings.overlaps(train, val if data.val else [])):
        _log.warning(f"warning: {warning}")
    if not vals:
        pairs = [_with_held_out(split, data, tokenizer.end) for split in trains]
        trains, vals = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    kept = None
    if isinstance(tokenizer, LibraryTokenizer):
        kept = str(made(root(data) / f"tokenizer-{tokenizer.fingerprint[:24]}", tokenizer.save))
    return Corpus(trains[0], vals[0], tuple(trains[1:]), tuple(vals[1:]), kept)


def packing_of(data: DataConfig, key: str, seq_len: int) -> Packing:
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
            split = replace(split, moved=held_out.spread(shards, count, end))
    return replace(split, stop=split.stop - count), replace(split, start=split.stop - count)


def standard_library_input(data: DataConfig, key: str) -> Input:
    train, val = standard_library()
    return _input(data, Source("stdlib", name="stdlib"), list(train if key == "train" else val))


def _input(data: DataConfig, source: Source, paths: list[File]) -> Input:
    return Input(source, paths, root(data), data.start_token, data.chat_template)


def real_paths(found: Sequence[Input]) -> set[str]:
    return {real_path(path) for one in found for path in one.paths}


def real_paths_of(data: DataConfig, key: str) -> set[str]:
    """Of the files that are there. One that is not is refused when it is opened."""
    places: set[str] = set()
    for source in list_sources(data, key):
        with suppress(UserError):
            paths = [] if is_on_hub(source.path) else files_of(f"data.{key}", source)[0]
            places.update(map(real_path, paths))
    return places


def open_source(data: DataConfig, key: str, source: Source, taken: Collection[str]) -> Input:
    if is_on_hub(source.path):
        if key == "val":
            source = replace(source, max_tokens=min(source.max_tokens or MOST_HELD_OUT, MOST_HELD_OUT))
        return _input(data, source, [])
    selection = select_files(f"data.{key}", source, taken)
    for note in selection.notes:
        _log.warning(note)
    return _input(data, source, list(selection.files.values()))


def inputs(data: DataConfig, key: str) -> list[Input]:
    taken = real_paths_of(data, "val") if key == "train" else set()
    return [open_source(data, key, source, taken) for source in list_sources(data, key)]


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
    for one in (one for one in (*train, *val) if one.is_in_place or (one.paths and one.begins_with_ids)):
        raise bpe.tokenizer_needed_error(one.source)
    keys = "".join(cache_key(one.source, f"bpe {data.vocab_size}", one.content) for one in train)
    folder = root(data) / f"bpe-{hashlib.sha256(keys.encode()).hexdigest()[:24]}"
    return load_tokenizer(str(made(folder, lambda draft: bpe.train_bpe(train, data.vocab_size).save(draft))))


def _as_text_or_chats(source: Input, tokenizer: Tokenizer, work: Callable[[Building], _T]) -> tuple[_T, bool]:
    """Only reading a source shows which it holds. Returns the work's result, and whether that is conversations."""
    chats = Building(source, ChatTokenizer(tokenizer, source.chat_template, source.start_token))
    if not chats.exists:
        with suppress(HoldsChatsError):
            return work(Building(source, tokenizer)), False
    return work(chats), True


def _finished(source: Input, tokenizer: Tokenizer, packing: Packing) -> Path:
    if source.is_in_place:
        return in_place.indexed(source, tokenizer)
    folder, holds_chats = _as_text_or_chats(source, tokenizer, Building.finished)
    return packed(source, folder, packing, tokenizer.end) if holds_chats else folder


def stored_shards(found: Sequence[Input], tokenizer: Tokenizer, packing: Packing) -> list[Path]:
    """Each source's folder. It waits for another job only once there is nothing else to do."""
    for one in (one for one in found if not one.is_in_place):
        with naming_shortages(one.cache, one.source.path):
            _as_text_or_chats(one, tokenizer, Building.take_free_work)
    folders = []
    for one in found:
        with naming_shortages(one.cache, one.source.path):
            folders.append(_finished(one, tokenizer, packing))
    return folders


def tokenized(found: Sequence[Input], tokenizer: Tokenizer, seq_len: int = _USUAL_LENGTH) -> list[Split]:
    """Each source whole, with its share: by weight, or else by size."""
    return _splits(found, tokenizer, Packing(seq_len))


def _splits(found: Sequence[Input], tokenizer: Tokenizer, packing: Packing) -> list[Split]:
    splits = []
    for source, folder in zip(found, stored_shards(found, tokenizer, packing), strict=True):
        stored = Shards(folder)
        if warning := findings.padding(source.source.name or "", stored):
            _log.warning(f"warning: {warning}")
        weight = len(stored) if source.source.weight is None else source.source.weight
        split = Split(str(folder), stored.manifest["digest"], 0, len(stored), source.source.name or "", weight)
        splits.append(replace(split, packed=packing.seq_len) if "chats" in stored.manifest else split)
    if splits and not sum(split.share for split in splits):
        raise UserError("every source has a weight of 0, or no text")
    return [replace(split, share=split.share / sum(one.share for one in splits)) for split in splits]
