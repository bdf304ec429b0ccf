"""From parsed arguments to a command's handler, with the checks that every command shares."""

import re
import shlex
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ...trainer.data.tokens.cache import claims
from ...trainer.errors import UserError
from ..config.compose import ComposedRequest, composed
from ..config.config_file import as_yaml
from ..config.hydra_calls import all_keys
from ..config.limits import require_option_within_limit
from ..config.request import Request
from ..config.resolve import resolved_values
from ..jobs.provenance import on_behalf_of
from ..stored.find import find_study
from ..terminal.output import say
from .command import Command, Outcome, Settings
from .table import COMMANDS


def dispatch(args: Namespace, overrides: tuple[str, ...], words: Sequence[str] | None = None) -> Outcome:
    """`words` is the whole command, as it would be typed after `widthwise`. Each run that it launches records that."""
    command = COMMANDS[args.command]
    for argument in command.arguments:
        require_option_within_limit(command.name, argument.names[0], getattr(args, argument.keyword))
    request = Request(overrides, getattr(args, "config_dir", None), getattr(args, "config_name", None))
    if getattr(args, "cfg", None):
        return _shown_config(command, composed(request))
    _require_readable(command, overrides)
    settings = tuple(word for word in overrides if "=" in word)
    _warn_of_foreign_keys(_reader_of_keys(command, args), replace(request, overrides=settings))
    with on_behalf_of(words), claims.keeping(), _explaining_a_lack_of_memory():
        try:
            return command.handle(args, request)
        except UserError as error:
            error.args = (_in_typed_terms(str(error), command, request),)
            raise


def _in_typed_terms(message: str, command: Command, request: Request) -> str:
    """The message without the key that it begins by blaming, if the user had no way to set that key and did not.

    A command that is given a model, such as `eval NAME`, reads it through the keys of a run that goes on from it.
    """
    blamed = re.match(r"(\w+\.\w+): ", message)
    trains = command.name in ("resume", "branch") or (
        command.settings is Settings.COMPOSED and command.name != "compare"
    )
    if not blamed or trains or request.config_name or blamed[1] not in all_keys() or request.names(blamed[1]):
        return message
    return message[blamed.end() :]


@contextmanager
def _explaining_a_lack_of_memory() -> Iterator[None]:
    """For the commands that compute in this process. PyTorch raises a RuntimeError for it."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not re.search("can't allocate memory|out of memory", str(error)):
            raise
        raise UserError(
            "there is not enough memory for that; lower the model's size, its context or the batch"
        ) from None


def _shown_config(command: Command, request: ComposedRequest) -> Outcome:
    """For `train`, the values that the run would use. The other commands put defaults of their own beneath them."""
    values = request.values()
    if command.name == "train":
        try:
            values = resolved_values(request, values)
        except UserError as error:
            say(f"warning: these are the values as given, since a run would stop here: {error}")
    return Outcome(values, as_yaml(values).rstrip())


def _require_readable(command: Command, overrides: tuple[str, ...]) -> None:
    if overrides and command.settings is Settings.NONE:
        hint = "; --steps takes commas, as in 20,30" if command.name == "average" and overrides[0].isdecimal() else ""
        raise UserError(f"{command.name} takes no overrides, but got {overrides[0]}{hint}")
    for word in overrides:
        if "=" not in word and command.bare_word_is:
            raise UserError(
                f"cannot read {word!r} as KEY=VALUE; did you mean {command.bare_word_is}{shlex.quote(word)}?"
            )


def _reader_of_keys(command: Command, args: Namespace) -> Command:
    """The command that the overrides will reach. To resume a study is to run its own command again."""
    study = find_study(args.run) if command.name == "resume" else None
    return COMMANDS.get(study.saved()["kind"], command) if study else command


def _warn_of_foreign_keys(command: Command, request: Request) -> None:
    """Name each typed key that this command never reads. It is not refused: scripts give one list to many."""
    owners = {other.sections[0]: other.name for other in COMMANDS.values() if other.sections}
    sections = set(command.sections)
    may_have_a_budget = request.config_name or any(key.startswith("auto.") for key in request.keys())  # noqa: SIM118
    if "auto" in sections and may_have_a_budget:  # `plan` then takes whatever `auto` would
        sections.update(COMMANDS["auto"].sections)
    for key in sorted(request.keys()):
        section = key.partition(".")[0]
        if section in owners:
            if section not in sections:
                say(f"warning: {key} has no effect on `{command.name}`; it is for `{owners[section]}`")
        elif not key.startswith(command.reads) or key.startswith(command.ignores):
            say(f"warning: {key} has no effect on `{command.name}`")
