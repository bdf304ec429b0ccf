"""`widthwise auto`: draft a plan for the budget, run a sweep and a ladder, and choose the target by them."""

import statistics
from dataclasses import asdict, replace
from pathlib import Path

from ....trainer.config import Config, parse
from ....trainer.cost import hardware
from ....trainer.data.sources.find import list_sources
from ....trainer.data.tokens.opening import inputs
from ....trainer.data.tokens.prepare import prepare
from ....trainer.errors import RunError, UserError
from ....trainer.run.folder import RunFolder
from ...config.compose import composed
from ...config.request import Request
from ...config.resolve import warn_of_no_effect
from ...config.sections import AutoConfig, LadderConfig, SweepConfig
from ...config.warnings import hazards
from ...jobs.checking.faults import checks_first
from ...jobs.placement import placed
from ...jobs.schedulers import scheduler_for
from ...runs.new_folder import named_folder, require_unused
from ...stored.study_folder import StudyFolder
from ...terminal.output import say
from ...tools.budget.brief import TOKENS_PER_PARAMETER, brief_of
from ...tools.budget.budget import flops_of
from ...tools.budget.choices import choices, design_sizes, unspent_notes
from ...tools.budget.design import Design, design
from ...tools.check import check_for, describe_check, obstacles_in
from ...tools.forecast.law import Law
from ...tools.plan import plan_for
from ..base.earlier import began_earlier, earlier_ladder, earlier_sweep
from ..base.process import detachable
from ..base.proxy import beyond_evidence, with_depth_transfer
from ..base.report import as_text
from ..base.stored_request import ResumedRequest, request_of
from ..base.study import Study, device_of, open_study
from ..base.target import train_target, write_target
from ..base.view import save_page
from ..kinds import Result
from ..ladder.ladder import Ladder, checked_plan, epoch_tokens, train_ladder
from ..sweep.run import size_of
from ..sweep.tuning import Tuning, tune
from .draft import Draft, draft_of
from .order import Order, order_identity, require_none_of_autos_own, require_runnable

_PAGE = "auto.html"
_TIMED_STEPS = 30
_POWERS = ("tokens_exponent", "batch_exponent", "width_exponent")


def start(request: Request) -> Result:
    request = composed(request)
    brief, budget = brief_of(request)
    warn_of_no_effect(request, brief.recipe)
    require_none_of_autos_own(brief.fixed)
    of_the_sweep = [key for key in brief.fixed if key.startswith("sweep.")]
    if of_the_sweep and brief.fixes("optim.lr"):
        raise UserError(f"optim.lr is fixed, so there is no sweep for {of_the_sweep[0]}; leave one of the two out")
    sweep = request.section("sweep", SweepConfig).keeping(brief.fixed)
    ladder = request.section("ladder", LadderConfig)
    own_powers = {key: getattr(sweep, key) for key in _POWERS if getattr(ladder, key) is None}
    ladder = replace(ladder, choose_decay=sweep.choose_decay, **own_powers)
    order = Order(brief, budget, sweep, ladder)
    draft = draft_of(order)
    if brief.recipe.launch.dry_run:
        return _dry_run(order, draft)
    say("\n".join(draft.spending["lines"]))
    require_runnable(order)

    # A corpus that is too small for the budget makes it a smaller model, with that one's context and tokenizer.
    corpus = prepare(brief.recipe.data, seq_len=brief.recipe.model.seq_len)
    brief, budget = brief_of(request, most_tokens=budget.asked.epochs * epoch_tokens(corpus, brief.recipe))
    return run_auto(replace(order, brief=brief, budget=budget), draft.spending)


def resume(study: StudyFolder, overrides: tuple[str, ...]) -> Result:
    request = ResumedRequest(study, overrides)
    require_none_of_autos_own(request.changes)
    stored = request.stored["order"]
    order = parse(Order, stored)
    return run_auto(
        Order(
            replace(order.brief, recipe=request.config),
            replace(order.budget, asked=request.section("auto", AutoConfig), launch=request.config.launch),
            request.section("sweep", SweepConfig, stored["sweep"]),
            request.section("ladder", LadderConfig, stored["ladder"]),
        )
    )


@detachable
def run_auto(order: Order, announced: Result | None = None) -> Result:
    """`announced` is the spending that has been printed already."""
    recipe, asked = order.brief.recipe, order.budget.asked
    if asked.dir and began_earlier(asked.dir):
        sweep, ladder = earlier_sweep(order.sweep, recipe), earlier_ladder(order.ladder, recipe, asked.dir)
        order = Order(replace(order.brief, by_rule=False), order.budget, sweep, ladder)
    corpus = prepare(recipe.data, seq_len=recipe.model.seq_len)
    most_tokens = asked.epochs * epoch_tokens(corpus, recipe)
    draft = draft_of(order, most_tokens)
    request = request_of(recipe, asked) | {"order": asdict(order)}
    identity = order_identity(order)
    with open_study("auto", recipe, asked.dir, identity, asked.nproc, asked.parallel, corpus, request) as study:
        if not (study.path / "target.yaml").exists():  # or else the run there may be its own
            require_unused(named_folder(recipe))
        _check_the_machines(order, study, draft.target.config)
        if asked.minutes:
            order = _with_measured_speed(order, study, draft.target.config)
            draft = draft_of(order, most_tokens)
        if draft.spending != announced:
            say("\n".join(["With the corpus and the machine known:", *draft.spending["lines"]]))
        result = {"spending": draft.spending, **_run_studies(order, study, draft, most_tokens)}
        if "config" in result:
            result["page"] = str(study.path / _PAGE)
            save_page(study.folder, "auto", result, _PAGE)
        result = study.conclude(result)
    if asked.launch and not result["message"]:
        say(as_text("auto", result))
        earlier = RunFolder(Path(result["target"]["dir"]))
        result["run"] = train_target(study.folder, Path(result["config"]).stem, earlier)
        save_page(study.folder, "auto", result, _PAGE)  # now with the target's loss
    return result


def _run_studies(order: Order, study: Study, draft: Draft, most_tokens: float) -> Result:
    """The sweep, then the ladder at the sweep's learning rate, and then the target that the ladder's law chooses."""
    study.trials_to_follow = draft.spending["ladder_trials"]
    budget = order.budget
    study.budget(draft.spending["sweep"] + draft.spending["ladder"], budget.flops, budget.in_words(budget.flops))
    study.enter("1 of 2: the sweep, which tunes the learning rate")
    tuning = tune(study, draft.proxy, order.sweep) if draft.proxy else None
    study.trials_to_follow = 0
    if tuning and tuning.why_no_winner:
        message = f"The sweep has no winner. {tuning.why_no_winner}"
        return {"sweep": None, "rungs": [], "forecast": None, "notes": [], "message": message}

    def tuned(config: Config) -> Config:
        config = with_depth_transfer(config, order.sweep)
        return tuning.carried_to(config) if tuning else config

    plan = checked_plan(tuned(draft.target.config), order.ladder, draft.proxy)
    if tuning:
        study.found(f"The best learning rate is {tuning.curve.best_lr:.3g}, at width {tuning.proxy.model.width}.")
    study.budget(study.flops_spent + plan.flops, budget.flops, budget.in_words(budget.flops))
    study.enter("2 of 2: the ladder, which chooses the size")
    ladder = train_ladder(study, plan)

    spent = study.flops_spent
    chosen, law, size_notes = _chosen_size(order, ladder, budget.flops - spent, most_tokens)
    target = ladder.with_expected_curve(tuned(chosen.config))
    if not named_folder(target):  # so that the target is found again, and is never trained twice
        target = replace(target, run=replace(target.run, name=f"{study.path.name}-target"))

    notes = size_notes + ladder.notes(target)
    if tuning:
        notes = [*tuning.cautions, *notes, *beyond_evidence(tuning.proxy, target)]
    forecast = ladder.forecast(target)
    no_forecast = f"There is no forecast, so the size is by a published rule: {ladder.why_no_law}."
    return {
        **({"sweep": _sweep_result(tuning)} if tuning else {}),
        "rungs": ladder.rungs,
        "forecast": forecast and forecast | {"best_for_budget": None},
        "message": None if forecast else no_forecast,
        "notes": notes
        + unspent_notes(budget, budget.flops - spent - chosen.cost)
        + _hazards(order, target)
        + _offers(target),
        "spent": f"The studies took {budget.in_words(spent)}, and the target takes {budget.in_words(chosen.cost)}.",
        "cost_share": spent / budget.flops,
        "target": design_sizes(chosen)
        | {"lr": target.optim.lr, "flops": flops_of(target), "dir": str(named_folder(target))},
        "choices": choices(order.brief, budget, chosen._replace(config=target), law, _why_that_rate(tuning, target)),
        "curve": target.forecast.curve,
        **write_target(target, study.path),
    }


def _chosen_size(
    order: Order, ladder: Ladder, flops: float, most_tokens: float
) -> tuple[Design, Law | None, list[str]]:
    """The run that `flops` buys, the law that chose it, if any did, and a note if the ladder could not tell."""
    usual = design(order.brief, order.budget, flops, None, most_tokens)
    forecaster = ladder.forecaster
    if not forecaster or forecaster.on_a_line:  # such runs cannot say how to divide a budget between size and length
        return usual, None, []
    by_law = design(order.brief, order.budget, flops, forecaster.law, most_tokens)
    sizes = [(run.config.model.active_parameters, run.tokens) for run in (by_law, usual)]
    if sizes[0] == sizes[1] or not order.brief.by_rule or forecaster.is_surely_better(*sizes):
        return by_law, forecaster.law, []
    note = (
        f"The ladder's law prefers {sizes[0][0]:,} parameters, but the ladder cannot tell that size from this one, "
        f"so the usual {TOKENS_PER_PARAMETER} tokens per parameter stand."
    )
    return usual, None, [note]


def _sweep_result(tuning: Tuning) -> Result:
    return {"proxy": size_of(tuning.proxy), "curves": {label: asdict(curve) for label, curve in tuning.curves.items()}}


def _why_that_rate(tuning: Tuning | None, target: Config) -> str:
    if not tuning:
        return ""
    reason = f"The best was {tuning.curve.best_lr:.3g} at width {tuning.proxy.model.width}"
    if tuning.knobs:
        reason += ", with " + ", ".join(f"{knob}={value:g}" for knob, value in tuning.knobs.items())
    return "; ".join([reason, *(f"x{one.factor:.2g} since {one.what}" for one in tuning.corrections(target))]) + "."


def _dry_run(order: Order, draft: Draft) -> Result:
    target, spending = draft.target, draft.spending
    left = spending["budget"] - spending["sweep"] - spending["ladder"] - spending["target"]
    notes = unspent_notes(order.budget, left) + _hazards(order, target.config) + _offers(target.config)
    try:
        inputs(target.config.data, "train")
    except UserError as error:
        notes.append(str(error))
    listed = choices(order.brief, order.budget, target, None, "The sweep will tune it.")
    return {"dry_run": True, "spending": spending, "target": design_sizes(target), "choices": listed, "notes": notes}


def _offers(target: Config) -> list[str]:
    sources = list_sources(target.data, "train")
    if len(sources) < 2 or sources[0].weight is not None:
        return []
    return [
        f"The {len(sources)} sources are mixed by their sizes. `widthwise mix` chooses data.weights from small runs."
    ]


def _hazards(order: Order, target: Config) -> list[str]:
    if order.budget.gpus:
        return list(plan_for(target, order.budget.gpus)["warnings"])
    return hazards(target, hardware.has_bf16("cpu"))


def _check_the_machines(order: Order, study: Study, target: Config) -> None:
    """Check the drafted target on its own nodes, once, so that no study is spent before a fault is known."""
    done = study.path / ".checked"
    if done.exists() or not checks_first(target, on_gpus=order.budget.gpus is not None):
        return
    if target.launch.nodes > 1 and scheduler_for(target.launch).runs_here:
        say("warning: the target's nodes are started by hand, so they are not checked; see `widthwise check`")
        return
    study.enter("checking the machines")
    result = check_for(target, study.path / ".check")
    say(describe_check(result))
    if obstacles := obstacles_in(result):
        names = ", ".join(row["name"] for row in obstacles)
        raise RunError(f"no study was begun, since a check failed: {names}. Mend it, or add check.enabled=false")
    done.touch()


def _with_measured_speed(order: Order, study: Study, target: Config) -> Order:
    """With the speed of a few of the target's steps, on the ranks that it will have."""
    launch = placed(target).launch
    alone = Study(study.path, study.corpus, launch.ranks, 1, device_of(launch), launch.threads)
    alone.stopping = study.stopping
    short = replace(
        target,
        train=replace(target.train, steps=_TIMED_STEPS),
        data=replace(target.data, phases=None),
        ramp=replace(target.ramp, schedule=None),
        eval=replace(target.eval, every=None),
        log=replace(target.log, every=1),
    )
    study.enter("measuring this machine's speed")
    if alone.run({"speed": short})["speed"].status != "finished":
        raise RunError(f"the run that measures this machine's speed did not finish; see {study.path / 'speed'}")
    rows = RunFolder(study.path / "speed").metrics.rows()
    tokens_per_s = statistics.median(row["perf/tokens_per_s"] for row in rows)
    return replace(order, budget=replace(order.budget, speed=tokens_per_s * target.model.flops_per_token))
