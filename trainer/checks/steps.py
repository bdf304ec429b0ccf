"""The real trainer at full size: timed steps, a save, a load, and the same steps again."""

import math
import shutil
import statistics
import time
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..config import Config, RampConfig
from ..cost import hardware, memory
from ..cost.optimizer_cost import stored_bytes
from ..cost.strategy import padding
from ..fallback import MEMORY
from ..health.pace import over_the_others
from ..loop import Trainer
from ..run.lines import Row
from .bench import Bench
from .result import Result
from .storage import too_slow_to_stop

_WARMUP_STEPS, _REPLAYED_STEPS = 2, 2  # the second replayed step shows whether the moments were loaded
_TIMED_STEPS = (2, 20)  # the fewest and the most
_TIMED_SECONDS = 30
_LEARNING_RATE = 1e-5  # at most, so that a rate that is too high is not taken for a fault of the machine
_REPLAY_TOLERANCE = 1e-3  # of the loss and the gradient norm, where sums come in no fixed order
_MEMORY_TOLERANCE = 1.15  # times `plan`'s peak
_SLOW_GPU, _SLOW_CPU = 1.06, 1.5
_STEADY_SHARE = 0.85  # of the steps, in which a slow rank must be slow
_LEAST_TIMED_BYTES = 2**30  # a smaller save measures the storage's delay, and not its rate


def _for_a_few_steps(config: Config) -> Config:
    """Return the run at its largest batch, with nothing that would skip a step or hide a fault."""
    steps = max(config.train.steps, 2 * _TIMED_STEPS[1])
    return replace(
        config,
        train=replace(config.train, batch_size=config.largest_batch, steps=steps, earlier_batches=None),
        ramp=RampConfig(),
        optim=replace(config.optim, lr=min(config.optim.lr, _LEARNING_RATE)),
        health=replace(config.health, enabled=False),
        checkpoint=replace(config.checkpoint, keep_every=None),
    )


def _take(trainer: Trainer, count: int) -> list[Row]:
    return [trainer.update(trainer.backward()).row | {"own": trainer.pace.last_step_seconds} for _ in range(count)]


def _measure(bench: Bench, config: Config) -> dict[str, Any]:
    stepping = partial(bench.testing, "a training step", MEMORY)
    with stepping():
        trainer = Trainer(config, bench.folder, bench.join())
    with trainer.replay.fast_paths():
        with stepping():
            trainer.restore()
            warm = _take(trainer, _WARMUP_STEPS)
            speed = min(bench.peers.gather(warm[-1]["perf/tokens_per_s"]))
            fewest, most = _TIMED_STEPS
            timed = _take(trainer, min(max(int(_TIMED_SECONDS * speed / config.batch_tokens), fewest), most))
        peak_bytes = hardware.peak_memory(bench.device.type)

        with bench.testing("saving a checkpoint"):
            began = time.perf_counter()
            trainer.save()
            trainer.saver.wait()
            save_seconds = time.perf_counter() - began
        with stepping():
            first = _take(trainer, _REPLAYED_STEPS)
        with bench.testing("loading the checkpoint"):
            trainer.restore()
        with stepping():
            again = _take(trainer, _REPLAYED_STEPS)
    return {"timed": timed, "first": first, "again": again, "save_seconds": save_seconds, "peak_bytes": peak_bytes}


def _replay_difference(first: list[Row], again: list[Row]) -> float:
    pairs = [(a[key], b[key]) for a, b in zip(first, again, strict=True) for key in ("train/loss", "train/grad_norm")]
    return max((abs(a - b) / abs(a) for a, b in pairs if a and math.isfinite(a)), default=0.0)


def _steady_slowness(steps: list[list[float]], rank: int, bar: float) -> float | None:
    """Return a rank's time over the others', if that is above `bar` in nearly all steps. Each has all ranks' times."""
    ratios = [over_the_others(seconds, rank) for seconds in steps]
    is_steady = sum(ratio > bar for ratio in ratios) >= _STEADY_SHARE * len(steps)
    return statistics.median(ratios) if is_steady else None


def steps(bench: Bench) -> Result:
    config = _for_a_few_steps(bench.config)
    if bench.peers.rank == 0:
        shutil.rmtree(bench.folder.checkpoint(0).parent, ignore_errors=True)  # of an earlier try
    bench.peers.gather(None)
    found = _measure(bench, config)
    own_seconds = bench.peers.gather([row["own"] for row in found["timed"]])

    # The measurements.
    rows = [*found["timed"], *found["first"], *found["again"]]
    speed = statistics.median(row["perf/tokens_per_s"] for row in found["timed"])
    flops = speed * config.model.flops_per_token / config.launch.ranks
    planned_bytes = memory.rank_memory(config).peak
    facts = {"tokens_per_s": speed, "flops_without_padding": flops / (1 - padding(config))}
    facts |= {"peak_bytes": found["peak_bytes"], "planned_bytes": planned_bytes, "save_seconds": found["save_seconds"]}
    facts["mfu"] = hardware.mfu(
        speed, config.model.flops_per_token, hardware.device_name(bench.device.type), config.launch.ranks
    )
    if stored_bytes(config) >= _LEAST_TIMED_BYTES:
        facts["write"] = stored_bytes(config) / found["save_seconds"]

    # Right?
    if not any(row["train/loss"] for row in rows):
        return bench.result("not_checked", "the steps ran, but the device gives only zeros")
    keys = ["train/loss"] if config.precision == "fp16" else ["train/loss", "train/grad_norm"]  # it overflows at first
    if not all(math.isfinite(row[key]) for row in rows for key in keys):
        message = "the loss or the gradient is not finite, even at a tiny learning rate. See the checks of the kernels"
        return bench.result("failed", message, **facts)
    difference = _replay_difference(found["first"], found["again"])
    must_repeat = config.deterministic or not bench.on_gpu
    if difference > (0 if must_repeat else _REPLAY_TOLERANCE):
        message = (
            f"after a save and a load, the same steps differ by {difference:.1e}. Suspect the memory or the storage"
        )
        return bench.result(bench.past_a_threshold, message, **facts)

    # Fast, and small enough?
    if warning := too_slow_to_stop(bench, config.batch_tokens / speed, found["save_seconds"]):
        return bench.result("warned", warning, **facts)
    shares_cores = not bench.on_gpu and config.launch.ranks * torch.get_num_threads() > hardware.cores()
    by_step = [list(seconds) for seconds in zip(*own_seconds, strict=True)]
    bar = _SLOW_GPU if bench.on_gpu else _SLOW_CPU
    is_comparable = config.launch.ranks > 1 and not shares_cores
    if is_comparable and (slowness := _steady_slowness(by_step, bench.peers.rank, bar)):
        message = f"slow: its own work takes {slowness:.2f} times as long as the other ranks', who wait for it"
        return bench.result("warned", f"{message}. See its clocks, its temperature and what else runs there", **facts)
    used = f"{found['peak_bytes'] / 1e9:.3g} GB"
    if bench.on_gpu and found["peak_bytes"] > _MEMORY_TOLERANCE * planned_bytes + 2**30:
        message = f"a step takes {used}, and `plan` expects {planned_bytes / 1e9:.3g}. Leave room in larger runs"
        return bench.result("warned", message, **facts)

    mfu = f"{flops / 1e12:.3g} TFLOP/s on each rank" if facts["mfu"] is None else f"{facts['mfu']:.1%} MFU"
    alike = "bit for bit" if difference == 0 else f"to {difference:.0e}"
    message = f"{speed:,.0f} tokens/s, {mfu}, {used}; saved in {found['save_seconds']:.2g} s, and replayed {alike}"
    return bench.result("passed", message, **facts)
