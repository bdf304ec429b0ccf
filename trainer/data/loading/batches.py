"""Sequences to one rank's micro-batches."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ....model.loss import IGNORE
from ...parallel.world import World
from ...run.corpus import Split
from ..order import Mix, sequence_ids
from ..sources.stores import PARALLEL_REQUESTS
from ..tokens.cache.shards import Shards
from ..tokens.chats.marking import FIRST, ID, SCORED
from ..tokens.held_out import Reordered
from .mixture import Order
from .unread import Unread


@dataclass(frozen=True, eq=False)
class Batch:
    """One rank's share of a batch. Spare rows are padding, with no scored target. It unpacks as `tokens, targets`."""

    tokens: Tensor  # [micro-batches, rows, T]
    targets: Tensor  # [micro-batches, rows, T]
    # True at each document's last token, and given only where the tokens do not show that: in packed conversations, and
    # under context parallelism. It covers whole sequences, even if the rank holds only a part of each.
    ends: Tensor | None = None

    # It was released as a named pair, and these four keep it usable as one.

    def __len__(self) -> int:
        return 2

    def _replace(self, **changes: Tensor) -> "Batch":
        return replace(self, **changes)

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.tokens, self.targets))

    def __getitem__(self, index: int) -> Tensor:
        return (self.tokens, self.targets)[index]

    def to(self, device: torch.device) -> "Batch":
        tokens = self.tokens.to(device, non_blocking=True)
        targets = self.targets.to(device, non_blocking=True)
        ends = None if self.ends is None else self.ends.to(device, non_blocking=True)
        return Batch(tokens, targets, ends)

    def halved(self) -> "Batch":
        """A batch of one micro-batch as a batch of two."""
        ends = None if self.ends is None else _halved(self.ends)
        return Batch(_halved(self.tokens), _halved(self.targets, padding=IGNORE), ends)

    def micro_batches(self) -> Iterator[tuple[Tensor, ...]]:
        """The model's arguments for each micro-batch."""
        if self.ends is None:
            return zip(self.tokens, self.targets, strict=True)
        return zip(self.tokens, self.targets, self.ends, strict=True)


def _halved(tensor: Tensor, padding: int = 0) -> Tensor:  # [1, rows, T] -> [2, rows / 2 rounded up, T]
    rows = tensor[0]
    spare_rows = len(rows) % 2
    return F.pad(rows, (0, 0, 0, spare_rows), value=padding).unflatten(0, (2, -1))


class Example(NamedTuple):
    """One sequence, as the model is given it."""

    tokens: np.ndarray  # [T]
    targets: np.ndarray  # [T]; IGNORE where the token is not scored
    ends: np.ndarray  # [T]; true at each document's last token


class _Place(NamedTuple):
    split_index: int
    start: int  # the position of the sequence's first token


def _token_array(split: Split, shards: Shards) -> Reordered | Unread:
    """The array that the split's range refers to: held-out stretches come last, and what a parent read is left out."""
    array: Reordered | Unread = Reordered(shards, split.moved)
    tokens = split.stop - split.start
    for earlier in split.earlier:
        array = Unread(array, tokens, earlier)
        tokens = earlier.unread_of(tokens)
    return array


class Sequences:
    """A split, and any `more` after it, cut into sequences that are numbered through all of them.

    With `tail`, a split's last sequence may be short. `document_end` is the token that the model does not attend
    across, if it masks documents.
    """

    def __init__(
        self,
        split: Split,
        seq_len: int,
        more: Sequence[Split] = (),
        tail: bool = False,
        vocab_size: int | None = None,
        document_end: int | None = None,
    ) -> None:
        self.splits = (split, *more)
        self.seq_len = seq_len
        self._document_end = document_end
        if other_lengths := {split.packed for split in self.splits} - {0, seq_len}:
            raise ValueError(f"the conversations are packed for sequences of {min(other_lengths)}, not of {seq_len}")

        stored = [Shards(Path(split.folder), vocab_size) for split in self.splits]
        self.shards = [_token_array(split, shards) for split, shards in zip(self.splits, stored, strict=True)]
        self.is_remote = any(shards.is_remote for shards in stored)
        self._read_pool = ThreadPoolExecutor(PARALLEL_REQUESTS, "read") if self.is_remote else None

        if tail:
            self.counts = [math.ceil((split.tokens - 1) / seq_len) for split in self.splits]
        else:
            self.counts = [split.sequences(seq_len) for split in self.splits]
        self.count = sum(self.counts)
        self._first_indices = list(itertools.accumulate(self.counts[:-1], initial=0))

    def _place(self, index: int) -> _Place:
        split_index = bisect.bisect_right(self._first_indices, index) - 1
        index_in_split = index - self._first_indices[split_index]
        return _Place(split_index, self.splits[split_index].start + index_in_split * self.seq_len)

    def _stored_ids(self, place: _Place, count: int = 1) -> np.ndarray:  # [count T + 1], with any marks
        stop = min(place.start + count * self.seq_len + 1, self.splits[place.split_index].stop)
        return self.shards[place.split_index].read(place.start, stop)

    def read(self, index: int, count: int = 1) -> np.ndarray:  # [count T + 1]
        """The ids of a sequence, or of up to `count` from there on in its split, and the one after them."""
        return self._stored_ids(self._place(index), count) & ID

    def example(self, index: int) -> Example:
        place = self._place(index)
        ids = self._stored_ids(place)
        tokens = ids[:-1]
        next_tokens = ids[1:]
        if self.splits[place.split_index].packed:
            targets = np.where(next_tokens & SCORED, next_tokens & ID, IGNORE)
            return Example(tokens & ID, targets, ends=(next_tokens & FIRST) > 0)
        if self._document_end is None:
            return Example(tokens, next_tokens, ends=np.zeros(len(tokens), bool))
        return Example(tokens, next_tokens, ends=tokens == self._document_end)

    def scored(self, index: int) -> np.ndarray:
        """Those of a sequence's targets that count in the loss."""
        targets = self.example(index).targets
        return targets[targets != IGNORE]

    def split_of(self, index: int) -> Split:
        return self.splits[self._place(index).split_index]

    def source(self, index: int) -> str:
        """The file that the middle of a sequence came from, after its source's name if there are several."""
        place = self._place(index)
        file = self.shards[place.split_index].source_at(place.start + self.seq_len // 2)
        if len(self.splits) == 1:
            return file
        return f"{self.splits[place.split_index].name}: {file}"

    def share(self, ids: np.ndarray, rows: int, world: World) -> Batch:
        """This rank's share of the sequences `ids`, on the CPU, in micro-batches of `rows`.

        Every rank gets the same shape, as FSDP2 and compile need, so some may get padding.
        """
        own_ids = ids[world.data_rank :: world.data_size].tolist()
        examples = self._read_pool.map(self.example, own_ids) if self._read_pool else map(self.example, own_ids)

        micro_batches = math.ceil(len(ids) / (world.data_size * rows))
        shape = (micro_batches * rows, self.seq_len)
        tokens = np.zeros(shape, np.int64)
        targets = np.full(shape, IGNORE, np.int64)
        ends = np.zeros(shape, bool)
        for row, example in enumerate(examples):
            length = len(example.tokens)
            tokens[row, :length] = example.tokens
            targets[row, :length] = example.targets
            ends[row, :length] = example.ends

        def as_tensor(array: np.ndarray) -> Tensor:
            tensor = torch.from_numpy(np.ascontiguousarray(array)).view(micro_batches, rows, -1)
            return tensor.pin_memory() if world.device.type == "cuda" else tensor

        positions = world.own_positions(self.seq_len)  # all of them, unless ranks split each sequence
        has_chats = any(split.packed for split in self.splits)
        needs_ends = has_chats or (world.context_size > 1 and self._document_end is not None)
        return Batch(
            tokens=as_tensor(tokens[:, positions]),
            targets=as_tensor(targets[:, positions]),
            ends=as_tensor(ends) if needs_ends else None,
        )


class Loader:
    """Training batches by cursor, the global index of their first sample. It holds no position.

    `rows` is the size of a micro-batch, or a function that gives that for a batch size.
    """

    def __init__(self, sequences: Sequences, seed: int, rows: int | Callable[[int], int], world: World) -> None:
        self.sequences = sequences
        self._seed = seed
        self._rows = rows
        self._world = world
        self._order: Order | None = None
        self._mix = Mix([split.share for split in sequences.splits], seed) if len(sequences.splits) > 1 else None
        self._prefetcher = ThreadPoolExecutor(1, "prefetch", initializer=world.claim_device)
        self._ahead: dict[tuple[int, int], Future[Batch]] = {}  # the prefetched batches, by their cursors and sizes

    def follow(self, order: Order | None) -> None:
        """Take samples in this order from now on. A corpus with phases needs a new one whenever samples are skipped."""
        self._order = order
        self._ahead = {}

    def ids(self, cursor: int, size: int) -> np.ndarray:
        """The sequences of the whole batch at `cursor`, over all ranks."""
        if self._order:
            return self._order.ids(cursor, size)
        samples = np.arange(cursor, cursor + size)
        if self._mix:
            return self._mix.sequence_ids(samples, self.sequences.counts)
        return sequence_ids(samples, self.sequences.count, self._seed)

    def batch(self, cursor: int, size: int) -> Batch:
        """This rank's share of the batch, on its device. The one after it is read in the background."""
        batch = self._reading(cursor, size).result().to(self._world.device)
        self._ahead = {(cursor + size, size): self._reading(cursor + size, size)}
        return batch

    def read_further(self, cursor: int, size: int) -> None:
        """Start reading the second batch after that at `cursor`, so that the next `batch` has nothing to start.

        Call it where the host is about to wait for a GPU. The reading thread holds Python's lock, and as a step begins
        it would keep the first kernels from being queued.
        """
        self._ahead[cursor + 2 * size, size] = self._reading(cursor + 2 * size, size)

    def _reading(self, cursor: int, size: int) -> Future[Batch]:
        return self._ahead.get((cursor, size)) or self._prefetcher.submit(self._read, cursor, size)

    def _read(self, cursor: int, size: int) -> Batch:
        rows = self._rows(size) if callable(self._rows) else self._rows
        return self.sequences.share(self.ids(cursor, size), rows, self._world)
