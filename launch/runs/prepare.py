"""`widthwise prepare`, and what is said about a corpus before training on it."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from ...trainer.config import Config
from ...trainer.data.sources.selection import abridged_list
from ...trainer.data.tokens.cache.shards import Shards
from ...trainer.data.tokens.chats import packing
from ...trainer.data.tokens.chats.marking import FIRST, ID, SCORED
from ...trainer.data.tokens.findings import warnings_of
from ...trainer.data.tokens.prepare import prepare
from ...trainer.run.corpus import Corpus, Split
from ...trainer.tokenizer import Tokenizer, load_tokenizer
from ..config import unused
from ..config.request import Request
from ..config.resolve import requested
from ..terminal.output import printable, say
from ..terminal.table import table

_COUNTS = ("documents", "empty_documents", "tokens", "unknown_tokens", "lost_characters", "replaced_characters")
_FILES_NAMED = 100
_START = 200  # characters of a source that are shown


def prepare_ahead(request: Request) -> dict[str, Any]:
    config = requested(request)
    corpus = prepare(config.data, seq_len=config.model.seq_len)
    result = report(config, corpus)
    unused.warn_without_chats((*corpus.trains, *corpus.vals), request.keys())
    for source in (*result["sources"], *result["val_sources"]):
        for warning in source["warnings"]:
            say(printable(f"warning: {warning}"))
    return result


def _start_of(shards: Shards, tokenizer: Tokenizer) -> str:
    """The beginning of the first document, decoded from its tokens, so that it shows what the model will see."""
    ids = shards.read(0, _START).tolist()
    if ids[0] == tokenizer.end:  # some writers put the end token first
        ids = ids[1:]
    if tokenizer.end in ids:
        ids = ids[: ids.index(tokenizer.end)]
    return tokenizer.decode(ids)[:_START]


def _first_conversation(shards: Shards, tokenizer: Tokenizer) -> dict[str, Any]:
    """A sample conversation, whole and as it is scored. It is from the last sequence, which has the short ones."""
    chats = shards.manifest["chats"]
    start = (chats["sequences"] - 1) * chats["seq_len"]
    ids = shards.read(start, start + chats["seq_len"] + 1)
    ids = ids[: np.flatnonzero(ids & FIRST)[1]]  # up to where the next one begins
    whole, scored = (
        tokenizer.standard().inner.decode((part & ID).tolist(), skip_special_tokens=False)[: 3 * _START]
        for part in (ids, ids[ids & SCORED > 0])
    )
    return {"start": whole, "chats": chats | {"scored": scored, "packing": packing.describe_packing(shards.manifest)}}


def _source(split: Split, tokenizer: Tokenizer) -> dict[str, Any]:
    shards = Shards(Path(split.folder))
    manifest = shards.manifest
    counts = {key: manifest.get(key, 0) for key in _COUNTS}
    return {
        "name": split.name,
        **counts,
        "unknown_tokens": counts["unknown_tokens"] + counts["lost_characters"],
        "share": split.share,
        "digest": split.digest,
        "dir": split.folder,
        "file_count": len(manifest["sources"]),
        "files": [one["name"] for one in manifest["sources"][:_FILES_NAMED]],
        "columns": manifest.get("columns", []),
        "in_place": sorted(
            {f"{one['writer']}, {np.dtype(one['dtype']).name}" for one in shards.shards if "writer" in one}
        ),
        **(_first_conversation(shards, tokenizer) if split.packed else {"start": _start_of(shards, tokenizer)}),
        "warnings": warnings_of(split.name, manifest),
    }


def report(config: Config, corpus: Corpus) -> dict[str, Any]:
    """The counts and the digest are of the whole sources of data.train, with any part that is held out.

    Large token files with no index leave the count of documents unknown.
    """
    tokenizer = load_tokenizer(corpus.tokenizer or config.data.tokenizer)
    sources = [_source(split, tokenizer) for split in corpus.trains]
    digests = [source["digest"] for source in sources]
    counts = {key: [source[key] for source in sources] for key in _COUNTS}
    return {
        **{key: None if None in each else sum(each) for key, each in counts.items()},
        "digest": digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest(),
        "train_tokens": sum(split.tokens for split in corpus.trains),
        "val_tokens": sum(split.tokens for split in corpus.vals),
        "tokenizer": corpus.tokenizer or config.data.tokenizer,
        "sources": sources,
        "val_sources": [_source(split, tokenizer) for split in corpus.vals if config.data.val],
    }


def _how_it_is_read(source: dict[str, Any], role: str) -> str:
    count = source["file_count"]
    how = [f"column {column}" for column in source["columns"]] + [f"in place: {one}" for one in source["in_place"]]
    files = abridged_list(source["files"][:3]) + (f" and {count - 3:,} more" if count > 3 else "")
    text = f"{source['name']}{role}\n  from    {'; '.join([files, *how])}\n"
    if chats := source.get("chats"):
        return f"{text}  packed  {chats['packing']}\n  one is  {source['start']!r}\n  scored  {chats['scored']!r}\n"
    return f"{text}  begins  {source['start']!r}\n"


def describe_corpus(result: dict[str, Any]) -> str:
    keys = ("documents", "empty_documents", "tokens", "unknown_tokens")
    sources = result["sources"]
    rows = [
        [one["name"], *("?" if one[key] is None else f"{one[key]:,}" for key in keys), f"{one['share']:.1%}"]
        for one in sources
    ]
    taken = [_how_it_is_read(one, "") for one in sources] + [
        _how_it_is_read(one, ", to validate") for one in result["val_sources"]
    ]
    return printable(
        f"{''.join(taken)}\n{table(['Source', 'documents', 'empty', 'tokens', 'unknown', 'share'], rows)}\n\n"
        f"{result['train_tokens']:,} tokens to train on and {result['val_tokens']:,} to validate\n"
        f"Tokenizer  {result['tokenizer']}\nDigest     {result['digest']}"
    )
