"""Whole conversations into sequences of one length, in a folder of shards of their own.

The sequences lie end to end, so they are shuffled, mixed and resumed as those of any other source are.
"""

import bisect
import hashlib
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ....errors import UserError
from ...order import sequence_ids
from ...sources.inputs import Input
from ...sources.selection import some_of
from ..cache.folders import claimed
from ..cache.integrity import fault_in
from ..cache.shards import Shards, ShardWriter
from .marking import FIRST, SCORED, ChatTokenizer

_MOST_HELD_OUT = 10_000  # conversations
_MUCH_PADDING, _MANY_SEQUENCES = 0.1, 20


class Packing(NamedTuple):
    seq_len: int
    held_out: float = 0.0  # the share of the conversations that validates
    at_the_end: bool = False


def best_fit(lengths: np.ndarray, seq_len: int) -> list[list[int]]:
    """The indices in each sequence. The longest conversation goes first, into the fullest sequence that has room."""
    shuffled = sequence_ids(np.arange(len(lengths)), max(1, len(lengths)), seed=0)  # a file may be sorted by subject
    sequences: list[list[int]] = []
    with_room: dict[int, list[list[int]]] = defaultdict(list)
    rooms: list[int] = []  # the keys of `with_room` that have any, in order
    for index in shuffled[np.argsort(-lengths[shuffled], kind="stable")].tolist():
        if (place := bisect.bisect_left(rooms, length := int(lengths[index]))) == len(rooms):
            room, sequence = seq_len, list[int]()
            sequences.append(sequence)
        else:
            sequence = with_room[room := rooms[place]].pop()
            if not with_room[room]:
                del rooms[place]
        sequence.append(index)
        if not with_room[room - length]:
            bisect.insort(rooms, room - length)
        with_room[room - length].append(sequence)
    return sequences


def _bounds(shards: Shards, budget: int | None) -> np.ndarray:
    """Where each conversation starts, and where the last one stops. One that a budget has cut is left out."""
    starts, done = [], 0
    for ids in shards.blocks():
        starts.append(done + np.flatnonzero(ids & FIRST))
        done += len(ids)
    return np.concatenate([*starts, [done]])[: -1 if budget and done >= budget - 1 else None]


def _held_out(count: int, packing: Packing) -> np.ndarray:
    """The same conversations at any length, so that a branch never validates on what its parent trained on."""
    wanted = min(_MOST_HELD_OUT, max(1, round(count * packing.held_out))) if packing.held_out and count > 1 else 0
    held = np.zeros(count, bool)
    # At random, since even distances would pick one kind from a file whose kinds take turns.
    held[count - 1 - np.arange(wanted) if packing.at_the_end else sequence_ids(np.arange(wanted), max(1, count), 0)] = (
        True
    )
    return held


def _write(source: Input, shards: Shards, folder: Path, packing: Packing, end: int) -> None:
    bounds, seq_len = _bounds(shards, source.source.max_tokens), packing.seq_len
    lengths = np.diff(bounds)
    fits, held = lengths <= seq_len, _held_out(len(lengths), packing)
    if not (fits & ~held).any() or (packing.held_out and not (fits & held).any()):
        if fits.all():
            raise UserError(f"{source.source.path} has too few conversations to hold any out; add some, or a data.val")
        raise UserError(
            f"{(~fits).sum():,} of the {len(fits):,} conversations of {source.source.path} are longer than "
            f"model.seq_len={seq_len}, which leaves too few; model.seq_len={_holding(lengths.max())} would hold all"
        )
    folder.mkdir(exist_ok=True)
    writer, counts, scored = ShardWriter(folder, ChatTokenizer.vocab_size), [], 0
    padding = np.array([end | FIRST, *[end] * seq_len], np.uint32)
    for chosen in (np.flatnonzero(fits & ~held), np.flatnonzero(fits & held)):
        counts.append(len(sequences := best_fit(lengths[chosen], seq_len)))
        for sequence in sequences:
            ids = np.concatenate([shards.read(*bounds[index : index + 2].tolist()) for index in chosen[sequence]])
            writer.add(np.concatenate([ids, padding[: seq_len - len(ids)]]))
            scored += int(np.count_nonzero(ids & SCORED))
    writer.add(padding[:1])  # each sequence is read with the token after it
    chats = {
        "seq_len": seq_len,
        "sequences": counts[0],
        "held_out_sequences": counts[1],
        "too_long": int((~fits).sum()),
        "longest": int(lengths.max()),
        "padding": 1 - int(lengths[fits].sum()) / (sum(counts) * seq_len),
        "scored_tokens": scored,
    }
    stored = shards.manifest
    about = {key: stored[key] for key in ("tokenizer", "columns", "splits")} | {"documents": int(fits.sum())}
    writer.finish(
        **about, sources=[{"name": some_of(one["name"] for one in stored["sources"]), "start": 0}], chats=chats
    )


def packed(source: Input, stored: Path, packing: Packing, end: int) -> Path:
    """The folder of sequences for the conversations in `stored`, made if the cache lacks it."""
    shards = Shards(stored)
    described = f"{stored.name} {shards.manifest['digest']} {tuple(packing)}"
    with claimed(folder := source.cache / hashlib.sha256(described.encode()).hexdigest()[:24]):
        if fault_in(folder, bool(source.source.verify)):
            _write(source, shards, folder, packing, end)
    return folder


def _holding(length: int) -> int:
    return 1 << (int(length) - 1).bit_length()


def in_words(manifest: dict[str, Any]) -> str:
    chats = manifest["chats"]
    return (
        f"{manifest['documents']:,} conversations in {chats['sequences'] + chats['held_out_sequences']:,} sequences, "
        f"{chats['scored_tokens'] / manifest['tokens']:.0%} scored and {chats['padding']:.1%} padding"
    )


def warnings_of(name: str, manifest: dict[str, Any]) -> list[str]:
    chats, warnings = manifest["chats"], []
    if count := chats["too_long"]:
        warnings.append(
            f"{count:,} of the {count + manifest['documents']:,} conversations of {name} are longer than "
            f"model.seq_len={chats['seq_len']}, and are left out. model.seq_len={_holding(chats['longest'])} holds all."
        )
    if chats["padding"] > _MUCH_PADDING and chats["sequences"] >= _MANY_SEQUENCES:
        warnings.append(f"{chats['padding']:.0%} of {name} is padding. A longer model.seq_len packs it more tightly.")
    return warnings
