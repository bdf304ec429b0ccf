"""Sharing one machine's GPUs. A claim is a lock that the system drops with its holder, so none is ever stale."""

import fcntl
import hashlib
import os
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ...trainer.cost import hardware

LOCKS = Path("/tmp")  # the same for every user, which TMPDIR is not
_BUSY = 0.15  # of a card's memory, held by a program that makes no claim


def visible() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them."""
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (
        [name.strip() for name in named.split(",") if name.strip()]
        if named
        else list(map(str, range(hardware.gpu_count())))
    )


def _survey(names: Sequence[str]) -> dict[str, str]:
    """The cards that no program fills, each with an identity that is the same however it is named."""
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.used,memory.total", "--format=csv,noheader,nounits"]
    rows, idle = [], {}
    with suppress(OSError, subprocess.SubprocessError):
        rows = [line.split(", ") for line in subprocess.check_output(query, text=True, timeout=30).splitlines()]
    for name in names:
        _, identity, used, total = next((r for r in rows if r[0] == name or r[1].startswith(name)), ("", name, "", ""))
        if not (used.isdigit() and total.isdigit() and int(used) > _BUSY * int(total)):
            idle[name] = identity
    return idle


def _locked(held: ExitStack, what: str) -> bool:
    path = LOCKS / f"widthwise-gpu-{hashlib.sha256(what.encode()).hexdigest()[:16]}.lock"
    # Not filelock, which refuses a file that another user made in /tmp. Reading it is enough to lock it.
    with suppress(FileExistsError), path.open("x") as new:
        os.fchmod(new.fileno(), 0o444)
    lock = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        return False
    held.callback(os.close, lock)
    return True


def free(names: Sequence[str]) -> list[str]:
    with ExitStack() as held:
        return [name for name, identity in _survey(names).items() if _locked(held, identity)]


@contextmanager
def claimed(
    names: Sequence[str], count: int, keep_waiting: Callable[[], bool] | None = None
) -> Iterator[list[str] | None]:
    """`count` of those cards, all or none. Yields None if `keep_waiting` says no first. Without it, looks once."""
    with ExitStack() as held:
        with ExitStack() as turn:  # only the first in line looks, so small jobs cannot starve a large one
            taken: list[str] = []
            first = keep_waiting is None
            while True:
                if first := first or _locked(turn, f"line for {sorted(names)}"):
                    idle = _survey(names)
                    taken = []
                    taken += (name for name, card in idle.items() if len(taken) < count and _locked(held, card))
                    if len(taken) == count:
                        break
                    held.close()
                if not (keep_waiting and keep_waiting()):
                    break
                time.sleep(1)
        yield taken if len(taken) == count else None
