"""`widthwise ablate`: the full recipe beside the same run with one lever removed."""

from dataclasses import replace
from typing import Any, get_args

from ...trainer.config import Config
from ...trainer.errors import UserError
from ...trainer.tracking.folder import RunFolder
from ..analysis.spikes import judge_run
from ..config.compose import Request
from ..config.resolve import requested_with
from ..config.sections import AblateConfig, Lever
from ..terminal.table import table
from .trials import open_study


def _variant(config: Config, lever: Lever, sgd_lr_mult: float) -> Config:
    optim = config.optim
    match lever:
        case "no-warmup":
            return replace(config, schedule=replace(config.schedule, warmup=0))
        case "no-depth-init":
            return replace(config, model=replace(config.model, scale_residual_init=False))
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


def ablate(request: Request) -> dict[str, Any]:
    if not (request.config_name or request.keys() & {"model", "experiment"}):
        request = request.beneath("model=tiny", "model.depth=4", "model.base_width=64", "train.steps=400")
    # Unguarded, so that each lever's effect shows; the detector reads the curves afterwards.
    request = request.beneath("health.enabled=false", "eval.every=null", "log.every=1")
    return run_ablation(*requested_with(request, "ablate", AblateConfig))


def run_ablation(config: Config, settings: AblateConfig) -> dict[str, Any]:
    levers = get_args(Lever) if settings.levers is None else settings.levers
    try:
        configs = {"full-recipe": config} | {lever: _variant(config, lever, settings.sgd_lr_mult) for lever in levers}
    except ValueError as error:
        raise UserError(str(error)) from None
    with open_study("ablate", config, settings.dir, {"sgd": settings.sgd_lr_mult}, slots=settings.parallel) as study:
        variants = []
        for name, trial in study.run(configs).items():
            folder = RunFolder(study.path / name)
            rows = folder.metrics.rows()
            kinds = [event["kind"] for event in judge_run(folder)]
            variants.append(
                {
                    "name": name,
                    "status": trial.status,
                    "val_loss": trial.loss,
                    "spikes": kinds.count("spike"),
                    "diverged": "divergence" in kinds or trial.status == "diverged",
                    "peak_lr": max((row["train/lr"] for row in rows if not row["train/skipped"]), default=0.0),
                }
            )
        return study.conclude({"variants": variants}, "ablation.html")


def describe_ablation(result: dict[str, Any]) -> str:
    full = result["variants"][0]["val_loss"]
    rows = [
        [
            one["name"],
            f"{one['val_loss']:.4f}" if one["status"] == "finished" else one["status"],
            f"{one['val_loss'] - full:+.4f}",
            str(one["spikes"]),
            "yes" if one["diverged"] else "no",
            f"{one['peak_lr']:.3g}",
        ]
        for one in result["variants"]
    ]
    header = ["", "final loss", "against full", "spikes", "diverged", "peak learning rate"]
    return f"{table(header, rows)}\n\nRaise optim.lr to see more levers matter.\nPlot  {result['plot']}"
