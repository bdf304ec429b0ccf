"""A run as it stood at one of its checkpoints.

config.yaml and recovery.json hold a run's latest settings, since a resume or a rewind rewrites them. Whatever goes on
from an earlier checkpoint, or describes one, needs the settings that were in force there. They are in the run's events.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ...trainer.batch.progress import Progress
from ...trainer.checkpoint import Checkpoint
from ...trainer.config import Config, OptimConfig
from ...trainer.data.loading.mixture import Order
from ...trainer.errors import UserError
from ...trainer.run.corpus import Corpus
from ...trainer.run.folder import RunFolder
from ...trainer.run.lines import Row
from ...trainer.run.recovery import Recovery
from ...trainer.run.standing import BEGINNINGS
from ..terminal.output import say
from .find import DAMAGE

# What a resume or a rewind can change of how a run trains. All else that it can change only says where and how it runs.
CHANGEABLE = ("lr", "clip", "beta2", "weight_decay")
_TURNS = (*BEGINNINGS, "config_change")  # the events whose step is the one that the run goes on from


def changeable_settings(config: Config, recovery: Recovery) -> dict[str, Any]:
    """The values that the optimizer really gets. An event that changes them records them as `optim`."""
    optim = recovery.applied_to(config.optim)
    return {key: getattr(optim, key) for key in CHANGEABLE}


def _typed_changes(event: Row) -> dict[str, list[Any]]:
    """The old and the new value of each of CHANGEABLE that a resume changed."""
    changes = event.get("changes", {})
    return {key: changes[f"optim.{key}"] for key in CHANGEABLE if f"optim.{key}" in changes}


def _first_settings(config: Config, events: list[Row]) -> dict[str, Any]:
    settings = {key: getattr(config.optim, key) for key in CHANGEABLE}
    for event in reversed(events):
        settings |= {key: old for key, (old, _) in _typed_changes(event).items()}
    return settings


def _settings_set_by(event: Row) -> dict[str, Any]:
    if event["kind"] == "rewind":
        return {key: event[key] for key in CHANGEABLE if key in event}
    return event.get("optim") or {key: new for key, (_, new) in _typed_changes(event).items()}


def _settings_by_step(first: dict[str, Any], events: list[Row]) -> dict[int, dict[str, Any]]:
    """The settings that hold from each step on, by rising step, along the line that the run has ended up on."""
    history = {0: first}
    latest = first
    for event in events:
        changes = _settings_set_by(event)
        if changes or event["kind"] in ("resume", "start"):  # the latest settings hold from wherever the run goes on
            latest = latest | changes
            history = {step: settings for step, settings in history.items() if step < event["step"]}
            history[event["step"]] = latest
    return history


def _events_of_its_line(events: list[Row], checkpoint: Checkpoint, step: int) -> list[Row]:
    """The events up to the one at which the run went back past this checkpoint, if it ever did."""
    goes_back = [i for i, event in enumerate(events) if event["kind"] in _TURNS and event["step"] < step]
    attempt = checkpoint.state().get("attempt")  # a checkpoint of weights alone has none
    if attempt is not None:
        began = [i for i, event in enumerate(events) if event["kind"] in BEGINNINGS and event["attempt"] == attempt]
        cuts = [i for i in goes_back if began and i > began[0]]
    elif checkpoint.path.parent.name == "finished" or checkpoint.path.suffix:
        # Earlier releases stored no attempt, but its place shows that it was left behind: after the run got this far.
        reached = [i for i, event in enumerate(events) if event["step"] >= step]
        cuts = [i for i in goes_back if reached and i > reached[0]]
    else:
        cuts = []
    return events[: min(cuts, default=len(events))]


@dataclass(frozen=True)
class RunAtStep:
    folder: RunFolder
    checkpoint: Checkpoint  # the run's own, or a copy of it that the run cannot delete
    progress: Progress
    config: Config  # with `recovery`, the settings with which the run went on from here
    recovery: Recovery
    was_changed_later: bool  # whether the run's latest settings are other than those

    @classmethod
    def of(cls, folder: RunFolder, checkpoint: Checkpoint, trained_with: bool = False) -> "RunAtStep":
        """With `trained_with`, the settings are those of the step that led to the checkpoint, and not of the next."""
        try:
            progress = checkpoint.progress()
        except DAMAGE as error:
            raise UserError(f"the checkpoint {checkpoint.path} is corrupt: {error}; name another") from None
        config, recovery, events = folder.config(), folder.recovery(), folder.events.rows()
        first = _first_settings(config, events)
        latest = [*_settings_by_step(first, events).values()][-1]

        events = _events_of_its_line(events, checkpoint, progress.step)
        step = max(0, progress.step - 1) if trained_with else progress.step
        history = _settings_by_step(first, events)
        then = history[max(start for start in history if start <= step)]
        if then == latest:
            return cls(folder, checkpoint, progress, config, recovery, was_changed_later=False)
        config = replace(config, optim=replace(config.optim, **then))
        return cls(folder, checkpoint, progress, config, Recovery(recovery.skipped), was_changed_later=True)

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def optim(self) -> OptimConfig:
        """The optimizer's settings, with what rewinds had made of them."""
        return self.recovery.applied_to(self.config.optim)

    @property
    def sequences_trained(self) -> int:
        return self.progress.tokens // self.config.model.seq_len

    @cached_property
    def corpus(self) -> Corpus:
        return self.folder.corpus()

    def order(self) -> Order:
        """The order in which the run reads its sequences."""
        config = self.config
        return Order(self.corpus, config.model.seq_len, config.seed, self.progress.first_sample, self.recovery.skipped)

    def say_if_changed_later(self) -> None:
        """For a command that goes on from here."""
        if self.was_changed_later:
            say(
                f"The parent's optimizer settings were changed after step {self.step:,}; "
                "the branch keeps those that it had there."
            )
