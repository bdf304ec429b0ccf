"""An open study, and its trials: ordinary runs in its folder, side by side, that are never done twice."""

import math
import shlex
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ....trainer.config import Config, LaunchConfig, WandbConfig
from ....trainer.cost.tuning import with_choices_unset
from ....trainer.data.tokens.prepare import prepare, require_enough
from ....trainer.errors import RunError, UserError
from ....trainer.run.corpus import Corpus
from ....trainer.run.folder import RunFolder
from ...config.inherit import require_from_scratch
from ...health import verdict
from ...jobs import warm
from ...jobs.control import ask_to_stop, wait_for_end
from ...jobs.placement import placed
from ...jobs.schedulers import scheduler_for
from ...jobs.start import announce, run_job
from ...jobs.state import standing_now
from ...jobs.supervisor import Job
from ...runs.new_folder import create, runs_root
from ...stored.destinations import require_writable
from ...stored.find import runs_under
from ...stored.study_folder import StudyFolder
from ...terminal.output import say
from ..kinds import Result
from . import process, record
from .identity import folder_name, identity_of, require_same
from .slots import Slots

_ENDED = ("finished", "diverged")


@dataclass(frozen=True)
class Trial:
    name: str
    status: str
    loss: float  # the final validation loss; infinite unless the trial finished
    flops: float  # spent, abandoned and failed steps included
    health: str = "healthy"


@dataclass(frozen=True)
class Arm:
    """One setting that a study tries, with a trial for each seed."""

    config: Config
    seeds: int = 1  # config.seed and those after it
    corpus: Corpus | None = None  # if it reads other tokens than the study's

    def trials(self, name: str) -> dict[str, Config]:
        """Each seed's config, by the name of its trial. The first has the arm's own name."""
        first = self.config.seed
        later = {
            f"{name}-seed-{seed}": replace(self.config, seed=seed) for seed in range(first + 1, first + self.seeds)
        }
        return {name: self.config, **later}


class Study:
    """`open_study` makes one. `ranks` is that of each trial; see `Slots` for `slots`, `device` and `threads`."""

    def __init__(
        self, path: Path, corpus: Corpus, ranks: int, slots: int | None, device: str, threads: int | None = None
    ) -> None:
        self.path = path
        self.folder = StudyFolder(path)
        self.corpus = corpus
        self.wandb = WandbConfig("disabled", "", None, None)
        self.stopping: Callable[[], bool] = lambda: False
        self.trials: dict[str, Trial] = {}  # all that this command has run, or has found done
        self.trials_to_follow = 0  # of a later part of the study, which `expect` counts too
        self._ranks = ranks
        self._slots = Slots(device, ranks, slots, threads)
        self.slots = self._slots.count

    def run_arms(self, arms: Mapping[str, Arm]) -> dict[str, list[Trial]]:
        """Each named arm's trials, by seed. A trial that was interrupted goes on from its checkpoint."""
        new = {}
        for arm_name, arm in arms.items():
            corpus = arm.corpus or self.corpus
            for name, config in arm.trials(arm_name).items():
                if name not in self.trials:
                    new[name] = partial(self._trial, name, self._as_a_trial(config, corpus), corpus)
        self.folder.update(planned=[*self.trials, *new])
        with ThreadPoolExecutor(self.slots) as pool:
            # With this thread's context, which says what command the launches are recorded under.
            futures = {name: pool.submit(copy_context().run, train) for name, train in new.items()}
            try:
                self.trials |= {name: future.result() for name, future in futures.items()}
            finally:
                pool.shutdown(cancel_futures=True)
        if self.stopping():
            raise RunError(f"stopped; `widthwise resume {shlex.quote(str(self.path))}`, or the same command, goes on")
        return {arm_name: [self.trials[name] for name in arm.trials(arm_name)] for arm_name, arm in arms.items()}

    def run(self, configs: Mapping[str, Config]) -> dict[str, Trial]:
        """One trial of each named config."""
        trials = self.run_arms({name: Arm(config) for name, config in configs.items()})
        return {name: trial for name, (trial,) in trials.items()}

    def expect(self, count: int) -> None:
        """Tell those who watch the study the fewest trials that it will take."""
        self.folder.update(expected=count + self.trials_to_follow)

    def enter(self, stage: str) -> None:
        """Tell those who watch the study what it is now doing."""
        self.folder.update(stage=stage)

    def found(self, answer: str) -> None:
        """Tell them of an answer on the way, in a sentence."""
        self.folder.update(answers=[*self.folder.saved().get("answers", ()), answer])

    def budget(self, planned: float, whole: float | None = None, whole_in_words: str | None = None) -> None:
        """Tell them the FLOPs that all its trials should take, and the user's `whole` budget if there is one."""
        self.folder.update(budget={"planned": planned, "whole": whole, "whole_in_words": whole_in_words})

    def earlier(self) -> dict[str, Config]:
        """The trials that have ended in its folder, under this command or another."""
        trials = (run for run in runs_under(self.path) if run.path.parent == self.path)
        return {run.path.name: run.config() for run in trials if run.summary()["status"] in _ENDED}

    @property
    def flops_spent(self) -> float:
        return sum(trial.flops for trial in self.trials.values())

    def conclude(self, result: Result, plot: str | None = None) -> Result:
        """Store and publish the result. `plot` is the name of the file to draw it in."""
        return record.conclude(self.path, self.folder.saved()["kind"], result, plot, self.wandb)

    def _as_a_trial(self, config: Config, corpus: Corpus) -> Config:
        require_enough(corpus, config.model.seq_len, config.train.batch_size)
        config = on_trial_ranks(with_choices_unset(config), self._ranks, self._slots.threads)
        tune = config.parallel.tune and not self._slots.share_gpus  # tuning may fill the GPU
        return placed(
            replace(
                config,
                run=replace(config.run, name=None),
                parallel=replace(config.parallel, tune=tune),
                train=replace(config.train, stop_after=None),
                eval=replace(config.eval, sample_tokens=0, tasks=()),
                checkpoint=replace(config.checkpoint, keep=1, keep_every=None),
                # A rewind would change the rate or the data, and the trial would not be what it is named.
                health=replace(config.health, max_rewinds=0),
                forecast=replace(config.forecast, curve=None, made_for=None),
                wandb=replace(config.wandb, group=config.wandb.group or self.path.name),
            )
        )

    def _trial(self, name: str, config: Config, corpus: Corpus) -> Trial:
        """Train it, unless it has ended already, and read its outcome."""
        folder = RunFolder(self.path / name)
        scheduler = scheduler_for(config.launch)
        with self._slots.take() as slot:
            if folder.summary()["status"] not in _ENDED and not self.stopping():
                if scheduler.attaches(config.launch):
                    self._supervise(folder, config, corpus, slot.gpus)
                else:
                    launch = scheduler.launch_in_slot(config.launch, slot.number)
                    self._submit_and_wait(folder, replace(config, launch=launch), corpus)
                _say_outcome(folder)
        summary = folder.summary()
        has_a_loss = summary["status"] == "finished" and summary["val_loss"] is not None
        tokens = summary.get("tokens", summary["step"] * config.batch_tokens)
        return Trial(
            name,
            summary["status"],
            loss=summary["val_loss"] if has_a_loss else math.inf,
            flops=tokens * config.model.flops_per_token,
            health=verdict.of_folder(folder)["health"] if folder.holds_run else "unknown",
        )

    def _supervise(self, folder: RunFolder, config: Config, corpus: Corpus, gpus: str | None) -> None:
        with folder.locked():
            create(folder, config, corpus)
            announce(folder)
            Job(folder, self.stopping, quiet=True, gpus=gpus).run()

    def _submit_and_wait(self, folder: RunFolder, config: Config, corpus: Corpus) -> None:
        if not standing_now(folder)["alive"]:  # or else its job has outlived an earlier command for this study
            with folder.locked():
                create(folder, config, corpus)
                run_job(folder)

        def pass_on_a_stop() -> None:
            if self.stopping() and not folder.halt_request.exists():
                ask_to_stop(folder)

        run = wait_for_end(folder, pass_on_a_stop)
        if run["status"] == "running":  # its job was killed
            folder.update_summary(status="failed", message=run["message"])


def _say_outcome(trial: RunFolder) -> None:
    summary = trial.summary()
    if summary["status"] == "finished" and summary["val_loss"]:
        say(f"{trial.path.name}: {summary['val_loss']:.4f}")
        health = verdict.of_folder(trial)
        if health["tone"] == "bad":
            say(f"  {verdict.in_words(health)}")
    else:
        say(f"{trial.path.name}: {summary['status']} at step {summary['step']}")
        if summary["status"] == "failed":
            say(f"  {summary['message']}")


def on_trial_ranks(config: Config, ranks: int, threads: int | None) -> Config:
    """With a trial's launch, and without the layout that was meant for the target's ranks."""
    launch = scheduler_for(config.launch).launch_of_trial(config.launch, ranks, threads)
    return replace(config, launch=launch, parallel=replace(config.parallel, shard_size=None, context=None))


def device_of(launch: LaunchConfig) -> str:
    """Where trials with this placed launch run, as `Slots` takes it."""
    return launch.device if scheduler_for(launch).runs_here else launch.engine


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
    device = device_of(placed(on_trial_ranks(config, ranks, None)).launch)

    identity = identity_of(kind, config, corpus, settings)
    path = Path(folder).expanduser().absolute() if folder else runs_root(config) / folder_name(identity)
    stored = StudyFolder(path)
    if not stored.exists and any(not entry.name.startswith(".") for entry in path.glob("*")):
        raise UserError(f"{path} is not empty and holds no study; name a new folder")
    require_writable(path, "the study's folder")
    with stored.job.locked():
        if not stored.exists:
            stored.update(kind=kind, identity=identity)
        require_same(identity, stored)
        if "data.hold_out" not in stored.saved()["identity"]:  # the first release's trials validated on the end
            corpus = corpus.held_out_at_the_end()

        slots = slots or scheduler_for(config.launch).trials_at_once(config.launch, ranks)
        study = Study(path, corpus, ranks, slots, device, config.launch.threads)
        say(f"Study in {path}, {study.slots} trial{'' if study.slots == 1 else 's'} at a time")
        if request:
            stored.update(request=request)
            if config.launch.detach:
                process.detach(stored)
        with process.running(stored) as stopping, warm.workers():
            study.stopping = stopping
            study.wandb = config.wandb
            yield study
