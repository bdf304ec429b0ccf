"""A branch's config: its parent's as it stood at the checkpoint, with the changes that keep the state's meaning."""

import math
from dataclasses import asdict, replace

from ...trainer.batch.progress import Progress
from ...trainer.config import Config, RampConfig, TrainConfig, Trait, flatten, keys_with
from ...trainer.config.schedule import rate_share
from ...trainer.cost.tuning import reopened
from ...trainer.errors import UserError
from ...trainer.run.lines import Row
from ...trainer.run.recovery import Recovery
from ..config import extension
from ..config.compose import Request, Values, override_values, typed_groups
from ..config.inherit import require_same_optimizer
from ..config.resolve import overridden
from ..terminal.output import say

_GROUPS = ("model", "schedule", "optim", "data")
_FOR_ONE_LAUNCH = {"train.stop_after": None, "launch.detach": False, "run.name": None, "run.dir": None}
_OPTIM = ("lr", "clip", "beta2", "weight_decay")
_COOLDOWN = 0.25  # of the steps so far, which makes it a fifth of the whole


def typed(overrides: tuple[str, ...]) -> Values:
    """By dotted key, with a group such as schedule=wsd as the keys that it sets."""
    if any(word.lstrip("+").startswith("experiment=") for word in overrides):
        raise UserError("a branch inherits its parent's config, so it takes no experiment; give its keys as overrides")
    groups = tuple(word for word in overrides if word.partition("=")[0] in _GROUPS)
    values = {key: value for _, key, value in typed_groups(Request(groups), _GROUPS)}
    if unknown := [word for word in groups if not any(typed_groups(Request((word,)), _GROUPS))]:
        raise UserError(f"there is no {unknown[0]}")
    return values | override_values(tuple(word for word in overrides if word not in groups))


def as_it_stood(config: Config, recovery: Recovery, events: list[Row], step: int) -> tuple[Config, Recovery]:
    """Without the changes to the optimizer that a resume or a rewind made after `step`."""
    values = {key: getattr(config.optim, key) for key in _OPTIM}
    for event in reversed(events):
        values |= {
            key: event["changes"][f"optim.{key}"][0] for key in _OPTIM if f"optim.{key}" in event.get("changes", ())
        }
    history = [(0, values)]
    for event in events:
        changed = {
            key: event["changes"][f"optim.{key}"][1] for key in _OPTIM if f"optim.{key}" in event.get("changes", ())
        }
        changed |= {key: event[key] for key in _OPTIM if event["kind"] == "rewind" and key in event}
        if changed or event["kind"] in ("resume", "start"):  # a change holds from wherever the run last went on
            history = [*(old for old in history if old[0] < event["step"]), (event["step"], history[-1][1] | changed)]
    then = [values for first, values in history if first <= step][-1]
    if then == history[-1][1]:
        return config, recovery
    say(f"The parent's optimizer settings were changed after step {step:,}; the branch keeps those that it had there.")
    return replace(config, optim=replace(config.optim, **then)), Recovery(recovery.skipped)


def steps_ending_at(last: int, config: Config, progress: Progress) -> int:
    """The `train.steps` with which a run whose batch size a branch changed ends at that step."""
    samples = progress.tokens // config.model.seq_len + (last - progress.step) * config.train.batch_size
    return max(1, samples // config.train.batch_size)


def _cooldown(config: Config, progress: Progress, steps: int | None, asked: Values) -> Values:
    """From the learning rate that the parent had, to zero."""
    if clash := asked.keys() & {
        "train.steps",
        "train.tokens",
        "schedule.kind",
        "schedule.decay_fraction",
        "schedule.warmup",
    }:
        raise UserError(f"--cooldown sets {min(clash)}; give its length as --cooldown STEPS")
    if not progress.step:
        raise UserError("there is nothing to cool down at step 0")
    start, size = math.ceil(progress.position(config)), progress.sizes(config).at(progress.step + 1)
    length = max(1, round(steps * size / config.train.batch_size if steps else _COOLDOWN * start))
    share = rate_share(config.schedule, progress.position(config), config.train.steps)
    return {
        "train.steps": start + length,
        "optim.lr": config.optim.lr * share,
        "schedule.kind": "wsd",
        "schedule.warmup": min(config.schedule.warmup or 0, start),
        "schedule.floor": 0,
        "schedule.decay_fraction": length / (start + length),
        "schedule.rewarmup": None,
    }


def _inherited_plans(config: Config, changes: Values) -> Values:
    """The parent's later phases and batch sizes give way to a new mixture, and end with a shorter run."""
    tokens = changes.get("train.tokens") or changes.get("train.steps", config.train.steps) * config.batch_tokens
    if not isinstance(tokens, int | float):
        return {}
    plans: Values = {
        "ramp.schedule": [stage for stage in config.ramp.schedule or () if stage[0] < tokens] or None,
        "data.phases": [phase for phase in config.data.phases or () if phase[0] < tokens] or None,
    }
    if changes.keys() & {"data.train", "data.weights"}:
        plans |= {"data.phases": None, "data.weights": None}
    return plans


def _require_unchanged(saved: Config, asked: Values) -> None:
    require_same_optimizer(saved.optim.algorithm, asked.get("optim.algorithm"), saved.run.dir or "RUN")
    before = flatten(asdict(saved))
    free = {f"model.{key}" for key in ("z_loss", *extension.KEYS)}
    for key in sorted(asked.keys() & set(keys_with(Trait.FIXED)) - free):
        if (tuple(asked[key]) if isinstance(asked[key], list) else asked[key]) != before[key]:
            raise UserError(
                f"{key} is {before[key]} in the parent and cannot become {asked[key]} in a branch, which goes on from "
                "its weights and optimizer state; start a new run for that"
            )
    if {"train.steps", "train.tokens"} <= asked.keys():
        raise UserError("train.steps and train.tokens both set the run's length; give one")


def _typed_sizes(saved: Config, asked: Values, every_key: tuple[str, ...]) -> TrainConfig:
    """The typed batch size and length, checked apart from the parent's plans, which they may not suit yet."""
    numbers: Values = {key: asked[key] for key in ("train.batch_size", "train.steps") if key in asked}
    no_ramp = replace(saved.ramp, schedule=None, max_batch_size=None)
    plain = replace(saved, ramp=no_ramp, data=replace(saved.data, phases=None))
    return overridden(plain, numbers, every_key, "").train


def at_new_length(saved: Config, progress: Progress, asked: Values) -> tuple[Config, Progress, Values]:
    """The parent in sequences of the branch's length, and the changes with all that follows for the model."""
    own = {key: asked[f"model.{key}"] for key in extension.KEYS if f"model.{key}" in asked}
    if not own:
        return saved, progress, asked
    keys = {f"model.{key}": value for key, value in extension.model_keys(vars(saved.model), own).items()}
    every_key = tuple(flatten(asdict(saved)))
    plain = replace(saved, ramp=RampConfig(), data=replace(saved.data, phases=None))
    seq_len = overridden(plain, keys, every_key, "").model.seq_len
    if seq_len != saved.model.seq_len:
        size = _typed_sizes(saved, asked, every_key).batch_size if "train.batch_size" in asked else None
        saved, progress = extension.at_length(saved, progress, seq_len, size)
        saved = reopened(saved)
    return saved, progress, asked | keys


def branched(saved: Config, progress: Progress, asked: Values, cooldown: bool, cooldown_steps: int | None) -> Config:
    _require_unchanged(saved, asked)
    every_key, asked, config = tuple(flatten(asdict(saved))), dict(asked), saved
    checked = _typed_sizes(saved, asked, every_key)
    if "train.batch_size" in asked and checked.batch_size != progress.sizes(saved).at(progress.step + 1):
        config = extension.with_batch(saved, progress, checked.batch_size, saved.model.seq_len)
    elif "train.batch_size" in asked:
        del asked["train.batch_size"]  # which a ramp may have reached from another
    if "train.steps" in asked and config.train.earlier_batches:
        asked["train.steps"] = steps_ending_at(checked.steps, config, progress)
    changes = _cooldown(config, progress, cooldown_steps, asked) | asked if cooldown else dict(asked)
    position = progress.position(config)
    warmup = changes.pop("schedule.warmup") if "schedule.warmup" in asked and progress.step else None
    if changes.get("schedule.kind") == "cosine":
        changes.setdefault("schedule.decay", "linear")
    config = overridden(config, _FOR_ONE_LAUNCH | _inherited_plans(config, changes) | changes, every_key, "in a branch")
    if warmup is not None:
        config = _with_rewarmup(config, saved, progress, warmup)
    if any(tokens <= progress.tokens for tokens, _ in config.ramp.schedule or ()) and "ramp.schedule" in asked:
        raise UserError(f"each stage of ramp.schedule must come after the {progress.tokens:,} tokens trained on so far")
    if position >= config.train.steps:
        raise UserError(
            f"the run would end at or before step {progress.step:,}, where the branch begins; give a later "
            "train.steps, an earlier --step, or --cooldown"
        )
    return _with_past_batches(config, saved, progress)


def _with_past_batches(config: Config, saved: Config, progress: Progress) -> Config:
    """A new ramp must not rewrite the batch sizes of the steps that have been taken."""
    past = progress.sizes(saved).then(progress.step + 1, 0).stages[:-1]
    if progress.sizes(config).then(progress.step + 1, 0).stages[:-1] == past:
        return config
    return replace(config, train=replace(config.train, earlier_batches=past))


def _with_rewarmup(config: Config, saved: Config, progress: Progress, steps: object) -> Config:
    """In a branch, schedule.warmup counts from the branch's first step, and starts at the parent's learning rate."""
    if not isinstance(steps, int | float) or steps < 0:
        raise UserError(f"schedule.warmup={steps} should be the steps over which the branch warms up")
    first = progress.position(config)
    length = steps * (config.train.steps - first) if steps < 1 else steps
    share = saved.optim.lr * rate_share(saved.schedule, progress.position(saved), saved.train.steps) / config.optim.lr
    schedule = replace(
        config.schedule, warmup=min(config.schedule.warmup or 0, int(first)), rewarmup=(first, first + length, share)
    )
    return replace(config, schedule=schedule)
