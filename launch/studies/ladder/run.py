"""`widthwise ladder`: plan the ladder, train it, and write the target with its forecast."""

import math
from dataclasses import replace

from ....trainer.config import Config
from ....trainer.errors import UserError
from ...config.advice import decay_factor, with_suited_decay
from ...config.compose import composed
from ...config.inherit import require_from_scratch
from ...config.request import Request
from ...config.resolve import requested_with
from ...config.sections import LadderConfig
from ...config.warnings import recipe_warnings
from ...stored.study_folder import StudyFolder
from ...terminal.output import say
from ...tools.budget.budget import flops_of
from ..base.earlier import began_earlier, earlier_ladder
from ..base.identity import DECAY_RULE
from ..base.process import detachable
from ..base.stored_request import ResumedRequest, request_of
from ..base.study import open_study
from ..base.target import write_target
from ..kinds import Result
from .ladder import checked_plan, planned_rungs, train_ladder


def start(request: Request) -> Result:
    request = composed(request)
    target, settings = requested_with(request, "ladder", LadderConfig)
    if began_earlier(settings.dir) or not settings.choose_decay:
        return run_ladder(target, settings)
    if "optim.weight_decay" not in request.user_keys:
        return run_ladder(with_suited_decay(target), settings)
    # The file of a sweep's target names a decay too. One that has the suited timescale was chosen by it.
    was_chosen = not request.names("optim.weight_decay") and math.isclose(decay_factor(target), 1, rel_tol=0.01)
    return run_ladder(target, replace(settings, choose_decay=was_chosen))


def resume(study: StudyFolder, overrides: tuple[str, ...]) -> Result:
    request = ResumedRequest(study, overrides)
    return run_ladder(request.config, request.section("ladder", LadderConfig))


@detachable
def run_ladder(target: Config, settings: LadderConfig) -> Result:
    if require_from_scratch(target, "ladder").train.branch_from:
        raise UserError("ladder trains from scratch, so it cannot take train.branch_from")
    if settings.dir and began_earlier(settings.dir):
        settings = earlier_ladder(settings, target, settings.dir)
    plan = checked_plan(target, settings)
    result: Result = {
        "target": {"parameters": target.model.active_parameters, "tokens": target.train.steps * target.batch_tokens},
        "rungs": planned_rungs(plan),
        "flops": plan.flops,
        "cost_share": plan.flops / flops_of(target),
    }
    for warning in recipe_warnings(target):
        say(f"warning: {warning}")
    if target.launch.dry_run:
        return result | {"dry_run": True}
    say(f"The ladder has {len(plan.rungs)} runs, and costs {result['cost_share']:.1%} of the target's FLOPs.")

    request = request_of(target, settings)
    identity = {DECAY_RULE: settings.choose_decay}
    with open_study(
        "ladder", target, settings.dir, identity, settings.nproc, settings.parallel, request=request
    ) as study:
        study.budget(plan.flops)
        ladder = train_ladder(study, plan)
        result |= {"rungs": ladder.rungs, "notes": ladder.notes(target), "forecast": None, "message": None}
        why_no_forecast = ladder.why_no_law
        try:
            result["forecast"] = ladder.forecast(target)
        except UserError as error:  # the target lies beyond what the law can support
            why_no_forecast = str(error)
        if why_no_forecast:
            result["message"] = f"There is no forecast: {why_no_forecast}."
        else:
            result |= write_target(ladder.with_expected_curve(target), study.path)
        return study.conclude(result, "ladder.html")
