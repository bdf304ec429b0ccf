"""A lock on a path that no dead process keeps: `flock` or, on a file system that has none, a lease."""

import errno
import fcntl
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_NO_FLOCK = (errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOLCK, errno.EINVAL)
_RENEW_SECONDS, _LEASE_SECONDS = 5, 60


def _lease_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.lease")


def _holder(pid: int) -> str:
    """With its start, since an id alone may pass to another process."""
    process = psutil.Process(pid)
    born = "dead" if process.status() == psutil.STATUS_ZOMBIE else round(process.create_time() - psutil.boot_time())
    return f"{socket.gethostname()} {pid} {born}"


def _lease_is_live(path: Path) -> bool:
    """A holder on this machine is looked for. One elsewhere must have renewed it lately."""
    try:
        holder, renewed = _lease_of(path).read_text(), _lease_of(path).stat().st_mtime
        if len(words := holder.split()) == 3 and words[0] == socket.gethostname():
            return _holder(int(words[1])) == holder
    except (FileNotFoundError, psutil.NoSuchProcess):
        return False
    with suppress(OSError):
        path.touch()  # which reads the file server's clock
        return path.stat().st_mtime - renewed < _LEASE_SECONDS
    return time.time() - renewed < _LEASE_SECONDS


def _take_lease(path: Path) -> bool:
    if (lease := _lease_of(path)).exists() and not _lease_is_live(path):
        lease.unlink(missing_ok=True)
        time.sleep(0.1)  # another taker may be removing it too
    with suppress(FileExistsError), lease.open("x") as file:
        file.write(_holder(os.getpid()))
        return True
    return False


@contextmanager
def _renewing(lease: Path) -> Iterator[None]:
    def renew() -> None:
        while not released.wait(_RENEW_SECONDS):
            with suppress(OSError):
                os.utime(lease)

    released = threading.Event()
    threading.Thread(target=renew, daemon=True).start()
    try:
        yield
    finally:
        released.set()
        lease.unlink(missing_ok=True)


def _try_flock(descriptor: int, kind: int) -> bool | None:
    """None if the file system has no such locks."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        return None
    return True


@contextmanager
def held(path: Path, wait: float) -> Iterator[bool]:
    """Yields whether it was had within that many seconds."""
    deadline = time.monotonic() + wait
    with path.open("ab") as file:
        while not (flocked := _try_flock(file.fileno(), fcntl.LOCK_EX)):
            if flocked is None and _take_lease(path):
                with _renewing(_lease_of(path)):
                    yield True
                return
            if time.monotonic() >= deadline:
                break
            time.sleep(0.05)
        yield bool(flocked)


def is_held(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            free = _try_flock(file.fileno(), fcntl.LOCK_SH)
    except OSError:
        return False
    return _lease_is_live(path) if free is None else not free
