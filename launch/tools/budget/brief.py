"""What the user has fixed, and the recipe for the rest: that of the preset nearest to the size that the budget buys."""

import copy
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ....trainer.config import Config, flatten
from ....trainer.errors import UserError
from ...config import architecture
from ...config.compose import ComposedRequest, default_values
from ...config.inherit import require_from_scratch
from ...config.request import Values
from ...config.resolve import config_from
from ...config.sections import AutoConfig, PlanConfig
from ...stored.study_folder import StudyFolder
from .budget import Budget, budget_of
from .recipe import recipe_name, take_recipe, why_adamw


class _Preset(NamedTuple):
    name: str
    parameters: float
    vocab_size: int | None  # of a tokenizer that suits it; a small model reads bytes


_PRESETS = (
    _Preset("small", 1e6, None),
    _Preset("30m", 3e7, 8192),
    _Preset("124m", 1.2e8, 32768),
    _Preset("350m", 3.5e8, 32768),
    _Preset("1b", 1e9, 32768),
    _Preset("3b", 3e9, 32768),
    _Preset("7b", 7e9, 32768),
)
TOKENS_PER_PARAMETER = 20  # Chinchilla's
_FEWEST_PARAMETERS = 1000
_SIZE_KEYS = {"model.width", "model.depth"}
_FROM_PRESET = ("head_dim", "seq_len", "kv_group", "mlp_ratio", "rope_base", "qk_norm", "z_loss", "tie_embeddings")
_FEWEST_WIDTHS = 8  # under the target's, so that a ladder has some to choose from
_LEAST_HEAD_DIM = 8
_FOLLOW_THE_SIZE = ("schedule.warmup", "eval.tokens", "checkpoint.every", "ramp.schedule")


@dataclass(frozen=True)
class Brief:
    """All that is settled before the run's size and length are chosen."""

    recipe: Config  # its size, length and batch size are placeholders, unless they are fixed
    fixed: tuple[str, ...]  # the keys that the user has set
    unresolved: dict[str, Any]  # values that follow the size and the length, as they were given
    preset: str
    aspect: float  # width over depth
    by_rule: bool = False  # false in a study of an earlier release, which goes on as it began
    experiment: str | None = None  # the one in conf/experiment whose keys the recipe has taken
    why_no_experiment: str = "The study began with it."

    def fixes(self, *keys: str) -> bool:
        """Whether the user has set any of those keys."""
        return any(key in self.fixed for key in keys)

    @property
    def tokens(self) -> int | None:
        """The run's tokens, if the user has fixed them."""
        return self.unresolved.get("train.tokens")


def _model_recipe(model: Values, preset: Values, fixed: set[str], parameters: float) -> Values:
    """The preset's architecture, with heads small enough that a ladder has several widths under the target's."""
    if architecture.is_named(model):  # which keeps its own layers and heads
        return model | {key: preset[key] for key in ("seq_len", "z_loss") if f"model.{key}" not in fixed}
    model = model | {key: preset[key] for key in _FROM_PRESET if f"model.{key}" not in fixed}
    width_is_fixed = "model.width" in fixed
    likely_width = (parameters / 13 * preset["width"] / preset["depth"]) ** (1 / 3)  # a block has about 13 width^2
    width = model["width"] if width_is_fixed else likely_width

    def width_step() -> int:
        return model["head_dim"] * model["kv_group"]

    def too_coarse() -> bool:
        return width < _FEWEST_WIDTHS * width_step() or (width_is_fixed and width % width_step() != 0)

    for key, least in (("kv_group", 1), ("head_dim", _LEAST_HEAD_DIM)):
        while too_coarse() and model[key] > least and f"model.{key}" not in fixed:
            model[key] //= 2
    if not width_is_fixed:
        model["width"] = width_step()  # a placeholder that the heads divide
    return model


def _with_recipe(values: Values, fixed: set[str], preset: _Preset, preset_model: Values, parameters: float) -> Values:
    """The values with an architecture, a tokenizer and a schedule, where the user has fixed none."""
    values = copy.deepcopy(values)
    values["model"] = _model_recipe(values["model"], preset_model, fixed, parameters)
    if preset.vocab_size and "data.tokenizer" not in fixed:
        values["data"]["tokenizer"] = "bpe"
        if "data.vocab_size" not in fixed:
            values["data"]["vocab_size"] = preset.vocab_size
    if "schedule.kind" not in fixed:
        values["schedule"]["kind"] = "wsd"
        if "schedule.floor" not in fixed:
            values["schedule"]["floor"] = 0
    return values


def _rough_size(asked: AutoConfig, given: Config, fixed: set[str], flops: float) -> float:
    """About how many parameters the run will have, if training costs 6 N D."""
    if asked.parameters:
        return asked.parameters
    if fixed >= _SIZE_KEYS:
        return given.model.active_parameters
    if "train.tokens" in fixed:
        tokens = given.train.steps * given.batch_tokens
        return max(_FEWEST_PARAMETERS, min(flops / 6 / tokens, tokens / 10))
    return max(_FEWEST_PARAMETERS, math.sqrt(flops / 6 / TOKENS_PER_PARAMETER))


def _fixed_keys(request: ComposedRequest, flat_values: Values) -> set[str]:
    """The keys and groups that the user has set. A key that is set to null is left open."""
    fixed = {key for key in request.user_keys if key not in flat_values or flat_values[key] is not None}
    if "model" in fixed:  # a preset
        fixed |= _SIZE_KEYS
    if request.names("train.steps"):
        fixed.discard("train.tokens")  # the command line beats a config file's token count
    return fixed


def _began_without_an_experiment(folder: str | None) -> bool:
    """Whether the folder holds a study that took none. The same command must find the same recipe there."""
    study = StudyFolder(Path(folder).expanduser()) if folder else None
    order = study.saved().get("request", {}).get("order") if study and study.exists else None
    return bool(order and not order["brief"].get("experiment"))


def brief_of(request: ComposedRequest, on_gpus: bool = False, most_tokens: float = math.inf) -> tuple[Brief, Budget]:
    """The brief and the budget in a user's request. `most_tokens` is what the corpus allows, once that is known."""
    values = request.values()
    flat_values = flatten(values)
    asked = request.section("auto", AutoConfig)
    plan = request.section("plan", PlanConfig)
    fixed = _fixed_keys(request, flat_values)
    if asked.parameters and fixed >= _SIZE_KEYS:
        raise UserError("auto.parameters and the model's width and depth both set its size; give one")
    given = require_from_scratch(config_from(request, _without_plans(values)), "auto")
    if given.train.branch_from:
        raise UserError("a budget is for a run from scratch, so it cannot take train.branch_from")
    budget = budget_of(asked, plan, given, on_gpus)

    # The size that the recipe is for. A small corpus lowers it, if the user has left it open.
    affordable = _rough_size(asked, given, fixed, budget.flops)
    size = affordable
    if not (asked.parameters or fixed >= _SIZE_KEYS or "train.tokens" in fixed):
        size = min(affordable, max(_FEWEST_PARAMETERS, most_tokens / TOKENS_PER_PARAMETER))

    preset = min(_PRESETS, key=lambda preset: abs(math.log(preset.parameters / size)))
    preset_model = default_values(f"model={preset.name}")["model"]
    recipe_values = _with_recipe(values, fixed, preset, preset_model, size)
    reason = why_adamw(values, fixed)
    experiment = None if reason or _began_without_an_experiment(asked.dir) else recipe_name(size)
    if experiment:
        take_recipe(recipe_values, experiment, fixed)
    if fixed.isdisjoint(("train.steps", "train.tokens")):
        # More than any choice will take, since this says how much of a hub data set is streamed.
        recipe_values["train"]["tokens"] = math.ceil(2.5 * budget.flops / 6 / affordable)

    unresolved = {key: flat_values[key] for key in _FOLLOW_THE_SIZE}
    if "train.tokens" in fixed:
        unresolved["train.tokens"] = int(values["train"]["tokens"])
    brief = Brief(
        recipe=replace(config_from(request, recipe_values), launch=budget.launch),
        fixed=tuple(sorted(fixed & flat_values.keys())),
        unresolved=unresolved,
        preset=preset.name,
        aspect=preset_model["width"] / preset_model["depth"],
        by_rule=True,
        experiment=experiment,
        why_no_experiment=reason or Brief.why_no_experiment,
    )
    return brief, budget


def _without_plans(values: Values) -> Values:
    """The values without data.phases and ramp.schedule, which cannot be checked until the length is known."""
    values = copy.deepcopy(values)
    for section, key in (("data", "phases"), ("ramp", "schedule")):
        if isinstance(values[section], dict):
            values[section][key] = None
    return values
