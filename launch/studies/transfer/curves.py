"""One model's curve of loss against learning rate, and what it loses at another model's best rate."""

import math
from dataclasses import asdict
from typing import Any

from ....trainer.config import Config
from ....trainer.errors import RunError
from ...config.sections import TransferConfig
from ..base.rates import Curve, grid, measure_points, rate_curve, why_no_winner
from ..base.study import Study

MOST_RATES = 9  # at one size


def searched_curve(
    study: Study, prefix: str, config: Config, centre: float, settings: TransferConfig, label: str
) -> Curve:
    """The curve of one model, searched outwards from `centre`. It has a best learning rate, or this raises."""
    curve = rate_curve(study, prefix, config, grid(centre, settings.points), MOST_RATES, settings.seeds)
    if curve.best_lr is None:
        why = why_no_winner(curve.points, config, lambda rates: f"optim.lr={rates[1]:.2g}")
        raise RunError(f"there is no best learning rate at {label}, in {study.path}. {why}")
    return curve


def against(study: Study, prefix: str, config: Config, curve: Curve, lr: float, seeds: int) -> dict[str, Any]:
    """The curve, and what is lost by training at `lr`. That loss is measured, and not interpolated."""
    assert curve.best_lr is not None and curve.best_loss is not None
    (tried,) = measure_points(study, [(prefix, config, lr)], seeds)
    best = min(curve.best_loss, tried.loss, *(point.loss for point in curve.points))
    loss = {
        "drift_octaves": math.log2(curve.best_lr / lr),
        "loss_at_proxy_lr": tried.loss,
        "loss_lost": tried.loss - best,
    }
    return {**asdict(curve), "parameters": config.model.parameters, **loss}


def on_grid_of(anchor: float, rate: float) -> float:
    """The learning rate nearest to `rate` that is `anchor` times a power of two."""
    return anchor * 2 ** round(math.log2(rate / anchor))
