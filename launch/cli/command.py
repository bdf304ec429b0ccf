"""What a command is made of, and what it gives back."""

from argparse import Namespace
from dataclasses import dataclass
from enum import Enum, auto
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, cast

if TYPE_CHECKING:
    from ..config.request import Request


class Outcome(NamedTuple):
    data: dict[str, Any]  # for --json, and for Python
    text: str
    succeeded: bool = True
    should_retry: bool = False  # a scheduler should run the command again


class Argument:
    """A positional argument or an option, as `argparse`'s `add_argument` takes it."""

    def __init__(self, *names: str, **details: Any) -> None:
        self.names = names
        self.details = details

    @property
    def is_option(self) -> bool:
        return self.names[0].startswith("--")

    @property
    def keyword(self) -> str:
        """Its name in Python."""
        return self.names[0].removeprefix("--").replace("-", "_")


class Settings(Enum):
    """What a command makes of KEY=VALUE."""

    NONE = auto()
    CHANGES = auto()  # they change the config of something that is stored
    COMPOSED = auto()  # they make a new config, with groups and perhaps a config file


@dataclass(frozen=True)
class Command:
    name: str
    summary: str
    handler: str  # MODULE.FUNCTION in this folder; it takes the parsed arguments and the request
    arguments: tuple[Argument, ...] = ()
    settings: Settings = Settings.NONE
    sections: tuple[str, ...] = ()  # the commands' own sections of the config that it reads; the first is its own
    reads: tuple[str, ...] = ("",)  # the beginnings of the run's keys that it reads
    ignores: tuple[str, ...] = ()  # and of those among them that it sets by itself, or has no use for
    bare_word_is: str | None = None  # what a word without = was probably meant to follow

    def handle(self, args: Namespace, request: "Request") -> Outcome:
        """Its handler is imported only now, so that `widthwise --help` is instant."""
        module, _, function = self.handler.partition(".")
        return cast(Outcome, getattr(import_module(f".{module}", __package__), function)(args, request))
