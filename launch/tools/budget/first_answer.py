"""`widthwise plan`, with or without a budget. With one, it plans the run that published rules give."""

from dataclasses import asdict
from typing import Any

from ....trainer.config import Config, flatten
from ....trainer.errors import UserError
from ...config.compose import composed
from ...config.request import Request
from ...config.resolve import warn_of_no_effect
from ..plan import describe_plan, plan, plan_for
from .brief import brief_of
from .budget import UNITS
from .choices import choices, describe_choices, unspent_notes
from .design import design

_FOR_AUTO_ONLY = ("dir", "epochs", "launch", "nproc", "parallel")


def _overrides_for(config: Config, requested: dict[str, Any]) -> list[str]:
    """What to add to the request to train that config. `requested` has the request's values, by dotted key."""
    chosen = flatten(asdict(config))
    keys = [key for key in chosen if key.startswith(("model.", "optim.", "schedule.")) and key != "model.vocab_size"]
    keys += ["data.tokenizer", "data.vocab_size", "train.steps", "train.batch_size", "parallel.sharding"]
    changed = [key for key in keys if chosen[key] not in (requested[key], ())]
    if "optim.algorithm" in changed:  # which brings other defaults for these two
        changed += [key for key in ("optim.lr", "optim.weight_decay") if key not in changed]
    return [f"{key}={str(chosen[key]).lower()}" for key in changed]


def plan_within(request: Request) -> dict[str, Any]:
    """The plan of the requested run or, given a budget, of the run that it buys, with the reasons."""
    request = composed(request)
    values = flatten(request.values())
    if stray := [key for key in _FOR_AUTO_ONLY if request.names(f"auto.{key}")]:
        raise UserError(f"auto.{stray[0]} is for `widthwise auto`; plan reads no data and trains nothing")
    if all(values.get(f"auto.{key}") is None for key in (*UNITS, "parameters")):
        return plan(request)

    brief, budget = brief_of(request, on_gpus=True)
    warn_of_no_effect(request, brief.recipe)
    assert budget.gpus
    if budget.asked.minutes:
        raise UserError(
            "auto.minutes needs this machine's speed, which only `auto` measures; plan takes auto.gpu_hours"
        )
    run = design(brief, budget, budget.flops)
    planned = plan_for(run.config, budget.gpus)
    return planned | {
        "warnings": planned["warnings"] + unspent_notes(budget, budget.flops - run.cost),
        "choices": choices(
            brief, budget, run, law=None, lr_reason="By published runs, not tuned. `widthwise auto` tunes it."
        ),
        "overrides": _overrides_for(run.config, values),
    }


def describe_plan_within(result: dict[str, Any]) -> str:
    if "choices" not in result:
        return describe_plan(result)
    lines = [
        describe_choices(result["choices"]),
        "",
        describe_plan(result),
        "",
        f"As overrides  {' '.join(result['overrides'])}",
        "This is a first answer by published rules, for a corpus that is large enough. `widthwise auto` measures.",
    ]
    return "\n".join(lines)
