"""Where a new run's folder goes, and making it."""

import itertools
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...trainer.config import Config, RunConfig
from ...trainer.data.loading import phases
from ...trainer.data.tokens.cache import users
from ...trainer.errors import UserError
from ...trainer.run.corpus import Corpus
from ...trainer.run.folder import RunFolder
from ...trainer.tokenizer import load_tokenizer
from ..stored.ancestry import record_ancestry
from ..stored.destinations import OF_A_RUN, require_writable
from ..stored.half_made import is_half_made


def runs_root(config: Config) -> Path:
    return Path(config.run.root).expanduser().absolute()


def named_folder(config: Config) -> Path | None:
    """The folder that run.dir or run.name gives. None if the run is to be named by the time."""
    return folder_named_by(config.run)


def folder_named_by(run: RunConfig) -> Path | None:
    if run.dir is not None:
        return Path(run.dir).expanduser().absolute()
    return None if run.name is None else Path(run.root).expanduser().absolute() / run.name


def time_as_name() -> str:
    return time.strftime("%Y%m%d-%H%M%S")


def numbered(stem: str) -> Iterator[str]:
    """STEM, STEM-2, STEM-3 and so on."""
    yield stem
    yield from (f"{stem}-{number}" for number in itertools.count(2))


def fresh_folder(root: str, prefix: str = "") -> Path:
    """A new folder named by the time. Making it is the claim, so two jobs cannot get the same one."""
    parent = Path(root).expanduser().absolute()
    parent.mkdir(parents=True, exist_ok=True)
    names = numbered(prefix + time_as_name())
    while True:
        path = parent / next(names)
        with suppress(FileExistsError):
            path.mkdir()
            return path


def require_unused(path: Path | None) -> None:
    """Refuse a folder that has a run's files. Others of the user's may be there, and so may a half-made run."""
    if path is None:
        return
    if path.exists() and not path.is_dir():
        raise UserError(f"run.dir: {path} is a file; name a new folder")
    if RunFolder(path).holds_run:
        raise UserError(f"{path} already holds a run; give another run.name or run.dir, or `widthwise resume` that one")
    taken = [name for name in OF_A_RUN if (path / name).exists()]
    if taken and not is_half_made(path):
        raise UserError(f"{path} already has {taken[0]}; name another run.dir")
    require_writable(path, "run.dir")


def require_no_other_tokenizer(folder: RunFolder, corpus: Corpus) -> None:
    """A run reads whatever is called tokenizer/ in its folder as its own."""
    found = folder.path / "tokenizer"
    if not found.exists():
        return
    with suppress(UserError):
        if corpus.tokenizer and load_tokenizer(str(found)).fingerprint == load_tokenizer(corpus.tokenizer).fingerprint:
            return
    raise UserError(f"{folder.path} already has tokenizer, and it is not this run's; name another run.dir")


def create(folder: RunFolder, config: Config, corpus: Corpus) -> Config:
    """Make `folder` a run. The config goes last, because it is what marks one."""
    config = replace(config, run=replace(config.run, dir=str(folder.path), name=config.run.name or folder.path.name))
    record_ancestry(folder, config)
    users.record_run(folder.path, corpus, config.data)
    folder.write_corpus(phases.planned(corpus, config))
    folder.write_config(config)
    return config
