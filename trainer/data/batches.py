"""Sequences to one rank's micro-batches."""

import bisect
import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...model.loss import IGNORE
from ..parallel.world import World
from ..tracking.corpus import Split
from ._held_out import Reordered
from ._mixture import Order
from ._storage import AT_ONCE
from .order import Mix, sequence_ids
from .shards import Shards


class Batch(NamedTuple):
    """One rank's share: [micro-batches, rows, T]. Spare rows are padding, with no scored target."""

    tokens: Tensor
    targets: Tensor

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(part.to(device, non_blocking=True) for part in self))

    def halved(self) -> "Batch":
        """One micro-batch as two."""
        spare = (0, 0, 0, self.tokens.shape[1] % 2)
        parts = (F.pad(self.tokens[0], spare), F.pad(self.targets[0], spare, value=IGNORE))
        return Batch(*(part.unflatten(0, (2, -1)) for part in parts))


class Sequences:
    """A split, and any `more` after it, cut into sequences. With `tail`, a split's last one may be short."""

    def __init__(
        self, split: Split, seq_len: int, more: Sequence[Split] = (), tail: bool = False, vocab_size: int | None = None
    ) -> None:
        self.splits, self.seq_len = (split, *more), seq_len
        self._shards = [Reordered(Shards(Path(one.folder), vocab_size), one.moved) for one in self.splits]
        is_remote = any(one.shards._is_remote for one in self._shards)
        self._map = ThreadPoolExecutor(AT_ONCE, "read").map if is_remote else map
        self.counts = [math.ceil((one.tokens - 1) / seq_len) if tail else one.sequences(seq_len) for one in self.splits]
        *self._firsts, self.count = itertools.accumulate(self.counts, initial=0)

    def _place(self, index: int) -> tuple[int, int]:
        which = bisect.bisect_right(self._firsts, index) - 1
        return which, self.splits[which].start + (index - self._firsts[which]) * self.seq_len

    def read(self, index: int) -> np.ndarray:  # [T + 1]
        which, start = self._place(index)
        return self._shards[which].read(start, min(start + self.seq_len + 1, self.splits[which].stop))

    def _split_of(self, index: int) -> Split:
        return self.splits[self._place(index)[0]]

    def source(self, index: int) -> str:
        which, start = self._place(index)
        file = self._shards[which].source_at(start + self.seq_len // 2)
        return f"{self.splits[which].name}: {file}" if len(self.splits) > 1 else file

    def share(self, ids: np.ndarray, rows: int, world: World) -> Batch:
        """Every `world.data_size`-th of `ids`. All ranks get the same shape, as FSDP2 and compile need."""
        passes = math.ceil(len(ids) / (world.data_size * rows))
        tokens = np.zeros((passes * rows, self.seq_len), dtype=np.int64)
        targets = np.full_like(tokens, IGNORE)
        for row, sequence in enumerate(self._map(self.read, ids[world.data_rank :: world.data_size].tolist())):
            tokens[row, : len(sequence) - 1], targets[row, : len(sequence) - 1] = sequence[:-1], sequence[1:]
        parts = [torch.from_numpy(part).view(passes, rows, -1) for part in (tokens, targets)]
        return Batch(*(part.pin_memory() if world.device.type == "cuda" else part for part in parts))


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

    def _follow(self, order: Order | None) -> None:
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
