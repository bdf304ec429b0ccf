"""Which runs read a folder of token shards. A cache is shared, so `clean` must know of runs that it cannot see."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from ....run.corpus import Corpus


def note(run: Path, corpus: Corpus) -> None:
    """Unless the cache is read-only, and then nobody here can clean it either."""
    name = os.fsencode(run.absolute())
    for folder in {Path(split.folder) for split in (*corpus.trains, *corpus.vals)}:
        with suppress(OSError):
            (folder / "users").mkdir(exist_ok=True)
            (folder / "users" / hashlib.sha256(name).hexdigest()[:24]).write_bytes(name)


def of(folder: Path) -> list[Path]:
    return [Path(os.fsdecode(path.read_bytes())) for path in folder.glob("users/*")]
