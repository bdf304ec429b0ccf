"""The search over other knobs together with the rate, by Optuna's TPE."""

import hashlib
from collections.abc import Mapping
from typing import Any

import optuna

from ....model.parametrization import base_std
from ....trainer.config import Config
from ....trainer.cost.tuning import with_values
from ...config.advice import with_suited_decay
from ...config.sections import SweepConfig
from ..base.rates import Curve, at_rate, max_valid_lr, measure_points
from ..base.study import Study

_ROUND = 4  # trials asked for at once; fixed, so that a restart asks for the same ones on any machine
_REACH = 4  # each value is searched from its start over this to its start times this
_LONGEST_WARMUP = 0.5  # of the run
KEYS = {
    "init_std": ("model", "init_std"),
    "embedding_lr": ("optim", "embedding_lr_mult"),
    "adamw_lr": ("optim", "adamw_lr_mult"),
    "input_mult": ("model", "input_mult"),
    "output_mult": ("model", "output_mult"),
    "weight_decay": ("optim", "weight_decay"),
    "warmup": ("schedule", "warmup"),  # as a share of the run, which is what transfers
}


def with_knobs(config: Config, knobs: Mapping[str, float]) -> Config:
    for knob, value in knobs.items():
        chosen = round(value * config.train.steps) if knob == "warmup" else value
        config = with_values(config, {".".join(KEYS[knob]): chosen})
    return config


def _starting_value(config: Config, knob: str) -> float:
    if knob == "init_std":
        return base_std(config.model)
    section, key = KEYS[knob]
    value = getattr(getattr(config, section), key)
    if knob == "warmup":
        value /= config.train.steps
    return value or 0.02  # a search on a log scale cannot start at 0


def prefix_of(knobs: Mapping[str, float]) -> str:
    """The beginning of the names of the trials with those knobs."""
    digest = hashlib.sha256(repr(sorted(knobs.items())).encode()).hexdigest()
    return f"knobs-{digest[:6]}-" if knobs else ""


def _ranges_around(start: Mapping[str, float]) -> dict[str, Any]:
    ranges = {}
    for name, value in start.items():
        highest = min(_REACH * value, _LONGEST_WARMUP) if name == "warmup" else _REACH * value
        ranges[name] = optuna.distributions.FloatDistribution(value / _REACH, highest, log=True)
    return ranges


def trial_setting(
    proxy: Config, sweep: SweepConfig, knobs: Mapping[str, float], lr: float
) -> tuple[str, Config, float]:
    """The proxy with those knobs at that learning rate, as `measure_points` takes it."""
    config = with_knobs(at_rate(proxy), knobs)  # at a tiny rate, because a high decay may not be valid at its own
    if sweep.choose_decay and "weight_decay" not in knobs:  # so that all learning rates have one timescale
        return prefix_of(knobs), with_suited_decay(config, lr), lr
    if knobs:
        lr = min(lr, 0.99 * max_valid_lr(config))
    return prefix_of(knobs), config, lr


def search_knobs(study: Study, proxy: Config, sweep: SweepConfig, plain: Curve) -> list[dict[str, Any]]:
    """Every setting tried, best first. `plain` is the curve of the config as it is, from which the search starts."""
    assert plain.best_lr is not None
    _, at_its_best, _ = trial_setting(proxy, sweep, {}, plain.best_lr)
    start = {"lr": plain.best_lr} | {knob: _starting_value(at_its_best, knob) for knob in sweep.knobs}
    ranges = _ranges_around(start)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(seed=proxy.seed % 2**32, n_startup_trials=2 * _ROUND, constant_liar=True)
    search = optuna.create_study(sampler=sampler)

    own = min(plain.points, key=lambda point: point.loss)
    tried: list[dict[str, Any]] = [{"knobs": {}, "lr": own.lr, "loss": own.loss, "status": own.status}]
    if all(ranges[name].low <= value <= ranges[name].high for name, value in start.items()):
        search.add_trial(optuna.create_trial(params=start, distributions=ranges, value=own.loss))

    for done in range(0, sweep.knob_trials, _ROUND):
        trials = [search.ask(ranges) for _ in range(min(_ROUND, sweep.knob_trials - done))]
        chosen: list[dict[str, float]] = [
            {knob: float(f"{trial.params[knob]:.3g}") for knob in sweep.knobs} for trial in trials
        ]
        settings = [
            trial_setting(proxy, sweep, knobs, trial.params["lr"]) for trial, knobs in zip(trials, chosen, strict=True)
        ]
        for trial, knobs, point in zip(trials, chosen, measure_points(study, settings, sweep.seeds), strict=True):
            if point.status == "failed":
                search.tell(trial, state=optuna.trial.TrialState.FAIL)
            else:
                search.tell(trial, point.loss)
            tried.append({"knobs": knobs, "lr": point.lr, "loss": point.loss, "status": point.status})
    return sorted(tried, key=lambda setting: setting["loss"])
