"""Which runs read a folder of token shards. A cache is shared, so `clean` must know of runs that it cannot see."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from ....run.corpus import Corpus


def record_run(run: Path, corpus: Corpus) -> None:
    """Record in each folder of the corpus that this run reads it."""
    run_path = os.fsencode(run.absolute())
    file_name = hashlib.sha256(run_path).hexdigest()[:24]
    for folder in {Path(split.folder) for split in (*corpus.trains, *corpus.vals)}:
        with suppress(OSError):  # the cache may be read-only, and then nobody here can clean it either
            (folder / "users").mkdir(exist_ok=True)
            (folder / "users" / file_name).write_bytes(run_path)


def runs_using(folder: Path) -> list[Path]:
    """The runs that have recorded that they read this folder. Some may be gone by now."""
    return [Path(os.fsdecode(path.read_bytes())) for path in folder.glob("users/*")]
