"""The recipe that reaches a loss soonest, as conf/experiment holds it, and when a budget's run cannot take it."""

from ....trainer.config import flatten
from ....trainer.config.rules import REAL_SIZE
from ...config import architecture
from ...config.compose import default_values
from ...config.request import Values

# Besides those of `optim`, the keys whose values are in AdamW's terms unless the user has asked for Muon.
_MEANT_FOR_ADAMW = ("sweep.lrs", "noise.preconditioned")
_DECIDE_THE_INIT = {"model.base_width", "model.parametrization", "model.scale_residual_init"}


def why_adamw(values: Values, fixed: set[str]) -> str | None:
    """The reason, as a sentence, for which the run keeps the optimizer that the config names. None if there is none."""
    if values["optim"]["algorithm"] == "muon":
        return None
    if fixed & {"optim", "optim.algorithm"}:
        return "You set it."
    if architecture.is_named(values["model"]):
        return "Muon's recipe was measured only on our own decoder. `widthwise compare` can try optim=muon on yours."
    if keys := sorted(key for key in fixed if key.startswith("optim.") or key in _MEANT_FOR_ADAMW):
        return f"You set {keys[0]}, which is read as AdamW's. Muon needs fewer tokens; add optim=muon to have it."
    return None


def recipe_name(parameters: float) -> str:
    """The experiment for a model of about that size."""
    return "fast_small" if parameters < REAL_SIZE else "fast"


def take_recipe(values: Values, name: str, fixed: set[str]) -> None:
    """Put that experiment's keys into `values`, but for those that the user has set or has decided by another key."""
    usual = flatten(default_values())
    recipe = {key: value for key, value in flatten(default_values(f"experiment={name}")).items() if value != usual[key]}
    kept = set(fixed)
    if architecture.is_named(values["model"]):
        kept |= {key for key in recipe if key.startswith("model.")}
    if fixed & _DECIDE_THE_INIT:
        kept |= {"model.init_std", "model.zero_init"}
    if "schedule.kind" in fixed:
        kept |= {key for key in recipe if key.startswith("schedule.")}
    for key in recipe.keys() - kept:
        section, _, leaf = key.partition(".")
        values[section][leaf] = recipe[key]
