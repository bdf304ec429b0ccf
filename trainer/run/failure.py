"""How a failing rank tells the launcher why: one marked line in its output.

A file would not do, because the cause may be a full disk.
"""

import json
import os
from typing import NamedTuple

_MARK = b"widthwise-failure "


class Failure(NamedTuple):
    message: str
    final: bool  # starting again would end the same way


def report_failure(message: str, final: bool) -> None:
    os.write(2, b"\n" + _MARK + json.dumps([message[:600], final]).encode() + b"\n")


def failure_in(line: bytes) -> Failure | None:
    return Failure(*json.loads(line.removeprefix(_MARK))) if line.startswith(_MARK) else None
