"""What a study's page says of its trials: the settings in which they differ, and the best of those that compete."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ....trainer.config import Config, Trait, flatten, keys_with
from ....trainer.cost.tuning import with_choices_unset
from ....trainer.run.folder import RunFolder
from ...stored.comparable import measure_of
from ...stored.find import DAMAGE

Overview = dict[str, Any]
Settings = dict[str, Any]
_NEVER_SHOWN = (
    "eval.",
    "checkpoint.",
    "train.branch_",
    "train.tokens",
    "train.until_loss",
    "schedule.rewarmup",
    "model.anatomy",
)
# A study often works these out from the others. Each is shown only if it tells trials apart that the rest do not.
_OFTEN_DERIVED = ("train.steps", "optim.weight_decay", "schedule.", "model.vocab_size", "data.max")


def _settings(config: Config) -> Settings:
    incidental = keys_with(Trait.INCIDENTAL)
    values = flatten(asdict(with_choices_unset(config)))
    return {key: value for key, value in values.items() if key not in incidental and not key.startswith(_NEVER_SHOWN)}


def varied_keys(trials: list[Settings]) -> list[str]:
    """The keys whose values tell those trials apart."""

    def kinds(keys: list[str]) -> int:
        return len({repr([trial.get(key) for key in keys]) for trial in trials})

    differing = [key for key in dict.fromkeys(key for trial in trials for key in trial) if kinds([key]) > 1]
    shown = [key for key in differing if not key.startswith(_OFTEN_DERIVED) and key != "seed"]
    if "seed" in differing:
        shown.append("seed")
    for derived in _OFTEN_DERIVED:
        for key in differing:
            if key.startswith(derived) and kinds([*shown, key]) > kinds(shown):
                shown.append(key)
    return shown


def _best_names(runs: list[Overview], configs: dict[str, Config]) -> set[str]:
    """The lowest loss in each group of trials that have one size, one length and one validation text."""
    groups = defaultdict(list)
    for run in runs:
        if run["name"] in configs and run["state"] == "finished" and run["val_loss"]:
            config = configs[run["name"]]
            with suppress(*DAMAGE):
                size = (config.model.width, config.model.depth, config.model.parametrization, run["tokens"])
                groups[size, measure_of(RunFolder(Path(run["dir"])))].append(run)
    winners = [min(group, key=lambda run: run["val_loss"]) for group in groups.values() if len(group) > 1]
    return {run["name"] for run in winners if run["verdict"]["tone"] != "bad"}


def with_what_varies(runs: list[Overview], config_of: Callable[[RunFolder], Config]) -> list[Overview]:
    """Those trials' overviews, each with `varied`, its own values by key, and `is_best`."""
    configs = {run["name"]: config_of(RunFolder(Path(run["dir"]))) for run in runs if run["state"] != "damaged"}
    settings = {name: _settings(config) for name, config in configs.items()}
    keys = varied_keys(list(settings.values()))
    best = _best_names(runs, configs)
    return [
        run | {"varied": {key: settings.get(run["name"], {}).get(key) for key in keys}, "is_best": run["name"] in best}
        for run in runs
    ]
