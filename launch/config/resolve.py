"""From composed values to a Config in which nothing is left to `auto`, checked against this machine."""

import copy
import math
from dataclasses import asdict, fields, replace
from itertools import pairwise
from pathlib import Path
from typing import TypeVar

from ...trainer import files
from ...trainer.batch.ramp import rate_factor
from ...trainer.config import (
    Config,
    DataConfig,
    LaunchConfig,
    TrainConfig,
    Trait,
    flatten,
    keys_with,
    parse,
    unknown_key,
)
from ...trainer.config.schedule import warmup_steps
from ...trainer.cost import hardware, memory, tuning
from ...trainer.cost.hardware import Card
from ...trainer.cost.layout import context_degrees, shard_size
from ...trainer.data.sources.find import is_on_hub, list_sources, with_absolute_paths
from ...trainer.data.tokens.chats import templates
from ...trainer.data.tokens.prepare import prepare
from ...trainer.errors import UserError
from ...trainer.run.folder import RunFolder
from ...trainer.tokenizer import load_tokenizer
from . import data_defaults, unused
from .compose import Request, Values, compose, keys_set
from .inherit import inherit, inherit_branch, require_same_optimizer
from .scaled import KEYS, checkpoint_steps, eval_tokens
from .sections import Sections

# Sections that belong to a command, and not to the run.
TOOL_SECTIONS = tuple(section.name for section in fields(Sections))
Section = TypeVar("Section")
_LENGTHS = ("steps", "tokens", "epochs")
_MOST_STREAMED = 10**10  # tokens of a hub data set that count as one epoch
_SLURM_KEYS = ("partition", "account", "gpus", "cpus", "memory", "time", "grace", "setup", "options")


def _data_section(values: Values) -> DataConfig:
    phases = values["data"].get("phases")
    if phases is not None and not (
        isinstance(phases, list | tuple)
        and all(isinstance(p, list | tuple) and len(p) == 2 and p[0] != 0 for p in phases)
    ):
        raise UserError("data.phases is a list of pairs, as in [[0.8,[1,3]]]. The first mixture is data.weights.")
    return parse(DataConfig, values["data"], "data.")


def to_config(values: Values, vocab: int | None = None) -> Config:
    """Check the values, and fill in those that follow from the others on any machine.

    `vocab` is the tokenizer's size, where it is known already.
    """
    values = copy.deepcopy({key: value for key, value in values.items() if key not in TOOL_SECTIONS})
    for section in ("model", "data"):
        if not isinstance(values.get(section), dict):
            raise UserError(f"{section} must be a section of keys")
    data = _data_section(values)
    stages = values["ramp"].get("schedule") if isinstance(values.get("ramp"), dict) else None
    if isinstance(stages, list) and not all(isinstance(stage, list | tuple) for stage in stages):
        raise UserError("ramp.schedule is a list of pairs: [[WHEN,BATCH],...]")
    if vocab is None:
        if data.tokenizer not in ("bytes", "bpe") and Path(data.tokenizer).expanduser().exists():
            run = RunFolder(Path(data.tokenizer).expanduser().absolute())
            of_bytes = run.holds_run and run.config().data.tokenizer == "bytes"  # which leaves no file
            data = replace(data, tokenizer="bytes" if of_bytes else str(run.path))
        vocab = (
            data.vocab_size if data.tokenizer == "bpe" else load_tokenizer(data.tokenizer, data.end_token).vocab_size
        )
    if values["model"].get("vocab_size") is None:
        values["model"]["vocab_size"] = vocab
    for key, unset in tuning.UNSET.items():  # null and auto both leave it to tuning
        section, _, leaf = key.partition(".")
        if isinstance(values.get(section), dict) and values[section].get(leaf, 0) in (None, "auto"):
            values[section][leaf] = unset
    scaled = [key for key in KEYS if flatten(values).get(key) == "auto"]
    for section, _, leaf in (key.partition(".") for key in scaled):
        values[section][leaf] = 1
    config = parse(Config, values)
    if config.parallel.checkpointed_blocks and config.parallel.activation_checkpointing is False:
        raise UserError("parallel.checkpointed_blocks needs parallel.activation_checkpointing=selective or true")
    if config.optim.is_muon and config.noise.preconditioned:
        raise UserError("noise.preconditioned needs Adam's second moments, which Muon does not keep; leave it false")
    if config.optim.lr * config.largest_decay >= 1:
        raise UserError("at this width, one step's weight decay would remove all of a weight; lower optim.lr")
    if unknown := set(config.parallel.chosen) - tuning.UNSET.keys():
        raise UserError(f"parallel.chosen is filled in by tuning, which never sets {min(unknown)}; leave it empty")
    if config.model.vocab_size < vocab:
        raise UserError(
            f"model.vocab_size={config.model.vocab_size} is under the tokenizer's {vocab} ids; set it to null"
        )
    train = config.train
    if train.epochs is not None:
        raise UserError("train.epochs is for a new run; here, give train.steps or train.tokens")
    if train.tokens is not None:
        train = replace(train, steps=math.ceil(train.tokens / config.batch_tokens), tokens=None)
    warmup = warmup_steps(config.schedule, train.steps)
    data = replace(
        data, train=with_absolute_paths(data.train), val=with_absolute_paths(data.val), cache=_absolute(data.cache)
    )
    data = replace(data, chat_template=templates.template_text(data.chat_template))
    train = replace(train, branch_from=_absolute(train.branch_from))
    config = replace(config, train=train, data=data, schedule=replace(config.schedule, warmup=warmup))
    config = replace(config, eval=replace(config.eval, task_path=_absolute(config.eval.task_path)))
    sized = {"eval.tokens": eval_tokens(config), "checkpoint.every": checkpoint_steps(config)}
    _require_phases_in_order(config)
    config = replace(config, data=data_defaults.with_budgets(config))
    return _with_ramp(tuning.with_values(config, {key: sized[key] for key in scaled}))


def _require_phases_in_order(config: Config) -> None:
    total = config.train.steps * config.batch_tokens
    starts = [when * total if when < 1 else when for when, _ in config.data.phases or ()]
    for when, _ in config.data.phases or ():
        if 1 <= when < min(100, config.batch_tokens):
            raise UserError(f"data.phases: {when:g} would be read as so many tokens; write {when:g}% as {when / 100:g}")
    if any(a >= b for a, b in pairwise([*starts, total])):
        raise UserError(
            "data.phases is [[WHEN,WEIGHTS],...] with each WHEN later than the last: a share of the run "
            f"under 1, or tokens under its {total:,}"
        )


def _with_ramp(config: Config) -> Config:
    """Its schedule in tokens, which stay put if the run is extended."""
    ramp, total = config.ramp, config.train.steps * config.batch_tokens
    if ramp.follow and ramp.schedule:
        raise UserError("ramp.schedule and ramp.follow both set the batch size; give one")
    if ramp.follow and not (config.noise.enabled and config.train.batch_size > 1):
        raise UserError("ramp.follow needs the noise scale: noise.enabled=true, and train.batch_size of 2 or more")
    if (ramp.max_batch_size or config.train.batch_size) < config.train.batch_size:
        raise UserError(f"ramp.max_batch_size is under train.batch_size={config.train.batch_size}, where a ramp begins")
    stages = tuple((float(max(1, round(at * total if at < 1 else at))), size) for at, size in ramp.schedule or ())
    if any(a[0] >= b[0] for a, b in pairwise([*stages, (total, 0)])):
        raise UserError(
            "ramp.schedule is [[WHEN,BATCH],...] with each WHEN later than the last: a share of the run "
            f"under 1, or tokens under its {total:,}"
        )
    try:
        replace(config.optim, lr=config.optim.lr * rate_factor(config, config.largest_batch))
    except ValueError as error:
        raise UserError(f"at the ramp's largest batch, {error}") from None
    return replace(config, ramp=replace(ramp, schedule=stages or None))


def _absolute(name: str | None) -> str | None:
    return None if name is None else str(Path(name).expanduser().absolute())


def requested(request: Request) -> Config:
    return config_from(request, compose(request))


def requested_with(request: Request, name: str, kind: type[Section]) -> tuple[Config, Section]:
    """The run's config, and the command's own section. A command resolves its request once, here."""
    values = compose(request)
    settings = parse(kind, values[name], f"{name}.")
    return config_from(request, values), settings


def resolved_values(request: Request, values: Values) -> Values:
    """Its composed `values`, as a run would use them. Those that depend on the machine are still open."""
    return values | files.finite(asdict(config_from(request, copy.deepcopy(values))))


def _in_steps(values: Values) -> Values:
    """With train.epochs as steps, which takes tokenizing the data. The run ends when a source has had that many."""
    if values["train"].get("epochs") is None:
        return values
    values = copy.deepcopy(values)
    epochs = parse(TrainConfig, values["train"], "train.").epochs or 1
    values["train"] |= {"epochs": None, "tokens": None}
    if values["data"].get("phases"):
        raise UserError("train.epochs needs one mixture; with data.phases, give train.steps or train.tokens")
    data = _data_section(values)
    if any(is_on_hub(one.path) for one in list_sources(replace(data, train=with_absolute_paths(data.train)), "train")):
        values["data"]["max_tokens"] = data.max_tokens or _MOST_STREAMED
    config = to_config(values | {"ramp": values["ramp"] | {"schedule": None}})
    splits = prepare(config.data, seq_len=config.model.seq_len).trains
    sequences = min(split.sequences(config.model.seq_len) / split.share for split in splits if split.share)
    values["train"]["steps"] = max(1, math.ceil(round(epochs * sequences / config.train.batch_size, 6)))
    return values


def config_from(request: Request, values: Values) -> Config:
    typed = [key for key in _LENGTHS if f"train.{key}" in request.keys() and values["train"][key] is not None]  # noqa: SIM118
    if len(typed) > 1:
        raise UserError(f"train.{typed[0]} and train.{typed[1]} both set the run's length; give one")
    if typed:  # the command line beats a config file
        values["train"] |= dict.fromkeys({"tokens", "epochs"} - set(typed))
    if isinstance(values.get("train"), dict) and values["train"].get("branch_from") is not None:
        inherit_branch(values, request)
    elif isinstance(values.get("model"), dict) and values["model"].get("init_from") is not None:
        inherit(values, request)
    elif isinstance(values.get("data"), dict) and values["data"].get("tokenizer") == "bytes":
        data = _data_section(values)
        values["data"]["tokenizer"] = data_defaults.tokenizer_for(
            data, lambda: "data.tokenizer" in keys_set(request, values)
        )
    config, keys = to_config(_in_steps(values)), request.keys()
    stray = [key for key in _SLURM_KEYS if f"launch.{key}" in keys and getattr(config.launch, key)]
    if stray and config.launch.engine != "slurm" and not keys & {"launch", "launch.engine"}:
        raise UserError(f"launch.{stray[0]} is for Slurm; add launch=slurm, or launch=local to train on this machine")
    unused.warn_of_idle(config, keys - request.quiet)
    request.quiet.update(keys)
    return config


def _open_to(changes: Values, saved: Config, before: Values) -> Config:
    """Without those of tuning's choices that `changes` replace or outdate."""
    if any(key in changes and changes[key] != before[key] for key in keys_with(Trait.RETUNE)):
        return tuning.reopened(saved)
    keys = set(changes)
    if tuning.RECOMPUTE in changes:  # which alone means every block
        keys.add(tuning.BLOCKS)
    if tuning.BLOCKS in changes and not saved.parallel.activation_checkpointing:
        keys.add(tuning.RECOMPUTE)
    return tuning.reopened(saved, keys)


def overridden(saved: Config, changes: Values, may_change: tuple[str, ...], where: str) -> Config:
    """A run's config with those dotted keys changed. `may_change` lists the keys that can be, or their beginnings."""
    before, changes = flatten(asdict(saved)), dict(changes)
    if group := changes.pop("launch", None):  # the place changes, and the rest stays
        chosen = compose(Request((f"launch={group}",)))["launch"]
        changes = {f"launch.{key}": chosen[key] for key in ("engine", "device", "nproc", "nodes")} | changes
    if group := changes.pop("optim", None):
        changes.setdefault("optim.algorithm", compose(Request((f"optim={group}",)))["optim"]["algorithm"])
    require_same_optimizer(saved.optim.algorithm, changes.get("optim.algorithm"), saved.run.dir or "RUN")
    prefixes = tuple(entry for entry in may_change if entry not in before)
    values = asdict(_open_to(changes, saved, before))
    for key, value in changes.items():
        if key not in before:
            raise UserError(unknown_key(key, before))
        if (
            value != files.finite(before[key])
            and key not in (*may_change, "train.epochs")
            and not key.startswith(prefixes)
        ):
            raise UserError(
                f"{key} is {before[key]} in this run and cannot become {value} {where}; start a new run for that"
            )
        section, _, leaf = key.rpartition(".")
        (values[section] if section else values)[leaf] = value
    return to_config(values, saved.model.vocab_size)


def _require_fp8(config: Config, card: Card | None) -> None:
    if not (config.fp8.emulate or (card and card.has_fp8)):
        have = f"{card.name} has {card.capability[0]}.{card.capability[1]}" if card else "a CPU has none"
        raise UserError(
            f"precision=fp8 needs fp8 tensor cores, from compute capability 8.9 on, and {have}; "
            "use precision=bf16, or fp8.emulate=true for the rounding without the speed"
        )
    if any(size % 16 for size in (config.model.width, config.model.qkv_width, config.model.seq_len)):
        raise UserError("precision=fp8 needs model.width, model.head_dim and model.seq_len in multiples of 16")


def require_whole_shards(config: Config) -> None:
    if (ranks := config.launch.ranks) % shard_size(config):
        fits = [n for n in range(1, ranks + 1) if ranks % n == 0]
        raise UserError(f"parallel.shard_size must divide the {ranks} ranks; use one of {fits}")
    if config.context_ranks not in (degrees := context_degrees(config)):
        shape = config.model
        raise UserError(
            f"parallel.context={config.parallel.context} must divide the {shape.kv_heads} key-value heads, the {ranks} "
            f"rank{'s' if ranks > 1 else ''} and model.seq_len={shape.seq_len}; use one of {degrees}"
        )


def fitted_to_machine(config: Config, launch: LaunchConfig, card: Card | None) -> Config:
    """The config as it would run with that launch, on that card or else on this machine's CPU."""
    has_bf16 = card.has_bf16 if card else hardware.has_bf16("cpu")
    config = replace(
        config,
        launch=launch,
        precision=("bf16" if has_bf16 else "fp32") if config.precision == "auto" else config.precision,
        compile=card is not None if config.compile == "auto" else config.compile,
    )
    require_whole_shards(config)
    if config.precision == "fp8":
        _require_fp8(config, card)
    if config.parallel.tune:
        return tuning.tuned(config, card)
    if card and config.train.micro_batch_size is None and not memory.fits(config, room := card.memory_gib * 2**30):
        config = memory.with_micro_batch(config, max(1, memory.largest_micro_batch(config, room)))
    return config
