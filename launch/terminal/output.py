"""All printing. Results go to standard output, and everything else to standard error."""

import logging
import os
import sys
import unicodedata
from typing import TextIO


def printable(text: str) -> str:
    """Text from a corpus or a model, without the control characters that a terminal would obey."""
    return "".join(c if c in "\n\t" or unicodedata.category(c) != "Cc" else "\ufffd" for c in text)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def show(text: str, end: str = "\n", out: TextIO | None = None) -> None:
    """A result. If its reader has gone, as `| head -1` does, the rest is dropped without a word."""
    out = out or sys.stdout
    try:
        print(text, end=end, file=out, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), out.fileno())


class _Notes(logging.Handler):
    """The trainer prints nothing. It logs its few notes, which appear here."""

    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


logging.getLogger("widthwise").addHandler(_Notes())
logging.getLogger("widthwise").propagate = False


def _duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * size:
            return f"{seconds / size:.{int(size > 60)}f} {unit}"
    return f"{seconds:.0f} s"


def _size(count: float) -> str:
    unit, size = next((pair for pair in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)) if count >= pair[1]), ("kB", 1e3))
    return f"{count / size:.1f} {unit}"
