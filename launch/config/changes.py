"""A stored config with some keys changed, as `resume`, `branch`, `eval` and the studies change one."""

from dataclasses import asdict
from typing import Any

from ...trainer import files
from ...trainer.config import Config, Trait, flatten, keys_with
from ...trainer.config.unknown_keys import unknown_key
from ...trainer.cost import tuning
from ...trainer.errors import UserError
from . import hosts
from .checking import to_config
from .compose import default_values
from .inherit import require_same_optimizer
from .request import Values

_PLACE_KEYS = ("engine", "device", "nproc", "nodes", "hosts")  # all that a launch group changes in a stored config


def overridden(saved: Config, changes: Values, may_change: tuple[str, ...], where: str) -> Config:
    """A run's config with those dotted keys changed, and checked again.

    `may_change` lists the keys that can be changed, or their beginnings. `where`, such as "on resume", ends the
    refusal of any other.
    """
    changes = _without_groups(changes)
    require_same_optimizer(saved.optim.algorithm, changes.get("optim.algorithm"), saved.run.dir or "RUN")
    changes |= _for_new_hosts(saved, changes)
    before = flatten(asdict(saved))
    prefixes = tuple(entry for entry in may_change if entry not in before)
    values = asdict(_without_outdated_tuning(saved, changes))
    for key, value in changes.items():
        if key not in before:
            raise UserError(unknown_key(key, before))
        # `to_config` has a better refusal of train.epochs.
        is_allowed = key in may_change or key.startswith(prefixes) or key == "train.epochs"
        if value != files.finite(before[key]) and not is_allowed:
            raise UserError(
                f"{key} is {before[key]} in this run and cannot become {value} {where}; start a new run for that"
            )
        section, _, leaf = key.rpartition(".")
        holder = values[section] if section else values
        holder[leaf] = value
    return to_config(values, saved.model.vocab_size)


def _without_groups(changes: Values) -> Values:
    """With launch=NAME and optim=NAME as the keys that they stand for."""
    changes = dict(changes)
    if group := changes.pop("launch", None):
        launch = default_values(f"launch={group}")["launch"]
        place = {f"launch.{key}": launch[key] for key in _PLACE_KEYS}
        if changes.get("launch.hosts"):  # which say how many nodes there are
            del place["launch.nodes"]
        changes = place | changes
    if group := changes.pop("optim", None):
        changes.setdefault("optim.algorithm", default_values(f"optim={group}")["optim"]["algorithm"])
    return changes


def _for_new_hosts(saved: Config, changes: Values) -> Values:
    """The keys that follow from a change of the hosts or the engine. A run that had hosts keeps its number of nodes."""
    if changes.keys().isdisjoint({"launch.hosts", "launch.engine"}):
        return {}
    launch = {
        "hosts": changes.get("launch.hosts"),
        "engine": changes.get("launch.engine", "local" if changes.get("launch.hosts") else saved.launch.engine),
        "nodes": changes.get("launch.nodes", saved.launch.nodes),
    }
    hosts.settle(launch, has_own_nodes="launch.nodes" in changes or bool(saved.launch.hosts))
    return {f"launch.{key}": value for key, value in launch.items()}


def _without_outdated_tuning(saved: Config, changes: Values) -> Config:
    """Leaves to tuning again those of its choices that `changes` replace or outdate."""
    before = flatten(asdict(saved))
    if any(key in changes and changes[key] != before[key] for key in keys_with(Trait.RETUNE)):
        return tuning.with_choices_unset(saved)
    keys = set(changes)
    if tuning.RECOMPUTE in changes:  # which alone means every block
        keys.add(tuning.BLOCKS)
    if tuning.BLOCKS in changes and not saved.parallel.activation_checkpointing:
        keys.add(tuning.RECOMPUTE)
    return tuning.with_choices_unset(saved, keys)


def differences(before: Config, after: Config) -> dict[str, list[Any]]:
    """Each dotted key that differs, with its old and its new value."""
    old, new = flatten(asdict(before)), flatten(asdict(after))
    return {key: [old[key], value] for key, value in new.items() if value != old[key]}
