"""How many trials run side by side, and on which GPUs and cores."""

import itertools
import queue
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ....trainer.cost import hardware
from ....trainer.errors import UserError
from ...jobs import gpus as cards

_QUEUED_AT_ONCE = 16  # trials, in a scheduler's queue


class Slot(NamedTuple):
    number: int
    gpus: str | None  # its CUDA_VISIBLE_DEVICES, if it has GPUs of this machine


class Slots:
    """`device` is cpu or cuda for trials on this machine, and else the name of the scheduler that runs them.

    `count` and `threads` are the user's, if they have set them. `ranks` is that of one trial.
    """

    def __init__(self, device: str, ranks: int, count: int | None, threads: int | None) -> None:
        gpu_sets: Sequence[str | None] = [None]
        if device == "cuda":
            gpu_sets = _gpu_sets(ranks)
            self.count = count or len(gpu_sets)
        elif device == "cpu":
            self.count = count or max(1, hardware.cores() // (threads or 1) // ranks)
        else:
            self.count = count or _QUEUED_AT_ONCE
        self.threads = threads  # of each rank
        if not threads and device in ("cpu", "cuda"):
            self.threads = max(1, hardware.cores() // (self.count * ranks))
        self.share_gpus = device == "cuda" and self.count > len(gpu_sets)
        self._free: queue.SimpleQueue[Slot] = queue.SimpleQueue()
        for number, gpus in zip(range(self.count), itertools.cycle(gpu_sets)):
            self._free.put(Slot(number, gpus))

    @contextmanager
    def take(self) -> Iterator[Slot]:
        """Waits for a free slot."""
        slot = self._free.get()
        try:
            yield slot
        finally:
            self._free.put(slot)


def _gpu_sets(ranks: int) -> list[str]:
    """The GPUs that no other job fills, in sets of `ranks`. If too few are idle, all are used."""
    count = hardware.gpu_count()
    if ranks > count:
        raise UserError(f"a trial takes {ranks} GPUs, but there are {count}")
    names = cards.visible()[:count]
    idle = cards.free(names)
    usable = idle if len(idle) >= ranks else names
    return [",".join(usable[first : first + ranks]) for first in range(0, len(usable) - ranks + 1, ranks)]
