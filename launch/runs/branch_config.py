"""A branch's config: its parent's as it stood at the checkpoint, with the changes that keep the state's meaning."""

import math
from dataclasses import asdict, replace

from ...trainer.batch.progress import Progress
from ...trainer.config import Config, RampConfig, TrainConfig, Trait, flatten, keys_of, keys_with
from ...trainer.config.schedule import rate_share
from ...trainer.cost.tuning import with_choices_unset
from ...trainer.errors import UserError
from ...trainer.files import finite
from ..config import extension
from ..config.changes import overridden
from ..config.compose import RECIPE_GROUPS, group_keys
from ..config.hydra_calls import errors_explained
from ..config.inherit import require_same_optimizer
from ..config.request import Request, Values, override_values
from ..terminal.output import say

_FOR_ONE_LAUNCH = {"train.stop_after": None, "launch.detach": False, "run.name": None, "run.dir": None}
_SET_BY_A_COOLDOWN = {"train.steps", "train.tokens", "schedule.kind", "schedule.decay_fraction", "schedule.warmup"}
_COOLED = 0.1  # the share of the peak learning rate, from which on a run has cooled down
_COOLDOWN = 0.25  # of the steps so far, which makes it a fifth of the whole


def typed_values(overrides: tuple[str, ...]) -> Values:
    """The overrides by dotted key, with a group such as schedule=wsd as the keys that it sets."""
    if Request(overrides).names("experiment"):
        raise UserError("a branch inherits its parent's config, so it takes no experiment; give its keys as overrides")
    groups = tuple(word for word in overrides if word.partition("=")[0] in RECIPE_GROUPS)
    with errors_explained():
        of_groups = list(group_keys(Request(groups), RECIPE_GROUPS))
    for group in groups:
        if not any(one.override == group for one in of_groups):
            raise UserError(f"there is no {group}")
    plain = tuple(word for word in overrides if word not in groups)
    return {one.key: one.value for one in of_groups} | override_values(plain)


def steps_ending_at(last: int, config: Config, progress: Progress) -> int:
    """The `train.steps` with which a run whose batch size a branch changed ends at that step."""
    samples = progress.tokens // config.model.seq_len + (last - progress.step) * config.train.batch_size
    return max(1, samples // config.train.batch_size)


def _cooldown(config: Config, progress: Progress, steps: int | None, asked: Values) -> Values:
    """The keys that take the learning rate from where the parent had it to zero, in that many steps."""
    if clash := asked.keys() & _SET_BY_A_COOLDOWN:
        raise UserError(f"--cooldown sets {min(clash)}; give its length as --cooldown STEPS")
    if not progress.step:
        raise UserError("there is nothing to cool down at step 0")
    # The schedule counts in steps of train.batch_size, which a ramp may have grown past.
    start = math.ceil(progress.position(config))
    batch_size = progress.sizes(config).at(progress.step + 1)
    length = max(1, round(steps * batch_size / config.train.batch_size if steps else _COOLDOWN * start))
    share = rate_share(config.schedule, progress.position(config), config.train.steps)
    if share <= _COOLED:
        say(
            f"warning: at step {progress.step:,} the learning rate has already fallen to {share:.0%} of its peak, so a "
            "cooldown gains little. --step names an earlier checkpoint, and `widthwise resume` extends a run."
        )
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
        if finite(asked[key]) != finite(before[key]):
            raise UserError(
                f"{key} is {before[key]} in the parent and cannot become {asked[key]} in a branch, which goes on from "
                "its weights and optimizer state; start a new run for that"
            )
    if {"train.steps", "train.tokens"} <= asked.keys():
        raise UserError("train.steps and train.tokens both set the run's length; give one")


def _changed(config: Config, changes: Values) -> Config:
    """`_require_unchanged` says what a branch may not change, so here any key may."""
    return overridden(config, changes, tuple(keys_of(Config)), "in a branch")


def _typed_sizes(saved: Config, asked: Values) -> TrainConfig:
    """The typed batch size and length, checked apart from the parent's plans, which they may not suit yet."""
    numbers: Values = {key: asked[key] for key in ("train.batch_size", "train.steps") if key in asked}
    no_ramp = replace(saved.ramp, schedule=None, max_batch_size=None)
    without_plans = replace(saved, ramp=no_ramp, data=replace(saved.data, phases=None))
    return _changed(without_plans, numbers).train


def at_new_length(saved: Config, progress: Progress, asked: Values) -> tuple[Config, Progress, Values]:
    """The parent's config and progress, counted in sequences of the branch's length.

    The third value is `asked`, with all that its length and RoPE keys imply for the model's other keys.
    """
    own = {key: asked[f"model.{key}"] for key in extension.KEYS if f"model.{key}" in asked}
    if not own:
        return saved, progress, asked
    keys = {f"model.{key}": value for key, value in extension.model_keys(vars(saved.model), own).items()}
    without_plans = replace(saved, ramp=RampConfig(), data=replace(saved.data, phases=None))
    seq_len = _changed(without_plans, keys).model.seq_len
    if seq_len != saved.model.seq_len:
        batch_size = _typed_sizes(saved, asked).batch_size if "train.batch_size" in asked else None
        saved, progress = extension.at_length(saved, progress, seq_len, batch_size)
        saved = with_choices_unset(saved)
    return saved, progress, asked | keys


def branched(saved: Config, progress: Progress, asked: Values, cooldown: bool | int) -> Config:
    """The branch's config. `cooldown` is True for one of the usual length, or else its steps."""
    _require_unchanged(saved, asked)
    config = saved
    changes = dict(asked)

    # Another batch size keeps the schedule over the same tokens, and train.steps still names the last step.
    typed = _typed_sizes(saved, asked)
    if "train.batch_size" in changes:
        if typed.batch_size == progress.sizes(saved).at(progress.step + 1):
            del changes["train.batch_size"]  # the parent has it already, perhaps by a ramp
        else:
            config = extension.with_batch(saved, progress, typed.batch_size, saved.model.seq_len)
    if "train.steps" in changes and config.train.earlier_batches:
        changes["train.steps"] = steps_ending_at(typed.steps, config, progress)

    # The schedule.
    if cooldown:
        changes = _cooldown(config, progress, None if cooldown is True else cooldown, changes) | changes
    rewarmup = changes.pop("schedule.warmup") if "schedule.warmup" in asked and progress.step else None
    if changes.get("schedule.kind") == "cosine":
        changes.setdefault("schedule.decay", "linear")

    position = progress.position(config)
    config = _changed(config, _FOR_ONE_LAUNCH | _inherited_plans(config, changes) | changes)
    if rewarmup is not None:
        config = _with_rewarmup(config, saved, progress, rewarmup)
    if "ramp.schedule" in asked and any(tokens <= progress.tokens for tokens, _ in config.ramp.schedule or ()):
        raise UserError(f"each stage of ramp.schedule must come after the {progress.tokens:,} tokens trained on so far")
    if position >= config.train.steps:
        raise UserError(
            f"the run would end at or before step {progress.step:,}, where the branch begins; give a later "
            "train.steps, an earlier --step, or --cooldown"
        )
    return _with_past_batches(config, saved, progress)


def _with_past_batches(config: Config, saved: Config, progress: Progress) -> Config:
    """A new ramp must not rewrite the batch sizes of the steps that have been taken."""

    def stages_so_far(one: Config) -> tuple[tuple[int, int], ...]:
        return progress.sizes(one).then(progress.step + 1, 0).stages[:-1]

    if stages_so_far(config) == stages_so_far(saved):
        return config
    return replace(config, train=replace(config.train, earlier_batches=stages_so_far(saved)))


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
