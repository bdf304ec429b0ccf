"""NCCL's flight record: each rank's last collectives, and whether they began and ended.

PyTorch writes it only at its own timeout, long after the watchdog has killed the ranks, or when asked through a pipe.
The files are pickles, for PyTorch's `torchfrtrace`. Nothing here loads them.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

_PIPE, _RECORD = "flight-", "flight-record-"  # PyTorch adds the rank to each
_WAIT_SECONDS = 5.0


def environment(pipes: Path, logs: Path) -> dict[str, str]:
    """The variables under which each rank makes its pipe in one folder, and writes its record in the other."""
    return {
        "TORCH_FR_BUFFER_SIZE": os.environ.get("TORCH_FR_BUFFER_SIZE", "2000"),
        "TORCH_NCCL_DEBUG_INFO_PIPE_FILE": str(pipes / _PIPE),
        "TORCH_FR_DUMP_TEMP_FILE": str(logs / _RECORD),
    }


def fetch(pipes: Path, logs: Path) -> None:
    """Have each of this node's ranks write its record, and wait a little for them."""
    expected = []
    for pipe in pipes.glob(f"{_PIPE}*.pipe"):
        record = logs / (_RECORD + pipe.stem.removeprefix(_PIPE))
        with suppress(OSError), open(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "wb") as file:  # if it has a reader
            record.unlink(missing_ok=True)
            file.write(b"1\n")
            expected.append(record)
    deadline = time.monotonic() + _WAIT_SECONDS
    while not all(record.exists() for record in expected) and time.monotonic() < deadline:
        time.sleep(0.1)


def exists(logs: Path) -> bool:
    return any(logs.glob(f"{_RECORD}*"))
