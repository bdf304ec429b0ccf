"""What a file's name says it is, and its characters, a piece at a time."""

import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from typing import IO

from fsspec.compression import compr

from ....errors import UserError
from ..storage import File, open_bytes

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

LONGEST_DOCUMENT = 100_000_000  # characters in one row of a table; a text file is streamed, and has no limit
PIECE = 2**20  # characters
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
KINDS = {f".{kind}": kind for kind in ("json", "jsonl", "csv", "tsv", "parquet", "arrow")}
KINDS |= {".ndjson": "jsonl", ".tab": "tsv", ".pq": "parquet", ".feather": "arrow", ".txt": "text", ".md": "text"}
KINDS |= dict.fromkeys((".bin", ".npy", ".ds"), "tokens")
_NOT_READ = dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".rar"), "unpack it, and name the folder")
_NOT_READ |= dict.fromkeys((".xlsx", ".xls", ".ods"), "save it as CSV")
_NOT_READ |= dict.fromkeys((".pdf", ".doc", ".docx", ".epub", ".rtf"), "save it as text")
_NOT_READ |= {".npz": "save its array of token ids with numpy.save"}
_OTHER_ENCODING = "if it is text, name its encoding, as in data.encoding=utf-16 or data.encoding=cp1252"
_REPLACING = "or use data.bad_characters=replace if only a few characters are bad"
_LONGEST_WINDOW = 31  # bits, as in zstd --long=31
_SIGNATURES = {b"PAR1": "Parquet; use data.format=parquet", b"ARROW1": "Arrow; use data.format=arrow"}
_SIGNATURES |= {b"\x1f\x8b": "gzip; end its name in .gz", b"\x28\xb5\x2f\xfd": "zstd; end its name in .zst"}


def split_extension(name: str) -> tuple[str, str]:
    stem, dot, extension = name.rpartition(".")
    return (stem, dot + extension.lower()) if stem and "/" not in extension else (name, "")


def last_extension(path: File) -> str:
    return split_extension(path.name)[1]


def unpacked_name(name: str) -> str:
    stem, extension = split_extension(name)
    return stem if extension in COMPRESSIONS else name


def extension_of(path: File) -> str:
    return split_extension(unpacked_name(path.name))[1]


def known_extension(path: File) -> bool:
    return last_extension(path) in COMPRESSIONS | KINDS | _NOT_READ


def kind_of(path: File, asked: str | None) -> str:
    if not asked and (fix := _NOT_READ.get(extension_of(path))):
        raise UserError(f"{path} is a {extension_of(path)} file, which is not read; {fix}")
    return asked or KINDS.get(extension_of(path), "text")


def codec(encoding: str | None) -> str:
    return "utf-8-sig" if not encoding or encoding.lower() in ("utf-8", "utf8") else encoding


def too_long(place: str) -> UserError:
    return UserError(
        f"{place} is over the limit of {LONGEST_DOCUMENT:,} characters for one document; "
        "split it, or save it as a text file of its own"
    )


def require_text(piece: str, path: File, encoding: str | None, lenient: bool = False) -> str:
    """Even a lenient reading refuses UTF-16 that is taken for UTF-8, in which every other character is a NUL."""
    if "\0" in piece and (not lenient or len(re.findall("\0[^\0]\0", piece[:4096])) > 1 + len(piece[:4096]) // 8):
        raise _not_text(path, f"{path} has NUL bytes, so it is not {encoding} text")
    return piece


def _not_text(path: File, message: str) -> UserError:
    with unpacked(path) as file:
        head = file.read(8)
    if seems := next((fix for signature, fix in _SIGNATURES.items() if head.startswith(signature)), None):
        return UserError(f"{path} is not text, but {seems}")
    return UserError(f"{message}; {_OTHER_ENCODING}, {_REPLACING}")


def unreadable_error(path: File | str, error: Exception, otherwise: str) -> UserError:
    if isinstance(error, MemoryError) or "not enough memory" in str(error):
        return UserError(f"there is not enough memory to read {path}; give the job more, or split the file")
    return UserError(otherwise)


@contextmanager
def decoding(path: File, encoding: str | None) -> Iterator[None]:
    """Names the file and the fix, for what goes wrong between its bytes and its characters."""
    try:
        "".encode(codec(encoding))
    except LookupError:
        raise UserError(f"data.encoding={encoding} is not an encoding that Python knows") from None
    try:
        yield
    except UnicodeError as error:
        raise _not_text(path, f"{path} is not {encoding} text ({getattr(error, 'reason', error)})") from None
    except UserError:
        raise
    except Exception as error:  # each compression has its own kinds
        raise unreadable_error(path, error, f"{path} cannot be read, or is corrupt: {error}") from None


@contextmanager
def unpacked(path: File) -> Iterator[IO[bytes]]:
    with open_bytes(path) as raw:
        compression = COMPRESSIONS.get(last_extension(path))
        if compression == "zstd":
            yield zstd.open(raw, options={zstd.DecompressionParameter.window_log_max: _LONGEST_WINDOW})  # type: ignore[misc]
        else:
            yield compr[compression](raw, mode="rb") if compression else raw


@contextmanager
def opened(path: File, encoding: str | None, lenient: bool = False) -> Iterator[TextIOWrapper]:
    """`lenient`: an undecodable byte becomes a lone surrogate, for the caller to replace and count."""
    with decoding(path, encoding), unpacked(path) as file:
        yield TextIOWrapper(file, codec(encoding), "surrogateescape" if lenient else "strict")


def pieces(path: File, encoding: str | None, lenient: bool = False) -> Iterator[str]:
    with opened(path, encoding, lenient) as file:
        while piece := file.read(PIECE):
            yield require_text(piece, path, encoding, lenient)


def is_too_long(characters: int) -> bool:
    return characters > 1.01 * LONGEST_DOCUMENT  # with room for a row's other cells


def unescaped_length(piece: str) -> int:
    return len(piece) - piece.count("\\") - 4 * piece.count("\\u")


def lines(path: File, encoding: str | None, lenient: bool = False) -> Iterator[str]:
    """Each with its line end, which is always a newline. A line past the limit is refused before it is held whole."""
    with opened(path, encoding, lenient) as file:
        for number in itertools.count(1):
            parts, length = [file.readline(PIECE)], 0
            while len(parts[-1]) == PIECE and not parts[-1].endswith("\n"):
                if is_too_long(length := length + max(PIECE // 6, unescaped_length(parts[-1]))):
                    raise too_long(f"{path}, line {number}")
                parts.append(file.readline(PIECE))
            if not (line := "".join(parts)):
                return
            del parts
            yield require_text(line, path, encoding, lenient) if number == 1 else line


def looks_like_json_lines(start: str, path: File) -> bool:
    """One line alone counts only in a file with no extension, since a notebook or a source map is such a line."""
    if not start.lstrip().startswith("{"):
        return False
    first = [line for line in start.split("\n", 20)[:20] if line.strip()][:2]
    try:
        rows = [json.loads(line, strict=False) for line in first]
    except (ValueError, RecursionError):
        return False
    return all(isinstance(row, dict) and row for row in rows) and (len(rows) > 1 or not extension_of(path))


def split_at(separator: str, pieces: Iterable[str]) -> Iterator[Iterator[str]]:
    """Documents, each in pieces. A line end on either side of the separator belongs to it."""
    separator = separator.replace("\\n", "\n")
    found, margin = re.compile(f"\n?{re.escape(separator)}\n?"), len(separator) + 2

    def numbered() -> Iterator[tuple[int, str]]:
        number, held = 0, ""
        for piece in itertools.chain(pieces, [None]):
            held, start = held + (piece or ""), 0
            safe = len(held) if piece is None else len(held) - margin  # a separator may straddle two pieces
            for match in itertools.takewhile(lambda match: match.start() < safe, found.finditer(held)):  # noqa: B023
                yield number, held[start : match.start()]
                number, start = number + 1, match.end()
            if start < safe:
                yield number, held[start:safe]
            held = held[max(start, safe) :]

    return ((piece for _, piece in some) for _, some in itertools.groupby(numbered(), lambda pair: pair[0]))
