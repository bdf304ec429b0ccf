"""Sequences to one rank's micro-batches."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...model.loss import IGNORE
from ..world import World
from .corpus import Split
from .order import sequence_ids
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
    """A split, cut into sequences."""

    def __init__(self, split: Split, seq_len: int) -> None:
        self._shards = Shards(Path(split.folder))
        self._start = split.start
        self.seq_len = seq_len
        self.count = split.sequences(seq_len)

    def read(self, index: int) -> np.ndarray:  # [T + 1]
        start = self._start + index * self.seq_len
        return self._shards.read(start, start + self.seq_len + 1)

    def source(self, index: int) -> str:
        return self._shards.source_at(self._start + index * self.seq_len + self.seq_len // 2)

    def share(self, ids: np.ndarray, rows: int, world: World) -> Batch:
        """Every `world.size`-th of `ids`. All ranks get the same shape, as FSDP2 and compile need."""
        passes = -(-len(ids) // (world.size * rows))
        tokens = np.zeros((passes * rows, self.seq_len), dtype=np.int64)
        targets = np.full_like(tokens, IGNORE)
        for row, index in enumerate(ids[world.rank :: world.size]):
            sequence = self.read(int(index))
            tokens[row], targets[row] = sequence[:-1], sequence[1:]
        parts = [torch.from_numpy(part).view(passes, rows, -1) for part in (tokens, targets)]
        return Batch(*(part.pin_memory() if world.device.type == "cuda" else part for part in parts))


class Loader:
    """Training batches by cursor, the global index of their first sample. It holds no position.

    `rows` is those of one pass, or gives them for a batch size.
    """

    def __init__(self, sequences: Sequences, seed: int, rows: int | Callable[[int], int], world: World) -> None:
        self.sequences = sequences
        self._seed, self._rows, self._world = seed, rows, world
        self._reader = ThreadPoolExecutor(1, "prefetch", initializer=world.claim_device)
        self._ahead: dict[tuple[int, int], Future[Batch]] = {}

    def ids(self, cursor: int, size: int) -> np.ndarray:
        return sequence_ids(np.arange(cursor, cursor + size), self.sequences.count, self._seed)

    def batch(self, cursor: int, size: int) -> Batch:
        """The batch, on the device. The one after it is read in the background."""
        wanted = self._ahead.get((cursor, size)) or self._reader.submit(self._read, cursor, size)
        batch = wanted.result().to(self._world.device)
        self._ahead = {(cursor + size, size): self._reader.submit(self._read, cursor + size, size)}
        return batch

    def _read(self, cursor: int, size: int) -> Batch:
        rows = self._rows(size) if callable(self._rows) else self._rows
        return self.sequences.share(self.ids(cursor, size), rows, self._world)
