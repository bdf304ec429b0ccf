"""What a user typed: overrides in Hydra's grammar, and perhaps a config file of their own."""

import itertools
import math
import os
import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import OverrideParseException

from ...trainer.config import Trait, keys_with
from ...trainer.errors import UserError
from . import limits
from .sections import Sections

Values = dict[str, Any]

_LIST_KEYS = ("data.train", "data.val", "launch.options", "launch.hosts", "launch.wrapper", "launch.srun_options")
_NEEDS_HYDRA = re.compile(r"""['"{\\]|\],\s*\[""")  # a list with quotes, options or several values


@dataclass(frozen=True)
class Request:
    """What a user asked for on the command line. `compose.composed` turns it into values."""

    overrides: tuple[str, ...] = ()
    config_dir: str | None = None
    config_name: str | None = None
    default_keys: frozenset[str] = field(default=frozenset(), compare=False)  # set by `beneath`, and not by the user

    def plus(self, *overrides: str) -> "Request":
        """With these overrides after its own."""
        return Request((*self.overrides, *overrides), self.config_dir, self.config_name, self.default_keys)

    def beneath(self, *overrides: str) -> "Request":
        """With these as defaults that the user's own overrides beat."""
        own = self.keys()
        kept = [override for override in overrides if override.partition("=")[0] not in own]
        default_keys = self.default_keys | {key_of(override) for override in kept}
        return Request((*kept, *self.overrides), self.config_dir, self.config_name, default_keys)

    def keys(self) -> set[str]:
        """The keys and groups that its overrides name."""
        return {key_of(override) for override in self.overrides}

    def names(self, key: str) -> bool:
        """Whether one of its overrides names that key or group."""
        return any(key_of(override) == key for override in self.overrides)

    @property
    def config_file(self) -> Path | None:
        """The user's own config file, if they have named one that exists."""
        if not self.config_name:
            return None
        path = Path(self.config_dir or ".", f"{self.config_name.removesuffix('.yaml')}.yaml")
        return path if path.is_file() else None


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def quoted(text: str) -> str:
    """`text` as the value of an override."""
    return QuotedString(text, Quote.single).with_quotes()


@cache
def _text_keys() -> tuple[str, ...]:
    return keys_with(Trait.TEXT) + keys_with(Trait.TEXT, Sections)


def _in_hydras_grammar(override: str, sweeping: bool) -> str:
    """With text and lists of files in quotes, so that a user need not know what Hydra would make of them."""
    key, equals, value = override.partition("=")
    if key == "+experiment":  # the usual Hydra spelling, though this group is declared already
        return override[1:]
    is_list = key in _LIST_KEYS and value.startswith("[") and value.endswith("]") and not os.path.exists(value)
    if is_list:
        if value == "[]" or _NEEDS_HYDRA.search(value):
            return override
        names = [quoted(name.strip()) for name in value[1:-1].split(",")]
        return f"{key}=[{','.join(names)}]"
    is_text = bool(equals) and key in _text_keys() and value != "null" and not value.startswith(("'", '"'))
    is_swept = sweeping and "," in value and not os.path.exists(value)
    return f"{key}={quoted(value)}" if is_text and not is_swept else override


def parse_override(override: str, sweeping: bool = False) -> Override:
    """`sweeping` allows several values, as in `train -m`."""
    override = _in_hydras_grammar(override, sweeping)
    try:
        parsed = OverridesParser.create().parse_overrides([override])[0]
    except OverrideParseException:
        message = f"cannot read {override!r}: write KEY=VALUE, with text that has spaces in quotes"
        if override.endswith(".yaml"):
            message += f"; a config file is -cd {Path(override).parent} -cn {Path(override).stem}"
        raise UserError(message) from None
    if parsed.is_sweep_override() and not sweeping:
        raise UserError(f"{override} gives several values; add -m to run each, or quote it if it is one")
    return parsed


def override_values(overrides: tuple[str, ...]) -> Values:
    """Plain KEY=VALUE overrides, by dotted key."""
    values = {parsed.key_or_group: parsed.value() for parsed in map(parse_override, overrides)}
    limits.require_values_within_limits(values)
    return values


def expand(request: Request) -> list[Request]:
    """Hydra's multirun: one request for each combination of the swept values."""
    choices = []
    for override in request.overrides:
        parsed = parse_override(override, sweeping=True)
        if not parsed.is_sweep_override():
            choices.append([override])
        elif parsed.is_discrete_sweep():
            values = itertools.islice(parsed.sweep_string_iterator(), limits.JOBS + 1)  # a range may be endless
            choices.append([f"{parsed.get_key_element()}={value}" for value in values])
        else:
            raise UserError(f"{override} is not a list of values; -m takes a,b,c or range(...)")
    if math.prod(map(len, choices)) > limits.JOBS:
        raise UserError(f"-m would start more runs than its limit of {limits.JOBS:,}")
    return [
        Request(overrides, request.config_dir, request.config_name, request.default_keys)
        for overrides in itertools.product(*choices)
    ]
