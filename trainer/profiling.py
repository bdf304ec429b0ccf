"""What keeps steps evenly fast, and the trace that shows where their time goes."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from .config import ProfileConfig
from .parallel.world import World

_WARM_STEPS = 3  # that pass before a trace begins, since the first steps compile and allocate
_COLLECT_EVERY = 100  # steps between collections of the young objects
_FULL_COLLECT_EVERY = 1000


@contextmanager
def paced_collector() -> Iterator[Callable[[int], None]]:
    """Turn automatic garbage collection off, and yield a function to call with each step's number.

    That function collects on the same steps on all ranks. One rank's own pause would stall all the others.
    """

    def collect_if_due(step: int) -> None:
        if step % _FULL_COLLECT_EVERY == 0:
            gc.collect(generation=2)
        elif step % _COLLECT_EVERY == 0:
            gc.collect(generation=1)

    gc.disable()
    try:
        yield collect_if_due
    finally:
        gc.enable()


def quiet_profiler(**options: Any) -> torch.profiler.profile:
    """Return PyTorch's profiler with those options, and with its own logging off."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or else it prints a line at each start and stop
    return torch.profiler.profile(**options)


def _steps_to_trace(steps: int | tuple[int, int], done: int, left: int) -> tuple[int, int]:
    """Return how many of this launch's steps to skip, and how many then to trace, for a count or a [first, last]."""
    if isinstance(steps, int):
        skip = max(0, min(_WARM_STEPS, left - steps))
        return skip, steps
    first, last = steps
    skip = max(0, first - 1 - done)
    return skip, last - done - skip


@contextmanager
def tracing(settings: ProfileConfig, folder: Path, done: int, left: int, world: World) -> Iterator[Callable[[], None]]:
    """Trace rank 0 for `profile.steps`, into `folder`. Call what it yields after each step.

    `done` counts the steps before this launch, and `left` those that it will take.
    """
    if not settings.steps or not world.is_main:
        yield lambda: None
        return
    skip, count = _steps_to_trace(settings.steps, done, left)
    if count < 1:  # a resumed run is past them
        yield lambda: None
        return

    def write(profile: torch.profiler.profile) -> None:
        folder.mkdir(exist_ok=True)
        profile.export_chrome_trace(str(folder / f"trace-step-{done + skip + 1}.json"))

    schedule = torch.profiler.schedule(wait=max(0, skip - 1), warmup=min(1, skip), active=count, repeat=1)
    with quiet_profiler(schedule=schedule, on_trace_ready=write, record_shapes=True) as profile:
        yield profile.step
