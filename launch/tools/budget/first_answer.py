"""`widthwise plan`, with or without a budget. With one, it plans the run that published rules give."""

from dataclasses import asdict
from typing import Any

from ....trainer.config import flatten
from ....trainer.errors import UserError
from ...config.compose import composed
from ...config.request import Request
from ...config.resolve import warn_of_no_effect
from ..plan import describe_plan, plan, plan_for
from .brief import brief_of
from .budget import UNITS
from .choices import choices, describe_choices, unspent
from .design import design

_FOR_AUTO_ONLY = ("dir", "epochs", "launch", "nproc", "parallel")


def plan_within(request: Request) -> dict[str, Any]:
    request = composed(request)
    values = request.values()
    if stray := [key for key in _FOR_AUTO_ONLY if request.names(f"auto.{key}")]:
        raise UserError(f"auto.{stray[0]} is for `widthwise auto`; plan reads no data and trains nothing")
    if not any(flatten(values).get(f"auto.{key}") is not None for key in (*UNITS, "parameters")):
        return plan(request)
    brief, budget = brief_of(request, on_gpus=True)
    warn_of_no_effect(request, brief.recipe)
    assert budget.gpus
    if budget.asked.minutes:
        raise UserError(
            "auto.minutes needs this machine's speed, which only `auto` measures; plan takes auto.gpu_hours"
        )
    found = design(brief, budget, budget.flops)
    chosen, usual = flatten(asdict(found.config)), flatten(values)
    keys = [key for key in chosen if key.startswith(("model.", "schedule.")) and key != "model.vocab_size"]
    keys += ["data.tokenizer", "data.vocab_size", "train.steps", "train.batch_size", "parallel.sharding"]
    planned = plan_for(found.config, budget.gpus)
    return planned | {
        "warnings": planned["warnings"] + unspent(budget, budget.flops - found.cost),
        "choices": choices(brief, budget, found, None, "The default, not tuned. `widthwise auto` tunes it."),
        "overrides": [f"{key}={str(chosen[key]).lower()}" for key in keys if chosen[key] not in (usual[key], ())],
    }


def describe_plan_within(found: dict[str, Any]) -> str:
    if "choices" not in found:
        return describe_plan(found)
    lines = [
        describe_choices(found["choices"]),
        "",
        describe_plan(found),
        "",
        f"As overrides  {' '.join(found['overrides'])}",
    ]
    return "\n".join(
        [
            *lines,
            "This is a first answer by published rules, for a corpus that is large enough. `widthwise auto` measures.",
        ]
    )
