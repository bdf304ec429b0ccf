"""Repairing a file of the W&B client. The product sends a torn run again from its own rows."""

import os
import struct
from pathlib import Path


def mend(log: Path) -> None:
    """Cut off a last record that a kill tore, from a file of the W&B client.

    The file is a LevelDB log: blocks of 32 KB that hold fragments, each after 7 bytes of checksum, length and kind.
    """
    size, whole, at = log.stat().st_size, 7, 7  # after the file's header
    with log.open("rb") as file:
        while at + 7 <= size:
            file.seek(at)
            length, kind = struct.unpack("<4xHB", file.read(7))
            at += 7 + length
            whole = at if kind in (1, 4) and at <= size else whole  # a record's only fragment, or its last
            at += padding if (padding := -at % 2**15) < 7 else 0
    os.truncate(log, min(size, whole))
