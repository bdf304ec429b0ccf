"""What a file's name says it is, and its characters, a piece or a line at a time."""

import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from typing import IO, NamedTuple

from fsspec.compression import compr

from ....errors import UserError
from ..storage import File, open_bytes

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

LONGEST_DOCUMENT = 100_000_000  # characters in one row of a table; a text file is streamed, and has no limit
PIECE = 2**20  # characters that are read at a time
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
KINDS = {
    ".txt": "text",
    ".md": "text",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".bin": "tokens",
    ".npy": "tokens",
    ".ds": "tokens",
}
# Extensions that are not read, and what to do with such a file.
_UNSUPPORTED = {
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".rar"), "unpack it, and name the folder"),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "save it as CSV"),
    **dict.fromkeys((".pdf", ".doc", ".docx", ".epub", ".rtf"), "save it as text"),
    ".npz": "save its array of token ids with numpy.save",
}
# The first bytes of files that are not text, with what they are and how to read them.
_SIGNATURES = {
    b"PAR1": "Parquet; use data.format=parquet",
    b"ARROW1": "Arrow; use data.format=arrow",
    b"\x1f\x8b": "gzip; end its name in .gz",
    b"\x28\xb5\x2f\xfd": "zstd; end its name in .zst",
}
_ZSTD_WINDOW_BITS = 31  # as in zstd --long=31
_LONGEST_ESCAPE = len("\\u0000")

# What a file's name says.


def split_extension(name: str) -> tuple[str, str]:
    """The name without its last extension, and that extension in lower case, with its dot."""
    stem, dot, extension = name.rpartition(".")
    if not stem or "/" in extension:
        return name, ""
    return stem, dot + extension.lower()


def _last_extension(path: File) -> str:
    return split_extension(path.name)[1]


def is_compressed(path: File) -> bool:
    return _last_extension(path) in COMPRESSIONS


def unpacked_name(name: str) -> str:
    """The name without the extension of its compression, if it has one."""
    stem, extension = split_extension(name)
    return stem if extension in COMPRESSIONS else name


def extension_of(path: File) -> str:
    """The extension of the file's content: .jsonl for a.jsonl.gz."""
    return split_extension(unpacked_name(path.name))[1]


def known_extension(path: File) -> bool:
    """Whether the name ends as a data file's does, even if that kind is not read."""
    return _last_extension(path) in COMPRESSIONS | KINDS | _UNSUPPORTED


def kind_of(path: File, asked: str | None) -> str:
    """The format to read a file as: the one that was asked for, or that of its extension, or else text."""
    if asked:
        return asked
    extension = extension_of(path)
    if extension in _UNSUPPORTED:
        raise UserError(f"{path} is a {extension} file, which is not read; {_UNSUPPORTED[extension]}")
    return KINDS.get(extension, "text")


# From bytes to characters.


def codec(encoding: str | None) -> str:
    """Python's codec for data.encoding. That for UTF-8 skips a byte order mark."""
    if not encoding or encoding.lower() in ("utf-8", "utf8"):
        return "utf-8-sig"
    return encoding


@contextmanager
def unpacked(path: File) -> Iterator[IO[bytes]]:
    """The file's bytes, decompressed if its name says that they are compressed."""
    compression = COMPRESSIONS.get(_last_extension(path))
    with open_bytes(path) as raw:
        if compression is None:
            yield raw
        elif compression == "zstd":
            yield zstd.open(raw, options={zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_BITS})  # type: ignore[misc]
        else:
            yield compr[compression](raw, mode="rb")


@contextmanager
def opened(path: File, encoding: str | None, lenient: bool = False) -> Iterator[TextIOWrapper]:
    """The file as text. If `lenient`, an undecodable byte becomes a lone surrogate, for the caller to replace."""
    errors = "surrogateescape" if lenient else "strict"
    with decoding(path, encoding), unpacked(path) as file:
        yield TextIOWrapper(file, codec(encoding), errors)


@contextmanager
def decoding(path: File, encoding: str | None) -> Iterator[None]:
    """Names the file and the fix, for whatever goes wrong between its bytes and its characters."""
    try:
        "".encode(codec(encoding))
    except LookupError:
        raise UserError(f"data.encoding={encoding} is not an encoding that Python knows") from None
    try:
        yield
    except UnicodeError as error:
        reason = getattr(error, "reason", error)
        raise _not_text_error(path, f"{path} is not {encoding} text ({reason})") from None
    except UserError:
        raise
    except Exception as error:  # each compression has its own kinds
        raise unreadable_error(path, error, f"{path} cannot be read, or is corrupt: {error}") from None


def require_text(piece: str, path: File, encoding: str | None, lenient: bool = False) -> str:
    """Return the piece, unless it has NULs. If `lenient`, refuse only UTF-16 that is being taken for UTF-8."""
    if "\0" in piece and (not lenient or _looks_like_utf16(piece)):
        raise _not_text_error(path, f"{path} has NUL bytes, so it is not {encoding} text")
    return piece


def _looks_like_utf16(piece: str) -> bool:
    """Whether every other character is a NUL, in much of the piece's start."""
    start = piece[:4096]
    return len(re.findall("\0[^\0]\0", start)) > 1 + len(start) // 8


def _not_text_error(path: File, message: str) -> UserError:
    with unpacked(path) as file:
        head = file.read(8)
    for signature, kind_and_fix in _SIGNATURES.items():
        if head.startswith(signature):
            return UserError(f"{path} is not text, but {kind_and_fix}")
    return UserError(
        f"{message}; if it is text, name its encoding, as in data.encoding=utf-16 or data.encoding=cp1252, "
        "or use data.bad_characters=replace if only a few characters are bad"
    )


def unreadable_error(path: File | str, error: Exception, message: str) -> UserError:
    """An error with that message, unless the cause was a lack of memory, which is no fault of the file."""
    if isinstance(error, MemoryError) or "not enough memory" in str(error):
        return UserError(f"there is not enough memory to read {path}; give the job more, or split the file")
    return UserError(message)


# The limit on the length of a row.


def unescaped_length(piece: str) -> int:
    """About how many characters a piece of JSON stands for, once its escapes are decoded."""
    estimate = len(piece) - piece.count("\\") - 4 * piece.count("\\u")
    return max(estimate, len(piece) // _LONGEST_ESCAPE)


def is_too_long(characters: int) -> bool:
    return characters > 1.01 * LONGEST_DOCUMENT  # with room for a row's other cells


def too_long(place: str) -> UserError:
    return UserError(
        f"{place} is over the limit of {LONGEST_DOCUMENT:,} characters for one document; "
        "split it, or save it as a text file of its own"
    )


# Pieces, lines and documents.


def pieces(path: File, encoding: str | None, lenient: bool = False) -> Iterator[str]:
    """The file's text, `PIECE` characters at a time."""
    with opened(path, encoding, lenient) as file:
        while piece := file.read(PIECE):
            yield require_text(piece, path, encoding, lenient)


def lines(path: File, encoding: str | None, lenient: bool = False) -> Iterator[str]:
    """The file's lines, each with its line end, which is always a newline."""
    with opened(path, encoding, lenient) as file:
        for number in itertools.count(1):
            line = file.readline(PIECE)
            if not line:
                return
            if len(line) == PIECE:
                line = _finish_long_line(file, line, f"{path}, line {number}")
            if number == 1:
                require_text(line, path, encoding, lenient)
            yield line


def _finish_long_line(file: TextIOWrapper, start: str, place: str) -> str:
    """The whole line that begins with `start`. One that is past the limit is refused before it is held whole."""
    parts = [start]
    length = 0
    while len(parts[-1]) == PIECE and not parts[-1].endswith("\n"):
        length += unescaped_length(parts[-1])
        if is_too_long(length):
            raise too_long(place)
        parts.append(file.readline(PIECE))
    return "".join(parts)


def looks_like_json_lines(start: str, path: File) -> bool:
    """Whether a file that begins with `start` has a JSON object on each of its first two lines."""
    if not start.lstrip().startswith("{"):
        return False
    filled_lines = [line for line in start.split("\n", 20)[:20] if line.strip()]
    try:
        rows = [json.loads(line, strict=False) for line in filled_lines[:2]]
    except (ValueError, RecursionError):
        return False
    if not all(isinstance(row, dict) and row for row in rows):
        return False
    # One line alone counts only in a file with no extension, since a notebook or a source map is such a line.
    return len(rows) > 1 or not extension_of(path)


class _Fragment(NamedTuple):
    document: int  # the index of the one that it is part of
    text: str


def split_documents(pieces: Iterable[str], separator: str) -> Iterator[Iterator[str]]:
    """The documents between the separators, each in pieces. A line end on either side belongs to the separator."""
    fragments = _fragments(pieces, separator.replace("\\n", "\n"))
    for _, same_document in itertools.groupby(fragments, key=lambda fragment: fragment.document):
        yield (fragment.text for fragment in same_document)


def _fragments(pieces: Iterable[str], separator: str) -> Iterator[_Fragment]:
    pattern = re.compile(f"\n?{re.escape(separator)}\n?")
    longest_match = len(separator) + 2
    document = 0
    buffer = ""
    for piece in itertools.chain(pieces, [None]):
        if piece is None:  # the file has ended
            safe_end = len(buffer)
        else:
            buffer += piece
            safe_end = len(buffer) - longest_match  # a separator may straddle two pieces
        start = 0
        for match in pattern.finditer(buffer):
            if match.start() >= safe_end:
                break
            yield _Fragment(document, buffer[start : match.start()])
            document += 1
            start = match.end()
        if start < safe_end:
            yield _Fragment(document, buffer[start:safe_end])
        buffer = buffer[max(start, safe_end) :]
