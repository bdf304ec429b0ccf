"""Token files are read where they lie. Their folder in the cache holds a manifest, and no tokens."""

import hashlib
import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from .. import files
from ..errors import UserError
from ..tokenizer import Tokenizer, _if_at_hand
from . import _cache, _storage
from ._integrity import QUICK_TOKENS, fault_in
from .inputs import Input
from .readers._token_files import Layout, layout_of
from .shards import _BLOCK, _IN_PLACE_VERSION, _SUSPECT, MANIFEST, Shards, _Digest

_SAMPLES = 512  # blocks from all over a large source, beside the first of each file


def _require_same_tokenizer(source: Input, layouts: list[Layout], tokenizer: Tokenizer) -> None:
    for name in sorted({layout.tokenizer for layout in layouts if layout.tokenizer} - {tokenizer.name}):
        if not (recorded := _if_at_hand(name)):
            note = f"warning: {source.source.path} was made with the tokenizer {name}, which is not here to compare"
            logging.getLogger(__name__).warning(note)
        elif not recorded.standard()._has_ids_of(tokenizer.standard()):
            raise UserError(f"{source.source.path} was made with another tokenizer; use data.tokenizer={name}")


def _listing(source: Input, layouts: list[Layout], vocab_size: int) -> dict[str, Any]:
    shards, named, start = [], [], 0
    for file, name, layout in zip(source.paths, source.names, layouts, strict=True):
        if count := min(layout.tokens, (source.source.max_tokens or 2**63) - start):
            found = {"bytes": _storage.size_of(file), "version": _storage.version_of(file), "writer": layout.writer}
            shards.append({"file": str(file), "tokens": count, "dtype": layout.dtype, "offset": layout.offset, **found})
            named.append({"name": name, "start": start})
            start += count
    if not start:
        raise UserError(f"{source.source.path} is empty: it holds no tokens")
    return {"in_place": True, "tokens": start, "vocab_size": vocab_size, "shards": shards, "sources": named}


def _read_whole(shards: Shards, end: int) -> dict[str, Any]:
    digest, ends = _Digest(shards.folder), 0
    for ids in shards._blocks():
        digest.add(ids)
        ends += int((ids == end).sum())
    return {**digest.finish(), "checked_tokens": len(shards), "end_tokens": ends}


def _read_samples(shards: Shards, end: int, pool: ThreadPoolExecutor) -> dict[str, Any]:
    """This digest is of the files' lengths and of the samples."""
    spread = ((len(shards) - _BLOCK) * index // _SAMPLES for index in range(_SAMPLES + 1))
    digest, count, ends = hashlib.sha256(np.array(shards._starts, "<u8").data), 0, 0
    for ids in pool.map(lambda start: shards.read(start, start + _BLOCK), sorted({*shards._starts[:-1], *spread})):
        digest.update(ids.astype("<u4").data)
        count, ends = count + len(ids), ends + int((ids == end).sum())
    return {"digest": digest.hexdigest(), "checked_tokens": count, "end_tokens": ends}


def indexed(source: Input, tokenizer: Tokenizer) -> Path:
    options = source.source
    with ThreadPoolExecutor(_storage.AT_ONCE if _storage.is_url(options.path) else 1) as pool:
        layouts = list(pool.map(lambda file: layout_of(file, options.token_type, tokenizer.vocab_size), source.paths))
        manifest = _listing(source, layouts, tokenizer.vocab_size)
        whole = options.verify or manifest["tokens"] <= QUICK_TOKENS
        folder = source.cache / _cache.key(options, tokenizer.fingerprint, repr((manifest, whole)).encode())
        with _cache.claimed(folder):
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
                (folder / _SUSPECT).unlink(missing_ok=True)
                files.write_json(folder / MANIFEST, _IN_PLACE_VERSION, manifest | found | {"tokenizer": tokenizer.name})
    return folder
