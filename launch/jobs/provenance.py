"""launches.jsonl: what each launch was made from. The environment is never recorded, since it holds keys."""

import os
import platform
import re
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from ...trainer.config import Config, flatten
from ...trainer.cost import hardware
from ...trainer.errors import UserError
from ...trainer.run.folder import RunFolder
from ...trainer.run.lines import Lines
from .release import release

_SECRET_NAME = r"[A-Z0-9_]*(?:_KEY|TOKEN|SECRET|PASSWORD|WIDTHWISE_NOTIFY)"
_LITERAL = r"""["']?[^\s"'$`]+"""
_SECRET = re.compile(
    rf"\b{_SECRET_NAME}={_LITERAL}"
    rf"|--(?:token|password|api-key)[= ]+{_LITERAL}"
    r"|://[^/\s:@]+:[^/\s@$]+@"  # a password inside an address
    r"|\bwandb login\b[^;&|$]*\w{40}"
    r"|\b(?:hf|gh[opsu])_[A-Za-z0-9]{30,}\b|\b(?:github_pat|wandb_v1)_\w{30,}"
)


# The words of the command in hand. A Python program's own sys.argv says nothing of it, and may hold secrets.
_command: ContextVar[Sequence[str] | None] = ContextVar("command", default=None)


@contextmanager
def on_behalf_of(words: Sequence[str] | None) -> Iterator[None]:
    """The launches made meanwhile are recorded as those of `widthwise WORDS`."""
    token = _command.set(words)
    try:
        yield
    finally:
        _command.reset(token)


def _secrets_in_environment() -> list[str]:
    return [value for name, value in os.environ.items() if len(value) >= 16 and re.fullmatch(_SECRET_NAME, name)]


def _without_secrets(text: str, known: list[str]) -> str:
    """With the `known` secrets, and whatever has the form of one, blotted out."""
    for secret in known:
        text = text.replace(secret, "[secret]")
    return _SECRET.sub("[secret]", text)


def require_no_secret(config: Config) -> None:
    known = _secrets_in_environment()
    for key, value in flatten(asdict(config)).items():
        if _without_secrets(str(value), known) != str(value) and key != "eval.prompt":
            raise UserError(
                f"{key} holds a secret, and the config is saved with the run and sent to W&B. Export it in your "
                "shell, from which a job inherits it, or read it from a file in launch.setup."
            )


def _git(folder: Path) -> dict[str, Any] | None:
    """The commit of the repository that holds `folder`, and whether its files have been changed since."""

    def ask(*words: str) -> str:
        # A repository's own config could name a monitor program to run.
        command = ["git", "-c", "core.fsmonitor=false", "--no-optional-locks", *words]
        return subprocess.check_output(command, cwd=folder, text=True, stderr=subprocess.DEVNULL, timeout=20).strip()

    with suppress(OSError, subprocess.SubprocessError):
        return {"commit": ask("rev-parse", "HEAD"), "changed": bool(ask("status", "--porcelain", "-uno"))}
    return None


def _note(folder: RunFolder, kind: str, **facts: Any) -> None:
    lines = Lines(folder.path / "launches.jsonl")
    lines.mend()
    lines.append({"kind": kind, "time": round(time.time(), 3), "host": socket.gethostname(), **facts})


def note_command(folder: RunFolder) -> None:
    """Record the command and the commits, on the machine where it is typed."""
    source = Path(__file__).resolve().parents[2]
    commits = {"git": _git(Path.cwd()), "widthwise_git": _git(source) if (source / ".git").exists() else None}
    words = _command.get()
    known = _secrets_in_environment()
    command = None if words is None else ["widthwise", *(_without_secrets(word, known) for word in words)]
    _note(folder, "command", command=command, cwd=os.getcwd(), release=release(), **commits)


def release_of_command(folder: RunFolder) -> str | None:
    """The Widthwise of the command that started the run's latest job, if that was recorded."""
    commands = [row for row in Lines(folder.path / "launches.jsonl").rows() if row.get("kind") == "command"]
    return commands[-1].get("release") if commands else None


@cache  # a study asks for each of its trials, and reading them takes a fifth of a second
def _packages() -> dict[str, str]:
    return dict(sorted((one.name, one.version) for one in metadata.distributions() if one.name))


def note_machine(folder: RunFolder, config: Config) -> None:
    """Record the hardware and the packages where the job runs, each time that it starts."""
    launch = config.launch
    machine = {"device": hardware.device_name(launch.device), "nodes": launch.nodes, "ranks": launch.ranks}
    machine |= {"cores": hardware.cores(), "memory_bytes": psutil.virtual_memory().total, "system": platform.platform()}
    _note(folder, "machine", hardware=machine, python=platform.python_version(), packages=_packages())
