"""All printing. Results go to standard output, and everything else to standard error."""

import errno
import logging
import os
import sys
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO, cast

_READER_IS_GONE = (errno.EPIPE, errno.EIO)  # a closed pipe, and a closed terminal


def printable(text: str) -> str:
    """Text from a corpus or a model, without the control characters that a terminal would obey."""
    return "".join(c if c in "\n\t" or unicodedata.category(c) != "Cc" else "\ufffd" for c in text)


def _drop_further_output(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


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
            if error.errno in _READER_IS_GONE:
                _drop_further_output(self._stream)

    def write(self, text: str) -> int:
        with self._dropping_errors():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._dropping_errors():
            self._stream.flush()


def forgiving_stderr() -> TextIO:
    """Standard error, as a stream that never raises."""
    return cast(TextIO, _Forgiving(sys.stderr))


def say(message: str) -> None:
    """Print a note or a warning, on standard error."""
    print(message, file=forgiving_stderr(), flush=True)


def show(text: str, end: str = "\n", out: TextIO | None = None) -> None:
    """Print a result, on standard output. If its reader has gone, the rest is dropped without a word."""
    out = out or sys.stdout
    try:
        print(text, end=end, file=out, flush=True)
    except OSError as error:
        if error.errno not in _READER_IS_GONE:
            raise
        _drop_further_output(out)


class _Notes(logging.Handler):
    """The trainer prints nothing. It logs its few notes, which appear here."""

    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


logging.getLogger("widthwise").addHandler(_Notes())
logging.getLogger("widthwise").propagate = False


def format_duration(seconds: float) -> str:
    """A duration in its largest fitting unit: "45 s", "12 min", "3.5 h" or "2.0 d"."""
    for unit, size, decimals in (("d", 86400, 1), ("h", 3600, 1), ("min", 60, 0)):
        if seconds >= 1.5 * size:
            return f"{seconds / size:.{decimals}f} {unit}"
    return f"{seconds:.0f} s"


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count / 1e3:.1f} kB"
