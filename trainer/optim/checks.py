"""Checks that need no tensor values: names and hyperparameters."""

import ctypes
import math
from collections import Counter
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from .errors import (
    DuplicateNameError,
    EmptyNameError,
    ExtraNameError,
    HyperparameterError,
    MissingNameError,
    OptimizerError,
    OverlapError,
    PartitionError,
)
from .update import Hyper


def _distinct(names: Iterable[str], where: str) -> set[str]:
    """Return the names as a set, or raise if one is empty, repeated or no string. `where` names the argument."""
    if isinstance(names, str):
        raise PartitionError(f"{where} must be a collection of names, not the string {names!r}")
    counts = Counter(names)
    for name, count in counts.items():
        if not isinstance(name, str):
            raise PartitionError(f"{where} must hold names, not a {type(name).__name__}")
        if not name:
            raise EmptyNameError(f"{where} has an empty name")
        if count > 1:
            raise DuplicateNameError(f"{where} repeats {name!r}")
    return set(counts)


def by_name(named_parameters: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Return the parameters in the order of their names, which is the order of every sum and check."""
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise OptimizerError("expected (name, parameter) pairs: pass model.named_parameters()")
    _distinct([name for name, _ in pairs], "named_parameters")
    first_name: dict[int, str] = {}
    for name, parameter in pairs:
        if id(parameter) in first_name:
            raise DuplicateNameError(f"{first_name[id(parameter)]!r} and {name!r} are the same tensor")
        first_name[id(parameter)] = name
        if parameter.is_complex():
            raise OptimizerError(f"{name}: complex parameters are not supported")
    return dict(sorted(pairs, key=lambda pair: pair[0]))


def known(names: Collection[str], parameters: Collection[str], where: str) -> set[str]:
    """Return the names as a set, or raise if one is not among `parameters`. `where` names the argument."""
    group = _distinct(names, where)
    if extra := sorted(group.difference(parameters)):
        raise ExtraNameError(f"{where} names no parameter with {extra}")
    return group


def undecayed(
    parameters: dict[str, Tensor], decay: Collection[str] | None, no_decay: Collection[str] | None
) -> set[str]:
    """Return the names that get no weight decay. A group left out is the rest; with neither, it is gains and biases."""
    if decay is None:
        if no_decay is None:
            return {name for name, parameter in parameters.items() if parameter.ndim < 2}
        return known(no_decay, parameters, "no_decay")
    if no_decay is None:
        return parameters.keys() - known(decay, parameters, "decay")

    # Both are given, so they must divide the trainable parameters between them.
    not_decayed = known(no_decay, parameters, "no_decay")
    decayed = known(decay, parameters, "decay")
    rest = parameters.keys() - decayed
    if in_both := sorted(decayed & not_decayed):
        raise OverlapError(f"in both decay and no_decay: {in_both}")
    if in_neither := sorted(name for name in rest - not_decayed if parameters[name].requires_grad):
        raise MissingNameError(f"in neither decay nor no_decay: {in_neither}")
    return rest


def rounded(value: float, dtype: torch.dtype) -> float:
    """Return the value as fp32 or fp64 arithmetic sees it."""
    return ctypes.c_float(value).value if dtype == torch.float32 else value


def _require(name: str, value: float, in_range: bool, range_in_words: str) -> None:
    if not (in_range and math.isfinite(value)):
        raise HyperparameterError(f"{name} must be finite and {range_in_words}, not {value}")


def check_hyper(hyper: Hyper, dtypes: Collection[torch.dtype]) -> None:
    """Raise if a hyperparameter is out of range, or if the decay would do nothing or everything in one of `dtypes`."""
    _require("lr", hyper.lr, hyper.lr > 0, "above 0")
    _require("beta1", hyper.beta1, 0 <= hyper.beta1 < 1, "in [0, 1)")
    _require("beta2", hyper.beta2, 0 <= hyper.beta2 < 1, "in [0, 1)")
    _require("eps", hyper.eps, hyper.eps > 0, "above 0")
    _require("weight_decay", hyper.weight_decay, hyper.weight_decay >= 0, "0 or more")
    if not hyper.weight_decay:
        return
    for dtype in dtypes:
        product = rounded(hyper.lr * hyper.weight_decay, dtype)
        if not 0 < product < 1:
            raise HyperparameterError(
                f"lr x weight_decay must lie strictly between 0 and 1, "
                f"but {hyper.lr} x {hyper.weight_decay} rounds to {product} in {dtype}"
            )


def check_transform(scale: float, clip: float | None) -> None:
    """Raise if a step's gradient scale or its clip is out of range."""
    if not 0 <= scale <= 1:
        raise HyperparameterError(f"scale must be in [0, 1], not {scale}")
    if clip is not None and not 0 < clip < math.inf:
        raise HyperparameterError(f"clip must be finite and above 0, or None, not {clip}")
