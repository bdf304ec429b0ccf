"""Plain values into config dataclasses, and what those dataclasses say about their keys."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from typing import Annotated, Any, NamedTuple, TypeVar, cast, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from ...model.shape import Trait
from ..errors import UserError
from .keys import Config
from .unknown_keys import unknown_key

T = TypeVar("T")
_NO_TRAITS = Trait(0)


# Building one takes 20 ms, and the dashboard reads hundreds of configs.
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


class _Declaration(NamedTuple):
    key: str  # dotted
    default: Any  # MISSING if it has none
    traits: Trait  # its own and those of its section


def _declarations(kind: Any, prefix: str = "", inherited: Trait = _NO_TRAITS) -> Iterator[_Declaration]:
    """Yield each key that the dataclass `kind` declares, and those of the sections in it."""
    for field in fields(kind):
        field_type = field.type
        traits = inherited
        if get_origin(field_type) is Annotated:
            field_type, *annotations = get_args(field_type)
            for annotation in annotations:
                if isinstance(annotation, Trait):
                    traits |= annotation
        if is_dataclass(field_type):
            yield from _declarations(field_type, f"{prefix}{field.name}.", traits)
        else:
            yield _Declaration(prefix + field.name, field.default, traits)


def keys_of(kind: Any, prefix: str = "") -> list[str]:
    """Return the dotted keys of a config dataclass."""
    return [declared.key for declared in _declarations(kind, prefix)]


def keys_with(trait: Trait, kind: Any = Config) -> tuple[str, ...]:
    """Return the dotted keys that have that trait."""
    return tuple(declared.key for declared in _declarations(kind) if trait in declared.traits)


def later_keys(kind: Any, prefix: str = "") -> dict[str, Any]:
    """Return the keys that were added after the first release, with the values that give that release's behaviour."""
    return {key: default for key, default, _ in _declarations(kind, prefix) if default is not MISSING}


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested values by their dotted keys."""
    flat = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = value
    return flat


def parse(kind: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Return plain values as the dataclass `kind`, or raise a UserError that names each bad key."""
    try:
        return cast(T, _adapter(kind).validate_python(values))
    except ValidationError as invalid:
        raise UserError(_explain(invalid, keys_of(kind, prefix), prefix)) from None


def _explain(invalid: ValidationError, keys: list[str], prefix: str) -> str:
    """Put pydantic's errors in the user's terms, with one line for each bad key."""
    problems: dict[str, str] = {}
    for error in invalid.errors():
        # The path may go on past a key, into a branch of its union or an entry of its list.
        path = prefix + ".".join(map(str, error["loc"]))
        key = next((known for known in keys if path.startswith(f"{known}.")), path)
        is_within_key = key != path

        if error["type"] == "unexpected_keyword_argument":
            problems[key] = f"{key} has no option {error['loc'][-1]}" if is_within_key else unknown_key(key, keys)
        elif error["type"] == "missing":
            problems[key] = f"an entry of {key} lacks {error['loc'][-1]}" if is_within_key else f"{key} is not set"
        elif error["type"] == "value_error":  # from a `__post_init__`, which has its own words
            problems[key] = str(error["ctx"]["error"])
        else:
            wanted = error["msg"].removeprefix("Input ")
            if key in problems:  # each branch of a union has its own error
                problems[key] += f", or {wanted}"
            else:
                problems[key] = f"{key}={error['input']!r} {wanted}"
    return "\n".join(problems.values())
