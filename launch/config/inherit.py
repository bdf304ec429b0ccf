"""`model.init_from` and `train.branch_from`: the source decides the model's shape and the tokenizer."""

import shlex
from contextlib import suppress
from dataclasses import asdict, replace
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
from ..stored.find import DAMAGE, find_run, model_checkpoint, names_a_model
from ..terminal.output import say
from . import extension, open_model
from .compose import Request, Values, compose
from .open_model import CHOICES as _CHOICES
from .open_model import KEY as _KEY

_FREE = ("seq_len", "z_loss", "init_from", "source")
_ONLY_AT_THE_START = ("model.init_std", "model.scale_residual_init")
_PRETRAINED_RATE, _PRETRAINED_MUON_RATE = 1e-4, 3e-4


def require_same_optimizer(have: str, asked: object, run: object) -> None:
    if asked is not None and asked != have:
        word = f"optim={asked}" if asked in ("adamw", "muon") else f"optim.algorithm={asked}"
        raise UserError(
            f"optim.algorithm is {have} in that run and cannot become {asked}, which cannot use its optimizer state. "
            f"To go on from its weights with a fresh state: widthwise train {_KEY}={shlex.quote(str(run))} {word} "
            "data.train=..."
        )


def _of_run(run: RunFolder, checkpoint: Path | None, muon: bool = False) -> tuple[dict[str, Any], dict[str, Any]]:
    saved = run.config()
    fixed = {f"model.{key}": value for key, value in asdict(saved.model).items() if key not in _FREE}
    fixed["data.tokenizer"] = run.corpus().tokenizer or saved.data.tokenizer
    source = checkpoint or model_checkpoint(run, None, _KEY)
    # The two optimizers' learning rates are in different units.
    lr = saved.optim.lr / 10 * (usual_rate(saved.model, muon) / usual_rate(saved.model, saved.optim.is_muon))
    suggested = {_KEY: str(source), "optim.lr": lr, "model.seq_len": saved.model.seq_len}
    suggested |= {"model.source": source_of(saved.model), "data.start_token": saved.data.start_token}
    return fixed, suggested | {"data.chat_template": learned_template(run)}


def source_of(shape: Shape) -> str | None:
    """Its model.source. The first release kept none, but the open model's folder may still be there."""
    if shape.source or not (shape.init_from and (folder := Path(shape.init_from) / "config.json").exists()):
        return shape.source
    return open_model.described(folder.parent, folder.parent.name)


def learned_template(run: RunFolder) -> str | None:
    """The chat template that it has been trained with here, if any."""
    data = run.config().data
    if not run.corpus().has_chats:
        return data.chat_template
    return templates.chosen(data.chat_template, run.tokenizer(), data.start_token)


def _of_model(name: str, seq_len: int | None, muon: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    fixed, suggested = open_model.keys(name, seq_len)
    return fixed, suggested | {"optim.lr": _PRETRAINED_MUON_RATE if muon else _PRETRAINED_RATE}


def _with_context(values: Values, own: set[str], fixed: Values, suggested: Values, run: RunFolder | None) -> None:
    """The length and RoPE are the source's unless they are set. An extension keeps a run's batch tokens and data."""
    before = {key: fixed.pop(f"model.{key}", suggested.get(f"model.{key}")) for key in extension.KEYS}
    asked = {key: values["model"][key] for key in extension.KEYS if f"model.{key}" in own}
    keys = extension.model_keys(before, asked)
    suggested |= {f"model.{key}": value for key, value in keys.items()}
    is_longer = isinstance(keys["seq_len"], int) and keys["seq_len"] > before["seq_len"]
    if not (run and is_longer and extension.is_extension(before, keys)):
        return
    if "train.batch_size" not in own:
        suggested["train.batch_size"] = extension.batch_size(run.config().batch_tokens, keys["seq_len"])
    if not own & {"data.train", "data"}:
        data = files.finite(asdict(run.config().data)) | {"phases": None}
        data["weights"] = list(run.corpus().shares_at(2**62)) if run.corpus().phases else data["weights"]
        suggested |= {f"data.{key}": value for key, value in data.items() if f"data.{key}" not in fixed | suggested}


def inherit(values: Values, request: Request) -> None:
    """Change `values` to the source's. What the user set to something else is refused, or else kept."""
    name, flat = str(values["model"]["init_from"]), flatten(values)
    path, own = Path(name).expanduser().absolute(), _own_keys(values, request) - {_KEY}
    muon, checkpoint = flat.get("optim.algorithm") == "muon", path if Checkpoint(path).exists else None
    if checkpoint and RunFolder(path.parent.parent).holds_run:
        run: RunFolder | None = RunFolder(path.parent.parent)
    elif names_a_model(name):
        run = None
    else:
        run = find_run(name) if RunFolder(path).holds_run or RunFolder(Path("runs") / name).holds_run else None
    if run and run.config().optim.is_muon and not own & {"optim", "optim.algorithm"}:
        fixed, suggested = _of_run(run, checkpoint, muon=True)
        suggested |= {"optim.algorithm": "muon", "optim.weight_decay": run.config().optim.weight_decay}
    else:
        seq_len = flat["model.seq_len"] if "model.seq_len" in own else None
        fixed, suggested = _of_run(run, checkpoint, muon) if run else _of_model(name, seq_len, muon)
    _with_context(values, own, fixed, suggested, run)
    if "data.tokenizer" not in fixed and "data.tokenizer" not in own:
        raise UserError(f"{_KEY}: {name} has no tokenizer.json; name its tokenizer with data.tokenizer=")
    _take(values, name, own, fixed, suggested)


def inherit_branch(values: Values, request: Request) -> None:
    """The parent's model, and its optimizer, batch, seed and data where the user has not set them."""
    path = Path(str(values["train"]["branch_from"])).expanduser().absolute()
    if not (run := RunFolder(path.parent.parent)).holds_run:
        if Checkpoint(path).exists:
            say(f"warning: {path} is not in a run folder, so its settings cannot be inherited; give all of them")
        return
    saved, own = flatten(files.finite(asdict(run.config()))), _own_keys(values, request)
    fixed = {key: value for key, value in _of_run(run, path)[0].items() if key not in _ONLY_AT_THE_START}
    if own & {"optim", "optim.algorithm"}:
        require_same_optimizer(saved["optim.algorithm"], values["optim"]["algorithm"], run.path)
    fixed["optim.algorithm"] = saved["optim.algorithm"]
    wanted: tuple[str, ...] = (
        "model.seq_len",
        "model.z_loss",
        "train.batch_size",
        "optim.",
        "fp8.",
        "data.mask_documents",
        "data.end_token",
        "data.start_token",
        "data.chat_template",
        "model.source",
    )
    wanted += () if own & {"data.train", "data"} else ("data.",)
    suggested = {key: value for key, value in saved.items() if key.startswith(wanted) and key not in fixed}
    suggested |= {
        f"optim.{key}": getattr(run.recovery().applied_to(run.config().optim), key) for key in ("lr", "clip", "beta2")
    }
    if suggested.pop("data.phases", None) or ("data.weights" in suggested and run.corpus().phases):
        with suppress(*DAMAGE):  # a corrupt checkpoint is named later
            suggested["data.weights"] = list(
                run.corpus().shares_at(Checkpoint(path).progress().tokens // saved["model.seq_len"] + 1)
            )
    _with_context(values, own, fixed, suggested, run)
    if "seed" not in own:
        values["seed"] = saved["seed"]
    _take(values, run.path.name, own, fixed, suggested)


def _own_keys(values: Values, request: Request) -> set[str]:
    """Those that the user set, by an override, a group or a file."""
    flat, defaults = flatten(values), flatten(compose(Request()))
    if flat.get("optim.algorithm") == "muon":  # which has defaults of its own
        defaults = flatten(compose(Request(("optim=muon",)))) | {"optim.algorithm": defaults["optim.algorithm"]}
    sizes = {"model.width", "model.depth"} if "model" in request.keys() else set()  # noqa: SIM118
    return request.keys() | sizes | {key for key in flat if flat[key] != defaults.get(key)}


def _take(values: Values, name: str, own: set[str], fixed: Values, suggested: Values) -> None:
    flat = flatten(values)
    for key in sorted(own & fixed.keys()):
        if not _same(key, flat[key], fixed[key]):
            raise UserError(f"{key} is {fixed[key]} in {name}, and cannot become {flat[key]}; leave it unset")
    for key, value in (fixed | {key: value for key, value in suggested.items() if key not in own}).items():
        section, _, leaf = key.partition(".")
        values[section][leaf] = value


def _same(key: str, asked: Any, theirs: Any) -> bool:
    if key == "data.tokenizer" and asked not in (theirs, "bpe"):
        return tokenizer.load_tokenizer(asked).fingerprint == tokenizer.load_tokenizer(theirs).fingerprint
    return bool((tuple(asked) if isinstance(asked, list) else asked) == theirs)


def with_weights(config: Config) -> Config:
    """Download them if they are on the hub, and check them. The ranks get a folder, and need no network."""
    if (name := config.model.init_from) is None:
        return config
    from ...trainer.checkpoint import pretrained  # which imports torch

    patterns = (*open_model.FILES, *pretrained.WEIGHT_FILES)
    folder = Path(name) if Path(name).is_absolute() else hub.fetched(_KEY, name, patterns, _CHOICES)
    if not Checkpoint(folder).exists:
        pretrained.located(folder, config.model)
    return replace(config, model=replace(config.model, init_from=str(folder)))


def require_from_scratch(config: Config, command: str) -> Config:
    if config.model.init_from:
        raise UserError(
            f"{command} trains from scratch, so it cannot take {_KEY}; try learning rates with train -m optim.lr=A,B"
        )
    return config
