"""`widthwise prepare`, and what is said about a corpus before training on it."""

import hashlib
from pathlib import Path
from typing import Any

from ...trainer.config import Config
from ...trainer.data.prepare import prepare
from ...trainer.data.shards import Shards
from ...trainer.tracking.corpus import Corpus
from ..config.compose import Request
from ..config.resolve import requested
from ..terminal.table import table


def prepare_ahead(request: Request) -> dict[str, Any]:
    config = requested(request)
    return report(config, prepare(config.data))


def report(config: Config, corpus: Corpus) -> dict[str, Any]:
    """The counts and the digest are of the whole sources of data.train, with any part that is held out."""
    sources = []
    for split in corpus.trains:
        manifest = Shards(Path(split.folder)).manifest
        counts = {key: manifest.get(key, 0) for key in ("documents", "empty_documents", "tokens", "unknown_tokens")}
        sources.append(
            {"name": split.name, **counts, "share": split.share, "digest": split.digest, "dir": split.folder}
        )
    digests = [source["digest"] for source in sources]
    return {
        **{key: sum(source[key] for source in sources) for key in counts},
        "digest": digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest(),
        "train_tokens": sum(split.tokens for split in corpus.trains),
        "val_tokens": sum(split.tokens for split in corpus.vals),
        "tokenizer": corpus.tokenizer or config.data.tokenizer,
        "sources": sources,
    }


def describe_corpus(result: dict[str, Any]) -> str:
    keys = ("documents", "empty_documents", "tokens", "unknown_tokens")
    rows = [[one["name"], *(f"{one[key]:,}" for key in keys), f"{one['share']:.1%}"] for one in result["sources"]]
    return (
        f"{table(['Source', 'documents', 'empty', 'tokens', 'unknown', 'share'], rows)}\n\n"
        f"{result['train_tokens']:,} tokens to train on and {result['val_tokens']:,} to validate\n"
        f"Tokenizer  {result['tokenizer']}\nDigest     {result['digest']}"
    )
