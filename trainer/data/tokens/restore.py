"""A run's tokens, found again. Only a source whose shards are gone or corrupt needs its files."""

import logging
from dataclasses import replace
from pathlib import Path

from ...config import DataConfig
from ...errors import UserError
from ...run.corpus import Corpus, Split
from ...tokenizer import Tokenizer
from ..sources.find import list_sources
from .cache.folders import root
from .cache.integrity import fault_in
from .cache.shards import Shards
from .prepare import inputs, open_source, packing_of, real_paths, real_paths_of, standard_library_input, stored_shards

_log = logging.getLogger(__name__)


def _made_again(data: DataConfig, key: str, index: int, tokenizer: Tokenizer, seq_len: int) -> Path:
    packing = packing_of(data, key, seq_len)
    if not (listed := list_sources(data, key)):
        return stored_shards([standard_library_input(data, key)], tokenizer, packing)[0]
    if key == "train":
        taken = real_paths_of(data, "val")
    else:
        try:
            taken = real_paths(inputs(data, "train"))
        except UserError:
            taken = set()
    return stored_shards([open_source(data, key, listed[index], taken)], tokenizer, packing)[0]


def _holds(folder: Path, split: Split) -> bool:
    return bool(Shards(folder).manifest["digest"] == split.digest)


def _folder_of(split: Split, data: DataConfig, key: str, index: int, tokenizer: Tokenizer, moved: bool) -> Path:
    folder = root(data) / Path(split.folder).name if moved else Path(split.folder)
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
    if not Shards(folder).sums:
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
