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
    """This process's GPUs, as CUDA_VISIBLE_DEVICES names them."""
    if named := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return [name.strip() for name in named.split(",") if name.strip()]
    return [str(index) for index in range(hardware.gpu_count())]


def _idle(names: Sequence[str]) -> dict[str, str]:
    """Those of the GPUs that no program fills, each with an identity that is the same however it is named."""
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.used,memory.total", "--format=csv,noheader,nounits"]
    rows = []
    with suppress(OSError, subprocess.SubprocessError):
        rows = [line.split(", ") for line in subprocess.check_output(query, text=True, timeout=30).splitlines()]
    identities = {name: name for name in names}  # for one that nvidia-smi does not list
    for index, uuid, used, total in rows:
        is_busy = used.isdigit() and total.isdigit() and int(used) > _BUSY * int(total)
        for name in names:
            if name != index and not uuid.startswith(name):
                continue
            if is_busy:
                identities.pop(name, None)
            else:
                identities[name] = uuid
    return identities


def _locked(held: ExitStack, what: str) -> bool:
    """Try to take the lock of that name, until `held` closes."""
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
    """Those of the GPUs that are idle, and that no job has claimed."""
    with ExitStack() as held:
        return [name for name, identity in _idle(names).items() if _locked(held, identity)]


def _claim(held: ExitStack, names: Sequence[str], count: int) -> list[str] | None:
    """Lock `count` of those GPUs until `held` closes, or else none."""
    taken: list[str] = []
    for name, identity in _idle(names).items():
        if len(taken) < count and _locked(held, identity):
            taken.append(name)
    if len(taken) < count:
        held.close()
        return None
    return taken


def _wait_and_claim(
    held: ExitStack, names: Sequence[str], count: int, keep_waiting: Callable[[], bool]
) -> list[str] | None:
    """Only the first job in line looks for GPUs, so that small jobs cannot starve a large one."""
    with ExitStack() as place_in_line:
        is_first = False
        while True:
            is_first = is_first or _locked(place_in_line, f"line for {sorted(names)}")
            taken = _claim(held, names, count) if is_first else None
            if taken or not keep_waiting():
                return taken
            time.sleep(1)


@contextmanager
def claimed(
    names: Sequence[str], count: int, keep_waiting: Callable[[], bool] | None = None
) -> Iterator[list[str] | None]:
    """`count` of those GPUs, all or none. Yields None if `keep_waiting` says no first. Without it, this looks once."""
    with ExitStack() as held:
        yield _wait_and_claim(held, names, count, keep_waiting) if keep_waiting else _claim(held, names, count)
