"""What a rank is doing, told to the job that watches it for hangs.

A rank keeps its report in a small memory-mapped file. So a report costs no system call, and the job can read it while
the rank is stuck.
"""

import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum, auto
from pathlib import Path
from typing import NamedTuple

REPORTS_VARIABLE = "WIDTHWISE_RANK_REPORTS"  # names the folder in which each rank keeps its phase and dumps its stack
_LAYOUT = struct.Struct("qq")


class Phase(IntEnum):
    STARTING = 0
    READING = auto()  # waiting for the step's batch
    FORWARD = auto()
    BACKWARD = auto()
    REDUCING = auto()  # the step's host read, which waits for the GPU and for the other ranks
    UPDATING = auto()
    EVALUATING = auto()  # validation, a text sample, or scoring batches again after a rise
    SAVING = auto()
    LOADING = auto()
    COMPILING = auto()


class PhaseReport(NamedTuple):
    phase: Phase
    position: int  # how many marks the rank has passed; all pass the same ones, so the lowest is waited for


_report: bytearray | mmap.mmap = bytearray(_LAYOUT.size)  # read by no one, until `publish_at` is called


def _parsed(content: bytes | bytearray | mmap.mmap) -> PhaseReport:
    phase, position = _LAYOUT.unpack(content)
    return PhaseReport(Phase(phase), position)


def publish_at(path: Path) -> None:
    """Keep this process's report in that file from now on."""
    global _report
    path.write_bytes(_report)
    with path.open("r+b") as file:
        _report = mmap.mmap(file.fileno(), 0)


def read_report(path: Path) -> PhaseReport:
    return _parsed(path.read_bytes())


def advance(phase: Phase | None = None) -> None:
    """Pass a mark, and enter `phase` if one is given. Every rank must call this at the same places."""
    current, position = _LAYOUT.unpack(_report)
    _LAYOUT.pack_into(_report, 0, current if phase is None else phase, position + 1)


@contextmanager
def during(phase: Phase) -> Iterator[None]:
    """Report `phase` for a while. This passes no mark, so one rank may do it alone."""
    earlier, position = _LAYOUT.unpack(_report)
    _LAYOUT.pack_into(_report, 0, phase, position)
    try:
        yield
    finally:
        _LAYOUT.pack_into(_report, 0, earlier, _parsed(_report).position)
