"""A study's folder, and its trials: ordinary runs, side by side, that are never done twice."""

import hashlib
import math
import os
import queue
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ...trainer import files, hardware
from ...trainer.config import Config, WandbConfig, flatten, later_keys
from ...trainer.data.corpus import Corpus
from ...trainer.data.prepare import prepare, require_enough
from ...trainer.errors import RunError, UserError
from ...trainer.tracking.folder import RunFolder
from ..inherit import require_from_scratch
from ..job import Job, say, stop_on_signal
from ..resolve import on_this_machine
from ..train import create
from . import record
from .record import VERSION

# These change how a trial is run, and not what it finds.
_INCIDENTAL = ("run.", "launch.", "wandb.", "checkpoint.", "log.", "profile.", "noise.", "data.cache")


@dataclass(frozen=True)
class Trial:
    name: str
    status: str
    loss: float  # the final validation loss; infinite unless the trial finished
    flops: float  # spent, abandoned and failed steps included


def _identity(config: Config, corpus: Corpus, settings: Mapping[str, Any]) -> dict[str, Any]:
    values = {key: value for key, value in flatten(asdict(config)).items() if not key.startswith(_INCIDENTAL)}
    splits = {"training text": corpus.trains, "validation text": corpus.vals}
    text = {key: " ".join(split.digest for split in some) for key, some in splits.items()}
    return files.finite({**values, **text, **settings})


class Study:
    def __init__(self, path: Path, corpus: Corpus, ranks: int, slots: int | None, device: str) -> None:
        self.path, self.corpus, self._ranks = path, corpus, ranks
        self.wandb = WandbConfig("disabled", "", None, None)
        self.stopping: Callable[[], bool] = lambda: False
        self.trials: dict[str, Trial] = {}
        units = hardware.gpu_count() if device == "cuda" else hardware.cores()
        self.slots = slots or max(1, units // ranks)
        self._threads = max(1, hardware.cores() // (self.slots * ranks))
        self._free: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        groups: list[str | None] = [None] * self.slots
        if device == "cuda":
            cards = _idle_gpus(units, ranks)
            own = [",".join(cards[i : i + ranks]) for i in range(0, len(cards) - ranks + 1, ranks)]
            self.slots = slots or len(own)
            groups = [own[slot % len(own)] for slot in range(self.slots)]
        for group in groups:
            self._free.put(group)

    def run(self, configs: Mapping[str, Config]) -> dict[str, Trial]:
        """Each named config's result. A trial that was interrupted goes on from its checkpoint."""
        placed = {name: self._placed(config) for name, config in configs.items() if name not in self.trials}
        with ThreadPoolExecutor(self.slots) as pool:
            self.trials |= dict(zip(placed, pool.map(self._one, placed, placed.values()), strict=True))
        if self.stopping():
            raise RunError(f"stopped; the same command goes on from {self.path}")
        return {name: self.trials[name] for name in configs}

    def _placed(self, config: Config) -> Config:
        require_enough(self.corpus, config.model.seq_len, config.train.batch_size)
        return on_this_machine(
            replace(
                config,
                run=replace(config.run, name=None),
                launch=replace(config.launch, nproc=self._ranks, nodes=1, threads=self._threads),
                parallel=replace(config.parallel, shard_size=None),
                train=replace(config.train, stop_after=None),
                eval=replace(config.eval, sample_tokens=0),
                checkpoint=replace(config.checkpoint, keep=1),
                # A rewind would change the rate or the data, and the trial would not be what it is named.
                health=replace(config.health, max_rewinds=0),
                wandb=replace(config.wandb, group=config.wandb.group or self.path.name),
            )
        )

    def _one(self, name: str, config: Config) -> Trial:
        folder, gpus = RunFolder(self.path / name), self._free.get()
        try:
            if folder.summary()["status"] not in ("finished", "diverged") and not self.stopping():
                folder.path.mkdir(exist_ok=True)
                with folder.locked():
                    create(folder, config, self.corpus)
                    done = Job(folder, self.stopping, quiet=True, gpus=gpus).run()
                loss = done["val_loss"] if done["status"] == "finished" else None
                say(f"{name}: " + (f"{loss:.4f}" if loss else f"{done['status']} at step {done['step']}"))
                if done["status"] == "failed":
                    say(f"  {done['message']}")
        finally:
            self._free.put(gpus)
        summary = folder.summary()
        finished = summary["status"] == "finished" and summary["val_loss"] is not None
        flops = summary.get("tokens", summary["step"] * config.batch_tokens) * config.model.flops_per_token
        return Trial(name, summary["status"], summary["val_loss"] if finished else math.inf, flops)

    def conclude(self, result: dict[str, Any], plot: str | None = None) -> dict[str, Any]:
        kind = files.read_json(self.path / "study.json", VERSION)["kind"]
        return record.conclude(self.path, kind, result, plot, self.wandb)


def _idle_gpus(count: int, needed: int) -> list[str]:
    """The visible cards that no other job fills, or all of them if too few are idle."""
    import torch

    if needed > count:
        raise UserError(f"a trial takes {needed} GPUs, but there are {count}")
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")[:count]
    memory = [torch.cuda.mem_get_info(index) for index in range(count)]
    idle = [name for name, (free, total) in zip(names, memory, strict=True) if free > 0.85 * total]
    return idle if len(idle) >= needed else names


@contextmanager
def open_study(
    kind: str,
    config: Config,
    folder: str | None,
    settings: Mapping[str, Any],
    ranks: int = 1,
    slots: int | None = None,
    corpus: Corpus | None = None,
) -> Iterator[Study]:
    """`config` and `settings` are all that decides the trials' results.

    The default folder is named by their hash, so the same command finds its own unfinished work.
    """
    if corpus is None:
        corpus = prepare(require_from_scratch(config, kind).data)
    require_enough(corpus, config.model.seq_len, config.train.batch_size)
    device = on_this_machine(replace(config, launch=replace(config.launch, nproc=ranks, nodes=1))).launch.device
    identity = {"kind": kind, **_identity(config, corpus, settings)}
    # Without the keys that came later and change nothing, so that an older release's folder is found.
    later = files.finite(later_keys(Config))
    named = {key: value for key, value in identity.items() if key not in later or value != later[key]}
    default = Path(config.run.root) / f"{kind}-{hashlib.sha256(repr(named).encode()).hexdigest()[:8]}"
    path = Path(folder or default).expanduser().absolute()
    listing = path / "study.json"
    if not listing.exists() and any(entry.name[0] != "." for entry in path.glob("*")):
        raise UserError(f"{path} is not empty and holds no study; name a new folder")
    path.mkdir(parents=True, exist_ok=True)
    with RunFolder(path).locked(), stop_on_signal() as stopping:
        if not listing.exists():
            files.write_json(listing, VERSION, {"kind": kind, "identity": identity})
        saved = later | files.read_json(listing, VERSION)["identity"]
        if differing := [key for key in saved if key in identity and saved[key] != identity[key]]:
            raise UserError(f"{path} holds a study with another {', '.join(differing)}; name a new folder")
        study = Study(path, corpus, ranks, slots, device)
        study.stopping, study.wandb = stopping, config.wandb
        say(f"Study in {path}, {study.slots} trials at a time")
        yield study
