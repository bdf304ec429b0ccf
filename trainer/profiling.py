"""What keeps steps evenly fast, and the trace that shows where their time goes."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch

from .config import ProfileConfig

_WARM_STEPS = 3
_COLLECT_EVERY = 100


class _Rank(Protocol):
    @property
    def is_main(self) -> bool: ...


@contextmanager
def paced_collector() -> Iterator[Callable[[int], None]]:
    """Collect garbage on the same steps on all ranks; one rank's own pause would stall all the others."""

    def after(step: int) -> None:
        if step % _COLLECT_EVERY == 0:
            gc.collect(1 if step % (10 * _COLLECT_EVERY) else 2)

    gc.disable()
    try:
        yield after
    finally:
        gc.enable()


def quiet_profiler(**options: Any) -> torch.profiler.profile:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or else it prints a line at each start and stop
    return torch.profiler.profile(**options)


@contextmanager
def tracing(settings: ProfileConfig, folder: Path, done: int, left: int, world: _Rank) -> Iterator[Callable[[], None]]:
    """Trace rank 0 for `profile.steps`. Call what it yields after each step."""
    if not settings.steps or not world.is_main:
        yield lambda: None
        return
    if isinstance(settings.steps, int):
        count, skip = settings.steps, max(0, min(_WARM_STEPS, left - settings.steps))
    else:
        skip = max(0, settings.steps[0] - 1 - done)
        count = settings.steps[1] - done - skip
    if count < 1:  # a resumed run is past them
        yield lambda: None
        return

    def write(profile: torch.profiler.profile) -> None:
        folder.mkdir(exist_ok=True)
        profile.export_chrome_trace(str(folder / f"trace-step-{done + skip + 1}.json"))

    schedule = torch.profiler.schedule(wait=max(0, skip - 1), warmup=min(1, skip), active=count, repeat=1)
    with quiet_profiler(schedule=schedule, on_trace_ready=write, record_shapes=True) as profile:
        yield profile.step
