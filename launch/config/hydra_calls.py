"""The one place that calls Hydra, whose state is global, and that turns its errors into ours."""

import copy
import difflib
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import resources
from pathlib import Path

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException, MissingConfigException
from hydra.version import VersionBase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from ...trainer.config import Config, keys_of
from ...trainer.config.unknown_keys import unknown_key
from ...trainer.errors import UserError
from .request import Request, parse_override, quoted
from .sections import Sections

CONF = Path(str(resources.files("widthwise.conf")))
_hydra_in_use = threading.Lock()


@contextmanager
def _own_hydra(config_dir: Path) -> Iterator[None]:
    """Hydra, set up for that folder. A program that calls us from its own Hydra finds that as it left it."""
    with _hydra_in_use:
        their_hydra = GlobalHydra.instance().hydra
        their_version = VersionBase.instance().version_base
        their_job = copy.deepcopy(JobRuntime().conf)
        GlobalHydra.instance().clear()
        try:
            with hydra.initialize_config_dir(str(config_dir), version_base="1.3"):
                yield
        finally:
            GlobalHydra.instance().hydra = their_hydra
            VersionBase.instance().version_base = their_version
            JobRuntime().conf = their_job


def names_muon(config: DictConfig) -> bool:
    return bool(OmegaConf.select(config, "optim.algorithm", throw_on_resolution_failure=False) == "muon")


def hydra_config(request: Request) -> DictConfig:
    """What Hydra makes of the request, with its interpolations still open."""
    overrides = [str(parse_override(override).input_line) for override in request.overrides]
    primary = CONF
    if request.config_dir is not None or request.config_name is not None:
        own = Path(request.config_dir or ".").absolute()
        if not own.is_dir():
            raise UserError(f"--config-dir: there is no folder {own}")
        primary, secondary = (own, CONF) if request.config_name else (CONF, own)
        overrides.append(f"hydra.searchpath=[{quoted(f'file://{secondary}')}]")
    name = request.config_name or "config"
    with _own_hydra(primary):
        config = hydra.compose(name, overrides)
        if names_muon(config) and not request.names("optim"):
            groups = hydra.compose(name, overrides, return_hydra_config=True).hydra.runtime.choices
            if groups.get("optim") == "adamw":  # Muon's own defaults belong beneath the user's keys
                return hydra.compose(name, ["optim=muon", *overrides])
        return config


@cache
def all_keys() -> list[str]:
    """Every dotted key, of a run and of the commands."""
    return keys_of(Config) + keys_of(Sections)


@contextmanager
def errors_explained() -> Iterator[None]:
    """Raises whatever Hydra, OmegaConf or YAML refuse as a UserError that says what to type."""
    try:
        yield
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key} is required: add {error.full_key}=...") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeError, ValueError) as error:
        raise UserError(_explanation(error)) from None
    except RecursionError:
        raise UserError("a value in the config holds itself; write it out") from None


def _explanation(error: Exception) -> str:
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        near = difflib.get_close_matches(name, error.options, 1)
        hint = f" did you mean {group}={near[0]}?" if near else ""
        return f"there is no {group}={name};{hint} The choices are {', '.join(error.options)}"
    if missing := re.match(r"Cannot find primary config '([^']+)'", str(error)):
        return f"--config-dir has no {missing[1]}.yaml. If it is a study's folder, that study has given no answer yet"
    if refused := re.match(r"Could not override '([^']+)'", str(error)):
        groups = [path.name for path in CONF.iterdir() if any(path.glob("*.yaml"))]
        known = [*all_keys(), *groups]
        if refused[1] in known:
            return f"to override {refused[1]}, start your config file with `defaults: [config, _self_]`"
        return unknown_key(refused[1], known)
    return str(error).split("\nConfig search path")[0].strip() or str(error.__cause__)
