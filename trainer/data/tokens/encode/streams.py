"""A source that is read up to a budget of tokens begins with what another budget has cached of it."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from .... import files
from ...sources.inputs import Input
from ..cache.folders import cache_key
from ..cache.integrity import DAMAGE
from ..cache.shards import Shards, ShardWriter
from .encoding import PROGRESS, STREAM, VERSION, AnyTokenizer


def _index(source: Input, tokenizer: AnyTokenizer) -> Path:
    """It has an empty file for each budget's folder."""
    content = source.files + source.options(None)
    return source.cache / "streams" / cache_key(source.source, tokenizer.fingerprint, content)


def note(source: Input, tokenizer: AnyTokenizer, folder: Path) -> None:
    (index := _index(source, tokenizer)).mkdir(parents=True, exist_ok=True)
    (index / folder.name).touch()


def _state_in(path: Path) -> dict[str, Any]:
    try:
        return files.read_json(path, VERSION)
    except DAMAGE:
        return {"tokens": 0}


def begin_with_cached(source: Input, tokenizer: AnyTokenizer, folder: Path, budget: int) -> None:
    """Leaves the folder as a pass of its own would have, had it been interrupted there."""
    others = [source.cache / entry.name for entry in _index(source, tokenizer).glob("*") if entry.name != folder.name]
    states = {other: _state_in(other / STREAM) for other in others}
    longest = max(states, key=lambda other: states[other]["tokens"], default=None)
    if not longest or (count := min(states[longest]["tokens"], budget - 1)) <= _state_in(folder / PROGRESS)["tokens"]:
        return
    with suppress(*DAMAGE):  # then it is streamed again
        (folder / PROGRESS).unlink(missing_ok=True)
        state, writer, ends, last = states[longest], ShardWriter(folder, tokenizer.vocab_size), 0, tokenizer.end
        for ids in Shards(longest).blocks(count):
            writer.add(ids)
            ends, last = ends + int((ids == tokenizer.end).sum()), int(ids[-1])
        if count == budget - 1:  # its other counts stay those of the longer stream
            state["sources"] = [one for one in state["sources"] if one["start"] < count]
            state |= {"documents": ends, "in_document": last != tokenizer.end}
        files.write_json(folder / PROGRESS, VERSION, state | {"tokens": writer.sync()})
