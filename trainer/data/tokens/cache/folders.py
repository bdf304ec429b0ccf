"""The token cache: its folders' names, and the locks that let jobs share it."""

import errno
import hashlib
import logging
import math
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .... import locks
from ....config import DataConfig, Source
from ....errors import UserError
from . import shards


def default_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "widthwise"


def root(data: DataConfig) -> Path:
    return Path(data.cache or default_root()).absolute()


def cache_key(source: Source, tokenizer: str, content: bytes) -> str:
    """It covers all that decides the ids, so an edited file is never taken for the old one."""
    settings = (shards.VERSION, tokenizer, source.encoding or "utf-8", source.text_column)
    return hashlib.sha256(repr(settings).encode() + content).hexdigest()[:24]


@contextmanager
def claimed(folder: Path, role: str = "lock", wait: bool = True) -> Iterator[bool]:
    """Yields whether the folder is ours to write, which it always is after waiting."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with locks.held(folder.with_suffix(f".{role}"), 2 if wait else 0) as ours:
        if ours or not wait:
            yield ours
            return
    logging.getLogger(__name__).warning(f"Waiting for another job that is making {folder}")
    with locks.held(folder.with_suffix(f".{role}"), math.inf):
        yield True


def made(folder: Path, write: Callable[[Path], None]) -> Path:
    with claimed(folder):
        if not folder.exists():
            shutil.rmtree(draft := folder.with_suffix(".draft"), ignore_errors=True)
            write(draft)
            draft.rename(folder)
    return folder


@contextmanager
def naming_shortages(cache: Path, source: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise UserError(f"there is not enough memory to tokenize {source}; give the job more") from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        fix = "free some space, and the same command goes on where it was; or name another data.cache"
        raise UserError(f"{cache} has no room for the tokens of {source} ({error.strerror}); {fix}") from None
