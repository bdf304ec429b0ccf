"""What data.train and data.val name: files, folders, globs, URLs and hub data sets."""

import os
import re
import sysconfig
import zlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import fields, replace
from pathlib import Path

from ...config import DataConfig, Source, Sources
from ...errors import UserError
from ...hub import looks_like_name
from . import storage
from .readers.documents import documents
from .readers.text import known_extension
from .selection import Selection
from .storage import File

HUB = "hf:"
# Tests and generated tables are not typical code, and some installs leave them out.
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini"}


def standard_library() -> tuple[list[Path], list[Path]]:
    """Python's own modules: those to train on, and the one in twenty that is held out."""
    root = Path(sysconfig.get_path("stdlib"))
    tops = [top for top in root.iterdir() if top.name not in _NOT_LIBRARY]
    found = [path for top in tops for path in (top.rglob("*.py") if top.is_dir() else [top])]
    train: list[Path] = []
    val: list[Path] = []
    for path in sorted(found):
        name = path.relative_to(root)
        if path.suffix == ".py" and _NOT_LIBRARY.isdisjoint(name.parts) and "_sysconfigdata" not in path.name:
            (train if zlib.crc32(name.as_posix().encode()) % 20 else val).append(path)
    return train, val


def with_absolute_paths(sources: Sources) -> Sources:
    """With each path absolute and each hub name marked, so that they mean the same from any folder."""
    if sources is None or isinstance(sources, str):
        return sources and _settled(sources)
    return tuple(_settled(one) if isinstance(one, str) else replace(one, path=_settled(one.path)) for one in sources)


def is_on_hub(name: str) -> bool:
    """A data set by name. An hf:// address names files."""
    return name.startswith(HUB) and not storage.is_url(name)


def _settled(name: str) -> str:
    if storage.is_url(name):
        return storage.settled_url(name)
    if name.startswith(HUB):
        return name
    if "/" in name and looks_like_name(name.partition("@")[0]) and not known_extension(Path(name)):
        return HUB + name
    return str(Path(name).expanduser().absolute())


def list_sources(data: DataConfig, key: str) -> list[Source]:
    """The sources of `key`, train or val, each with its name and with the section's options filled in."""
    given = getattr(data, key)
    if given == "":
        raise UserError(f"data.{key} is empty; name a file, or leave it out")
    entries = [
        Source(one) if isinstance(one, str) else one for one in ([given] if isinstance(given, str) else given or ())
    ]
    weights = (data.weights if key == "train" else None) or [one.weight for one in entries]
    if len(weights) != len(entries) or len({weight is None for weight in weights}) > 1:
        raise UserError(f"give a weight for each of the {len(entries)} sources of data.{key}, or for none")
    found: list[Source] = []
    for one, weight in zip(entries, weights, strict=True):
        options = {f.name: getattr(data, f.name) for f in fields(Source) if hasattr(data, f.name)}
        options["split"] = data.split if key == "train" else data.val_split
        options["max_tokens"] = data.max_tokens if is_on_hub(one.path) else None
        name = re.sub(r"[^\w-]+", "_", one.name or _short_name(one.path)).strip("_") or "source"
        name += f"-{len(found) + 1}" if any(other.name == name for other in found) else ""
        unset = {option: value for option, value in options.items() if getattr(one, option) is None}
        found.append(replace(one, weight=weight, name=name, **unset))
    return found


def _short_name(path: str) -> str:
    plain = [part for part in Path(path.removeprefix(HUB)).parts if "*" not in part]
    return plain[-1].partition(".")[0] if plain else ""


def user_file(key: str, name: str) -> Path:
    if not Path(name).is_file():
        raise UserError(f"{key}: there is no file {name}" + (f"; several are '{key}=[A,B]'" if "," in name else ""))
    return Path(name)


def _found(key: str, name: str) -> tuple[dict[str, File], bool]:
    """The files that it names, and whether it names a folder of them."""
    is_url, is_pattern = storage.is_url(name), bool(storage.PATTERN.search(name))
    if not (is_url and is_pattern):
        # Megatron names a pair of files by what they share, and makes a folder of that name for its cache.
        is_own_folder = os.path.isdir(name) and os.listdir(name) != ["cache"]
        for one in (f"{name[:-4]}.bin" if name.endswith(".idx") else name, name, f"{name}.bin"):
            if one != name and (is_own_folder or not storage.file_at(f"{one[:-4]}.idx")):
                continue
            if file := storage.file_at(one):
                return {file.name: file}, False
    if is_folder := os.path.isdir(name) or (is_url and not is_pattern):
        found = storage.found_under(name)
        found = {one: file for one, file in found.items() if _LITTER.isdisjoint(one.lower().split("/"))}
    elif not is_pattern:
        return {name: user_file(key, name)}, False
    else:
        if is_url:
            root = storage.PATTERN.split(name)[0].rpartition("/")[0]
        else:
            root = str(next(parent for parent in Path(name).parents if parent.is_dir()))  # its brackets are no pattern
        found = storage.found_under(root, name.removeprefix(f"{root.rstrip('/')}/"))
    if not found:
        raise UserError(f"{key}: there is no file in {name}" if is_folder else f"{key}: no file matches {name}")
    return found, is_folder


def real_path(file: File) -> str:
    """The same for a file and a link to it."""
    return os.path.realpath(file) if isinstance(file, Path) else file.url


def select_files(key: str, source: Source, taken: Collection[str] = ()) -> Selection:
    """`taken` has the places of the other key's files: what validates is not trained on."""
    found, is_folder = _found(key, source.path)
    selection = Selection(key, source, found)
    if is_folder and not source.as_is:
        selection.cloned_data_set()
        selection.saved_data_sets()
    if not source.as_is:
        selection.litter()
    selection.token_files()
    if is_folder:
        selection.descriptions()
    if source.as_is or len(found) == 1:
        return selection
    if is_folder:
        selection.tools()
    shared = [name for name, file in selection.files.items() if real_path(file) in taken] if taken else []
    selection.leave_out(f"in {'data.val' if key == 'data.train' else 'data.train'} too", shared)
    selection.copies()
    selection.one_split()
    if is_folder:
        selection.gaps()
        selection.mixed_kinds()
    return selection


def files_of(key: str, source: Source) -> tuple[list[File], list[File]]:
    """The files to read, in order, and those of a folder that are not part of the corpus."""
    selection = select_files(key, source)
    return list(selection.files.values()), selection.left_out


def read_documents(path: Path, data: DataConfig) -> Iterator[Iterable[str]]:
    """One file's documents, each in pieces."""
    return documents(path, list_sources(replace(data, train=str(path), weights=None), "train")[0])
