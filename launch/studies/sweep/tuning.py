"""Tuning a proxy inside a study, and carrying what was found to a target. `sweep` and `auto` both do this."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from ....trainer.config import Config
from ....trainer.errors import UserError
from ...config.advice import decay_factor, has_rules, with_suited_decay
from ...config.sections import SweepConfig
from ...health.learning import FEWEST_STEPS
from ..base.proxy import Correction, corrections
from ..base.rates import (
    Curve,
    Point,
    at_rate,
    grid,
    in_the_gaps,
    max_valid_lr,
    measure_points,
    rates_at_once,
    search,
    why_no_winner,
)
from ..base.study import Study
from .knobs import search_knobs, trial_setting, with_knobs

_RATES_AT_BEST_KNOBS = 3


@dataclass(frozen=True)
class Tuning:
    """What was found on the proxy."""

    proxy: Config
    settings: SweepConfig
    curve: Curve  # at the best knobs
    curves: dict[str, Curve]  # by label: that of the config as it is and, if better knobs were found, theirs
    knobs: dict[str, float]
    knob_trials: list[dict[str, Any]]  # best first
    cautions: list[str]  # why the winner may not be the best, each with what to do

    @property
    def why_no_winner(self) -> str | None:
        return None if self.curve.best_lr else why_no_winner(self.curve.points, self.proxy, _lrs_option)

    @property
    def decay_factor(self) -> float:
        """The best timescale on the proxy, over the one that suits it by the rules."""
        if "weight_decay" not in self.knobs or not self.curve.best_lr:
            return 1.0
        return decay_factor(at_rate(with_knobs(at_rate(self.proxy), self.knobs), self.curve.best_lr))

    def corrections(self, target: Config) -> list[Correction]:
        """The factors on the learning rate that are applied for that target."""
        return corrections(self.proxy, target, self.settings) if self.settings.correct else []

    def carried_to(self, target: Config) -> Config:
        """The target with the proxy's best settings. There must be a winner."""
        assert self.curve.best_lr
        lr = self.curve.best_lr * math.prod(one.factor for one in self.corrections(target))
        try:
            target = with_knobs(at_rate(target), self.knobs)
            if self.settings.choose_decay:
                return with_suited_decay(target, lr, self.decay_factor)
            return at_rate(target, lr)
        except ValueError as error:
            raise UserError(f"at the corrected learning rate, {error}, or use sweep.correct=false") from None


class TrialCount(NamedTuple):
    fewest: int
    most: int  # if the search has to go outwards for as long as it may


def count_trials(proxy: Config, settings: SweepConfig) -> TrialCount:
    fewest = sum(rate < max_valid_lr(proxy) for rate in first_rates(proxy, settings))
    most = fewest + settings.widen
    if settings.knobs:
        fewest += settings.knob_trials
        most += settings.knob_trials + _RATES_AT_BEST_KNOBS + settings.widen
    return TrialCount(fewest * settings.seeds, most * settings.seeds)


def tune(study: Study, proxy: Config, settings: SweepConfig) -> Tuning:
    """Find the proxy's best learning rate, and then its best knobs, if any are asked for."""
    settings = _with_earlier_seeds(study, proxy, settings)
    curve = _search_rates(study, proxy, settings)
    curves = {f"width {proxy.model.width}": curve}
    if settings.knobs and curve.best_lr:
        study.found(f"Before any other knob is tuned, the best learning rate is {curve.best_lr:.3g}.")
    knob_trials = _knob_trials(study, proxy, settings, curve) if curve.best_lr else []
    knobs = knob_trials[0]["knobs"] if knob_trials else {}
    if knobs:
        rates = grid(knob_trials[0]["lr"], _RATES_AT_BEST_KNOBS, settings.factor)
        measure = partial(_measure, study, proxy, settings, knobs)
        ceiling = max_valid_lr(with_knobs(at_rate(proxy), knobs))
        curve = search(measure, rates, len(rates) + settings.widen, ceiling, rates_at_once(study, settings.seeds))
        curves["with the best knobs"] = curve
    return Tuning(proxy, settings, curve, curves, knobs, knob_trials, _cautions(curve, proxy, settings, study))


def _measure(
    study: Study, proxy: Config, settings: SweepConfig, knobs: dict[str, float], rates: list[float]
) -> list[Point]:
    return measure_points(study, [trial_setting(proxy, settings, knobs, rate) for rate in rates], settings.seeds)


def _with_earlier_seeds(study: Study, proxy: Config, settings: SweepConfig) -> SweepConfig:
    seeds = [config.seed - proxy.seed + 1 for config in study.earlier().values()]
    return replace(settings, seeds=max([settings.seeds, *seeds]))


def _lrs_option(rates: list[float]) -> str:
    return f"'sweep.lrs=[{','.join(f'{rate:.2g}' for rate in rates)}]'"


def first_rates(proxy: Config, settings: SweepConfig) -> list[float]:
    centre = proxy.optim.lr
    if settings.start_by_rule and has_rules(proxy):  # in whole steps, so that a repeated sweep finds its trials
        centre *= settings.factor ** round(math.log(proxy.untuned_lr / centre, settings.factor))
    rates = sorted(set(settings.lrs or grid(centre, settings.points, settings.factor)))
    if rates[0] >= max_valid_lr(proxy):
        raise UserError(
            f"every learning rate is at or above 1 / optim.weight_decay = {max_valid_lr(proxy):g}; lower sweep.lrs"
        )
    return rates


def _as_named(rate: float) -> str:
    """Two learning rates that give one name to their trials are the same."""
    return f"{rate:.4g}"


def _search_rates(study: Study, proxy: Config, settings: SweepConfig) -> Curve:
    """The curve of the asked learning rates, and of every one that an earlier command tried in this folder."""
    rates = first_rates(proxy, settings)
    earlier = [config.optim.lr for name, config in study.earlier().items() if name.startswith("lr-")]
    by_name = {_as_named(rate): rate for rate in (*rates, *earlier)}
    asked_names = set(map(_as_named, rates))
    only_earlier = [rate for name, rate in by_name.items() if name not in asked_names]
    study.expect((len(by_name) + (settings.knob_trials if settings.knobs else 0)) * settings.seeds)

    # A command that brings new learning rates may widen the grid anew. A mere repeat may not.
    brings_new = len(by_name) != len(set(earlier))
    most = len(rates) + settings.widen + (len(only_earlier) if brings_new else 0)

    def measure(wanted: list[float]) -> list[Point]:
        every = [by_name.get(_as_named(rate), rate) for rate in (*wanted, *only_earlier)]
        only_earlier.clear()  # they go with the first batch alone
        return _measure(study, proxy, settings, {}, every)

    return search(measure, rates, most, max_valid_lr(proxy), rates_at_once(study, settings.seeds))


def _knob_trials(study: Study, proxy: Config, settings: SweepConfig, curve: Curve) -> list[dict[str, Any]]:
    """Every setting of the knobs that this or an earlier command has tried, best first."""
    tried = search_knobs(study, proxy, settings, curve) if settings.knobs else []
    known = [setting["knobs"] for setting in tried]
    stored = study.folder.saved().get("result", {}).get("knob_trials", [])
    earlier = [setting for setting in stored if setting["knobs"] and setting["knobs"] not in known]
    if earlier and not tried:  # the config as it is competes too
        best = min(curve.points, key=lambda point: point.loss)
        tried.append({"knobs": {}, "lr": best.lr, "loss": best.loss, "status": best.status})
    tried += [setting | {"loss": setting["loss"] or math.inf} for setting in earlier]
    return sorted(tried, key=lambda setting: setting["loss"])


def _cautions(curve: Curve, proxy: Config, settings: SweepConfig, study: Study) -> list[str]:
    """Why the winner may not be the best, each with what to do."""
    cautions = []
    known = [point.lr for point in curve.points if point.status != "failed"]
    if between := in_the_gaps(curve.points):
        cautions.append(
            "The best learning rate is far from the next one tried, so a better one may lie between. "
            f"Run this again with {_lrs_option(between)}"
        )
    if curve.best_lr and curve.best_lr in (known[0], known[-1]):
        sides = [side for side, edge in ((-1, known[0]), (1, known[-1])) if edge == curve.best_lr]
        rates = sorted(curve.best_lr * settings.factor ** (side * step) for side in sides for step in (1, 2))
        rates = [rate for rate in rates if rate < max_valid_lr(proxy)]
        more = f", so a better one may lie beyond. Run this again with {_lrs_option(rates)}" if rates else "."
        cautions.append(f"The best learning rate is at the edge of those tried{more}")
    if curve.best_lr and any(trial.health == "overfitting" for trial in study.trials.values()):
        cautions.append("Some trials overfitted, which favours a low learning rate. Add data, or lower sweep.steps.")
    if proxy.train.steps < FEWEST_STEPS:
        cautions.append(f"Trials of {proxy.train.steps} steps are too short to trust. Raise sweep.steps.")
    return cautions
