"""From a request to the Config of a new run: its length, what it inherits from a source, and its tokenizer."""

import copy
import math
from dataclasses import asdict, replace

from ...trainer import files
from ...trainer.config import Config, LaunchConfig, TrainConfig, parse
from ...trainer.data.sources.find import is_on_hub, list_sources, with_absolute_paths
from ...trainer.data.tokens.prepare import prepare
from ...trainer.errors import UserError
from ..terminal.output import say
from . import architecture, data_defaults, hosts, unused
from .checking import data_section, to_config
from .compose import ComposedRequest, Section, composed, overruled
from .inherit import inherit, inherit_branch
from .request import Request, Values

_LENGTHS = ("steps", "tokens", "epochs")
_MOST_STREAMED = 10**10  # tokens of a hub data set that count as one epoch
_SLURM_KEYS = ("partition", "account", "gpus", "cpus", "memory", "time", "options", "srun_options")
_SLURM_OR_SSH_KEYS = ("grace", "setup", "exclude")


def requested(request: Request) -> Config:
    """The config that the request asks for. Prints a warning for each thing in it that has no effect."""
    request = composed(request)
    config = config_from(request)
    warn_of_no_effect(request, config)
    return config


def requested_with(request: Request, name: str, kind: type[Section]) -> tuple[Config, Section]:
    """The run's config, and the command's own section."""
    request = composed(request)
    settings = request.section(name, kind)
    return requested(request), settings


def resolved_values(request: Request, values: Values) -> Values:
    """The request's `values` as a run would use them. Those that depend on the machine are still open."""
    request = composed(request)
    config = config_from(request, copy.deepcopy(values))
    warn_of_no_effect(request, config)
    return values | files.finite(asdict(config))


def warn_of_no_effect(request: ComposedRequest, config: Config) -> None:
    for warning in overruled(request):
        say(f"warning: {warning}")
    unused.warn_of_idle(config, request.keys() - request.default_keys)


def config_from(request: ComposedRequest, values: Values | None = None) -> Config:
    """As `requested`, but in silence. `values` stand in for the request's own, and are changed in place."""
    values = values or request.values()
    _keep_one_length(values, request)
    hosts.settle(values["launch"], _has_own_nodes(request))
    if values["train"].get("branch_from") is not None:
        inherit_branch(values, request)
    elif values["model"].get("init_from") is not None:
        inherit(values, request)
    elif values["data"].get("tokenizer") == "bytes":
        data = data_section(values)
        values["data"]["tokenizer"] = data_defaults.tokenizer_for(data, lambda: "data.tokenizer" in request.user_keys)
    if architecture.is_named(values["model"]):
        _measure_architecture(values, request)
    if values["train"].get("epochs") is not None:
        _turn_epochs_into_steps(values)
    config = to_config(values)
    _require_slurm_for_its_keys(config.launch, request)
    return config


def _has_own_nodes(request: ComposedRequest) -> bool:
    """Whether launch.nodes is meant for these hosts. That of a config file is not, if the hosts are typed."""
    if not request.composition["launch"].get("hosts"):
        return True
    return request.names("launch.nodes") if request.names("launch.hosts") else "launch.nodes" in request.user_keys


def _measure_architecture(values: Values, request: ComposedRequest) -> None:
    model = values["model"]
    is_inherited = bool(model["init_from"] or values["train"].get("branch_from"))
    settled = architecture.settle(model, request, is_inherited)
    shape = to_config(values | {"train": values["train"] | {"epochs": None}}).model
    model |= architecture.measured(model, shape, settled, is_inherited)


def _keep_one_length(values: Values, request: Request) -> None:
    """A length on the command line beats one in a config file."""
    train = values["train"]
    typed = [key for key in _LENGTHS if request.names(f"train.{key}") and train[key] is not None]
    if len(typed) > 1:
        raise UserError(f"train.{typed[0]} and train.{typed[1]} both set the run's length; give one")
    if typed:
        for key in {"tokens", "epochs"} - set(typed):
            train[key] = None


def _turn_epochs_into_steps(values: Values) -> None:
    """The run ends when some source has been read train.epochs times. Knowing when takes tokenizing the data."""
    epochs = parse(TrainConfig, values["train"], "train.").epochs or 1
    values["train"] |= {"epochs": None, "tokens": None}
    if values["data"].get("phases"):
        raise UserError("train.epochs needs one mixture; with data.phases, give train.steps or train.tokens")
    data = data_section(values)
    sources = list_sources(replace(data, train=with_absolute_paths(data.train)), "train")
    if any(is_on_hub(source.path) for source in sources):
        values["data"]["max_tokens"] = data.max_tokens or _MOST_STREAMED

    config = to_config(values | {"ramp": values["ramp"] | {"schedule": None}})
    splits = prepare(config.data, seq_len=config.model.seq_len).trains
    sequences = min(split.sequences(config.model.seq_len) / split.share for split in splits if split.share)
    values["train"]["steps"] = max(1, math.ceil(round(epochs * sequences / config.train.batch_size, 6)))


def _require_slurm_for_its_keys(launch: LaunchConfig, request: Request) -> None:
    """Someone who types a partition and forgets launch=slurm would train on the login node."""
    if launch.engine == "slurm" or request.names("launch") or request.names("launch.engine"):
        return
    for key in _SLURM_KEYS if launch.hosts else (*_SLURM_KEYS, *_SLURM_OR_SSH_KEYS):
        if request.names(f"launch.{key}") and getattr(launch, key):
            raise UserError(f"launch.{key} is for Slurm; add launch=slurm, or launch=local to train on this machine")
