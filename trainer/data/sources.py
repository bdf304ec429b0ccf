"""Files to documents. A document arrives in pieces, so that a huge text file is never held whole."""

import sysconfig
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..config import DataConfig
from ..errors import UserError
from .tables import TABLE_FORMATS, read_table

_PIECE = 2**22  # characters
_NOT_READ = {".csv", ".tsv", ".xlsx", ".gz", ".bz2", ".xz", ".zst", ".zip"}
# Tests and generated tables are not typical code, and some installs leave them out.
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}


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


def user_file(key: str, name: str) -> Path:
    path = Path(name)
    if path.is_dir():
        raise UserError(f"{key}: {path} is a folder; name one file")
    if not path.is_file():
        raise UserError(f"{key}: there is no file {path}")
    if path.suffix.lower() in _NOT_READ:
        raise UserError(f"{key}: {path} is a {path.suffix} file; give it as uncompressed text, JSON Lines or Parquet")
    return path


def read_documents(path: Path, data: DataConfig) -> Iterator[Iterable[str]]:
    """A table has one document a row; any other file is one document."""
    if path.suffix.lower() in TABLE_FORMATS:
        yield from ([text] for text in read_table(path, data.text_column))
    else:
        yield _read_text(path, data.encoding)


def _read_text(path: Path, encoding: str) -> Iterator[str]:
    fix = "if it is text, name its encoding, as in data.encoding=utf-16 or data.encoding=cp1252"
    try:
        with path.open(encoding="utf-8-sig" if encoding.lower() in ("utf-8", "utf8") else encoding) as file:
            while piece := file.read(_PIECE):
                if "\0" in piece:
                    raise UserError(f"{path} has NUL bytes, so it is not {encoding} text; {fix}")
                yield piece
    except UnicodeError as error:
        raise UserError(f"{path} is not {encoding} text ({getattr(error, 'reason', error)}); {fix}") from None
    except LookupError:
        raise UserError(f"data.encoding={encoding} is not an encoding that Python knows") from None
