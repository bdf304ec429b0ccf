"""`widthwise auto`: from a budget to a model. It runs a sweep and a ladder, and chooses the target by them."""

import itertools
import math
import statistics
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ....trainer.config import Config, parse
from ....trainer.cost import hardware
from ....trainer.data.tokens.prepare import inputs, prepare
from ....trainer.errors import RunError, UserError
from ....trainer.run.folder import RunFolder
from ...config.compose import Request, compose
from ...config.sections import AutoConfig, LadderConfig, SweepConfig
from ...config.warnings import hazards
from ...jobs.overview import standing_now
from ...jobs.placement import placed
from ...runs.resume import resume
from ...runs.train import named_folder, require_unused, train
from ...terminal.output import say
from ...tools.budget.brief import Brief, brief_of
from ...tools.budget.budget import UNITS, Budget, flops_of
from ...tools.budget.choices import choices, sizes, unspent
from ...tools.budget.design import Design, design
from ...tools.forecast.command import answer, runs_of
from ...tools.forecast.forecaster import Forecaster
from ...tools.plan import plan_for
from ..base.process import detachable, request_of
from ..base.proxy import beyond_evidence, corrections, derive_proxy, with_depth_transfer
from ..base.rates import why_no_winner
from ..base.study import Study, open_study
from ..ladder.expected import held_to_forecast
from ..ladder.run import checked_plan, epoch_tokens, ladder_notes, train_rungs
from ..sweep import run
from . import report

Result = dict[str, Any]
_USUAL_SHARE, _MOST_SHARE = 0.03, 0.5  # of the budget, for the studies
_LARGEST_PROXY = 0.1  # of the target's parameters; five trials then cost 5% of it
_TIMED_STEPS = 30


@dataclass(frozen=True)
class Order:
    """All that the command was asked. `resume` starts from a stored one."""

    brief: Brief
    budget: Budget
    sweep: SweepConfig
    ladder: LadderConfig


@dataclass(frozen=True)
class _Draft:
    """The target by published rules, and the studies that are derived from it."""

    target: Design
    proxy: Config | None  # none if the learning rate is fixed
    spending: Result


def auto(request: Request) -> Result:
    values = compose(request)
    brief, budget = brief_of(request, values)
    _require_none_of_autos_own(brief.fixed)
    if brief.fixes("optim.lr") and (stray := [key for key in brief.fixed if key.startswith("sweep.")]):
        raise UserError(f"optim.lr is fixed, so there is no sweep for {stray[0]}; leave one of the two out")
    studies = parse(SweepConfig, values["sweep"], "sweep."), parse(LadderConfig, values["ladder"], "ladder.")
    draft = _draft(order := Order(brief, budget, *studies))
    if brief.recipe.launch.dry_run:
        return _dry_run(order, draft)
    say("\n".join(draft.spending["lines"]))
    _require_runnable(order)
    # A corpus that is too small for the budget makes it a smaller model, with that one's context and tokenizer.
    most_tokens = budget.asked.epochs * epoch_tokens(
        prepare(brief.recipe.data, seq_len=brief.recipe.model.seq_len), brief.recipe
    )
    return run_auto(Order(*brief_of(request, values, most_tokens=most_tokens), *studies), draft.spending)


def resume_auto(stored: Result, recipe: Config, settings: Result, of_sweep: Result, of_ladder: Result) -> Result:
    """From a stored order, with what `resume` has changed of each section."""
    order = parse(Order, stored)
    studies = (
        parse(SweepConfig, stored["sweep"] | of_sweep, "sweep."),
        parse(LadderConfig, stored["ladder"] | of_ladder, "ladder."),
    )
    _require_none_of_autos_own({f"sweep.{key}" for key in of_sweep} | {f"ladder.{key}" for key in of_ladder})
    budget = replace(order.budget, asked=parse(AutoConfig, settings, "auto."), launch=recipe.launch)
    return run_auto(Order(replace(order.brief, recipe=recipe), budget, *studies))


def _require_none_of_autos_own(keys: Collection[str]) -> None:
    for section, key in itertools.product(("sweep", "ladder"), ("dir", "nproc", "parallel", "launch")):
        if f"{section}.{key}" in keys:
            raise UserError(f"auto runs the {section} itself, so give auto.{key} in place of {section}.{key}")


def _proxy(target: Config, settings: SweepConfig) -> Config:
    """The sweep's own, but narrower where that would cost too much of a small budget."""
    proxy, step = derive_proxy(target, settings), target.model.width_step
    while (
        not settings.width and proxy.model.width > 2 * step and flops_of(proxy) > _LARGEST_PROXY**2 * flops_of(target)
    ):
        proxy = derive_proxy(target, replace(settings, width=proxy.model.width - step))
    return proxy


def _draft(order: Order, most_tokens: float = math.inf) -> _Draft:
    budget = order.budget
    first = design(order.brief, budget, (1 - _USUAL_SHARE) * budget.flops, most_tokens=most_tokens)
    target, proxy = with_depth_transfer(first.config, order.sweep), None
    plan = checked_plan(target, order.ladder)
    spending: Result = {"budget": budget.flops, "sweep": 0.0, "sweep_trials": 0, "sweep_at_most": 0.0}
    spending |= {"ladder": plan.flops, "ladder_runs": len(plan.rungs), "ladder_trials": sum(map(len, plan.stages))}
    spending["longest_run"] = max(flops_of(rung.config) for rung in plan.rungs)
    if not order.brief.fixes("optim.lr"):
        proxy = _proxy(target, order.sweep)
        trials = run.dry_run(proxy, target, run.first_rates(proxy, order.sweep), order.sweep)
        spending |= {"sweep": trials["fewest_trials"] * flops_of(proxy), "sweep_trials": trials["fewest_trials"]}
        spending |= {"sweep_at_most": trials["most_trials"] * flops_of(proxy)}
    studies = spending["sweep"] + spending["ladder"]
    if studies > _MOST_SHARE * budget.flops:
        raise UserError(
            f"the studies would take {budget.in_words(studies)} of a budget of {budget.in_words(budget.flops)}. "
            "Raise the budget, ask for a smaller model or smaller studies, or use `widthwise train` with no studies"
        )
    left = design(order.brief, budget, budget.flops - studies, most_tokens=most_tokens)
    spending |= {"target": left.cost, "studies_share": studies / budget.flops}
    spending["lines"] = report.spending_lines(spending, budget, left)
    return _Draft(left._replace(config=with_depth_transfer(left.config, order.sweep)), proxy, spending)


def _dry_run(order: Order, draft: _Draft) -> Result:
    target, spending = draft.target, draft.spending
    left = spending["budget"] - spending["sweep"] - spending["ladder"] - spending["target"]
    notes = unspent(order.budget, left) + _hazards(order, target.config)
    try:
        inputs(target.config.data, "train")
    except UserError as error:
        notes.append(str(error))
    listed = choices(order.brief, order.budget, target, None, "The sweep will tune it.")
    return {"dry_run": True, "spending": spending, "target": sizes(target), "choices": listed, "notes": notes}


def _hazards(order: Order, target: Config) -> list[str]:
    if order.budget.gpus:
        return list(plan_for(target, order.budget.gpus)["warnings"])
    return hazards(target, hardware.has_bf16("cpu"))


def _require_runnable(order: Order) -> None:
    """Before any data is read, so that no study is spent on a target that cannot start."""
    launch, asked = order.budget.launch, order.budget.asked
    if launch.engine == "local" and order.budget.gpus and not hardware.gpu_count():
        raise UserError(
            "this budget is for GPUs, and this machine has none. Add launch=slurm to use a cluster's, or "
            "launch.dry_run=true to see only the plan. On a CPU, give auto.minutes or auto.flops"
        )
    if launch.engine == "local" and launch.nodes > 1 and (asked.launch or asked.minutes):
        raise UserError("without Slurm, each node is started by hand, so auto cannot launch or time a run on several")
    if asked.launch:
        placed(order.brief.recipe)


def _timed(order: Order, study: Study, config: Config) -> Order:
    """With the speed of a few steps, on the ranks that the target will have."""
    launch = placed(config).launch
    alone = Study(
        study.path,
        study.corpus,
        launch.ranks,
        1,
        "slurm" if launch.engine == "slurm" else launch.device,
        launch.threads,
    )
    alone.stopping = study.stopping
    brief = replace(
        config,
        train=replace(config.train, steps=_TIMED_STEPS),
        data=replace(config.data, phases=None),
        ramp=replace(config.ramp, schedule=None),
        eval=replace(config.eval, every=None),
        log=replace(config.log, every=1),
    )
    if alone.run({"speed": brief})["speed"].status != "finished":
        raise RunError(f"the run that measures this machine's speed did not finish; see {study.path / 'speed'}")
    speeds = [row["perf/tokens_per_s"] for row in RunFolder(study.path / "speed").metrics.rows()]
    return replace(order, budget=replace(order.budget, speed=statistics.median(speeds) * config.model.flops_per_token))


def _lr_reason(proxy: Config, target: Config, tuning: run.Tuning, settings: SweepConfig) -> str:
    reason = f"The best was {tuning.curve.best_lr:.3g} at width {proxy.model.width}"
    if tuning.knobs:
        reason += ", with " + ", ".join(f"{knob}={value:g}" for knob, value in tuning.knobs.items())
    found = corrections(proxy, target, settings) if settings.correct else []
    return "; ".join([reason, *(f"x{one.factor:.2g} since {one.what}" for one in found)]) + "."


def _decide(order: Order, study: Study, draft: _Draft, most_tokens: float) -> Result:
    """Runs the studies, and writes target.yaml if they give a learning rate."""
    brief, budget, proxy, first = order.brief, order.budget, draft.proxy, draft.target.config
    result: Result = {"spending": draft.spending, "forecast": None, "message": None, "rungs": [], "notes": []}
    study.to_follow = draft.spending["ladder_trials"]
    tuning = run.tune(study, proxy, order.sweep) if proxy else None
    if proxy and tuning:
        result["sweep"] = {"proxy": run.size_of(proxy), "curves": {k: asdict(v) for k, v in tuning.curves.items()}}
        if not tuning.curve.best_lr:
            why = why_no_winner(tuning.curve.points, proxy, run.lrs_option)
            return result | {"sweep": None, "message": f"The sweep has no winner. {why}"}
        result["notes"] = run.cautions(tuning.curve, proxy, order.sweep, study)

    def tuned(config: Config) -> Config:
        config = with_depth_transfer(config, order.sweep)
        return run.carried_to(config, proxy, tuning, order.sweep) if proxy and tuning else config

    plan = checked_plan(tuned(first), order.ladder)
    study.expect(len(study.trials))
    result["rungs"] = train_rungs(study, plan, first)
    left = budget.flops - (spent := sum(trial.flops for trial in study.trials.values()))
    try:
        forecaster = Forecaster(runs_of(result["rungs"]), "the ladder")
    except UserError as error:
        forecaster, result["message"] = None, f"There is no forecast, so the size is by a published rule: {error}."
    law = forecaster.law if forecaster and not forecaster.on_a_line else None
    found = design(brief, budget, left, law, most_tokens)
    target = tuned(found.config)
    if forecaster:
        result["forecast"] = answer(forecaster, target.model.parameters, found.tokens) | {"best_for_budget": None}
        target = held_to_forecast(target, study, plan, result["rungs"], forecaster)
    if not named_folder(target):  # so that the target is found again, and is never trained twice
        target = replace(target, run=replace(target.run, name=f"{study.path.name}-target"))
    result["notes"] += ladder_notes(study, target, result["rungs"]) + (beyond_evidence(proxy, target) if proxy else [])
    result["notes"] += unspent(budget, left - found.cost) + _hazards(order, target)
    reason = _lr_reason(proxy, target, tuning, order.sweep) if proxy and tuning else ""
    return result | {
        "spent": f"The studies took {budget.in_words(spent)}, and the target takes {budget.in_words(found.cost)}.",
        "cost_share": spent / budget.flops,
        "target": sizes(found) | {"lr": target.optim.lr, "flops": flops_of(target), "dir": str(named_folder(target))},
        "choices": choices(brief, budget, found._replace(config=target), law, reason),
        "curve": target.forecast.curve,
        "command": run.write_target(target, study.path),
        "config": str(study.path / "target.yaml"),
    }


def _identity(order: Order) -> Result:
    """What decides the trials, besides the recipe. The sweep may be given more learning rates later."""
    asked = {f"auto.{key}": getattr(order.budget.asked, key) for key in (*UNITS, "parameters", "epochs")}
    proxy = {f"sweep.{key}": getattr(order.sweep, key) for key in ("width", "depth", "steps", "batch_size")}
    fixed = [key for key in order.brief.fixed if key.startswith(("model.", "train.", "optim.", "schedule."))]
    machine = {"GPU type or MFU": order.budget.speed if order.budget.gpus else None, "ranks": order.budget.launch.ranks}
    return asked | proxy | machine | {"set of fixed keys": fixed}


def _launch(result: Result, resuming: bool) -> Result:
    if resuming and (folder := RunFolder(Path(result["target"]["dir"]))).holds_run:
        if (now := standing_now(folder))["alive"]:
            return folder.summary() | {"slurm_id": now.get("slurm_id")}
        return resume(str(folder.path))
    return train(Request((), result["dir"], "target"))


@detachable
def run_auto(order: Order, announced: Result | None = None) -> Result:
    """`announced` is the spending that has been printed already."""
    recipe, asked = order.brief.recipe, order.budget.asked
    corpus = prepare(recipe.data, seq_len=recipe.model.seq_len)
    request = request_of(recipe, asked) | {"order": asdict(order)}
    most_tokens = asked.epochs * epoch_tokens(corpus, recipe)
    draft = _draft(order, most_tokens)
    with open_study("auto", recipe, asked.dir, _identity(order), asked.nproc, asked.parallel, corpus, request) as study:
        if not (resuming := (study.path / "target.yaml").exists()):
            require_unused(named_folder(recipe))
        if asked.minutes:
            draft = _draft(order := _timed(order, study, draft.target.config), most_tokens)
        if draft.spending != announced:
            say("\n".join(["With the corpus and the machine known:", *draft.spending["lines"]]))
        result = _decide(order, study, draft, most_tokens)
        result = study.conclude(result | report.write_page(study.path, result))
    if asked.launch and not result["message"]:
        say(report.describe_auto(result))
        result["run"] = _launch(result, resuming)
    return result
