"""A config's sources as `Input`s, with the files of data.val kept out of data.train."""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from ...config import DataConfig, Source
from ...errors import UserError
from ..sources.find import files_of, is_on_hub, list_sources, real_path, select_files, standard_library
from ..sources.inputs import Input
from ..sources.storage import File
from .cache.folders import cache_root

MOST_HELD_OUT = 10_000_000  # tokens, of each source
_log = logging.getLogger(__name__)


def inputs(data: DataConfig, key: str) -> list[Input]:
    """Open each source of `key`, which is train or val."""
    taken = real_paths_of(data, "val") if key == "train" else set()
    return [open_source(data, key, source, taken) for source in list_sources(data, key)]


def open_source(data: DataConfig, key: str, source: Source, taken: Collection[str]) -> Input:
    """Find the source's files, but for those whose real paths are `taken`, and tell the user what was left out."""
    if is_on_hub(source.path):
        if key == "val":
            source = replace(source, max_tokens=min(source.max_tokens or MOST_HELD_OUT, MOST_HELD_OUT))
        return _input(data, source, paths=[])
    selection = select_files(f"data.{key}", source, taken)
    for note in selection.notes:
        _log.warning(note)
    return _input(data, source, list(selection.files.values()))


def standard_library_input(data: DataConfig, key: str) -> Input:
    """The default source of `key`, for a config that names no data."""
    train, val = standard_library()
    paths = train if key == "train" else val
    return _input(data, Source("stdlib", name="stdlib"), list(paths))


def _input(data: DataConfig, source: Source, paths: list[File]) -> Input:
    return Input(source, paths, cache_root(data), data.start_token, data.chat_template)


def real_paths(sources: Sequence[Input]) -> set[str]:
    return {real_path(path) for source in sources for path in source.paths}


def real_paths_of(data: DataConfig, key: str) -> set[str]:
    """The real paths of the files of data.`key`. A source that is missing adds none, and is refused when opened."""
    paths: set[str] = set()
    for source in list_sources(data, key):
        if is_on_hub(source.path):
            continue
        with suppress(UserError):
            files, _ = files_of(f"data.{key}", source)
            paths.update(real_path(file) for file in files)
    return paths
