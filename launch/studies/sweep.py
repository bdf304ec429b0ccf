"""`widthwise sweep`: tune the learning rate on a narrow proxy model, and write the wide model's config."""

import math
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...trainer import files
from ...trainer.config import Config
from ...trainer.errors import UserError
from ..config.compose import Request, as_config_file
from ..config.inherit import require_from_scratch
from ..config.resolve import requested_with
from ..config.sections import SweepConfig
from ..runs.train import named_folder, require_unused, train
from ..terminal.output import say
from ..terminal.table import table
from .knobs import KEYS, prefix_of, search_knobs, with_knobs
from .proxy import corrections, derive_proxy, with_depth_transfer
from .rates import at_rate, grid, point_rows, rate_ceiling, rate_curve
from .trials import open_study


def _write_target(target: Config, folder: Path) -> str:
    """Returns the command that launches it."""
    files.write_text(folder / "target.yaml", as_config_file(target))
    return f"widthwise train --config-dir {shlex.quote(str(folder))} --config-name target"


def sweep(request: Request) -> dict[str, Any]:
    return run_sweep(*requested_with(request, "sweep", SweepConfig))


def run_sweep(config: Config, settings: SweepConfig) -> dict[str, Any]:
    target = with_depth_transfer(require_from_scratch(config, "sweep"), settings)
    proxy = derive_proxy(target, settings)
    rates = sorted(set(settings.lrs or grid(proxy.optim.lr, settings.points, settings.factor)))
    if rates[0] >= rate_ceiling(proxy):
        raise UserError(
            f"every learning rate is at or above 1 / optim.weight_decay = {rate_ceiling(proxy):g}; lower sweep.lrs"
        )
    if settings.launch:
        require_unused(named_folder(target))
    say(f"Proxy: width {proxy.model.width}, depth {proxy.model.depth}, {proxy.model.parameters:,} parameters")
    # The rate is in each trial's name, so a sweep can be run again in its folder with other rates.
    with open_study("sweep", at_rate(proxy), settings.dir, {}, settings.nproc, settings.parallel) as study:
        curve = rate_curve(study, "", proxy, rates, len(rates) + settings.widen, settings.seeds)
        curves, tried, knobs = {f"width {proxy.model.width}": curve}, [], {}
        if settings.knobs and curve.best_lr:
            tried = search_knobs(study, proxy, settings, curve)
            if knobs := tried[0]["knobs"]:
                tuned = with_knobs(at_rate(proxy), knobs)
                around = grid(tried[0]["lr"], 3, settings.factor)
                curve = curves["with the best knobs"] = rate_curve(
                    study, prefix_of(knobs), tuned, around, 3 + settings.widen, settings.seeds
                )
        target_flops = target.train.steps * target.batch_tokens * target.model.flops_per_token
        found = corrections(proxy, target)
        result: dict[str, Any] = {
            **asdict(curve),
            "proxy": _size(proxy),
            "target": _size(target),
            "base_depth": target.model.base_depth,
            "knobs": {".".join(KEYS[knob]): value for knob, value in knobs.items()},
            "knob_trials": tried,
            "trials": [asdict(trial) for trial in study.trials.values()],
            "cost_share": sum(trial.flops for trial in study.trials.values()) / target_flops,
            "corrections": [asdict(correction) for correction in found],
            "corrected": settings.correct,
            "target_lr": None,
        }
        (study.path / "target.yaml").unlink(missing_ok=True)
        if curve.best_lr:
            lr = curve.best_lr * (math.prod(c.factor for c in found) if settings.correct else 1)
            try:
                winner = at_rate(with_knobs(at_rate(target), knobs), lr)
            except ValueError as error:
                raise UserError(f"at the corrected learning rate, {error}, or use sweep.correct=false") from None
            result |= {
                "target_lr": lr,
                "command": _write_target(winner, study.path),
                "config": str(study.path / "target.yaml"),
                "curves": {name: asdict(one) for name, one in curves.items()},
            }
        result = study.conclude(result, "sweep.html" if curve.best_lr else None)
    if settings.launch and curve.best_lr:
        say(describe_sweep(result))
        result["run"] = train(Request((), str(study.path), "target"))
    return result


def _size(config: Config) -> dict[str, int]:
    shape, run = config.model, config.train
    sizes = {"width": shape.width, "depth": shape.depth, "parameters": shape.parameters}
    return sizes | {"batch_size": run.batch_size, "steps": run.steps}


def describe_sweep(result: dict[str, Any]) -> str:
    sizes = [[name, *(f"{value:,}" for value in result[name].values())] for name in ("proxy", "target")]
    lines = [table(["", "width", "depth", "parameters", "batch", "steps"], sizes), ""]
    lines += [table(["learning rate", "log2", "validation loss"], point_rows(result["points"])), ""]
    if result["best_lr"] is None:
        return "\n".join([*lines, f"No trial finished, so there is no winner. Their logs are in {result['dir']}"])
    lines.append(f"Best learning rate    {result['best_lr']:.3g} (loss {result['best_loss']:.4f})")
    if not result["bracketed"]:
        lines.append("warning: that learning rate is at the edge of those tried; raise sweep.widen and run this again")
    if result["knob_trials"]:
        knobs = ", ".join(f"{key}={value:g}" for key, value in result["knobs"].items())
        lines.append(
            f"Best knobs            {knobs or 'the config as it is'} (of {len(result['knob_trials'])} settings)"
        )
    if result["base_depth"]:
        lines.append(f"Depth                 CompleteP, with model.base_depth={result['base_depth']} in the target too")
    state = "applied; sweep.correct=false turns it off" if result["corrected"] else "not applied"
    for correction in result["corrections"]:
        lines.append(
            f"Correction            x{correction['factor']:.3g}: {correction['what']}; {correction['rule']} ({state})"
        )
    lines += [
        f"Target learning rate  {result['target_lr']:.3g}"
        + ("" if result["corrections"] else ", with no correction needed"),
        f"Cost                  {result['cost_share']:.1%} of the target's FLOPs, in {len(result['trials'])} trials",
        f"Plot                  {result['plot']}",
        f"Launch                {result['command']}",
    ]
    return "\n".join(lines)
