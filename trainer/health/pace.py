"""Each rank's own compute time, and the rank that holds the others up.

Every rank's step takes as long as the slowest's, since they meet in each collective. So what is timed is where a rank
waits for no other: for its batch, and in its blocks' forward passes, after their weights have been gathered.
"""

import socket
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ...model.decoder import Decoder
from ..parallel.world import World
from ..run.lines import Row
from ..run.recorder import Recorder

WINDOW = 20  # steps in one mean
_LASTING_WINDOWS, _LASTING_SECONDS = 3, 5.0
_SLOW_GPU, _SLOW_CPU = 1.15, 1.5  # of the other ranks' median; a CPU's times vary more
_LEAST_COST = 0.02  # of a step


class Pace:
    def __init__(self, model: Decoder, world: World, record: Recorder) -> None:
        self._world, self._record, self._on_gpu = world, record, world.device.type == "cuda"
        self._marks: list[Any] = []  # of each block's start and end: CUDA events, or the clock
        self._timing, self._waited, self._seconds = False, 0.0, 0.0
        self._steps: list[list[float]] = []
        self._began = time.perf_counter()
        self._suspect: tuple[int, int, float] | None = None  # the rank, its slow windows, and since when
        self._named: set[int] = set()
        self._hosts = [name.decode() for name in world.gather_bytes(socket.gethostname().encode())]
        for block in model.blocks if world.size > 1 else ():
            block.register_forward_pre_hook(self._mark)
            block.register_forward_hook(self._mark, prepend=True)  # inside FSDP2's hooks

    def _mark(self, *_: object) -> None:
        if self._timing and self._on_gpu:
            self._marks.append(event := torch.cuda.Event(enable_timing=True))
            event.record()
        elif self._timing:
            self._marks.append(time.perf_counter())

    @contextmanager
    def timing(self, step_began: float) -> Iterator[None]:
        """Around a step's passes, once its batch has come."""
        self._timing, self._marks, self._waited = True, [], time.perf_counter() - step_began
        try:
            yield
        finally:
            self._timing = False

    def own(self) -> Tensor | None:  # [ranks]
        """The last step's seconds in this rank's place, to ride along in this step's reduction."""
        if self._world.size == 1:
            return None
        seconds = torch.zeros(self._world.size, dtype=torch.float64, device=self._world.device)
        seconds[self._world.rank].fill_(self._seconds)
        return seconds

    def note(self, step: int, seconds: list[float]) -> Row:
        """After the step's host read, so its events are done and asking them waits for nothing."""
        pairs = zip(self._marks[::2], self._marks[1::2], strict=False)
        self._seconds = self._waited + sum(a.elapsed_time(b) / 1000 if self._on_gpu else b - a for a, b in pairs)
        self._marks = []
        self._steps += [seconds] if any(seconds) else []
        if step % WINDOW or not self._steps:
            return {}
        means = [statistics.fmean(own) for own in zip(*self._steps, strict=True)]
        slowest = means.index(max(means))
        usual = statistics.median(means[:slowest] + means[slowest + 1 :])
        began, count, self._began, self._steps = self._began, len(self._steps), time.perf_counter(), []
        matters = (means[slowest] - usual) * count > _LEAST_COST * (self._began - began)
        is_slow = matters and means[slowest] > usual * (_SLOW_GPU if self._on_gpu else _SLOW_CPU)
        self._follow(step, slowest if is_slow else None, means[slowest] / max(usual, 1e-9), began)
        return {f"perf/rank_seconds/{rank}": round(mean, 6) for rank, mean in enumerate(means)}

    def _follow(self, step: int, rank: int | None, ratio: float, began: float) -> None:
        if rank is None:
            self._suspect = None
            return
        _, windows, since = self._suspect if self._suspect and self._suspect[0] == rank else (rank, 0, began)
        self._suspect = (rank, windows + 1, since)
        if windows + 1 >= _LASTING_WINDOWS and self._began - since >= _LASTING_SECONDS and rank not in self._named:
            self._named.add(rank)
            message = (
                f"rank {rank} on {self._hosts[rank]} takes {ratio:.2f} times as long as the others, who wait for it"
            )
            self._record.event("straggler", step, message, rank=rank, host=self._hosts[rank], ratio=ratio, alert=True)
