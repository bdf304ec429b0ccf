"""Hydra's side of the door: groups and overrides in, plain values out."""

import difflib
import itertools
import os
import re
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from ...trainer import files
from ...trainer.config import Config, Trait, flatten, keys_of, keys_with, unknown_key
from ...trainer.cost.tuning import reopened
from ...trainer.errors import UserError
from ...trainer.run.folder import read_config
from .sections import Sections

Values = dict[str, Any]

_CONF = Path(str(resources.files("widthwise.conf")))
_hydra_in_use = threading.Lock()  # its state is global
_LIST_KEYS = ("data.train", "data.val")


@dataclass(frozen=True)
class Request:
    """What a user asked for on the command line."""

    overrides: tuple[str, ...] = ()
    config_dir: str | None = None
    config_name: str | None = None
    # Keys that need no warning if they have no effect: a command's own defaults, and those that have had one.
    quiet: set[str] = field(default_factory=set, compare=False, repr=False)

    def plus(self, *overrides: str) -> "Request":
        return replace(self, overrides=(*self.overrides, *overrides))

    def beneath(self, *overrides: str) -> "Request":
        """With these as defaults that the user's own overrides beat."""
        own = self.keys()
        kept = [override for override in overrides if override.partition("=")[0] not in own]
        self.quiet.update(Request(tuple(kept)).keys())
        return replace(self, overrides=(*kept, *self.overrides))

    def keys(self) -> set[str]:
        return {override.partition("=")[0].lstrip("+~") for override in self.overrides}


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


@cache
def _taken_as_typed() -> tuple[str, ...]:
    return keys_with(Trait.TEXT) + keys_with(Trait.TEXT, Sections)


def _parse(override: str, sweeping: bool = False) -> Override:
    key, equals, value = override.partition("=")
    is_text = key in _taken_as_typed() and value != "null" and not value.startswith(("'", '"'))
    if key in _LIST_KEYS and value.startswith("[") and value.endswith("]"):
        is_text = os.path.exists(value)
        if not is_text and value != "[]" and not re.search(r"""['"{\\]|\],\s*\[""", value):  # plain names, as typed
            override = f"{key}=[{','.join(quoted(name.strip()) for name in value[1:-1].split(','))}]"
    if equals and is_text and not (sweeping and "," in value and not Path(value).exists()):
        override = f"{key}={quoted(value)}"
    elif key == "+experiment":  # the usual Hydra spelling, though this group is declared already
        override = override[1:]
    try:
        parsed = OverridesParser.create().parse_overrides([override])[0]
    except OverrideParseException:
        own = (
            f"; a config file is -cd {Path(override).parent} -cn {Path(override).stem}"
            if override.endswith(".yaml")
            else ""
        )
        raise UserError(
            f"cannot read {override!r}: write KEY=VALUE, with text that has spaces in quotes{own}"
        ) from None
    if parsed.is_sweep_override() and not sweeping:
        raise UserError(f"{override} gives several values; add -m to run each, or quote it if it is one")
    return parsed


def override_values(overrides: tuple[str, ...]) -> Values:
    """Plain KEY=VALUE overrides, by dotted key."""
    return {parsed.key_or_group: parsed.value() for parsed in map(_parse, overrides)}


def expand(request: Request) -> list[Request]:
    """Hydra's multirun: one request for each combination of the swept values."""
    choices = []
    for override in request.overrides:
        parsed = _parse(override, sweeping=True)
        if not parsed.is_sweep_override():
            choices.append([override])
        elif parsed.is_discrete_sweep():
            choices.append([f"{parsed.get_key_element()}={value}" for value in parsed.sweep_string_iterator()])
        else:
            raise UserError(f"{override} is not a list of values; -m takes a,b,c or range(...)")
    return [replace(request, overrides=chosen) for chosen in itertools.product(*choices)]


def _composed(request: Request) -> DictConfig:
    overrides = [str(_parse(override).input_line) for override in request.overrides]
    primary = _CONF
    if request.config_dir is not None or request.config_name is not None:
        own = Path(request.config_dir or ".").absolute()
        if not own.is_dir():
            raise UserError(f"--config-dir: there is no folder {own}")
        primary, other = (own, _CONF) if request.config_name else (_CONF, own)
        overrides.append(f"hydra.searchpath=[{quoted(f'file://{other}')}]")
    with _hydra_in_use, hydra.initialize_config_dir(str(primary), version_base="1.3"):
        name = request.config_name or "config"
        composed = hydra.compose(name, overrides)
        if _names_muon(composed) and "optim" not in request.keys():  # noqa: SIM118
            chosen = hydra.compose(name, overrides, return_hydra_config=True).hydra.runtime.choices
            if chosen.get("optim") == "adamw":  # Muon's own defaults belong beneath the user's keys
                return hydra.compose(name, ["optim=muon", *overrides])
        return composed


def _names_muon(composed: DictConfig) -> bool:
    return bool(OmegaConf.select(composed, "optim.algorithm", throw_on_resolution_failure=False) == "muon")


def typed_groups(request: Request, groups: tuple[str, ...]) -> Iterator[tuple[str, str, Any]]:
    """Each override that picks one of those groups, with each key that it sets and no other override does."""
    folder = request.config_dir or "."
    for override in request.overrides:
        group, _, name = override.partition("=")
        paths = [Path(root, group, f"{name}.yaml") for root in (folder, _CONF)] if group in groups else []
        if path := next(filter(Path.is_file, paths), None):
            values, named = _composed(Request((override,), folder))[group], OmegaConf.load(path)
            for leaf in named:
                if leaf in values and (key := f"{group}.{leaf!s}") not in request.keys():  # noqa: SIM118
                    yield override, key, values[leaf]


def overruled(request: Request) -> list[str]:
    """Warnings. In Hydra a config file's own keys beat a group, even one that was typed."""
    groups = ("model", "schedule", "optim", "data")
    if not request.config_name or request.keys().isdisjoint(groups):
        return []
    values, lost = flatten(compose(request)), defaultdict(list)
    for override, key, value in typed_groups(request, groups):
        if values[key] != value:
            lost[override].append(f"{key}={value}")
    return [f"{request.config_name} overrules {name}; to have it, add {' '.join(keys)}" for name, keys in lost.items()]


def keys_set(request: Request, values: Values) -> set[str]:
    """The keys and groups that the user has set, by an override, a group or a config file, even to their defaults."""
    usual = flatten(compose(Request(("optim=muon",) if values["optim"]["algorithm"] == "muon" else ())))
    keys = request.keys() | {key for key, value in flatten(values).items() if value != usual.get(key)}
    if request.config_name and (path := _config_file(request)).is_file():
        written = yaml.safe_load(path.read_bytes()) or {}
        groups = [pair for entry in written.get("defaults", ()) if isinstance(entry, dict) for pair in entry.items()]
        request = request.beneath(*(f"{group.removeprefix('override ')}={name}" for group, name in groups))
        keys |= flatten(written).keys() | request.keys()
    return keys | {key for _, key, _ in typed_groups(request, ("model", "schedule"))}


def _config_file(request: Request) -> Path:
    return Path(request.config_dir or ".", f"{(request.config_name or '').removesuffix('.yaml')}.yaml")


def as_config_file(config: Config) -> str:
    """A file for --config-name that gives this config."""
    text = as_yaml({"defaults": ["config", "_self_"], **files.finite(asdict(config))})
    return text.replace("${", "\\${")  # text must not become an interpolation


def _saved_by_a_run(request: Request) -> Config | None:
    """If the request's config file is a run's config.yaml: that config, without what belonged to that launch."""
    path = _config_file(request)
    if not (request.config_name and path.is_file() and path.read_bytes().startswith(b"version:")):
        return None
    if "experiment" in request.keys():  # noqa: SIM118
        raise UserError(f"{path} sets every key, so an experiment would change nothing; give its keys as overrides")
    saved = reopened(read_config(path))
    return replace(
        saved,
        run=replace(saved.run, name=None, dir=None),
        train=replace(saved.train, stop_after=None, earlier_batches=None),
        schedule=replace(saved.schedule, rewarmup=None),
        launch=replace(saved.launch, detach=False),
    )


def compose(request: Request) -> Values:
    """Every section's values, with interpolations resolved."""
    if saved := _saved_by_a_run(request):
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "saved.yaml").write_text(as_config_file(saved), encoding="utf-8")
            return compose(Request(request.overrides, scratch, "saved"))
    try:
        composed = _composed(request)
        if request.config_name:  # a user's own file need name only what it changes
            OmegaConf.set_struct(base := _composed(Request(("optim=muon",) * _names_muon(composed))), False)
            composed = OmegaConf.merge(base, composed)  # type: ignore[assignment]
            for _, key, value in typed_groups(request, ("launch",)):  # where it runs is the command's to say
                OmegaConf.update(composed, key, value)
        return _with_sections(OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key} is required: add {error.full_key}=...") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError, ValueError) as error:
        raise UserError(_explain(error)) from None
    except RecursionError:
        raise UserError("a value in the config holds itself; write it out") from None


def _with_sections(values: Any) -> Values:
    """Every command looks into the sections before their keys are checked."""
    for key, value in values.items():
        is_section = any(one.startswith(f"{key}.") for one in _all_keys())
        if is_section and not isinstance(value, dict):
            raise UserError(f"{key} must be a section of keys, not {value!r}")
        for name in (name for name in (key, *(value if is_section else ())) if not isinstance(name, str)):
            raise UserError(f"there is no config key {name}; a key is a name")
    return dict(values)


@cache
def _all_keys() -> list[str]:
    return keys_of(Config) + keys_of(Sections)


def _explain(error: Exception) -> str:
    text = str(error)
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        near = "".join(f" did you mean {group}={n}?" for n in difflib.get_close_matches(name, error.options, 1))
        return f"there is no {group}={name};{near} The choices are {', '.join(error.options)}"
    if refused := re.match(r"Could not override '([^']+)'", text):
        defaults = compose(Request())
        known = [*flatten(defaults), *(path.name for path in _CONF.iterdir() if any(path.glob("*.yaml")))]
        if refused[1] in known:
            return f"to override {refused[1]}, start your config file with `defaults: [config, _self_]`"
        return unknown_key(refused[1], known)
    return text.split("\nConfig search path")[0].strip() or str(error.__cause__)


def as_yaml(values: Values) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
