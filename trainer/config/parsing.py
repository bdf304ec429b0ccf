"""Plain values into config dataclasses, and what those dataclasses say about their keys."""

import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from typing import Annotated, Any, TypeVar, cast, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from ...model.shape import Trait
from ..errors import UserError
from .keys import Config

T = TypeVar("T")
_NONE = Trait(0)
_ELSEWHERE_CALLED = {
    "learning_rate": "lr",
    "hidden_size": "width",
    "layers": "depth",
    "context": "seq_len",
    "heads": "head_dim",
    "kv_heads": "kv_group",
}


# Building one takes 20 ms, and the dashboard reads hundreds of configs.
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def _declarations(kind: Any, prefix: str = "", inherited: Trait = _NONE) -> Iterator[tuple[str, Any, Trait]]:
    """Each key's dotted name, default and traits, which include those of its section."""
    for one in fields(kind):
        declared, *notes = get_args(one.type) if get_origin(one.type) is Annotated else (one.type,)
        traits = inherited
        for note in notes:
            if isinstance(note, Trait):
                traits |= note
        if is_dataclass(declared):
            yield from _declarations(declared, f"{prefix}{one.name}.", traits)
        else:
            yield prefix + one.name, one.default, traits


def keys_of(kind: Any, prefix: str = "") -> list[str]:
    """The dotted keys of a config dataclass."""
    return [key for key, _, _ in _declarations(kind, prefix)]


def keys_with(trait: Trait, kind: Any = Config) -> tuple[str, ...]:
    return tuple(key for key, _, traits in _declarations(kind) if trait in traits)


def later_keys(kind: Any, prefix: str = "") -> dict[str, Any]:
    """The keys that were added after the first release, with the values that mean its behaviour."""
    return {key: default for key, default, _ in _declarations(kind, prefix) if default is not MISSING}


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in values.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value})
    return flat


def unknown_key(key: str, known: Iterable[str]) -> str:
    """The message for a key that does not exist, with the nearest ones that do."""
    known = list(known)
    leaf = key.rpartition(".")[2]
    leaf = _ELSEWHERE_CALLED.get(leaf, leaf)
    near = [k for k in known if k.rpartition(".")[2] == leaf] or difflib.get_close_matches(key, known, 1)
    hint = f"did you mean {' or '.join(near)}?" if near else "`widthwise train --cfg job` lists the keys"
    return f"there is no config key {key}; {hint}"


def parse(kind: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Plain values into the dataclass `kind`, or a UserError that names each bad key."""
    try:
        return cast(T, _adapter(kind).validate_python(values))
    except ValidationError as invalid:
        keys = keys_of(kind, prefix)
        problems: dict[str, str] = {}
        for error in invalid.errors():
            path = prefix + ".".join(map(str, error["loc"]))
            key = next((k for k in keys if path.startswith(f"{k}.")), path)  # drop a union's branch
            if error["type"] == "unexpected_keyword_argument":
                problems[key] = unknown_key(key, keys) if key == path else f"{key} has no option {error['loc'][-1]}"
            elif error["type"] == "value_error":
                problems[key] = str(error["ctx"]["error"])
            elif error["type"] == "missing":
                problems[key] = f"{key} is not set" if key == path else f"an entry of {key} lacks {error['loc'][-1]}"
            else:
                wanted = error["msg"].removeprefix("Input ")
                before = problems.get(key)
                problems[key] = f"{before}, or {wanted}" if before else f"{key}={error['input']!r} {wanted}"
        raise UserError("\n".join(problems.values())) from None
