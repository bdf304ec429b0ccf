"""The search for the best learning rate on a log scale, and the fit at the bottom of its curve."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...trainer.config import Config
from .trials import Study


@dataclass(frozen=True)
class Point:
    lr: float
    loss: float  # the mean over seeds; infinite if any seed did not finish
    status: str


@dataclass(frozen=True)
class Curve:
    points: list[Point]  # by rising rate
    best_lr: float | None  # None if no trial finished
    best_loss: float | None
    bracketed: bool  # whether there is a worse rate on both sides


def fit(points: Sequence[Point]) -> Curve:
    """A parabola in log rate through the best point and two neighbours a side, the nearer weighing more."""
    points = sorted(points, key=lambda point: point.lr)
    known = [point for point in points if point.status != "failed"]  # a crash says nothing about a rate
    if not any(math.isfinite(point.loss) for point in known):
        return Curve(points, None, None, False)
    index = min(range(len(known)), key=lambda i: known[i].loss)
    best, bracketed = known[index], 0 < index < len(known) - 1
    near = [point for point in known[max(0, index - 2) : index + 3] if math.isfinite(point.loss)]
    if near[0] is not best and near[-1] is not best:
        x, y = np.log2([point.lr / best.lr for point in near]), np.array([point.loss for point in near])
        left, right = x[x < 0].max(), x[x > 0].min()
        # A wing that has left the bowl, as it does near divergence, must not drag the fit.
        bowl = max(1e-9, y[x == left][0] - best.loss, y[x == right][0] - best.loss)
        weights = np.exp(-((2 * x / (right - left)) ** 2) / 4) / np.maximum(1, (y - best.loss) / (4 * bowl)) ** 2
        a, b, c = np.polyfit(x, y, 2, w=weights)
        if a > 0:
            bottom = float(np.clip(-b / (2 * a), left, right))
            return Curve(points, best.lr * 2**bottom, float(np.polyval([a, b, c], bottom)), bracketed)
    return Curve(points, best.lr, best.loss, bracketed)


def search(
    measure: Callable[[list[float]], list[Point]], rates: Sequence[float], most: int, ceiling: float, at_once: int = 1
) -> Curve:
    """Try `rates`, and go on outwards at their spacing while the best is at an edge, up to `most` rates."""
    points = measure([rate for rate in rates if rate < ceiling])
    factor = (max(rates) / min(rates)) ** (1 / (len(rates) - 1)) if len(set(rates)) > 1 else 2.0
    while not (curve := fit(points)).bracketed and len(points) < most:
        known = [point.lr for point in curve.points if point.status != "failed"]
        if not known:
            break
        # If all diverged, the answer can only lie lower.
        up = curve.best_lr == known[-1] and (len(known) > 1 or known[0] == curve.points[-1].lr)
        edge, ratio = (curve.points[-1].lr, factor) if up else (curve.points[0].lr, 1 / factor)
        more = [edge * ratio**n for n in range(1, min(at_once, most - len(points)) + 1)]
        if not (more := [rate for rate in more if rate < ceiling]):
            break
        points += measure(more)
    return curve


def grid(centre: float, count: int, factor: float = 2.0) -> list[float]:
    return [centre * factor ** (step - count // 2) for step in range(count)]


def rate_ceiling(config: Config) -> float:
    """AdamW refuses a rate at which one step's decay would remove the whole weight."""
    decay = config.optim.weight_decay * max(1.0, config.optim.embedding_lr_mult)
    return 1 / decay if decay else math.inf


def at_rate(config: Config, lr: float = 1e-9) -> Config:
    """By default, at a placeholder rate that is valid with any weight decay."""
    return replace(config, optim=replace(config.optim, lr=lr))


def measure_points(study: Study, settings: Sequence[tuple[str, Config, float]], seeds: int) -> list[Point]:
    """One point for each (name prefix, config, rate), as the mean over seeds."""
    groups = [
        {
            f"{prefix}lr-{rate:.4g}" + (f"-seed-{seed}" if seed != config.seed else ""): replace(
                config, seed=seed, optim=replace(config.optim, lr=rate)
            )
            for seed in range(config.seed, config.seed + seeds)
        }
        for prefix, config, rate in settings
    ]
    trials = study.run({name: config for group in groups for name, config in group.items()})
    points = []
    for (_, _, rate), group in zip(settings, groups, strict=True):
        statuses = {trials[name].status for name in group}
        status = next((s for s in ("diverged", "failed") if s in statuses), "finished")
        points.append(Point(rate, statistics.fmean(trials[name].loss for name in group), status))
    return points


def rate_curve(study: Study, prefix: str, config: Config, rates: Sequence[float], most: int, seeds: int) -> Curve:
    def measure(wanted: list[float]) -> list[Point]:
        return measure_points(study, [(prefix, config, rate) for rate in wanted], seeds)

    return search(measure, rates, most, rate_ceiling(config), at_once=min(2, max(1, study.slots // seeds)))


def point_rows(points: Sequence[dict[str, Any]]) -> list[list[str]]:
    return [
        [
            f"{p['lr']:.3g}",
            f"{math.log2(p['lr']):.1f}",
            f"{p['loss']:.4f}" if p["status"] == "finished" else p["status"],
        ]
        for p in points
    ]
