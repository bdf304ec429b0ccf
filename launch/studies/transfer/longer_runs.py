"""The part of `widthwise transfer` that tests the sweep's advice on longer runs, against a grid at each of them."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ....trainer.config import Config
from ...config.sections import TransferConfig
from ..base.proxy import corrections, resized
from ..base.study import Study
from .curves import against, on_grid_of, searched_curve

Members = dict[str, dict[str, Any]]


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


def longer_runs(study: Study, proxy: Config, proxy_lr: float, settings: TransferConfig) -> dict[str, Members]:
    """A family of targets for each way of scaling the weight decay. `proxy_lr` is the proxy's best learning rate."""
    if not settings.targets:
        return {}
    families = {}
    for exponent in settings.decay_exponents:
        name = f"Longer runs, decay ~ steps^-{exponent:g}" if exponent else "Longer runs"
        families[name] = {
            label: _test_advice(study, proxy, proxy_lr, target, label, settings)
            for label, target in targets_of(proxy, settings, exponent).items()
        }
    return families


def _test_advice(
    study: Study, proxy: Config, proxy_lr: float, target: Config, label: str, settings: TransferConfig
) -> dict[str, Any]:
    """The target's own curve, against the learning rate that `sweep` would advise for it."""
    size = f"w{target.model.width}-s{target.train.steps}-b{target.train.batch_size}"
    prefix = f"{size}-wd{target.optim.weight_decay:.3g}-"
    advice = proxy_lr * math.prod(correction.factor for correction in corrections(proxy, target))
    # On the proxy's grid, so that the trials stay of use when the advice changes.
    curve = searched_curve(study, prefix, target, on_grid_of(proxy_lr, advice), settings, label)
    return against(study, prefix, target, curve, advice, settings.seeds) | {
        "advised_lr": advice,
        "tokens": target.train.steps * target.batch_tokens / (proxy.train.steps * proxy.batch_tokens),
        "batch": target.train.batch_size / proxy.train.batch_size,
    }


def fitted_exponents(members: Members, proxy_lr: float) -> dict[str, float]:
    """The powers of the tokens and of the batch that the best learning rate follows, if the targets tell them apart."""
    bracketed = [one for one in members.values() if one["bracketed"]]
    ratios = np.log([[one["tokens"], one["batch"]] for one in bracketed]).reshape(-1, 2)
    varied = [index for index in range(2) if np.abs(ratios[:, index]).max(initial=0) > 0.1]
    if not varied or np.linalg.matrix_rank(ratios[:, varied], tol=0.1) < len(varied):
        return {}
    slopes = np.linalg.lstsq(ratios[:, varied], np.log([one["best_lr"] / proxy_lr for one in bracketed]))[0]
    keys = ("sweep.tokens_exponent", "sweep.batch_exponent")
    return {keys[index]: round(float(slope), 2) for index, slope in zip(varied, slopes, strict=True)}
