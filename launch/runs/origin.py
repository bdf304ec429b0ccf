"""The checkpoint that a new run begins from: held so that its parent cannot delete it, and checked."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ...trainer.batch.progress import Progress
from ...trainer.checkpoint import Checkpoint
from ...trainer.config import Config
from ...trainer.data.loading import phases
from ...trainer.data.loading.mixture import Order
from ...trainer.errors import UserError
from ...trainer.run.corpus import Corpus
from ...trainer.run.folder import RunFolder
from ..config.inherit import require_same_optimizer
from ..terminal.output import say

HELD = ".held-"


@contextmanager
def held(source: Path | None, near: Path) -> Iterator[Checkpoint | None]:
    """A copy by hard links, made at once, since tokenizing or an earlier job may take hours."""
    if source is None or not Checkpoint(source).exists:
        yield None
        return
    place = next(folder for folder in (near, *near.parents) if folder.is_dir())
    with tempfile.TemporaryDirectory(prefix=HELD, dir=place) as scratch:
        yield Checkpoint(source).copied_to(Path(scratch, "origin"))


def source_of(config: Config) -> Path | None:
    named = config.train.branch_from or config.model.init_from
    return Path(named) if named and Path(named).is_absolute() else None


def require_fitting(checkpoint: Checkpoint, config: Config, key: str) -> None:
    """It must hold this model and no other, and the optimizer's state."""
    from ...trainer.checkpoint.pretrained import whole_sizes  # which imports torch

    if problem := checkpoint.corruption():
        raise UserError(f"{key}: the checkpoint is corrupt: {problem}")
    if checkpoint.state().get("weights_only"):
        raise UserError(f"{key}: that checkpoint holds only weights, with no optimizer state; use model.init_from")
    shapes = checkpoint.shapes()
    if (of_muon := "exp_avg_sq/blocks.0.mlp.down.weight" not in shapes) != config.optim.is_muon:
        require_same_optimizer("muon" if of_muon else "adamw", config.optim.algorithm, checkpoint.path)
    stored = {name[6:]: shape for name, shape in shapes.items() if name.startswith("model/")}
    wanted = {name: list(size) for name, size in whole_sizes(config.model).items()}
    for name in sorted(stored.keys() | wanted.keys()):
        if stored.get(name) != wanted.get(name):
            raise UserError(
                f"{key}: the checkpoint is of another model: {name} is {stored.get(name, 'absent')} there, and "
                f"{wanted.get(name, 'absent')} here. Give the model settings of the run that wrote it."
            )


def order_at(parent: RunFolder, progress: Progress) -> Order:
    saved = parent.config()
    return Order(parent.corpus(), saved.model.seq_len, saved.seed, progress.first_sample, parent.recovery().skipped)


def warn_of_restarts(corpus: Corpus, parent: Corpus) -> None:
    known = {split.identity for split in parent.trains}
    for split in (split for split in corpus.trains if split.identity not in known):
        if any(split.digest == other.digest for other in parent.trains):
            say(f"warning: another part of {split.name} is held out now, so it is read again from its beginning")
        elif any(other.packed and other.name == split.name for other in parent.trains):
            say(f"warning: the conversations of {split.name} are packed anew, so they are read from their beginning")


def continued_corpus(corpus: Corpus, config: Config, trained: int, parent: RunFolder, progress: Progress) -> Corpus:
    """After `trained` samples, with each source going on from where the parent had read to at `progress`."""
    theirs, saved = parent.corpus(), parent.config()
    warn_of_restarts(corpus, theirs)
    order, reshuffle = order_at(parent, progress), config.seed != saved.seed
    corpus = phases.continued(corpus, config, trained, theirs, order, progress.cursor, reshuffle)
    if config.model.seq_len != saved.model.seq_len:
        corpus = phases.cut_anew(corpus, saved.model.seq_len)
    corpus, used_up = phases.with_enough(corpus, config)
    for name in used_up:
        say(f"warning: too little of {name} is unread for this run, so all of it is used, and text is repeated")
    return corpus


def corpus_after_parent(corpus: Corpus, config: Config, parent: RunFolder, progress: Progress) -> Corpus:
    """For a new run that goes on in its parent's data."""
    theirs, saved = parent.corpus(), parent.config()
    same = [(split.identity, split.share) for split in corpus.trains] == [(s.identity, s.share) for s in theirs.trains]
    same_order = (config.seed, config.model.seq_len) == (saved.seed, saved.model.seq_len) and config.train.branch_from
    if same and same_order and not (theirs.phases or config.data.phases):
        return corpus
    return continued_corpus(replace(corpus, phases=()), config, 0, parent, progress)
