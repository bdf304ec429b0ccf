"""launches.jsonl: what each launch was made from. The environment is never recorded, since it holds keys."""

import os
import platform
import re
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from ...trainer.config import Config, flatten
from ...trainer.cost import hardware
from ...trainer.errors import UserError
from ...trainer.run.folder import RunFolder
from ...trainer.run.lines import Lines

_SECRET_NAME = r"[A-Z0-9_]*(?:_KEY|TOKEN|SECRET|PASSWORD|WIDTHWISE_NOTIFY)"
_LITERAL = r"""["']?[^\s"'$`]+"""
_SECRET = re.compile(
    rf"\b{_SECRET_NAME}={_LITERAL}"
    rf"|--(?:token|password|api-key)[= ]+{_LITERAL}"
    r"|://[^/\s:@]+:[^/\s@$]+@"  # a password inside an address
    r"|\bwandb login\b[^;&|$]*\w{40}"
    r"|\b(?:hf|gh[opsu])_[A-Za-z0-9]{30,}\b|\b(?:github_pat|wandb_v1)_\w{30,}"
)


def _without_secrets(text: str) -> str:
    for name, value in os.environ.items():
        if re.fullmatch(_SECRET_NAME, name) and len(value) >= 16:
            text = text.replace(value, "[secret]")
    return _SECRET.sub("[secret]", text)


def require_no_secret(config: Config) -> None:
    for key, value in flatten(asdict(config)).items():
        if _without_secrets(str(value)) != str(value) and key != "eval.prompt":
            raise UserError(
                f"{key} holds a secret, and the config is saved with the run and sent to W&B. Export it in your "
                "shell, from which a job inherits it, or read it from a file in launch.setup."
            )


def _git(folder: Path) -> dict[str, Any] | None:
    def ask(*words: str) -> str:
        # A repository's own config could name a monitor program to run.
        command = ["git", "-c", "core.fsmonitor=false", "--no-optional-locks", *words]
        return subprocess.check_output(command, cwd=folder, text=True, stderr=subprocess.DEVNULL, timeout=20).strip()

    with suppress(OSError, subprocess.SubprocessError):
        return {"commit": ask("rev-parse", "HEAD"), "changed": bool(ask("status", "--porcelain", "-uno"))}
    return None


def _note(folder: RunFolder, kind: str, **facts: Any) -> None:
    (lines := Lines(folder.path / "launches.jsonl")).mend()
    lines.append({"kind": kind, "time": round(time.time(), 3), "host": socket.gethostname(), **facts})


def note_command(folder: RunFolder) -> None:
    """Where the command is typed."""
    source = Path(__file__).resolve().parents[2]
    commits = {"git": _git(Path.cwd()), "widthwise_git": _git(source) if (source / ".git").exists() else None}
    _note(folder, "command", command=["widthwise", *map(_without_secrets, sys.argv[1:])], cwd=os.getcwd(), **commits)


def note_machine(folder: RunFolder, config: Config) -> None:
    """Where the job runs, each time that it starts."""
    launch = config.launch
    machine = {"device": hardware.device_name(launch.device), "nodes": launch.nodes, "ranks": launch.ranks}
    machine |= {"cores": hardware.cores(), "memory_bytes": psutil.virtual_memory().total, "system": platform.platform()}
    packages = dict(sorted((one.name, one.version) for one in metadata.distributions() if one.name))
    _note(folder, "machine", hardware=machine, python=platform.python_version(), packages=packages)
