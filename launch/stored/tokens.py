"""A stored run's tokens, found again or made again."""

from dataclasses import replace

from ...trainer.config import Config
from ...trainer.data.tokens.prepare import prepare
from ...trainer.data.tokens.restore import restore_corpus
from ...trainer.errors import UserError
from ...trainer.run.corpus import Corpus
from ...trainer.run.folder import RunFolder


def corpus_of(folder: RunFolder, saved: Config, config: Config) -> Corpus:
    """The run's own shards if they are still there, or else the same tokens made again."""
    corpus = folder.corpus()
    if replace(config.data, cache=None) == replace(saved.data, cache=None):
        return restore_corpus(corpus, config.data, folder.tokenizer(), moved=config.data.cache != saved.data.cache)
    again = prepare(config.data, folder.tokenizer(), config.model.seq_len)
    for key, old, new in (("data.train", corpus.trains, again.trains), ("data.val", corpus.vals, again.vals)):
        if [(split.identity, split.share) for split in old] != [(split.identity, split.share) for split in new]:
            raise UserError(f"the text of {key} is not what this run began with; point {key}= at the original")
    return replace(again, phases=corpus.phases, readings=corpus.readings)
