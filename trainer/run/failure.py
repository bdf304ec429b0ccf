"""How a failing rank tells the launcher why: one marked line in its output.

A file would not do, because the cause may be a full disk.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_MARK = b"widthwise-failure "
HARDWARE = "hardware"  # a suspect; fallback.py has the others


class Failure(NamedTuple):
    message: str
    final: bool  # starting again would end the same way


class Blamed(Failure):
    """A failure with a `suspect`, which is HARDWARE or a fast path, and the `host` on which it showed."""

    suspect: str
    host: str

    def __new__(cls, message: str, final: bool, suspect: str, host: str) -> "Blamed":
        failure = super().__new__(cls, message, final)
        failure.suspect = suspect
        failure.host = host
        return failure


def likeliest_cause(failures: list[Failure]) -> Failure:
    """One rank's failure makes the others fail too. So this is the first that is final, or else has a suspect."""
    return max(failures, key=lambda failure: (failure.final, isinstance(failure, Blamed)))


def failure_from(message: str, final: bool, *blame: str) -> Failure:
    """The inverse of `as_list`."""
    return Blamed(message, final, *blame) if blame else Failure(message, final)


def as_list(failure: Failure) -> list[str | bool]:
    """The failure as it travels between processes."""
    blame = [failure.suspect, failure.host] if isinstance(failure, Blamed) else []
    return [failure.message, failure.final, *blame]


def failure_line(message: str, final: bool, *blame: str) -> str:
    """`blame` is a suspect and a host, if there are any."""
    return _MARK.decode() + json.dumps([message[:600], final, *blame])


def report_failure(message: str, final: bool, *blame: str) -> None:
    os.write(2, f"\n{failure_line(message, final, *blame)}\n".encode())


def failure_in(line: bytes) -> Failure | None:
    if line.startswith(_MARK):
        with suppress(ValueError):  # another process's output may have cut into it
            return failure_from(*json.loads(line.removeprefix(_MARK)))
    return None


def failure_in_log(log: Path, start: int) -> Failure | None:
    """The first failure that is reported in a log, from that byte on."""
    with suppress(OSError), log.open("rb") as lines:
        lines.seek(start)
        return next(filter(None, (failure_in(line) for line in lines if line.endswith(b"\n"))), None)
    return None
