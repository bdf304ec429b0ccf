"""`widthwise ablate`: a comparison whose arms are preset. Each is the full recipe with one lever removed."""

import math
import statistics
from dataclasses import replace
from typing import Any, get_args

from ....model.parametrization import usual_rate
from ....trainer.config import Config, OptimConfig
from ....trainer.config.keys import MUON_KEYS
from ....trainer.errors import UserError
from ....trainer.run.folder import RunFolder
from ...config.request import Request
from ...config.resolve import requested_with
from ...config.sections import AblateConfig, Lever
from ...stored.study_folder import StudyFolder
from ...tools.spikes import judge_run
from ..base.process import detachable
from ..base.stored_request import ResumedRequest, request_of
from ..base.study import Arm, Trial, open_study
from ..compare.contest import against, trouble_of
from ..kinds import Result


def _without_muon(config: Config) -> OptimConfig:
    """AdamW, as far from its usual learning rate as Muon was from its own."""
    lr = config.optim.lr * usual_rate(config.model) / usual_rate(config.model, muon=True)
    unset = {key: getattr(OptimConfig, key) for key in MUON_KEYS}
    return replace(config.optim, algorithm="adamw", lr=lr, **unset)


def _variant(config: Config, lever: Lever, sgd_lr_mult: float) -> Config:
    optim = config.optim
    if optim.is_muon and lever in ("adamw", "coupled-decay", "sgd", "momentum"):
        optim = _without_muon(config)
    elif lever == "adamw":
        raise UserError("the lever adamw takes Muon away, so it needs optim=muon")
    match lever:
        case "no-warmup":
            return replace(config, schedule=replace(config.schedule, warmup=0))
        case "no-depth-init":
            return replace(config, model=replace(config.model, scale_residual_init=False, zero_init=False))
        case "no-clipping":
            optim = replace(optim, clip=None)
        case "beta2-0.999":
            optim = replace(optim, beta2=0.999)
        case "coupled-decay":
            optim = replace(optim, algorithm="adam_l2")
        case "sgd" | "momentum":
            # At Adam's rate these would hardly move. The shrinkage per step stays the recipe's.
            mult = sgd_lr_mult * (1 if lever == "sgd" else 1 - optim.beta1)
            optim = replace(optim, algorithm=lever, lr=optim.lr * mult, weight_decay=optim.weight_decay / mult)
    return replace(config, optim=optim)


def start(request: Request) -> Result:
    if not (request.config_name or request.keys() & {"model", "experiment"}):
        request = request.beneath("model=tiny", "model.depth=4", "model.base_width=64", "train.steps=400")
    # Unguarded, so that each lever's effect shows; the detector reads the curves afterwards.
    request = request.beneath("health.enabled=false", "eval.every=null", "log.every=1")
    return run_ablation(*requested_with(request, "ablate", AblateConfig))


def resume(study: StudyFolder, overrides: tuple[str, ...]) -> Result:
    request = ResumedRequest(study, overrides)
    return run_ablation(request.config, request.section("ablate", AblateConfig))


@detachable
def run_ablation(config: Config, settings: AblateConfig) -> Result:
    every = [lever for lever in get_args(Lever) if lever != "adamw" or config.optim.is_muon]
    levers = every if settings.levers is None else settings.levers
    try:
        configs = {"full-recipe": config} | {lever: _variant(config, lever, settings.sgd_lr_mult) for lever in levers}
    except ValueError as error:
        raise UserError(str(error)) from None
    identity = {"sgd": settings.sgd_lr_mult}
    request = request_of(config, settings)
    with open_study("ablate", config, settings.dir, identity, slots=settings.parallel, request=request) as study:
        earlier = {
            name: one for name, one in study.earlier().items() if name in get_args(Lever) and name not in configs
        }
        trials = study.run_arms({name: Arm(one, settings.seeds) for name, one in (configs | earlier).items()})
        variants = [_outcome(first, RunFolder(study.path / name)) for name, (first, *_) in trials.items()]
        full, *others = (_as_an_arm(name, own) for name, own in trials.items())
        arms = [arm | against(arm, full, questions=len(others)) for arm in others]
        result = {"variants": variants, "baseline": full, "arms": arms, "message": _why_no_answer(variants[0], config)}
        return study.conclude(result, "ablation.html")


def _as_an_arm(name: str, trials: list[Trial]) -> Result:
    losses = [trial.loss for trial in trials]
    return {
        "name": name,
        "loss": statistics.fmean(losses),
        "losses": losses,
        "by_source": {},
        "trouble": trouble_of(trials),
    }


def _outcome(trial: Trial, folder: RunFolder) -> Result:
    events = [event["kind"] for event in judge_run(folder)]
    rates = [row["train/lr"] for row in folder.metrics.rows() if not row["train/skipped"]]
    return {
        "name": trial.name,
        "status": trial.status,
        "val_loss": trial.loss,
        "spikes": events.count("spike"),
        "diverged": "divergence" in events or "diverged" in (trial.status, trial.health),
        "health": trial.health,
        "peak_lr": max(rates, default=0.0),
    }


def _why_no_answer(full: dict[str, Any], config: Config) -> str | None:
    if full["status"] == "failed":
        return "The full recipe failed, so there is nothing to compare with. Its summary.json gives the cause."
    if math.isfinite(full["val_loss"]) and full["health"] not in ("diverged", "not_learning"):
        return None
    what = "did not learn" if full["health"] == "not_learning" else "diverged"
    lr = f"optim.lr={config.optim.lr:g}"
    return f"The full recipe {what} at {lr}, so there is nothing to compare with. `widthwise sweep` finds a good one."
