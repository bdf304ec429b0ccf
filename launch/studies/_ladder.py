"""`widthwise ladder`: small sizes at several lengths, a scaling law through them, and the target's forecast."""

import math
from typing import Any

from ...trainer.config import Config
from ...trainer.errors import UserError
from ..analysis._forecast import answer, describe_forecast, runs_of
from ..analysis._forecaster import Forecaster, what_is_lacking
from ..config.compose import Request
from ..config.inherit import require_from_scratch
from ..config.resolve import requested_with
from ..config.sections import _LadderConfig
from ..terminal.output import say
from ..terminal.table import table
from . import _life
from ._rungs import Plan, going_on, plan_ladder
from .trials import Study, Trial, open_study

Result = dict[str, Any]
_MANY_EPOCHS = 4  # up to here, repeated text is nearly as good as new


def ladder(request: Request) -> Result:
    return run_ladder(*requested_with(request, "ladder", _LadderConfig))


def _outline(target: Config, plan: Plan) -> Result:
    tokens = target.train.steps * target.batch_tokens
    rungs = [
        {
            "width": rung.config.model.width,
            "depth": rung.config.model.depth,
            "parameters": rung.config.model.parameters,
            "tokens": rung.tokens,
            "batch_size": rung.config.train.batch_size,
            "lr": rung.config.optim.lr,
            "trial": rung.trial,
        }
        for rung in plan.rungs
    ]
    return {
        "target": {"parameters": target.model.parameters, "tokens": tokens},
        "rungs": rungs,
        "flops": plan.flops,
        "cost_share": plan.flops / (tokens * target.model.flops_per_token),
    }


def _climb(study: Study, plan: Plan) -> dict[str, Trial]:
    """Each trial's result. One that cannot begin has that of the trial that it should have gone on from."""
    trials: dict[str, Trial] = {}
    for stage in plan.stages:
        ready = {}
        for name, (config, parent) in stage.items():
            if parent and trials[parent].status != "finished":
                trials[name] = trials[parent]
            else:
                ready[name] = going_on(config, study.path / parent if parent else None)
        trials |= study.run(ready)
    return trials


def _outcome(trial: Trial) -> Result:
    dead = trial.health in ("diverged", "not_learning")
    status = trial.health if dead and trial.status == "finished" else trial.status
    return {"status": status, "loss": trial.loss if status == "finished" and math.isfinite(trial.loss) else None}


def _notes(study: Study, target: Config, result: Result) -> list[str]:
    notes, rungs = [], result["rungs"]
    if lost := [rung for rung in rungs if rung["loss"] is None]:
        causes = " or ".join(sorted({rung["status"] for rung in lost}))
        notes.append(
            f"{len(lost)} of the {len(rungs)} runs are left out, as {causes}. "
            "`widthwise sweep` finds a learning rate at which all learn."
        )
    epochs = result["target"]["tokens"] * max(split.share / split.tokens for split in study.corpus.trains)
    if epochs > _MANY_EPOCHS:
        notes.append(
            f"The target reads some of its text {epochs:.0f} times, and the law knows nothing of repeats, so its real "
            "loss may be higher."
        )
    if max(rung["parameters"] for rung in rungs) >= target.model.parameters:
        notes.append("The target is no larger than the largest size, so this forecast reaches nowhere.")
    return notes


@_life.detachable
def run_ladder(config: Config, settings: _LadderConfig) -> Result:
    if require_from_scratch(config, "ladder").train.branch_from:
        raise UserError("ladder trains from scratch, so it cannot take train.branch_from")
    try:
        plan = plan_ladder(config, settings)
    except ValueError as error:
        raise UserError(f"at a small size's learning rate, {error}") from None
    result = _outline(config, plan)
    if lacking := what_is_lacking(runs_of([rung | {"loss": 1.0} for rung in result["rungs"]])):
        raise UserError(f"this ladder could not support a fit: {lacking}. See ladder.shapes")
    if config.launch.dry_run:
        return result | {"dry_run": True}
    say(f"The ladder has {len(plan.rungs)} runs, and costs {result['cost_share']:.1%} of the target's FLOPs.")
    request = _life.request_of(config, settings)
    with open_study("ladder", config, settings.dir, {}, settings.nproc, settings.parallel, request=request) as study:
        study._expect(sum(map(len, plan.stages)))
        trials = _climb(study, plan)
        result["rungs"] = [rung | _outcome(trials[rung["trial"]]) for rung in result["rungs"]]
        result |= {"notes": _notes(study, config, result), "forecast": None, "message": None}
        try:
            result["forecast"] = answer(Forecaster(runs_of(result["rungs"]), "the ladder"), **result["target"])
        except UserError as error:
            result["message"] = f"There is no forecast: {error}."
        return study.conclude(result, "ladder.html")


def describe_ladder(result: Result) -> str:
    def cells(rung: Result) -> list[str]:
        sizes = [f"{rung[key]:,}" for key in ("width", "depth", "parameters", "tokens", "batch_size")]
        return [*sizes, f"{rung['lr']:.3g}", f"{rung['loss']:.4f}" if rung.get("loss") else rung.get("status", "")]

    header = [
        "width",
        "depth",
        "parameters",
        "tokens",
        "batch",
        "learning rate",
        "" if result.get("dry_run") else "loss",
    ]
    lines = [table(header, [cells(rung) for rung in result["rungs"]]), ""]
    cost = f"Cost      {result['flops']:.3g} FLOPs, which is {result['cost_share']:.1%} of the target's"
    if result.get("dry_run"):
        return "\n".join([*lines, cost, "This was a dry run, so nothing was trained."])
    lines.append(result["message"] or describe_forecast(result["forecast"]))
    lines += [f"warning: {note}" for note in result["notes"]]
    return "\n".join([*lines, cost, f"Plot      {result.get('plot') or 'none'}"])
