"""`widthwise sweep`: tune the learning rate on a narrow proxy model, and write the wide model's config."""

import math
import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from ....trainer import files
from ....trainer.config import Config
from ....trainer.errors import UserError
from ...config.compose import Request, as_config_file
from ...config.inherit import require_from_scratch
from ...config.resolve import requested_with
from ...config.sections import SweepConfig
from ...health.learning import FEWEST_STEPS
from ...runs.train import named_folder, require_unused, train
from ...stored.find import STUDY_VERSION
from ...terminal.output import say
from ...terminal.table import table
from ...tools.budget.budget import flops_of
from ..base.process import detachable, request_of
from ..base.proxy import beyond_evidence, corrections, derive_proxy, with_depth_transfer
from ..base.rates import (
    Curve,
    Point,
    at_rate,
    grid,
    measure_points,
    point_rows,
    rate_ceiling,
    rate_curve,
    search,
    why_no_winner,
)
from ..base.study import Study, open_study
from .knobs import KEYS, prefix_of, search_knobs, with_knobs


def write_target(target: Config, folder: Path) -> str:
    """Returns the command that launches it."""
    files.write_text(folder / "target.yaml", as_config_file(target))
    return f"widthwise train --config-dir {shlex.quote(str(folder))} --config-name target"


def sweep(request: Request) -> dict[str, Any]:
    return run_sweep(*requested_with(request, "sweep", SweepConfig))


def _with_earlier_trials(study: Study, proxy: Config, rates: list[float], settings: SweepConfig) -> Curve:
    """The curve of those learning rates, and of every one that an earlier command tried in this folder."""
    earlier = [config for name, config in study.earlier().items() if name.startswith("lr-")]
    by_name = {f"{lr:.4g}": lr for lr in (*rates, *(config.optim.lr for config in earlier))}  # as trials are named
    others = [lr for name, lr in by_name.items() if name not in {f"{rate:.4g}" for rate in rates}]
    study.expect((len(by_name) + settings.knob_trials * bool(settings.knobs)) * settings.seeds)
    repeated = len(by_name) == len({config.optim.lr for config in earlier})
    most = len(rates) + settings.widen + (0 if repeated else len(others))

    def measure(wanted: list[float]) -> list[Point]:
        every, others[:] = [*wanted, *others], []
        return measure_points(study, [("", proxy, by_name.get(f"{lr:.4g}", lr)) for lr in every], settings.seeds)

    return search(measure, rates, most, rate_ceiling(proxy), at_once=min(2, max(1, study.slots // settings.seeds)))


def _with_earlier_seeds(study: Study, proxy: Config, settings: SweepConfig) -> SweepConfig:
    seeds = [config.seed - proxy.seed + 1 for config in study.earlier().values()]
    return replace(settings, seeds=max([settings.seeds, *seeds]))


def _knob_trials(study: Study, proxy: Config, settings: SweepConfig, curve: Curve) -> list[dict[str, Any]]:
    """Best first, with those of earlier commands."""
    tried = search_knobs(study, proxy, settings, curve) if settings.knobs else []
    earlier = files.read_json(study.path / "study.json", STUDY_VERSION).get("result", {}).get("knob_trials", [])
    known = [one["knobs"] for one in tried]
    if kept := [
        one | {"loss": one["loss"] or math.inf} for one in earlier if one["knobs"] and one["knobs"] not in known
    ]:
        own = min(curve.points, key=lambda point: point.loss)
        tried = (tried or [{"knobs": {}, "lr": own.lr, "loss": own.loss, "status": own.status}]) + kept
    return sorted(tried, key=lambda one: one["loss"])


def lrs_option(rates: list[float]) -> str:
    return f"'sweep.lrs=[{','.join(f'{rate:.2g}' for rate in rates)}]'"


def cautions(curve: Curve, proxy: Config, settings: SweepConfig, study: Study) -> list[str]:
    """Why the winner may not be the best, each with what to do."""
    found = []
    if curve.best_lr and not curve.bracketed:
        known = [point.lr for point in curve.points if point.status != "failed"]
        sides = [side for side, edge in ((-1, known[0]), (1, known[-1])) if edge == curve.best_lr]
        rates = sorted(curve.best_lr * settings.factor ** (side * step) for side in sides for step in (1, 2))
        rates = [rate for rate in rates if rate < rate_ceiling(proxy)]
        more = f", so a better one may lie beyond. Run this again with {lrs_option(rates)}" if rates else "."
        found.append(f"The best learning rate is at the edge of those tried{more}")
    if curve.best_lr and any(trial.health == "overfitting" for trial in study.trials.values()):
        found.append("Some trials overfitted, which favours a low learning rate. Add data, or lower sweep.steps.")
    if proxy.train.steps < FEWEST_STEPS:
        found.append(f"Trials of {proxy.train.steps} steps are too short to trust. Raise sweep.steps.")
    return found


def dry_run(proxy: Config, target: Config, rates: list[float], settings: SweepConfig) -> dict[str, Any]:
    """The most trials are those of a search that has to go outwards for as long as it may."""
    rates = [rate for rate in rates if rate < rate_ceiling(proxy)]
    fewest = len(rates) + (settings.knob_trials if settings.knobs else 0)
    most = fewest + settings.widen + (3 + settings.widen if settings.knobs else 0)
    each, whole = flops_of(proxy), flops_of(target)
    return {
        "dry_run": True,
        "proxy": size_of(proxy),
        "target": size_of(target),
        "lrs": rates,
        "fewest_trials": fewest * settings.seeds,
        "most_trials": most * settings.seeds,
        "trial_flops": each,
        "cost_share": fewest * settings.seeds * each / whole,
        "corrections": [asdict(correction) for correction in corrections(proxy, target, settings)],
        "corrected": settings.correct,
        "cautions": beyond_evidence(proxy, target),
    }


def first_rates(proxy: Config, settings: SweepConfig) -> list[float]:
    rates = sorted(set(settings.lrs or grid(proxy.optim.lr, settings.points, settings.factor)))
    if rates[0] >= rate_ceiling(proxy):
        raise UserError(
            f"every learning rate is at or above 1 / optim.weight_decay = {rate_ceiling(proxy):g}; lower sweep.lrs"
        )
    return rates


class Tuning(NamedTuple):
    curve: Curve  # at the best knobs
    curves: dict[str, Curve]
    knobs: dict[str, float]
    knob_trials: list[dict[str, Any]]


def tune(study: Study, proxy: Config, settings: SweepConfig) -> Tuning:
    settings = _with_earlier_seeds(study, proxy, settings)
    curve = _with_earlier_trials(study, proxy, first_rates(proxy, settings), settings)
    curves = {f"width {proxy.model.width}": curve}
    tried = _knob_trials(study, proxy, settings, curve) if curve.best_lr else []
    if knobs := tried[0]["knobs"] if tried else {}:
        tuned, around = with_knobs(at_rate(proxy), knobs), grid(tried[0]["lr"], 3, settings.factor)
        curve = rate_curve(study, prefix_of(knobs), tuned, around, 3 + settings.widen, settings.seeds)
        curves["with the best knobs"] = curve
    return Tuning(curve, curves, knobs, tried)


def carried_to(target: Config, proxy: Config, tuning: Tuning, settings: SweepConfig) -> Config:
    """The target with the proxy's best settings."""
    assert tuning.curve.best_lr
    factor = math.prod(one.factor for one in corrections(proxy, target, settings)) if settings.correct else 1
    try:
        return at_rate(with_knobs(at_rate(target), tuning.knobs), tuning.curve.best_lr * factor)
    except ValueError as error:
        raise UserError(f"at the corrected learning rate, {error}, or use sweep.correct=false") from None


@detachable
def run_sweep(config: Config, settings: SweepConfig) -> dict[str, Any]:
    target = with_depth_transfer(require_from_scratch(config, "sweep"), settings)
    proxy = derive_proxy(target, settings)
    rates = first_rates(proxy, settings)
    if config.launch.dry_run:
        return dry_run(proxy, target, rates, settings)
    if settings.launch:
        require_unused(named_folder(target))
    say(f"Proxy: width {proxy.model.width}, depth {proxy.model.depth}, {proxy.model.parameters:,} parameters")
    # The rate is in each trial's name, so a sweep can be run again in its folder with other rates.
    request, ranks, slots = request_of(config, settings), settings.nproc, settings.parallel
    with open_study("sweep", at_rate(proxy), settings.dir, {}, ranks, slots, request=request) as study:
        curve, curves, knobs, tried = tuning = tune(study, proxy, settings)
        found = corrections(proxy, target, settings)
        result: dict[str, Any] = {
            **asdict(curve),
            "proxy": size_of(proxy),
            "target": size_of(target),
            "base_depth": target.model.base_depth,
            "knobs": {".".join(KEYS[knob]): value for knob, value in knobs.items()},
            "knob_trials": tried,
            "trials": [asdict(trial) for trial in study.trials.values()],
            "cost_share": sum(trial.flops for trial in study.trials.values()) / flops_of(target),
            "corrections": [asdict(correction) for correction in found],
            "corrected": settings.correct,
            "target_lr": None,
            "message": None if curve.best_lr else why_no_winner(curve.points, proxy, lrs_option),
            "cautions": cautions(curve, proxy, settings, study) + beyond_evidence(proxy, target),
        }
        (study.path / "target.yaml").unlink(missing_ok=True)
        if curve.best_lr:
            winner = carried_to(target, proxy, tuning, settings)
            result |= {
                "target_lr": winner.optim.lr,
                "target_hidden_lr": winner.hidden_lr,
                "command": write_target(winner, study.path),
                "config": str(study.path / "target.yaml"),
                "curves": {name: asdict(one) for name, one in curves.items()},
            }
        result = study.conclude(result, "sweep.html" if curve.best_lr else None)
    if settings.launch and curve.best_lr:
        say(describe_sweep(result))
        result["run"] = train(Request((), str(study.path), "target"))
    return result


def size_of(config: Config) -> dict[str, int]:
    shape, run = config.model, config.train
    sizes = {"width": shape.width, "depth": shape.depth, "parameters": shape.parameters}
    return sizes | {"batch_size": run.batch_size, "steps": run.steps}


def _correction_lines(result: dict[str, Any]) -> list[str]:
    state = "applied; sweep.correct=false turns it off" if result["corrected"] else "not applied"
    return [
        f"Correction            x{one['factor']:.3g}: {one['what']}; {one['rule']} ({state})"
        for one in result["corrections"]
    ]


def describe_sweep(result: dict[str, Any]) -> str:
    sizes = [[name, *(f"{value:,}" for value in result[name].values())] for name in ("proxy", "target")]
    lines = [table(["", "width", "depth", "parameters", "batch", "steps"], sizes), ""]
    if result.get("dry_run"):
        lines += [
            f"Learning rates        {', '.join(f'{lr:.3g}' for lr in result['lrs'])}",
            f"Trials                {result['fewest_trials']}, of {result['trial_flops']:.3g} FLOPs each; "
            f"up to {result['most_trials']} if the best is at an edge",
            f"Cost                  {result['cost_share']:.1%} of the target's FLOPs, or more with more trials",
            *_correction_lines(result),
            *(f"warning: {caution}" for caution in result["cautions"]),
        ]
        return "\n".join([*lines, "This was a dry run, so nothing was trained."])
    lines += [table(["learning rate", "log2", "validation loss"], point_rows(result["points"])), ""]
    if result["best_lr"] is None:
        return "\n".join(
            [*lines, f"There is no winner. {result.get('message', '')}", f"The trials are in {result['dir']}"]
        )
    lines.append(f"Best learning rate    {result['best_lr']:.3g} (loss {result['best_loss']:.4f})")
    lines += [f"warning: {caution}" for caution in result.get("cautions", ())]
    if result["knob_trials"]:
        knobs = ", ".join(f"{key}={value:g}" for key, value in result["knobs"].items())
        lines.append(
            f"Best knobs            {knobs or 'the config as it is'} (of {len(result['knob_trials'])} settings)"
        )
    if result["base_depth"]:
        lines.append(f"Depth                 CompleteP, with model.base_depth={result['base_depth']} in the target too")
    hidden = result.get("target_hidden_lr", result["target_lr"])
    lines += [
        *_correction_lines(result),
        f"Target learning rate  {result['target_lr']:.3g}"
        + ("" if result["corrections"] else ", with no correction needed")
        + (f"; the hidden matrices get {hidden:.3g}" if hidden != result["target_lr"] else ""),
        f"Cost                  {result['cost_share']:.1%} of the target's FLOPs, in {len(result['trials'])} trials",
        f"Plot                  {result['plot']}",
        f"Launch                {result['command']}",
    ]
    return "\n".join(lines)
