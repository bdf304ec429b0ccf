"""How a failing rank tells the launcher why: one marked line in its output.

A file would not do, because the cause may be a full disk.
"""

import json
import os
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


def report_failure(message: str, final: bool, *blame: str) -> None:
    """`blame` is a suspect and a host, if there are any."""
    os.write(2, b"\n" + _MARK + json.dumps([message[:600], final, *blame]).encode() + b"\n")


def failure_in(line: bytes) -> Failure | None:
    return failure_from(*json.loads(line.removeprefix(_MARK))) if line.startswith(_MARK) else None
