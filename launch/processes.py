"""Starting child processes."""

import subprocess
import sys
from pathlib import Path

# A queued job script outlives an upgrade, and people look for these in `ps`, so they are released paths that stay.
CLI = "widthwise.launch.cli"
ENTRY = "widthwise.launch.jobs.entry"


def deaf_to(*signals: str) -> list[str]:
    """A prefix for a command. Slurm may signal every process of a job, and only the job should act on that."""
    return ["sh", "-c", f'trap "" {" ".join(signals)}; exec "$@"', "sh"]


def python_module(module: str, *arguments: str, python: str | None = None) -> list[str]:
    """The command that runs a module, by default with this Python. With -P, a user's files cannot shadow a module."""
    return [python or sys.executable, "-P", "-m", module, *arguments]


def start_detached(command: list[str], log: Path) -> int:
    """Start a process in a session of its own, which no terminal can end. Returns its id."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as out:
        return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=out, start_new_session=True).pid
