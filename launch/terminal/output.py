"""All printing. Results go to standard output, and everything else to standard error."""

import errno
import logging
import os
import sys
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO, cast


def printable(text: str) -> str:
    """Text from a corpus or a model, without the control characters that a terminal would obey."""
    return "".join(c if c in "\n\t" or unicodedata.category(c) != "Cc" else "\ufffd" for c in text)


class _Forgiving:
    """A stream whose reader may go away, as a closed terminal or `| head -1` does. The rest is then dropped."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _dropping_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO):
                os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())

    def write(self, text: str) -> int:
        with self._dropping_errors():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._dropping_errors():
            self._stream.flush()


def forgiving_stderr() -> TextIO:
    return cast(TextIO, _Forgiving(sys.stderr))


def say(message: str) -> None:
    print(message, file=forgiving_stderr(), flush=True)


def show(text: str, end: str = "\n", out: TextIO | None = None) -> None:
    """A result. If its reader has gone, the rest is dropped without a word."""
    out = out or sys.stdout
    try:
        print(text, end=end, file=out, flush=True)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EIO):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), out.fileno())


class _Notes(logging.Handler):
    """The trainer prints nothing. It logs its few notes, which appear here."""

    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


logging.getLogger("widthwise").addHandler(_Notes())
logging.getLogger("widthwise").propagate = False


def format_duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * size:
            return f"{seconds / size:.{int(size > 60)}f} {unit}"
    return f"{seconds:.0f} s"


def format_bytes(count: float) -> str:
    unit, size = next((pair for pair in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)) if count >= pair[1]), ("kB", 1e3))
    return f"{count / size:.1f} {unit}"
