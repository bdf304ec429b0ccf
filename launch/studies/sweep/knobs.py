"""The search over other knobs together with the rate, by Optuna's TPE."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import optuna

from ....model.parametrization import base_std
from ....trainer.config import Config
from ....trainer.cost.tuning import with_values
from ...config.sections import SweepConfig
from ..base.rates import Curve, at_rate, measure_points, rate_ceiling
from ..base.study import Study

_ROUND = 4  # trials asked for at once; fixed, so that a restart asks for the same ones on any machine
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
    return (value / config.train.steps if knob == "warmup" else value) or 0.02


def prefix_of(knobs: Mapping[str, float]) -> str:
    return f"knobs-{hashlib.sha256(repr(sorted(knobs.items())).encode()).hexdigest()[:6]}-" if knobs else ""


def search_knobs(study: Study, proxy: Config, sweep: SweepConfig, plain: Curve) -> list[dict[str, Any]]:
    """Every setting tried, best first. The first one asked about is the config's own, from `plain`."""
    assert plain.best_lr is not None
    start = {"lr": plain.best_lr} | {knob: _starting_value(proxy, knob) for knob in sweep.knobs}
    space = {
        name: optuna.distributions.FloatDistribution(
            value / 4, min(4 * value, 0.5 if name == "warmup" else math.inf), log=True
        )
        for name, value in start.items()
    }
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(seed=proxy.seed % 2**32, n_startup_trials=2 * _ROUND, constant_liar=True)
    search = optuna.create_study(sampler=sampler)
    own = min(plain.points, key=lambda point: point.loss)
    tried: list[dict[str, Any]] = [{"knobs": {}, "lr": own.lr, "loss": own.loss, "status": own.status}]
    if all(space[name].low <= value <= space[name].high for name, value in start.items()):
        search.add_trial(optuna.create_trial(params=start, distributions=space, value=own.loss))
    for first in range(0, sweep.knob_trials, _ROUND):
        asked = [search.ask(space) for _ in range(min(_ROUND, sweep.knob_trials - first))]
        chosen: list[dict[str, float]] = [
            {knob: float(f"{trial.params[knob]:.3g}") for knob in sweep.knobs} for trial in asked
        ]
        # Built at a tiny rate, because a high decay may not be valid at the config's own.
        base = at_rate(proxy)
        configs = [with_knobs(base, knobs) for knobs in chosen]
        settings = [
            (prefix_of(knobs), config, min(trial.params["lr"], 0.99 * rate_ceiling(config)))
            for trial, knobs, config in zip(asked, chosen, configs, strict=True)
        ]
        for trial, knobs, point in zip(asked, chosen, measure_points(study, settings, sweep.seeds), strict=True):
            if point.status == "failed":
                search.tell(trial, state=optuna.trial.TrialState.FAIL)
            else:
                search.tell(trial, point.loss)
            tried.append({"knobs": knobs, "lr": point.lr, "loss": point.loss, "status": point.status})
    return sorted(tried, key=lambda setting: setting["loss"])
