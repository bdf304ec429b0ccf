"""A run's tokens, found again. Only a source whose shards are gone or corrupt needs its files."""

import logging
from dataclasses import replace
from pathlib import Path

from ..config import DataConfig
from ..errors import UserError
from ..tokenizer import Tokenizer
from ..tracking.corpus import Corpus, Split
from . import _cache, sources
from ._integrity import fault_in
from .prepare import _opened, _packing_of, _places, _places_of, _standard_library, _stored, inputs
from .shards import Shards

_log = logging.getLogger(__name__)


def _made_again(data: DataConfig, key: str, index: int, tokenizer: Tokenizer, seq_len: int) -> Path:
    packing = _packing_of(data, key, seq_len)
    if not (listed := sources.listed(data, key)):
        return _stored([_standard_library(data, key)], tokenizer, packing)[0]
    if key == "train":
        taken = _places_of(data, "val")
    else:
        try:
            taken = _places(inputs(data, "train"))
        except UserError:
            taken = set()
    return _stored([_opened(data, key, listed[index], taken)], tokenizer, packing)[0]


def _holds(folder: Path, split: Split) -> bool:
    return bool(Shards(folder).manifest["digest"] == split.digest)


def _folder_of(split: Split, data: DataConfig, key: str, index: int, tokenizer: Tokenizer, moved: bool) -> Path:
    folder = _cache.root(data) / Path(split.folder).name if moved else Path(split.folder)
    if not (fault := fault_in(folder)) and _holds(folder, split):
        return folder
    fault = fault or f"{folder} holds other tokens"
    _log.warning(f"Preparing {split.name or 'the data'} again, since {fault}")
    try:
        folder = _made_again(data, key, index, tokenizer, split.packed)
    except UserError as error:
        fix = f"Point data.cache= at a copy of the shards, or data.{key}= at the original"
        raise UserError(f"{fault}, and its source cannot be read: {error}. {fix}") from None
    if not _holds(folder, split):
        raise UserError(
            f"{fault}, and the text of data.{key} is not what this run began with; point data.{key}= at the original"
        )
    if not Shards(folder)._sums:
        _log.warning("warning: its lengths and a sample of its tokens are as before; the rest cannot be compared")
    return folder


def restored(corpus: Corpus, data: DataConfig, tokenizer: Tokenizer, moved: bool = False) -> Corpus:
    """`moved`: data.cache names another place than the one that the shards were made in."""
    folders: dict[str, str] = {}
    for key, splits in (("train", corpus.trains), ("val", corpus.vals)):
        for index, split in enumerate(splits):
            if split.folder not in folders:
                folders[split.folder] = str(_folder_of(split, data, key, index, tokenizer, moved))
    train, *more_train = (replace(split, folder=folders[split.folder]) for split in corpus.trains)
    val, *more_val = (replace(split, folder=folders[split.folder]) for split in corpus.vals)
    return replace(corpus, train=train, val=val, more_train=tuple(more_train), more_val=tuple(more_val))
