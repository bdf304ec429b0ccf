"""What tokenizing found out about a source, that its user should know."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...tokenizer import END
from ..sources.find import real_path
from ..sources.inputs import Input
from ..sources.readers.rows import IDS
from ..sources.selection import some_of
from .cache.shards import Shards
from .chats import packing

_MOST_REPEATS = 0.3  # of tokens that equal the one before
_MOST_COPIES = 0.05  # of a source's bytes; any corpus of code has some


def _files(source: Input) -> list[tuple[bytes | str, str, int]]:
    """Each file's hash, name and size. Token files are not hashed, so they go by their places."""
    keys: Iterable[bytes | str] = map(real_path, source.paths) if source.is_in_place else source.hashes
    return [(key, str(path), size) for key, path, size in zip(keys, source.paths, source.sizes, strict=False) if size]


def copies(source: Input) -> list[str]:
    files = _files(source) if len(source.paths) > 1 else []
    counts = Counter(key for key, _, _ in files)
    if sum(size * (1 - 1 / counts[key]) for key, _, size in files) <= _MOST_COPIES * sum(source.sizes):
        return []
    names = some_of(name for key, name, _ in sorted(files, key=lambda one: -one[2]) if counts[key] > 1)
    return [f"{source.source.name} has the same text more than once, so val/loss may be too good: {names}"]


def overlaps(train: Sequence[Input], val: Sequence[Input]) -> list[str]:
    warnings, seen = [], dict[bytes | str, str]()
    for index, source in enumerate((*train, *val) if len(train) + len(val) > 1 else ()):
        own = {key: name for key, name, _ in _files(source)}
        if shared := some_of(name for key, name in own.items() if key in seen):
            what = "in two sources of data.train" if index < len(train) else "both trained and validated on"
            warnings.append(f"the text of {shared} is {what}, so val/loss may be too good")
        seen |= own if index < len(train) else {}
    return warnings


def padding(name: str, shards: Shards) -> str | None:
    """For data that came as ids, from a few samples."""
    if not shards.in_place and IDS not in shards.manifest.get("columns", ()):
        return None
    ids = np.concatenate([shards.read(at, at + 4096) for at in range(0, len(shards), max(4096, len(shards) // 4))])
    repeated = ids[1:][ids[1:] == ids[:-1]]
    if len(repeated) <= _MOST_REPEATS * len(ids):
        return None
    share, token = len(repeated) / len(ids), np.bincount(repeated).argmax()
    return f"about {share:.0%} of {name} is runs of one id, mostly {token}. If that is padding, it will be trained on."


def warnings_of(name: str, manifest: dict[str, Any]) -> list[str]:
    warnings = packing.warnings_of(name, manifest) if "chats" in manifest else []
    if unknown := manifest.get("unknown_tokens"):
        warnings.append(f"the tokenizer turns {unknown:,} pieces of {name} into its unknown token, losing their text.")
    if lost := manifest.get("lost_characters"):
        warnings.append(f"the tokenizer drops {lost:,} characters of {name}, which it has no token for. Use another.")
    if replaced := manifest.get("replaced_characters"):
        warnings.append(f"{replaced:,} bad characters of {name} were replaced. If that is many, see data.encoding.")
    if manifest.get("separators", 0) > 1:
        warnings.append(
            f"{name} has {END} in its text {manifest['separators']:,} times, where it is only text. If it ends "
            f"documents, use 'data.document_separator={END}'."
        )
    if len({column.strip().lower() for column in manifest.get("columns", ())}) > 1:
        warnings.append(f"the files of {name} are read from different columns: {', '.join(manifest['columns'])}.")
    if len(splits := manifest.get("splits", ())) > 1:
        warnings.append(f"the column split of {name} holds {some_of(splits)}, and all are read. Save each by itself.")
    if manifest.get("end_tokens") == 0:
        warnings.append(
            f"none of the {manifest['checked_tokens']:,} tokens that were checked in {name} is the end token. Its "
            "documents run together, or it was made with another data.tokenizer or data.end_token."
        )
    return warnings
