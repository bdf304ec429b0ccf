"""The part of `widthwise transfer` that tests the sweep's advice on longer runs, against a grid at each of them."""

import math
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from ....trainer.config import Config
from ....trainer.errors import RunError
from ...config.sections import TransferConfig
from ..base.proxy import corrections, resized
from ..base.rates import Curve, grid, measure_points, rate_curve, why_no_winner
from ..base.study import Study

MOST_RATES = 9  # at one size
Members = dict[str, dict[str, Any]]


def best_of(study: Study, prefix: str, config: Config, centre: float, settings: TransferConfig, label: str) -> Curve:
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
    found = {
        "drift_octaves": math.log2(curve.best_lr / lr),
        "loss_at_proxy_lr": tried.loss,
        "loss_lost": tried.loss - best,
    }
    return {**asdict(curve), "parameters": config.model.parameters, **found}


def targets_of(proxy: Config, settings: TransferConfig, decay_exponent: float) -> dict[str, Config]:
    """Each target is some multiple of the proxy's tokens, of its batch and, if given, of its width."""
    targets = {}
    for tokens, batch, *wider in settings.targets:
        shape = replace(proxy.model, width=round(proxy.model.width * math.prod(wider)))
        steps = max(1, round(proxy.train.steps * tokens / batch))
        target = resized(replace(proxy, model=shape), steps, max(1, round(proxy.train.batch_size * batch)))
        decay = proxy.optim.weight_decay * (proxy.train.steps / steps) ** decay_exponent
        label = f"{tokens:g}x tokens, {batch:g}x batch" + "".join(f", {times:g}x width" for times in wider)
        targets[label] = replace(target, optim=replace(target.optim, weight_decay=decay))
    return targets


def longer_runs(study: Study, proxy: Config, first: dict[str, Any], settings: TransferConfig) -> dict[str, Members]:
    """One family for each way of scaling the weight decay. `first` is the proxy's own curve."""
    families = {}
    for exponent in settings.decay_exponents if settings.targets else ():
        members = {}
        for label, target in targets_of(proxy, settings, exponent).items():
            size = f"w{target.model.width}-s{target.train.steps}-b{target.train.batch_size}"
            prefix = f"{size}-wd{target.optim.weight_decay:.3g}-"
            advice = first["best_lr"] * math.prod(one.factor for one in corrections(proxy, target))
            # On the proxy's grid, so that the trials stay of use when the advice changes.
            centre = first["best_lr"] * 2 ** round(math.log2(advice / first["best_lr"]))
            curve = best_of(study, prefix, target, centre, settings, label)
            members[label] = against(study, prefix, target, curve, advice, settings.seeds) | {
                "advised_lr": advice,
                "tokens": target.train.steps * target.batch_tokens / (proxy.train.steps * proxy.batch_tokens),
                "batch": target.train.batch_size / proxy.train.batch_size,
            }
        families["Longer runs" + (f", decay ~ steps^-{exponent:g}" if exponent else "")] = members
    return families


def fitted_exponents(members: Members, proxy_lr: float) -> dict[str, float]:
    """Of the best learning rate in the tokens and the batch, where the targets tell the two apart."""
    found = [one for one in members.values() if one["bracketed"]]
    ratios = np.log([[one["tokens"], one["batch"]] for one in found]).reshape(-1, 2)
    varied = [index for index in range(2) if np.abs(ratios[:, index]).max(initial=0) > 0.1]
    if not varied or np.linalg.matrix_rank(ratios[:, varied], tol=0.1) < len(varied):
        return {}
    slopes = np.linalg.lstsq(ratios[:, varied], np.log([one["best_lr"] / proxy_lr for one in found]))[0]
    keys = ("sweep.tokens_exponent", "sweep.batch_exponent")
    return {keys[index]: round(float(slope), 2) for index, slope in zip(varied, slopes, strict=True)}
