"""What a file's name says it is, and its characters, a piece at a time."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path
from typing import IO

from fsspec.compression import compr

from ...errors import UserError

LONGEST_DOCUMENT = 100_000_000  # characters in one row of a table; a text file is streamed, and has no limit
_PIECE = 2**20  # characters
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
_KINDS = {f".{kind}": kind for kind in ("json", "jsonl", "csv", "tsv", "parquet", "arrow")}
_KINDS |= {".ndjson": "jsonl", ".tab": "tsv", ".pq": "parquet", ".feather": "arrow", ".txt": "text", ".md": "text"}
_NOT_READ = dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".rar"), "unpack it, and name the folder")
_NOT_READ |= dict.fromkeys((".xlsx", ".xls", ".ods"), "save it as CSV")
_NOT_READ |= dict.fromkeys((".pdf", ".doc", ".docx", ".epub", ".rtf"), "save it as text")
_OTHER_ENCODING = "if it is text, name its encoding, as in data.encoding=utf-16 or data.encoding=cp1252"


def _extension(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def known_extension(path: Path) -> bool:
    return path.suffix.lower() in COMPRESSIONS | _KINDS | _NOT_READ


def kind_of(path: Path, asked: str | None) -> str:
    if not asked and (fix := _NOT_READ.get(_extension(path))):
        raise UserError(f"{path} is a {_extension(path)} file, which is not read; {fix}")
    return asked or _KINDS.get(_extension(path), "text")


def codec(encoding: str | None) -> str:
    return "utf-8-sig" if not encoding or encoding.lower() in ("utf-8", "utf8") else encoding


def too_long(place: str) -> UserError:
    return UserError(
        f"{place} is over the limit of {LONGEST_DOCUMENT:,} characters for one document; "
        "split it, or save it as a text file of its own"
    )


def require_text(piece: str, path: Path, encoding: str | None) -> str:
    if "\0" in piece:
        raise UserError(f"{path} has NUL bytes, so it is not {encoding} text; {_OTHER_ENCODING}")
    return piece


@contextmanager
def decoding(path: Path, encoding: str | None) -> Iterator[None]:
    """Names the file and the fix, for what goes wrong between its bytes and its characters."""
    try:
        "".encode(codec(encoding))
    except LookupError:
        raise UserError(f"data.encoding={encoding} is not an encoding that Python knows") from None
    try:
        yield
    except UnicodeError as error:
        cause = getattr(error, "reason", error)
        raise UserError(f"{path} is not {encoding} text ({cause}); {_OTHER_ENCODING}") from None
    except UserError:
        raise
    except Exception as error:  # each compression has its own kinds
        raise UserError(f"{path} cannot be read, or is corrupt: {error}") from None


@contextmanager
def unpacked(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as raw:
        compression = COMPRESSIONS.get(path.suffix.lower())
        yield compr[compression](raw, mode="rb") if compression else raw


@contextmanager
def opened(path: Path, encoding: str | None) -> Iterator[TextIOWrapper]:
    with decoding(path, encoding), unpacked(path) as file:
        yield TextIOWrapper(file, codec(encoding))


def pieces(path: Path, encoding: str | None) -> Iterator[str]:
    with opened(path, encoding) as file:
        while piece := file.read(_PIECE):
            yield require_text(piece, path, encoding)


def lines(path: Path, encoding: str | None) -> Iterator[str]:
    """Each with its line end, which is always a newline. A line past the limit is refused before it is held whole."""
    with opened(path, encoding) as file:
        for number in itertools.count(1):
            limit = LONGEST_DOCUMENT if number == 1 else 6 * LONGEST_DOCUMENT  # a JSON escape takes six characters
            if not (line := file.readline(limit + 1)):
                return
            if len(line) > limit:
                raise too_long(f"{path}, line {number}")
            yield require_text(line, path, encoding) if number == 1 else line
