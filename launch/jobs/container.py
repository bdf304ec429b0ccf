"""launch.wrapper and launch.python: running a job's Python inside a container, or just another Python.

Under Slurm and over SSH all of a node's job runs inside. On this machine the job is the user's own command, so only its
ranks do.
"""

import shlex
import subprocess
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from ...trainer.config import LaunchConfig
from ...trainer.errors import UserError
from ...trainer.run.failure import failure_line
from ...trainer.run.folder import RunFolder
from ..processes import ENTRY, deaf_to, python_module
from ..terminal.output import say
from . import release

_PROBE_SECONDS = 600  # a runtime may have to fetch its image first
_NO_WIDTHWISE = (
    "the job's Python is missing, or has no Widthwise, or an older version than the command's. Install this version "
    "there, and name that Python with launch.python"
)


def words_of(key: str, value: str | Sequence[str] | None) -> list[str]:
    """The words of a key that may be a list, or one text with a shell's quotes. Nothing in it is expanded."""
    try:
        words = shlex.split(value) if isinstance(value, str) else list(value or ())
    except ValueError as error:
        raise UserError(f"{key} cannot be split into words: {str(error).lower()}") from None
    if not all(word.isprintable() for word in words):
        raise UserError(f"{key} must be one line")
    return words


def wrapper_of(launch: LaunchConfig) -> list[str]:
    words = words_of("launch.wrapper", launch.wrapper)
    if len(words) == 1 and " " in words[0] and not Path(words[0]).exists():  # a whole command, as a list's one entry
        return words_of("launch.wrapper", words[0])
    return words


def is_asked_for(launch: LaunchConfig) -> bool:
    return bool(launch.wrapper or launch.python)


def require_widthwise_inside(launch: LaunchConfig) -> None:
    """Refuse a wrapper or a Python that cannot run this machine's ranks, and warn of another version."""
    if is_asked_for(launch):
        _probe((*wrapper_of(launch), *python_module(release.__name__, python=launch.python)))


@cache  # a study asks for each of its trials
def _probe(command: tuple[str, ...]) -> None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, input="", timeout=_PROBE_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(f"launch.wrapper or launch.python cannot be run: {error}") from None
    if done.returncode or not done.stdout.strip():
        said = (done.stderr.strip() or "nothing").splitlines()[-1]
        raise UserError(f"launch.wrapper has failed, or {_NO_WIDTHWISE}. `{shlex.join(command)}` said: {said}")
    if warning := release.mismatch("the ranks' Python", done.stdout.split()[-1], release.release()):
        say(f"warning: {warning}")


def around_ranks(launch: LaunchConfig, folder: Path, command: list[str], variables: Mapping[str, str]) -> list[str]:
    """The ranks' command under launch.wrapper. Those variables reach it even if the wrapper clears the environment."""
    unseen = failure_line(f"the ranks cannot see {folder}; have launch.wrapper mount it at that path", final=True)
    guard = [
        "sh",
        "-c",
        'test -e "$1" && shift && exec "$@"; printf "%s\\n" "$0"; exit 1',
        unseen,
        str(folder / "config.yaml"),
    ]
    assignments = [f"{name}={value}" for name, value in variables.items()]
    return [*deaf_to("USR1", "HUP", "TERM"), *wrapper_of(launch), "env", *assignments, *guard, *command]


def node_function(launch: LaunchConfig, folder: Path, variables: Sequence[str]) -> list[str]:
    """The lines of the bash function `on_node`, which runs a node's job and passes its own arguments on to it.

    Those `variables` reach the job even if the wrapper clears the environment.
    """
    run = RunFolder(folder)
    passed_on = [f'${{{name}+"{name}=${name}"}}' for name in variables]
    # An older Widthwise would only say that it does not know some key.
    if_present = f'"$1" -P -c "import {release.__name__}" && exec "$@"; printf "\\n%s\\n" "$0"; exit 1'
    guard = ["sh", "-c", if_present, failure_line(_NO_WIDTHWISE, final=True)]
    job = python_module(ENTRY, str(folder), python=launch.python)
    wrapper = wrapper_of(launch)
    no_wrapper = shlex.quote(failure_line(f"launch.wrapper: a node has no program {''.join(wrapper[:1])}", final=True))
    finding = [f"  type {shlex.quote(word)} >/dev/null || {{ echo {no_wrapper}; return 1; }}" for word in wrapper[:1]]
    return [
        "on_node() {",
        *finding,
        "  # A container's runtime may die of a signal or keep it to itself, so it reaches the job as a file too.",
        f"  trap {touching(run.requeue_request)} USR1",
        f"  trap {touching(run.stop_request)} TERM",
        "  (",
        "    trap '' USR1 TERM HUP",
        f"    exec {shlex.join([*wrapper, 'env'])} \\",
        *(f"      {variable} \\" for variable in passed_on),
        f"      {shlex.join(guard)} \\",
        f'      {shlex.join(job)} "$@"',
        "  ) &",
        "  while kill -0 $! 2>/dev/null; do wait $!; done",
        "  wait $!",
        "}",
    ]


def touching(path: Path) -> str:
    """The command that makes that file, as one word for `trap`."""
    return shlex.quote(shlex.join(["touch", str(path)]))
