"""Going on from a run at a step: which text the new run reads, so that it neither repeats nor skips the parent's."""

from ...trainer.config import Config
from ...trainer.data.loading import phases
from ...trainer.run.corpus import Corpus
from ..stored.run_at_step import RunAtStep
from ..terminal.output import say


def _same_sources(corpus: Corpus, other: Corpus) -> bool:
    def mixture(one: Corpus) -> list[tuple[object, float]]:
        return [(split.identity, split.share) for split in one.trains]

    return mixture(corpus) == mixture(other)


def reads_as_the_parent(parent: RunAtStep, corpus: Corpus, config: Config) -> bool:
    """Whether the new run has the parent's sources, in the same shares, cut and shuffled alike."""
    same_shuffle = (config.seed, config.model.seq_len) == (parent.config.seed, parent.config.model.seq_len)
    return same_shuffle and _same_sources(corpus, parent.corpus)


def corpus_after(parent: RunAtStep, corpus: Corpus, config: Config, trained: int) -> Corpus:
    """`corpus`, with each of its sources going on from where the parent had read it to.

    `trained` is the number of sequences that the new run counts as behind it: the parent's in a branch, and else 0.
    """
    _warn_of_restarts(corpus, parent.corpus)
    reshuffle = config.seed != parent.config.seed
    corpus = phases.continued(corpus, config, trained, parent.corpus, parent.order(), parent.progress.cursor, reshuffle)
    if config.model.seq_len != parent.config.model.seq_len:
        corpus = phases.for_new_context_length(corpus, parent.config.model.seq_len)
    corpus, used_up = phases.restart_exhausted_sources(corpus, config)
    for name in used_up:
        say(f"warning: too little of {name} is unread for this run, so all of it is used, and text is repeated")
    return corpus


def _warn_of_restarts(corpus: Corpus, parent: Corpus) -> None:
    known = {split.identity for split in parent.trains}
    for split in corpus.trains:
        if split.identity in known:
            continue
        if any(split.digest == other.digest for other in parent.trains):
            say(f"warning: another part of {split.name} is held out now, so it is read again from its beginning")
        elif any(other.packed and other.name == split.name for other in parent.trains):
            say(f"warning: the conversations of {split.name} are packed anew, so they are read from their beginning")
