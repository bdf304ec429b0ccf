"""Token files are read where they lie. Their folder in the cache holds a manifest, and no tokens."""

import hashlib
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from .... import files
from ....errors import UserError
from ....tokenizer import Tokenizer, load_if_cached
from ...sources import storage
from ...sources.inputs import Input
from ...sources.readers.token_files import Layout, layout_of
from ..cache.folders import cache_key, claimed
from ..cache.integrity import QUICK_TOKENS, fault_in
from ..cache.shards import BLOCK, IN_PLACE_VERSION, MANIFEST, SUSPECT, Digest, Shards

_SAMPLES = 512  # blocks from all over a large source, beside the first of each file


def _require_same_tokenizer(source: Input, layouts: list[Layout], tokenizer: Tokenizer) -> None:
    for name in sorted({layout.tokenizer for layout in layouts if layout.tokenizer} - {tokenizer.name}):
        if not (recorded := load_if_cached(name)):
            note = f"warning: {source.source.path} was made with the tokenizer {name}, which is not here to compare"
            logging.getLogger(__name__).warning(note)
        elif not recorded.standard().has_ids_of(tokenizer.standard()):
            raise UserError(f"{source.source.path} was made with another tokenizer; use data.tokenizer={name}")


def _listing(source: Input, layouts: list[Layout], vocab_size: int) -> dict[str, Any]:
    shards, named, start = [], [], 0
    for file, name, layout in zip(source.paths, source.names, layouts, strict=True):
        if count := min(layout.tokens, (source.source.max_tokens or 2**63) - start):
            found = {"bytes": storage.size_of(file), "version": storage.version_of(file), "writer": layout.writer}
            shards.append({"file": str(file), "tokens": count, "dtype": layout.dtype, "offset": layout.offset, **found})
            named.append({"name": name, "start": start})
            start += count
    if not start:
        raise UserError(f"{source.source.path} is empty: it holds no tokens")
    return {"in_place": True, "tokens": start, "vocab_size": vocab_size, "shards": shards, "sources": named}


def _read_whole(shards: Shards, end: int) -> dict[str, Any]:
    digest, ends = Digest(shards.folder), 0
    for ids in shards.blocks():
        digest.add(ids)
        ends += int((ids == end).sum())
    return {**digest.finish(), "checked_tokens": len(shards), "end_tokens": ends}


def _read_samples(shards: Shards, end: int, pool: ThreadPoolExecutor) -> dict[str, Any]:
    """This digest is of the files' lengths and of the samples."""
    spread = ((len(shards) - BLOCK) * index // _SAMPLES for index in range(_SAMPLES + 1))
    digest, count, ends = hashlib.sha256(np.array(shards.starts, "<u8").data), 0, 0
    for ids in pool.map(lambda start: shards.read(start, start + BLOCK), sorted({*shards.starts[:-1], *spread})):
        digest.update(ids.astype("<u4").data)
        count, ends = count + len(ids), ends + int((ids == end).sum())
    return {"digest": digest.hexdigest(), "checked_tokens": count, "end_tokens": ends}


def indexed(source: Input, tokenizer: Tokenizer) -> Path:
    options = source.source
    with ThreadPoolExecutor(storage.AT_ONCE if storage.is_url(options.path) else 1) as pool:
        layouts = list(pool.map(lambda file: layout_of(file, options.token_type, tokenizer.vocab_size), source.paths))
        manifest = _listing(source, layouts, tokenizer.vocab_size)
        whole = options.verify or manifest["tokens"] <= QUICK_TOKENS
        folder = source.cache / cache_key(options, tokenizer.fingerprint, repr((manifest, whole)).encode())
        with claimed(folder):
            if fault_in(folder):
                _require_same_tokenizer(source, layouts, tokenizer)
                folder.mkdir(exist_ok=True)
                shards = Shards(folder, manifest=manifest)
                found = _read_whole(shards, tokenizer.end) if whole else _read_samples(shards, tokenizer.end, pool)
                counts = [layout.documents for layout in layouts]
                if None not in counts and not options.max_tokens:
                    found["documents"] = sum(filter(None, counts))
                else:
                    found["documents"] = max(1, found["end_tokens"]) if whole else None
                (folder / SUSPECT).unlink(missing_ok=True)
                files.write_json(folder / MANIFEST, IN_PLACE_VERSION, manifest | found | {"tokenizer": tokenizer.name})
    return folder
