"""`model.init_from` and `train.branch_from`: the source decides the model's shape and the tokenizer."""

import shlex
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from ...model.parametrization import usual_rate
from ...model.shape import Shape
from ...trainer import files, hub, tokenizer
from ...trainer.checkpoint import Checkpoint
from ...trainer.config import Config, flatten
from ...trainer.data.tokens.chats import templates
from ...trainer.errors import UserError
from ...trainer.run.folder import RunFolder
from ..stored.checkpoints import model_checkpoint
from ..stored.find import find_run, names_a_model, run_holding
from ..stored.run_at_step import RunAtStep
from ..stored.tokens import with_usable_cache
from ..terminal.output import printable, say
from . import extension, open_model
from .compose import composed, default_values
from .open_model import CHOICES, KEY
from .request import Request, Values

_FREE = ("seq_len", "z_loss", "init_from", "source", "grown_from")  # keys that a model's weights leave open
_ONLY_AT_THE_START = ("model.init_std", "model.scale_residual_init", "model.zero_init")
_PRETRAINED_RATE, _PRETRAINED_MUON_RATE = 1e-4, 3e-4
_CONTINUING_SHARE = 10  # a run that begins from another's weights takes its learning rate over this
# The beginnings of the keys that train.branch_from takes from the parent, even if it trains on other data.
_OF_THE_PARENT = (
    *("model.seq_len", "model.z_loss", "model.source", "train.batch_size", "optim.", "fp8."),
    *("data.mask_documents", "data.end_token", "data.start_token", "data.chat_template"),
)
_DATA_KEYS = {"data", "data.train"}
_OPTIMIZER_KEYS = {"optim", "optim.algorithm"}


@dataclass
class _Inheritance:
    """What a source says of a new run's keys, by dotted key."""

    fixed: Values  # the user may not set these to anything else
    suggested: Values  # the user's own values beat these


def require_same_optimizer(have: str, asked: object, run: object) -> None:
    """`have` is the algorithm whose state `run` has stored."""
    if asked is not None and asked != have:
        word = f"optim={asked}" if asked in ("adamw", "muon") else f"optim.algorithm={asked}"
        raise UserError(
            f"optim.algorithm is {have} in that run and cannot become {asked}, which cannot use its optimizer state. "
            f"To go on from its weights with a fresh state: widthwise train {KEY}={shlex.quote(str(run))} {word} "
            "data.train=..."
        )


def inherit(values: Values, request: Request) -> None:
    """Change `values` to suit model.init_from. What the user set to something else is refused, or else kept."""
    name = str(values["model"]["init_from"])
    own = composed(request).changed_keys - {KEY}
    muon = values["optim"].get("algorithm") == "muon"
    source = _run_named(name)
    if source:
        keeps_muon = source.config.optim.is_muon and not own & _OPTIMIZER_KEYS
        inheritance = _of_a_runs_weights(source, muon or keeps_muon)
        if keeps_muon:
            inheritance.suggested |= {"optim.algorithm": "muon", "optim.weight_decay": source.optim.weight_decay}
    else:
        seq_len = values["model"]["seq_len"] if "model.seq_len" in own else None
        inheritance = _Inheritance(*open_model.keys(name, seq_len))
        inheritance.suggested["optim.lr"] = _PRETRAINED_MUON_RATE if muon else _PRETRAINED_RATE
    _settle_context(inheritance, values, own, source)
    if "data.tokenizer" not in inheritance.fixed and "data.tokenizer" not in own:
        raise UserError(f"{KEY}: {name} has no tokenizer.json; name its tokenizer with data.tokenizer=")
    if "data.tokenizer" in own:
        _take_added_tokens(inheritance, values["data"]["tokenizer"])
    _settle_vocabulary(inheritance, values, own)
    _apply(inheritance, values, own, name)


def _take_added_tokens(inheritance: _Inheritance, asked: object) -> None:
    """The user's tokenizer takes the place of the source's, if it has all of that one's tokens under the same ids."""
    theirs = inheritance.fixed.get("data.tokenizer")
    if theirs is None or asked in (theirs, "bpe") or not isinstance(asked, str):
        return
    if tokenizer.load_tokenizer(asked).standard().extends(tokenizer.load_tokenizer(theirs).standard()):
        del inheritance.fixed["data.tokenizer"]


def _settle_vocabulary(inheritance: _Inheritance, values: Values, own: set[str]) -> None:
    """The vocabulary grows to the tokenizer's size, or to a larger one that the user sets."""
    fixed = inheritance.fixed
    known = fixed["model.vocab_size"]
    name = fixed.get("data.tokenizer", values["data"]["tokenizer"])
    needed = tokenizer.load_tokenizer(name).vocab_size if isinstance(name, str) and name != "bpe" else known
    asked = values["model"]["vocab_size"] if "model.vocab_size" in own else None
    if asked is None:
        own.discard("model.vocab_size")
    size = max(known, needed, asked if isinstance(asked, int) else 0)
    fixed |= {"model.vocab_size": size, "model.grown_from": known if size > known else None}


def inherit_branch(values: Values, request: Request) -> None:
    """Change `values` to suit train.branch_from: the parent's model, and its optimizer, batch, seed and data."""
    path = Path(str(values["train"]["branch_from"])).expanduser().absolute()
    if not Checkpoint(path).exists:
        return  # `train` refuses it
    run = run_holding(path)
    if not run:
        say(f"warning: {path} is not among a run's own checkpoints, so it has no settings to inherit; give them all")
        return
    parent = RunAtStep.of(run, Checkpoint(path))
    own = composed(request).changed_keys
    if own & _OPTIMIZER_KEYS:
        require_same_optimizer(parent.optim.algorithm, values["optim"]["algorithm"], run.path)
    parent.say_if_changed_later()

    fixed = {key: value for key, value in _fixed_by(parent).items() if key not in _ONLY_AT_THE_START}
    fixed["optim.algorithm"] = parent.optim.algorithm
    prefixes = _OF_THE_PARENT if own & _DATA_KEYS else (*_OF_THE_PARENT, "data.")
    theirs = flatten(files.finite(asdict(replace(with_usable_cache(parent.config), optim=parent.optim))))
    suggested = {key: value for key, value in theirs.items() if key.startswith(prefixes) and key not in fixed}
    has_phases = suggested.pop("data.phases", None) or parent.corpus.phases
    if has_phases and "data.weights" in suggested:  # it stays on the mixture in force
        suggested["data.weights"] = list(parent.corpus.shares_at(parent.sequences_trained + 1))

    inheritance = _Inheritance(fixed, suggested)
    _settle_context(inheritance, values, own, parent)
    if "seed" not in own:
        values["seed"] = parent.config.seed
    _apply(inheritance, values, own, run.path.name)


def _run_named(name: str) -> RunAtStep | None:
    """The run and the checkpoint that model.init_from names. None if it names an open model."""
    path = Path(name).expanduser().absolute()
    run = run_holding(path)
    if run and Checkpoint(path).exists:
        return RunAtStep.of(run, Checkpoint(path))
    if names_a_model(name) or not (RunFolder(path).holds_run or RunFolder(Path("runs") / name).holds_run):
        return None
    run = find_run(name)
    return RunAtStep.of(run, Checkpoint(model_checkpoint(run, None, KEY)))


def _fixed_by(source: RunAtStep) -> Values:
    """The model's shape and the tokenizer."""
    fixed = {f"model.{key}": value for key, value in asdict(source.config.model).items() if key not in _FREE}
    return fixed | {"data.tokenizer": source.corpus.tokenizer or source.config.data.tokenizer}


def _of_a_runs_weights(source: RunAtStep, muon: bool) -> _Inheritance:
    """`muon` says whether the new run uses Muon."""
    saved = source.config
    # The two optimizers' learning rates are in different units.
    conversion = usual_rate(saved.model, muon) / usual_rate(saved.model, saved.optim.is_muon)
    suggested = {
        KEY: str(source.checkpoint.path),
        "optim.lr": saved.optim.lr / _CONTINUING_SHARE * conversion,
        "model.seq_len": saved.model.seq_len,
        "model.source": open_model_of(saved.model),
        "data.start_token": saved.data.start_token,
        "data.chat_template": learned_template(source.folder),
    }
    return _Inheritance(_fixed_by(source), suggested)


def open_model_of(shape: Shape) -> str | None:
    """Its model.source. The first release kept none, but the open model's folder may still be there."""
    if shape.source or not shape.init_from:
        return shape.source
    folder = Path(shape.init_from)
    return open_model.described(folder, folder.name) if (folder / "config.json").exists() else None


def learned_template(run: RunFolder) -> str | None:
    """The chat template that the run was trained with, if any."""
    data = run.config().data
    if not run.corpus().has_rendered_chats:
        return data.chat_template
    return templates.choose_template(data.chat_template, run.tokenizer(), data.start_token)


def _settle_context(inheritance: _Inheritance, values: Values, own: set[str], source: RunAtStep | None) -> None:
    """The length and RoPE are the source's unless they are set. An extension keeps a run's batch tokens and data."""
    fixed, suggested = inheritance.fixed, inheritance.suggested
    usual = flatten(default_values()) | suggested
    before = {key: fixed.pop(f"model.{key}", usual[f"model.{key}"]) for key in extension.KEYS}
    asked = {key: values["model"][key] for key in extension.KEYS if f"model.{key}" in own}
    after = extension.model_keys(before, asked)
    suggested |= {f"model.{key}": value for key, value in after.items()}

    is_longer = isinstance(after["seq_len"], int) and after["seq_len"] > before["seq_len"]
    if not (source and is_longer and extension.is_extension(before, after)):
        return
    if "train.batch_size" not in own:
        suggested["train.batch_size"] = extension.batch_size(source.config.batch_tokens, after["seq_len"])
    if not own & _DATA_KEYS:
        data = files.finite(asdict(source.config.data)) | {"phases": None}
        if source.corpus.phases:
            data["weights"] = list(source.corpus.phases[-1].shares)
        for key, value in data.items():
            if f"data.{key}" not in fixed:
                suggested.setdefault(f"data.{key}", value)


def _apply(inheritance: _Inheritance, values: Values, own: set[str], source_name: str) -> None:
    asked = flatten(values) | {"model.options": values["model"]["options"]}
    if any(key.startswith("model.options.") for key in own):
        own = own | {"model.options"}
    for key in sorted(own & inheritance.fixed.keys()):
        theirs = inheritance.fixed[key]
        if not _same(key, asked[key], theirs):
            way_on = "leave it unset"
            if key == "data.tokenizer":
                way_on += f"; {KEY} also takes one that only adds tokens to it"
            raise UserError(f"{key} is {theirs} in {source_name}, and cannot become {asked[key]}; {way_on}")
    suggested = {key: value for key, value in inheritance.suggested.items() if key not in own}
    for key, value in (inheritance.fixed | suggested).items():
        section, _, leaf = key.partition(".")
        values[section][leaf] = value


def _same(key: str, asked: Any, theirs: Any) -> bool:
    if key == "data.tokenizer" and asked not in (theirs, "bpe"):
        return tokenizer.load_tokenizer(asked).fingerprint == tokenizer.load_tokenizer(theirs).fingerprint
    return bool(files.finite(asked) == files.finite(theirs))  # which also makes a list of a tuple


def with_weights(config: Config) -> Config:
    """Download the weights of model.init_from if they are on the hub, and check them. The ranks need no network."""
    name = config.model.init_from
    if name is None:
        return config
    from ...trainer.checkpoint import of_any_family, pretrained  # which import torch

    patterns = (*open_model.FILES, *pretrained.WEIGHT_FILES)
    folder = Path(name) if Path(name).is_absolute() else hub.fetched(KEY, name, patterns, CHOICES)
    shape = replace(config.model, init_from=str(folder))
    if not Checkpoint(folder).exists and shape.architecture:
        of_any_family.stored_weights(folder, shape)
    elif not Checkpoint(folder).exists:
        paths = pretrained.located(folder, shape)
        if shape.tie_embeddings and pretrained.has_a_head_of_its_own(paths):
            say(f"warning: {name} says that its head is tied, but it differs from the embedding, so both are kept")
            shape = replace(shape, tie_embeddings=False)
            pretrained.located(folder, shape)
        for warning in open_model.what_is_unused(folder, name):
            say(printable(f"warning: {warning}"))
    return replace(config, model=shape)


def require_from_scratch(config: Config, command: str) -> Config:
    if config.model.init_from:
        raise UserError(
            f"{command} trains from scratch, so it cannot take {KEY}; try learning rates with train -m optim.lr=A,B"
        )
    return config
