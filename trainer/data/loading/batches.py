"""Sequences to one rank's micro-batches."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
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
from ..sources.storage import AT_ONCE
from ..tokens.cache.shards import Shards
from ..tokens.chats.marking import FIRST, ID, SCORED
from ..tokens.held_out import Reordered
from .mixture import Order
from .unread import Unread


class Batch(NamedTuple):
    """One rank's share: [micro-batches, rows, T]. Spare rows are padding, with no scored target."""

    tokens: Tensor
    targets: Tensor

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(part.to(device, non_blocking=True) for part in self))

    def halved(self) -> "Batch":
        """One micro-batch as two."""
        return Batch(_halved(self.tokens), _halved(self.targets, IGNORE))

    def micro_batches(self) -> Iterator[tuple[Tensor, ...]]:
        """The decoder's arguments for each."""
        return zip(self.tokens, self.targets, strict=True)


def _halved(part: Tensor, padding: int = 0) -> Tensor:
    return F.pad(part[0], (0, 0, 0, part.shape[1] % 2), value=padding).unflatten(0, (2, -1))


class _BatchWithEnds(Batch):
    """For where the tokens alone do not show the documents. It still unpacks as tokens and targets."""

    ends: Tensor  # true at each document's last token; of whole sequences, even if a rank holds only a part of each

    @classmethod
    def of(cls, batch: Batch, ends: Tensor) -> "_BatchWithEnds":
        (both := cls(*batch)).ends = ends
        return both

    def to(self, device: torch.device) -> Batch:
        return self.of(super().to(device), self.ends.to(device, non_blocking=True))

    def halved(self) -> Batch:
        return self.of(super().halved(), _halved(self.ends))

    def micro_batches(self) -> Iterator[tuple[Tensor, ...]]:
        return zip(self.tokens, self.targets, self.ends, strict=True)


def _tokens_of(split: Split, shards: Shards) -> Reordered | Unread:
    found: Reordered | Unread = Reordered(shards, split.moved)
    tokens = split.stop - split.start
    for earlier in split.earlier:
        found, tokens = Unread(found, tokens, earlier), earlier.left_of(tokens)
    return found


class Sequences:
    """A split, and any `more` after it, cut into sequences. With `tail`, a split's last one may be short.

    `document_end` is the decoder's.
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
        self.splits, self.seq_len, self._document_end = (split, *more), seq_len, document_end
        if other := {one.packed for one in self.splits} - {0, seq_len}:
            raise ValueError(f"the conversations are packed for sequences of {min(other)}, not of {seq_len}")
        shards = [Shards(Path(one.folder), vocab_size) for one in self.splits]
        self._shards = list(map(_tokens_of, self.splits, shards))
        self._map = ThreadPoolExecutor(AT_ONCE, "read").map if any(one.is_remote for one in shards) else map
        self.counts = [math.ceil((one.tokens - 1) / seq_len) if tail else one.sequences(seq_len) for one in self.splits]
        *self._firsts, self.count = itertools.accumulate(self.counts, initial=0)

    def _place(self, index: int) -> tuple[int, int]:
        which = bisect.bisect_right(self._firsts, index) - 1
        return which, self.splits[which].start + (index - self._firsts[which]) * self.seq_len

    def _stored(self, index: int) -> np.ndarray:
        which, start = self._place(index)
        return self._shards[which].read(start, min(start + self.seq_len + 1, self.splits[which].stop))

    def read(self, index: int) -> np.ndarray:  # [T + 1]
        return self._stored(index) & ID

    def example(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:  # [T] each
        """Its tokens, their targets, and where its documents end."""
        ids = self._stored(index)
        if not self.split_of(index).packed:
            return ids[:-1], ids[1:], ids[:-1] == (-1 if self._document_end is None else self._document_end)
        return ids[:-1] & ID, np.where(ids[1:] & SCORED, ids[1:] & ID, IGNORE), ids[1:] & FIRST > 0

    def scored(self, index: int) -> np.ndarray:
        targets = self.example(index)[1]
        return targets[targets != IGNORE]

    def split_of(self, index: int) -> Split:
        return self.splits[self._place(index)[0]]

    def source(self, index: int) -> str:
        which, start = self._place(index)
        file = self._shards[which].source_at(start + self.seq_len // 2)
        return f"{self.splits[which].name}: {file}" if len(self.splits) > 1 else file

    def share(self, ids: np.ndarray, rows: int, world: World) -> Batch:
        """Every `world.data_size`-th of `ids`. All ranks get the same shape, as FSDP2 and compile need."""
        passes = math.ceil(len(ids) / (world.data_size * rows))
        tokens = np.zeros((passes * rows, self.seq_len), dtype=np.int64)
        targets, ends = np.full_like(tokens, IGNORE), np.zeros_like(tokens, bool)
        for row, example in enumerate(self._map(self.example, ids[world.data_rank :: world.data_size].tolist())):
            for whole, part in zip((tokens, targets, ends), example, strict=True):
                whole[row, : len(part)] = part

        def tensor(part: np.ndarray) -> Tensor:
            made = torch.from_numpy(np.ascontiguousarray(part)).view(passes, rows, -1)
            return made.pin_memory() if world.device.type == "cuda" else made

        own = world.own_positions(self.seq_len)
        batch = Batch(tensor(tokens[:, own]), tensor(targets[:, own]))
        if any(split.packed for split in self.splits) or (world.context_size > 1 and self._document_end is not None):
            return _BatchWithEnds.of(batch, tensor(ends))
        return batch


class Loader:
    """Training batches by cursor, the global index of their first sample. It holds no position.

    `rows` is those of one pass, or gives them for a batch size.
    """

    def __init__(self, sequences: Sequences, seed: int, rows: int | Callable[[int], int], world: World) -> None:
        self.sequences = sequences
        self._seed, self._rows, self._world = seed, rows, world
        self._order: Order | None = None
        self._mix = Mix([split.share for split in sequences.splits], seed) if len(sequences.splits) > 1 else None
        self._reader = ThreadPoolExecutor(1, "prefetch", initializer=world.claim_device)
        self._ahead: dict[tuple[int, int], Future[Batch]] = {}

    def follow(self, order: Order | None) -> None:
        """For a corpus with phases, whose places depend on what has been skipped."""
        self._order, self._ahead = order, {}

    def ids(self, cursor: int, size: int) -> np.ndarray:
        if self._order:
            return self._order.ids(cursor, size)
        samples = np.arange(cursor, cursor + size)
        if self._mix:
            return self._mix.sequence_ids(samples, self.sequences.counts)
        return sequence_ids(samples, self.sequences.count, self._seed)

    def batch(self, cursor: int, size: int) -> Batch:
        """The batch, on the device. The one after it is read in the background."""
        wanted = self._ahead.get((cursor, size)) or self._reader.submit(self._read, cursor, size)
        batch = wanted.result().to(self._world.device)
        self._ahead = {(cursor + size, size): self._reader.submit(self._read, cursor + size, size)}
        return batch

    def _read(self, cursor: int, size: int) -> Batch:
        rows = self._rows(size) if callable(self._rows) else self._rows
        return self.sequences.share(self.ids(cursor, size), rows, self._world)
