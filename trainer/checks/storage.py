"""Is the storage shared by all nodes, large enough for the checkpoints, and fast enough for the grace period?"""

import os
import shutil
import time
from dataclasses import replace
from pathlib import Path

from ..config import Config
from ..cost import stopping
from ..cost.optimizer_cost import stored_bytes
from .bench import Bench
from .result import Result, Status

_PROBE_BYTES = (2**23, 2**28)  # the bounds on what each rank writes, which is its share of a checkpoint
_BLOCK_BYTES = 2**23
_SEEING_SECONDS = 65  # NFS may remember for a minute that a file was missing
_SPARE_CHECKPOINTS = 4  # besides checkpoint.keep: the one being written, two for a rewind, and the last stable one


def _write_probe(path: Path, size: int) -> None:
    block = os.urandom(_BLOCK_BYTES)  # which no file system can compress
    with path.open("wb") as file:
        for _ in range(size // _BLOCK_BYTES):
            file.write(block)
        file.flush()
        os.fsync(file.fileno())


def _unseen(folder: Path, names: set[str], seconds: float) -> set[str]:
    deadline = time.monotonic() + seconds
    while (missing := names - set(os.listdir(folder))) and time.monotonic() < deadline:
        time.sleep(0.5)
    return missing


def _space_needed(config: Config) -> int:
    settings = config.checkpoint
    milestones = config.train.steps // settings.keep_every if settings.keep_every else 0
    milestone_bytes = stored_bytes(config) if settings.keep_as == "full" else 4 * config.model.parameters
    return (settings.keep + _SPARE_CHECKPOINTS) * stored_bytes(config) + milestones * milestone_bytes


def too_slow_to_stop(bench: Bench, step_seconds: float, save_seconds: float) -> str | None:
    """Return the warning if the run could not save within the scheduler's grace period."""
    needed = stopping.grace_needed(step_seconds, save_seconds)
    if bench.grace is None or needed <= bench.grace:
        return None
    problem = f"a save takes {save_seconds:,.0f} s, too long for a grace period of {bench.grace:g} s"
    return f"{problem}. Set launch.grace={needed}"


def storage(bench: Bench) -> Result:
    config = bench.config
    checkpoint_bytes = stored_bytes(config)
    fewest, most = _PROBE_BYTES
    size = min(max(checkpoint_bytes // config.launch.ranks, fewest), most) // _BLOCK_BYTES * _BLOCK_BYTES
    folder = bench.folder.checkpoint(0).parent
    names = [f".probe-{rank}" for rank in range(config.launch.ranks)]
    own = folder / names[bench.peers.rank]

    # All ranks write at once, as in a save, and then each looks for the others' files.
    bench.peers.gather(None)
    began = time.perf_counter()
    try:
        with bench.testing(f"writing to {folder}"):
            folder.mkdir(exist_ok=True)
            _write_probe(own, size)
        slowest = max(bench.peers.gather(time.perf_counter() - began))
        missing = _unseen(folder, set(names), min(_SEEING_SECONDS, (config.check.deadline or _SEEING_SECONDS * 4) / 4))
        everyone = bench.peers.gather([bench.place.host, len(missing)])
    finally:
        own.unlink(missing_ok=True)
    facts = {"write": size * len(names) / slowest}

    # Shared?
    if unseeing := list(dict.fromkeys(host for host, count in everyone if count)):
        message = f"{folder} is not shared: ranks on {' and '.join(unseeing[:4])} do not see what others write there"
        result = bench.result("failed", f"{message}. Put run.root on storage that all nodes mount", **facts)
        return replace(result, hosts=unseeing)
    corpus = bench.folder.corpus()
    for split in (*corpus.trains, *corpus.vals):
        if not Path(split.folder).is_dir():
            message = f"the tokens in {split.folder} are not shared with this node. Put data.cache on shared storage"
            return bench.result("failed", message, **facts)

    # Large and fast enough?
    free, needed = shutil.disk_usage(folder).free, _space_needed(config)
    if free < needed:
        message = f"{free / 1e9:,.1f} GB are free in {folder}, and the checkpoints may take {needed / 1e9:,.1f} GB"
        status: Status = "failed" if free < 2 * checkpoint_bytes else "warned"
        return bench.result(status, f"{message}. Free some, or lower checkpoint.keep", **facts)
    if warning := too_slow_to_stop(bench, 0.0, checkpoint_bytes / facts["write"]):
        return bench.result("warned", warning, **facts)
    message = f"shared, with {free / 1e9:,.0f} GB free of which the run needs {needed / 1e9:.3g}"
    return bench.result("passed", f"{message}, and written at {facts['write'] / 1e9:.2g} GB/s", **facts)
