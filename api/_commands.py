"""Each command as a function. It takes the command's words, and its options as keywords, and returns its JSON."""

import argparse
import json
import os
from collections.abc import Callable
from typing import Any, NoReturn

from ._src.trainer.errors import RunError, UserError

Word = str | os.PathLike[str]


class FailedError(RunError):
    """A run failed or diverged, or a study found no answer. `result` is what --json prints all the same."""

    def __init__(self, message: str, result: dict[str, Any]) -> None:
        super().__init__(message)
        self.result = result


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{self.prog}: {message}")


def _flags(options: dict[str, Any]) -> list[str]:
    flags = []
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            flags.append(flag)
        elif isinstance(value, list | tuple):
            flags.append(f"{flag}={','.join(map(str, value))}")
        elif value is not None and value is not False:
            flags.append(f"{flag}={value}")
    return flags


def _run(command: str, words: tuple[Word, ...], options: dict[str, Any]) -> dict[str, Any]:
    from ._src.launch.cli.commands import dispatch
    from ._src.launch.cli.main import build_parser
    from ._src.trainer.files import finite

    args, overrides = build_parser(_Parser).parse_known_args([command, "--json", *map(str, words), *_flags(options)])
    if unknown := [word.partition("=")[0] for word in overrides if word.startswith("-")]:
        raise UserError(f'{command} has no option {unknown[0]}; a setting is a string, such as "train.steps=50"')
    try:
        outcome = dispatch(args, tuple(overrides))
    except OSError as error:
        raise UserError(str(error)) from error
    result = json.loads(json.dumps(finite(outcome.data)))
    if not outcome.succeeded:
        raise FailedError(result.get("message") or outcome.text, result)
    return result


def _function(command: str) -> Callable[..., dict[str, Any]]:
    def call(*words: Word, **options: Any) -> dict[str, Any]:
        return _run(command, words, options)

    call.__name__ = call.__qualname__ = command.replace("-", "_")
    call.__doc__ = f"Run `widthwise {command}`, and return what its --json prints. Its --help lists the options."
    return call


auto = _function("auto")
train = _function("train")
resume = _function("resume")
branch = _function("branch")
average = _function("average")
clean = _function("clean")
runs = _function("runs")
logs = _function("logs")
stop = _function("stop")
dashboard = _function("dashboard")
report = _function("report")
workspace = _function("workspace")
upload = _function("upload")
prepare = _function("prepare")
eval = _function("eval")
sample = _function("sample")
export = _function("export")
sweep = _function("sweep")
ladder = _function("ladder")
forecast = _function("forecast")
coord_check = _function("coord-check")
transfer = _function("transfer")
spikes = _function("spikes")
critical_batch = _function("critical-batch")
ablate = _function("ablate")
plan = _function("plan")
bench = _function("bench")
