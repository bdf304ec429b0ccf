"""What data.train and data.val name: files, folders, globs and hub data sets."""

import glob
import re
import sysconfig
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from pathlib import Path

from ..config import DataConfig, Source, Sources
from ..errors import UserError
from ..hub import looks_like_name
from .readers.documents import documents
from .readers.text import kind_of, known_extension

HUB = "hf:"
# Tests and generated tables are not typical code, and some installs leave them out.
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini"}
_ABOUT_TABLES = re.compile(r"(readme|licen[cs]e)(\.(md|txt|rst))?|(dataset_infos?|dataset_dict|state)\.json", re.I)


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


def settled(sources: Sources) -> Sources:
    """With each path absolute and each hub name marked, so that they mean the same from any folder."""
    if sources is None or isinstance(sources, str):
        return sources and _settled(sources)
    return tuple(_settled(one) if isinstance(one, str) else replace(one, path=_settled(one.path)) for one in sources)


def _settled(name: str) -> str:
    if name.startswith(HUB):
        return name
    if "/" in name and looks_like_name(name.partition("@")[0]) and not known_extension(Path(name)):
        return HUB + name
    return str(Path(name).expanduser().absolute())


def listed(data: DataConfig, key: str) -> list[Source]:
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
        options["max_tokens"] = data.max_tokens if one.path.startswith(HUB) else None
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


def files_of(key: str, source: Source) -> tuple[list[Path], list[Path]]:
    """The files to read, in order, and those of a folder that only describe its tables."""
    path = Path(source.path)
    if path.is_dir():
        below = (Path(name) for name in glob.iglob("**", root_dir=path, recursive=True))  # without hidden ones
        found = [path / one for one in below if _LITTER.isdisjoint(part.lower() for part in one.parts)]
    elif not path.exists() and re.search(r"[*?[]", source.path):
        root = next(parent for parent in path.parents if parent.is_dir())  # whose own brackets are no pattern
        found = [root / name for name in glob.iglob(str(path.relative_to(root)), root_dir=root, recursive=True)]
    else:
        return [user_file(key, source.path)], []
    found = sorted(one for one in found if not one.is_dir())
    about = [one for one in found if _ABOUT_TABLES.fullmatch(one.name)] if path.is_dir() else []
    if not any(kind_of(one, source.format) != "text" for one in found if one not in about):
        about = []
    if not found:
        raise UserError(f"{key}: there is no file in {path}" if path.is_dir() else f"{key}: no file matches {path}")
    return [one for one in found if one not in about], about


def read_documents(path: Path, data: DataConfig) -> Iterator[Iterable[str]]:
    """One file's documents, each in pieces."""
    return documents(path, listed(replace(data, train=str(path), weights=None), "train")[0])
