"""What the user has fixed, and the recipe for the rest: that of the preset nearest to the size that the budget buys."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Any

from ....trainer.config import Config, flatten
from ....trainer.errors import UserError
from ...config.compose import ComposedRequest, default_values
from ...config.inherit import require_from_scratch
from ...config.request import Values
from ...config.resolve import config_from
from ...config.sections import AutoConfig, PlanConfig
from .budget import Budget, budget_of

TOKENS_PER_PARAMETER = 20  # Chinchilla's
# Each preset's parameters, and the vocabulary of a tokenizer that suits it. A small model reads bytes.
_PRESETS = {"small": (1e6, None), "30m": (3e7, 8192), "124m": (1.2e8, 32768), "350m": (3.5e8, 32768)}
_PRESETS |= {"1b": (1e9, 32768), "3b": (3e9, 32768), "7b": (7e9, 32768)}
_FROM_PRESET = ("head_dim", "seq_len", "kv_group", "mlp_ratio", "rope_base", "qk_norm", "z_loss", "tie_embeddings")
_FEWEST_WIDTHS = 6  # under the target's, so that a ladder has some to choose from
_LEAST_HEAD = 8
_FOLLOW_THE_SIZE = ("schedule.warmup", "eval.tokens", "checkpoint.every", "ramp.schedule")


@dataclass(frozen=True)
class Brief:
    recipe: Config  # its size, length and batch size are placeholders, unless they are fixed
    fixed: tuple[str, ...]  # the keys that the user has set
    unresolved: dict[str, Any]  # values that follow the size and the length, as they were given
    preset: str
    aspect: float  # width over depth

    def fixes(self, *keys: str) -> bool:
        return any(key in self.fixed for key in keys)

    @property
    def tokens(self) -> int | None:
        """If the user has fixed them."""
        return self.unresolved.get("train.tokens")


def _model_recipe(model: Values, preset: Values, fixed: set[str], parameters: float) -> Values:
    model = model | {key: preset[key] for key in _FROM_PRESET if f"model.{key}" not in fixed}
    width = (parameters / 13 * preset["width"] / preset["depth"]) ** (1 / 3)  # a block has about 13 width^2
    width = model["width"] if "model.width" in fixed else width

    def too_coarse() -> bool:
        step = model["head_dim"] * model["kv_group"]
        return bool(width < _FEWEST_WIDTHS * step or ("model.width" in fixed and width % step))

    for key, least in (("kv_group", 1), ("head_dim", _LEAST_HEAD)):
        while too_coarse() and model[key] > least and f"model.{key}" not in fixed:
            model[key] //= 2
    return model if "model.width" in fixed else model | {"width": model["head_dim"] * model["kv_group"]}


def _with_recipe(values: Values, fixed: set[str], parameters: float) -> tuple[Values, str, float]:
    """And the preset's name and its ratio of width to depth."""
    name = min(_PRESETS, key=lambda name: abs(math.log(_PRESETS[name][0] / parameters)))
    values, preset = copy.deepcopy(values), default_values(f"model={name}")["model"]
    values["model"] = _model_recipe(values["model"], preset, fixed, parameters)
    if _PRESETS[name][1] and "data.tokenizer" not in fixed:
        size = values["data"]["vocab_size"] if "data.vocab_size" in fixed else _PRESETS[name][1]
        values["data"] |= {"tokenizer": "bpe", "vocab_size": size}
    if "schedule.kind" not in fixed:
        values["schedule"] |= {"kind": "wsd"} | ({} if "schedule.floor" in fixed else {"floor": 0})
    return values, name, preset["width"] / preset["depth"]


def _first_size(asked: AutoConfig, given: Config, fixed: set[str], flops: float) -> float:
    if asked.parameters:
        return asked.parameters
    if {"model.width", "model.depth"} <= fixed:
        return given.model.parameters
    if "train.tokens" in fixed:
        tokens = given.train.steps * given.batch_tokens
        return max(1000, min(flops / 6 / tokens, tokens / 10))
    return max(1000, math.sqrt(flops / 6 / TOKENS_PER_PARAMETER))


def brief_of(request: ComposedRequest, on_gpus: bool = False, most_tokens: float = math.inf) -> tuple[Brief, Budget]:
    """`most_tokens` is what the corpus allows, once that is known."""
    values = request.values()
    asked, plan = request.section("auto", AutoConfig), request.section("plan", PlanConfig)
    fixed = {key for key in request.user_keys if flatten(values).get(key, key) is not None}
    fixed |= {"model.width", "model.depth"} if "model" in fixed else set()
    if request.names("train.steps"):
        fixed.discard("train.tokens")  # the command line beats a config file's token count
    if asked.parameters and {"model.width", "model.depth"} <= fixed:
        raise UserError("auto.parameters and the model's width and depth both set its size; give one")
    given = require_from_scratch(config_from(request, _without_plans(values)), "auto")
    if given.train.branch_from:
        raise UserError("a budget is for a run from scratch, so it cannot take train.branch_from")
    budget = budget_of(asked, plan, given, on_gpus)
    size = smaller = _first_size(asked, given, fixed, budget.flops)
    if not (asked.parameters or {"model.width", "model.depth"} <= fixed or "train.tokens" in fixed):
        smaller = min(size, max(1000, most_tokens / TOKENS_PER_PARAMETER))
    chosen, preset, aspect = _with_recipe(values, fixed, smaller)
    if fixed.isdisjoint(("train.steps", "train.tokens")):
        # More than any choice will take, since this says how much of a hub data set is streamed.
        chosen["train"]["tokens"] = math.ceil(2.5 * budget.flops / 6 / size)
    unresolved = {key: flatten(values)[key] for key in _FOLLOW_THE_SIZE}
    unresolved |= {"train.tokens": int(values["train"]["tokens"])} if "train.tokens" in fixed else {}
    recipe = replace(config_from(request, chosen), launch=budget.launch)
    return Brief(recipe, tuple(sorted(fixed & flatten(values).keys())), unresolved, preset, aspect), budget


def _without_plans(values: Values) -> Values:
    """Without what cannot be checked until the size and the length are known."""
    values = copy.deepcopy(values)
    for section, key in (("data", "phases"), ("ramp", "schedule")):
        if isinstance(values[section], dict):
            values[section][key] = None
    return values
