"""Each rank's own compute time, and the rank that holds the others up.

Every rank's step takes as long as the slowest's, since they meet in each collective. So what is timed is where a rank
waits for no other: for its batch, and in its blocks' forward passes, after their weights have been gathered.
"""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...model.decoder import Decoder
from ..cost import hardware
from ..parallel.world import World
from ..run.lines import Row
from ..run.recorder import Recorder

WINDOW = 20  # steps in one mean
# A rank is slow if it takes longer than the other ranks' median: a little in nearly every step, or much on average.
_STEADILY_SLOW, _STEADY_SHARE = 1.06, 0.85
_MUCH_SLOWER = 1.5
_LEAST_COST = 0.01  # the share of the steps' time that it must also cost, in its forward passes alone
# It is named once it has been slow for this long.
_LASTING_WINDOWS = 3
_LASTING_SECONDS = 5.0


@dataclass
class _Suspect:
    """The rank that was slow in the latest windows."""

    rank: int
    since: float
    windows: int = 0


def _median_without(seconds: list[float], rank: int) -> float:
    return statistics.median(seconds[:rank] + seconds[rank + 1 :])


def steady_slowness(steps: list[list[float]], rank: int, bar: float) -> float | None:
    """Return a rank's time over the others' median, if that is above `bar` in nearly all steps, and else None.

    `steps` has every rank's seconds, for each step.
    """
    ratios = [seconds[rank] / max(_median_without(seconds, rank), 1e-9) for seconds in steps]
    is_steady = sum(ratio > bar for ratio in ratios) >= _STEADY_SHARE * len(steps)
    return statistics.median(ratios) if is_steady else None


class Pace:
    """Times this rank's own work in each step, and names a rank that is lastingly slower than the others."""

    def __init__(self, model: Decoder, world: World, record: Recorder) -> None:
        self._world = world
        self._record = record
        self._on_gpu = world.device.type == "cuda"
        self._hosts = [name.decode() for name in world.gather_bytes(hardware.host_name().encode())]

        # This rank's timing of the step in hand.
        self._is_timing = False
        self._batch_wait = 0.0
        self._marks: list[Any] = []  # each block's start and end in turn: CUDA events, or readings of the clock
        self.last_step_seconds = 0.0

        # All ranks' times, over the window in hand.
        self._window: list[list[float]] = []  # by step, then by rank
        self._window_began = time.perf_counter()
        self._suspect: _Suspect | None = None
        self._named_ranks: set[int] = set()

        if world.size > 1:
            for block in model.blocks:  # both hooks run inside FSDP2's
                block.register_forward_pre_hook(self._mark)
                block.register_forward_hook(self._mark, prepend=True)

    def _mark(self, *_: object) -> None:
        if not self._is_timing:
            return
        if self._on_gpu:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._marks.append(event)
        else:
            self._marks.append(time.perf_counter())

    @contextmanager
    def timing(self, step_began: float) -> Iterator[None]:
        """Time the passes that run in this context. The time since `step_began` counts as waiting for the batch."""
        self._batch_wait = time.perf_counter() - step_began
        self._marks = []
        self._is_timing = True
        try:
            yield
        finally:
            self._is_timing = False

    def own_seconds(self) -> Tensor | None:
        """Return zeros [ranks] with the last step's seconds in this rank's place, for this step's reduction to sum."""
        if self._world.size == 1:
            return None
        seconds = torch.zeros(self._world.size, dtype=torch.float64, device=self._world.device)
        seconds[self._world.rank].fill_(self.last_step_seconds)
        return seconds

    def end_step(self, step: int, rank_seconds: list[float]) -> Row:
        """Take in all ranks' times. At the end of a window, return each rank's mean as metrics.

        Call it after the step's host read. The CUDA events are then done, and reading them waits for nothing.
        """
        self.last_step_seconds = self._batch_wait + self._seconds_in_blocks()
        self._marks = []
        if any(rank_seconds):  # a launch's first step has none to report
            self._window.append(rank_seconds)
        if step % WINDOW or not self._window:
            return {}

        now = time.perf_counter()
        means = [statistics.fmean(of_one_rank) for of_one_rank in zip(*self._window, strict=True)]
        self._look_for_straggler(step, means, now)
        self._window = []
        self._window_began = now
        return {f"perf/rank_seconds/{rank}": round(mean, 6) for rank, mean in enumerate(means)}

    def _seconds_in_blocks(self) -> float:
        spans = zip(self._marks[::2], self._marks[1::2], strict=False)
        if self._on_gpu:
            return sum(start.elapsed_time(end) / 1000 for start, end in spans)
        return sum(end - start for start, end in spans)

    def _look_for_straggler(self, step: int, means: list[float], now: float) -> None:
        """Judge the window that has just ended, by each rank's mean seconds in it."""
        rank = means.index(max(means))
        usual = _median_without(means, rank)
        lost_seconds = (means[rank] - usual) * len(self._window)
        is_costly = lost_seconds > _LEAST_COST * (now - self._window_began)
        is_slow = means[rank] > _MUCH_SLOWER * usual or steady_slowness(self._window, rank, _STEADILY_SLOW)
        if not (is_slow and is_costly):
            self._suspect = None
            return

        if self._suspect is None or self._suspect.rank != rank:
            self._suspect = _Suspect(rank, since=self._window_began)
        self._suspect.windows += 1
        has_lasted = self._suspect.windows >= _LASTING_WINDOWS and now - self._suspect.since >= _LASTING_SECONDS
        if has_lasted and rank not in self._named_ranks:
            self._named_ranks.add(rank)
            host = self._hosts[rank]
            ratio = means[rank] / max(usual, 1e-9)
            message = f"rank {rank} on {host} takes {ratio:.2f} times as long as the others, who wait for it"
            self._record.event("straggler", step, message, rank=rank, host=host, ratio=ratio, alert=True)
