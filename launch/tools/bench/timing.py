"""Time and memory of a piece of work."""

import itertools
import statistics
import time
from collections import deque
from collections.abc import Callable, Mapping

import torch

from ....trainer.profiling import quiet_profiler

Work = Callable[[], object]


def seconds(work: Work, device: torch.device) -> float:
    """The time that `work` takes, until the device has finished it."""
    wait = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    wait()
    began = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - began


def alternate(works: Mapping[str, Work], warmup: int, rounds: int, device: torch.device) -> dict[str, list[float]]:
    """Each work's seconds in each round. Taking turns, in a rotating order, makes a noisy machine hurt all alike."""
    for _ in range(warmup):
        for work in works.values():
            work()
    times: dict[str, list[float]] = {name: [] for name in works}
    order = deque(works)
    for _ in range(rounds):
        for name in order:
            times[name].append(seconds(works[name], device))
        order.rotate(-1)
    return times


def spread(values: list[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def observe(work: Work, device: torch.device) -> tuple[int, str]:
    """The most tensor bytes that `work` adds at any moment, and the attention kernel that it calls."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    activities = [torch.profiler.ProfilerActivity.CPU]
    with quiet_profiler(activities=activities, profile_memory=device.type == "cpu") as profile:
        work()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    prefix = "aten::_scaled_dot_product_"
    kernels = {event.name().removeprefix(prefix) for event in events if event.name().startswith(prefix)}
    kernel = ", ".join(sorted(name for name in kernels if "backward" not in name)) or "plain matrix products"
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() - before, kernel
    allocations = [event.nbytes() for event in events if event.name() == "[memory]"]  # negative when freed
    return max(itertools.accumulate(allocations)), kernel
