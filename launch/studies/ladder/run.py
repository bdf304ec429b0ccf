"""`widthwise ladder`: small sizes at several lengths, a scaling law through them, and the target's forecast."""

import math
from typing import Any

import numpy as np

from ....trainer.config import Config
from ....trainer.data.loading.phases import planned
from ....trainer.errors import UserError
from ....trainer.health.plateau import no_better_than
from ....trainer.run.corpus import Corpus
from ....trainer.run.folder import RunFolder
from ...config.compose import Request
from ...config.inherit import require_from_scratch
from ...config.resolve import requested_with
from ...config.sections import LadderConfig
from ...terminal.output import say
from ...terminal.table import table
from ...tools.forecast.command import answer, describe_forecast, left_out, runs_of
from ...tools.forecast.forecaster import Forecaster, what_is_lacking
from ..base.process import detachable, request_of
from ..base.study import Study, Trial, open_study
from ..sweep.run import write_target
from .expected import held_to_forecast
from .rungs import Plan, branching_from, plan_ladder

Result = dict[str, Any]
_MANY_EPOCHS = 4  # up to here, repeated text is nearly as good as new


def ladder(request: Request) -> Result:
    return run_ladder(*requested_with(request, "ladder", LadderConfig))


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
                ready[name] = branching_from(config, study.path / parent if parent else None)
        trials |= study.run(ready)
    return trials


def _outcome(study: Study, trial: Trial) -> Result:
    """A cooldown is too short for the verdict to tell whether it learns, so its final loss decides."""
    status = trial.status
    if status == "finished" and (trial.health == "diverged" or not math.isfinite(trial.loss)):
        status = "diverged"
    elif status == "finished" and no_better_than(
        RunFolder(study.path / trial.name).summary()["unigram_loss"], trial.loss
    ):
        status = "not_learning"
    return {"status": status, "loss": trial.loss if status == "finished" else None}


def epoch_tokens(corpus: Corpus, config: Config) -> float:
    """The length of a run with that mixture, and those phases, that just uses up one of its sources."""
    phases, total = planned(corpus, config).phases, config.train.steps * config.train.batch_size
    shares = np.array([split.share for split in corpus.trains])
    if phases:
        shares = np.diff([*(phase.first for phase in phases), total]) @ [phase.shares for phase in phases] / total
    return float(1 / max(shares / [split.tokens for split in corpus.trains]))


def ladder_notes(study: Study, target: Config, rungs: list[Result]) -> list[str]:
    notes = left_out(rungs)
    epochs = target.train.steps * target.batch_tokens / epoch_tokens(study.corpus, target)
    if epochs > _MANY_EPOCHS:
        notes.append(
            f"The target reads some of its text {epochs:.0f} times, and the law knows nothing of repeats, so its real "
            "loss may be higher."
        )
    if max(rung["parameters"] for rung in rungs) >= target.model.parameters:
        notes.append("The target is no larger than the ladder's largest size.")
    return notes


def checked_plan(target: Config, settings: LadderConfig) -> Plan:
    try:
        plan = plan_ladder(target, settings)
    except ValueError as error:
        raise UserError(f"at a small size's learning rate, {error}") from None
    if lacking := what_is_lacking(runs_of([rung | {"loss": 1.0} for rung in _outline(target, plan)["rungs"]])):
        raise UserError(f"this ladder could not support a fit: {lacking}. See ladder.shapes")
    return plan


def train_rungs(study: Study, plan: Plan, target: Config) -> list[Result]:
    """Each rung's size, length and loss."""
    trials = _climb(study, plan)
    return [rung | _outcome(study, trials[rung["trial"]]) for rung in _outline(target, plan)["rungs"]]


@detachable
def run_ladder(config: Config, settings: LadderConfig) -> Result:
    if require_from_scratch(config, "ladder").train.branch_from:
        raise UserError("ladder trains from scratch, so it cannot take train.branch_from")
    plan = checked_plan(config, settings)
    result = _outline(config, plan)
    if config.launch.dry_run:
        return result | {"dry_run": True}
    say(f"The ladder has {len(plan.rungs)} runs, and costs {result['cost_share']:.1%} of the target's FLOPs.")
    request = request_of(config, settings)
    with open_study("ladder", config, settings.dir, {}, settings.nproc, settings.parallel, request=request) as study:
        study.expect(sum(map(len, plan.stages)))
        result["rungs"] = train_rungs(study, plan, config)
        result |= {"notes": ladder_notes(study, config, result["rungs"]), "forecast": None, "message": None}
        (study.path / "target.yaml").unlink(missing_ok=True)
        try:
            forecaster = Forecaster(runs_of(result["rungs"]), "the ladder")
            result["forecast"] = answer(forecaster, **result["target"])
        except UserError as error:
            result["message"] = f"There is no forecast: {error}."
        else:
            result["command"] = write_target(
                held_to_forecast(config, study, plan, result["rungs"], forecaster), study.path
            )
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
    lines += [cost, f"Plot      {result.get('plot') or 'none'}"]
    return "\n".join([*lines, *([f"Launch    {result['command']}"] if "command" in result else [])])
