"""A study's folder, and its trials: ordinary runs, side by side, that are never done twice."""

import hashlib
import math
import queue
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ....trainer import files
from ....trainer.config import Config, LaunchConfig, Trait, WandbConfig, flatten, keys_with, later_keys
from ....trainer.cost import hardware
from ....trainer.cost.tuning import RECOMPUTE, reopened
from ....trainer.data.tokens.prepare import prepare, require_enough
from ....trainer.errors import RunError, UserError
from ....trainer.run.corpus import Corpus
from ....trainer.run.folder import RunFolder
from ...config.inherit import require_from_scratch
from ...health import verdict
from ...jobs import gpus as cards
from ...jobs.control import ask_to_stop, wait_for_end
from ...jobs.overview import standing_now
from ...jobs.placement import placed
from ...jobs.schedulers import slurm
from ...jobs.supervisor import Job, announce, run_job
from ...runs.train import create
from ...stored.find import STUDY_VERSION, walk
from ...terminal.output import say
from . import record
from .process import detach, running, update

_SLURM_SLOTS = 16
_ENDED = ("finished", "diverged")

# The command that began an older study has these today. The text's digest shows whether they changed anything.
_FOUND_BY_THEIR_DEFAULTS = {"data.as_is": False, "data.hold_out": "auto"}
_LATER_OPTIONS = ("document_separator", "bad_characters", "token_type", "as_is", "verify")  # of a source


@dataclass(frozen=True)
class Trial:
    name: str
    status: str
    loss: float  # the final validation loss; infinite unless the trial finished
    flops: float  # spent, abandoned and failed steps included
    health: str = "healthy"


def _as_released(source: str | dict[str, Any]) -> str | dict[str, Any]:
    """Without the unset options that came later, so that an older release's study is recognized."""
    if isinstance(source, str):
        return source
    return {key: value for key, value in source.items() if value is not None or key not in _LATER_OPTIONS}


def _identity(config: Config, corpus: Corpus, settings: Mapping[str, Any]) -> dict[str, Any]:
    incidental = keys_with(Trait.INCIDENTAL)
    values = {key: value for key, value in flatten(asdict(reopened(config))).items() if key not in incidental}
    values[RECOMPUTE] = values[RECOMPUTE] or False  # as folders of format 1 have it when it is unset
    for key in ("data.train", "data.val"):
        values[key] = list(map(_as_released, values[key])) if isinstance(values[key], tuple) else values[key]
    splits = {"training text": corpus.trains, "validation text": corpus.vals}
    text = {key: " ".join(split.digest for split in some) for key, some in splits.items()}
    return files.finite({**values, **text, **settings})


class Study:
    def __init__(
        self, path: Path, corpus: Corpus, ranks: int, slots: int | None, device: str, threads: int | None = None
    ) -> None:
        self.path, self.corpus, self._ranks = path, corpus, ranks
        self.wandb = WandbConfig("disabled", "", None, None)
        self.stopping: Callable[[], bool] = lambda: False
        self.trials: dict[str, Trial] = {}
        self.to_follow = 0  # trials of a later part of the study
        units = hardware.gpu_count() if device == "cuda" else hardware.cores() // (threads or 1)
        if device == "slurm":
            slots = slots or _SLURM_SLOTS
        self.slots = slots or max(1, units // ranks)
        self._threads = threads or (None if device == "slurm" else max(1, hardware.cores() // (self.slots * ranks)))
        self._free: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        groups: list[str | None] = [None] * self.slots
        self._sharing_gpus = False
        if device == "cuda":
            idle = _idle_gpus(units, ranks)
            own = [",".join(idle[i : i + ranks]) for i in range(0, len(idle) - ranks + 1, ranks)]
            self.slots = slots or len(own)
            self._sharing_gpus = self.slots > len(own)
            groups = [own[slot % len(own)] for slot in range(self.slots)]
        for group in groups:
            self._free.put(group)

    def run(self, configs: Mapping[str, Config]) -> dict[str, Trial]:
        """Each named config's result. A trial that was interrupted goes on from its checkpoint."""
        new = {name: self._placed(config) for name, config in configs.items() if name not in self.trials}
        update(self.path, planned=[*self.trials, *new])
        with ThreadPoolExecutor(self.slots) as pool:
            self.trials |= dict(zip(new, pool.map(self._one, new, new.values()), strict=True))
        if self.stopping():
            raise RunError(f"stopped; `widthwise resume {shlex.quote(str(self.path))}`, or the same command, goes on")
        return {name: self.trials[name] for name in configs}

    def expect(self, count: int) -> None:
        """The fewest trials that it will take, for those who watch it."""
        update(self.path, expected=count + self.to_follow)

    def earlier(self) -> dict[str, Config]:
        """The trials that have ended in its folder, under this command or another."""
        folders = (RunFolder(path) for path, is_run in walk(self.path) if is_run and path.parent == self.path)
        return {one.path.name: one.config() for one in folders if one.summary()["status"] in _ENDED}

    def _placed(self, config: Config) -> Config:
        require_enough(self.corpus, config.model.seq_len, config.train.batch_size)
        config = reopened(config)
        tune = config.parallel.tune and not self._sharing_gpus  # it may fill the card
        return placed(
            replace(
                config,
                run=replace(config.run, name=None),
                launch=_launch_of(config.launch, self._ranks, self._threads),
                parallel=replace(config.parallel, shard_size=None, context=None, tune=tune),
                train=replace(config.train, stop_after=None),
                eval=replace(config.eval, sample_tokens=0, tasks=()),
                checkpoint=replace(config.checkpoint, keep=1, keep_every=None),
                # A rewind would change the rate or the data, and the trial would not be what it is named.
                health=replace(config.health, max_rewinds=0),
                forecast=replace(config.forecast, curve=None, made_for=None),
                wandb=replace(config.wandb, group=config.wandb.group or self.path.name),
            )
        )

    def _one(self, name: str, config: Config) -> Trial:
        folder, gpus = RunFolder(self.path / name), self._free.get()
        try:
            if folder.summary()["status"] not in _ENDED and not self.stopping():
                folder.path.mkdir(exist_ok=True)
                done = (
                    self._on_slurm(folder, config)
                    if config.launch.engine == "slurm"
                    else self._here(folder, config, gpus)
                )
                loss = done["val_loss"] if done["status"] == "finished" else None
                say(f"{name}: " + (f"{loss:.4f}" if loss else f"{done['status']} at step {done['step']}"))
                if done["status"] == "failed":
                    say(f"  {done['message']}")
                elif loss and (found := verdict.of_folder(folder))["tone"] == "bad":
                    say(f"  {verdict.in_words(found)}")
        finally:
            self._free.put(gpus)
        summary = folder.summary()
        finished = summary["status"] == "finished" and summary["val_loss"] is not None
        flops = summary.get("tokens", summary["step"] * config.batch_tokens) * config.model.flops_per_token
        health = verdict.of_folder(folder)["health"] if folder.holds_run else "unknown"
        return Trial(name, summary["status"], summary["val_loss"] if finished else math.inf, flops, health)

    def _here(self, folder: RunFolder, config: Config, gpus: str | None) -> dict[str, Any]:
        with folder.locked():
            create(folder, config, self.corpus)
            announce(folder)
            return Job(folder, self.stopping, quiet=True, gpus=gpus).run()

    def _on_slurm(self, folder: RunFolder, config: Config) -> dict[str, Any]:
        if not standing_now(folder)["alive"]:  # or else it outlived an earlier command for this study
            with folder.locked():
                create(folder, config, self.corpus)
                run_job(folder)

        def pass_on_a_stop() -> None:
            if self.stopping() and not folder.halt_request.exists():
                ask_to_stop(folder)

        found = wait_for_end(folder, pass_on_a_stop)
        if found["status"] == "running":
            folder.update_summary(status="failed", message=found["message"])
        return folder.summary()

    def conclude(self, result: dict[str, Any], plot: str | None = None) -> dict[str, Any]:
        kind = files.read_json(self.path / "study.json", STUDY_VERSION)["kind"]
        return record.conclude(self.path, kind, result, plot, self.wandb)


def _idle_gpus(count: int, needed: int) -> list[str]:
    """The visible cards that no other job fills, or all of them if too few are idle."""
    if needed > count:
        raise UserError(f"a trial takes {needed} GPUs, but there are {count}")
    idle = cards.free(names := cards.visible()[:count])
    return idle if len(idle) >= needed else names


def _launch_of(launch: LaunchConfig, ranks: int, threads: int | None) -> LaunchConfig:
    """Of a trial. Under Slurm it asks for only its own GPUs, on as many nodes as they take."""
    if launch.engine == "local":
        return replace(launch, nproc=ranks, nodes=1, threads=threads, detach=False, address=None, port=None)
    most = slurm.gpus_a_node(launch) or launch.nproc or ranks
    nodes = next(count for count in range(math.ceil(ranks / most), ranks + 1) if ranks % count == 0)
    gpus = re.sub(r"\d+$", str(ranks // nodes), launch.gpus or "") if slurm.gpus_a_node(launch) else None
    return replace(launch, nproc=ranks // nodes, nodes=nodes, gpus=gpus, port=None, threads=threads)


@contextmanager
def open_study(
    kind: str,
    config: Config,
    folder: str | None,
    settings: Mapping[str, Any],
    ranks: int = 1,
    slots: int | None = None,
    corpus: Corpus | None = None,
    request: dict[str, Any] | None = None,
) -> Iterator[Study]:
    """`config` and `settings` are all that decides the trials' results. With a `request`, it can be resumed.

    The default folder is named by their hash, so the same command finds its own unfinished work.
    """
    if config.launch.dry_run:
        raise UserError(f"{kind} has no dry run, since later trials depend on earlier ones; try it with train")
    if corpus is None:
        corpus = prepare(require_from_scratch(config, kind).data, seq_len=config.model.seq_len)
    require_enough(corpus, config.model.seq_len, config.train.batch_size)
    parallel = replace(config.parallel, shard_size=None, context=None)
    launch = placed(replace(config, launch=_launch_of(config.launch, ranks, None), parallel=parallel)).launch
    device = "slurm" if launch.engine == "slurm" else launch.device
    identity = {"kind": kind, **_identity(config, corpus, settings)}
    # Without the keys that came later and change nothing, so that an older release's folder is found.
    later = files.finite(later_keys(Config)) | _FOUND_BY_THEIR_DEFAULTS
    named = {key: value for key, value in identity.items() if key not in later or value != later[key]}
    default = Path(config.run.root) / f"{kind}-{hashlib.sha256(repr(named).encode()).hexdigest()[:8]}"
    path = Path(folder or default).expanduser().absolute()
    listing = path / "study.json"
    if not listing.exists() and any(entry.name[0] != "." for entry in path.glob("*")):
        raise UserError(f"{path} is not empty and holds no study; name a new folder")
    path.mkdir(parents=True, exist_ok=True)
    with RunFolder(path).locked():
        if not listing.exists():
            files.write_json(listing, STUDY_VERSION, {"kind": kind, "identity": identity})
        written = files.read_json(listing, STUDY_VERSION)["identity"]
        saved, corpus = later | written, corpus if "data.hold_out" in written else corpus.held_out_at_the_end()
        if differing := [key for key in saved if key in identity and saved[key] != identity[key]]:
            raise UserError(f"{path} holds a study with another {', '.join(differing)}; name a new folder")
        study = Study(path, corpus, ranks, slots, device, config.launch.threads)
        say(f"Study in {path}, {study.slots} trial{'' if study.slots == 1 else 's'} at a time")
        if request:
            update(path, request=request)
            if config.launch.detach:
                detach(path)
        with running(path) as stopping:
            study.stopping, study.wandb = stopping, config.wandb
            yield study
