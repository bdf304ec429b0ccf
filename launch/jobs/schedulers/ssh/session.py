"""One node's life on one host: the ssh connection, and the script that it runs there.

The script goes over standard input, so it needs no quoting for the host's login shell, and no secret shows in `ps`.
After it come empty lines. When those stop, for whatever reason, the node saves and ends, and so none is left behind.
"""

import math
import os
import re
import shlex
import subprocess
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from .....trainer.config import LaunchConfig
from .....trainer.cost.hardware import HOST_VARIABLE
from .....trainer.errors import UserError
from .....trainer.run.folder import RunFolder
from ... import container
from ...network import patience
from ...record import LOG
from ..base import USUAL_GRACE

# The variables of the user's shell that the nodes get too. All others are the hosts' own.
_FORWARDED = re.compile(r"(WIDTHWISE|WANDB|HF|AWS|GOOGLE|NCCL|GLOO|TORCH[A-Z]*|PYTORCH)_\w+|PYTHONPATH|PYTHONUTF8")
_MARK_VARIABLE = "WIDTHWISE_SESSION"  # every process of one session has its own value of this
_CONNECT_SECONDS = 15
_SSH_ERROR = 255


def command(host: str, launch: LaunchConfig) -> list[str]:
    """The user's ssh, which never asks a question, and gives up on a silent host when the other nodes do."""
    interval = math.ceil(patience(launch.timeout) / 4)
    options = ("BatchMode=yes", f"ConnectTimeout={_CONNECT_SECONDS}", f"ServerAliveInterval={interval}")
    return ["ssh", "-T", *(word for option in options for word in ("-o", option)), "--", host, "bash -s"]


def script(launch: LaunchConfig, folder: Path, host: str, node: int) -> str:
    """What the host's bash reads, but for the forwarded variables."""
    lines = [
        "{",
        f"mark={uuid.uuid4().hex}",
        f"cd {shlex.quote(os.getcwd())} 2>/dev/null",
        *container.node_function(launch, folder, (HOST_VARIABLE, _MARK_VARIABLE)),
        "set_up_and_run() {",
        f"  export {HOST_VARIABLE}={shlex.quote(host)} {_MARK_VARIABLE}=$mark",
        "  trap 'echo launch.setup has failed' ERR; set -e",
        *launch.setup,
        "  trap - ERR; set +e",
        f"  on_node --ssh --node={node}",
        "}",
        "kill_what_is_left() {",
        f'  kill -KILL $(grep -lsxz "{_MARK_VARIABLE}=$mark" /proc/[0-9]*/environ | cut -d/ -f3) -$node',
        "} 2>/dev/null",
        "trap '' PIPE HUP",
        "set -m  # each of the next two is a process group",
        "set_up_and_run </dev/null & node=$!",
        f"(while read -rt {math.ceil(patience(launch.timeout))}; do :; done",
        f"  kill -TERM -$node; sleep {grace_seconds(launch)}; kill_what_is_left) <&0 &>/dev/null &",
        "set +m",
        "wait $node; status=$?",
        "disown -a; kill -KILL -$! 2>/dev/null; kill_what_is_left",
        "exit $status",
        "}",
    ]
    return "\n".join(lines) + "\n"


def forwarded_variables() -> list[str]:
    return sorted(filter(_FORWARDED.fullmatch, os.environ))


def grace_seconds(launch: LaunchConfig) -> int:
    return launch.grace or USUAL_GRACE


def obstacle(host: str, launch: LaunchConfig, shared: Sequence[Path]) -> str | None:
    """Why that host cannot be a node now, or None. It must see those paths."""
    tests = [f"test -e {path} || {{ echo {path}; exit 1; }}\n" for path in map(shlex.quote, map(str, shared))]
    try:
        done = subprocess.run(
            command(host, launch),
            input="".join(tests),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=4 * _CONNECT_SECONDS,
            start_new_session=True,
        )
    except FileNotFoundError:
        raise UserError("launch.hosts needs the program ssh, and there is none here") from None
    except subprocess.TimeoutExpired:
        return f"{host} does not answer, or its storage hangs"
    if done.returncode == 0:
        return None
    if done.returncode == 1 and done.stdout.strip():
        missing = done.stdout.strip().splitlines()[-1]
        return f"{host} cannot see {missing}; put run.root and data.cache on storage that all hosts mount"
    said = (done.stderr.strip() or f"exit code {done.returncode}").splitlines()[-1].rstrip(".")
    return f"{host}: {said}; `ssh {host} true` must work without asking anything"


class Session:
    """A node that has been started. Its output goes to the job's log."""

    def __init__(self, folder: RunFolder, launch: LaunchConfig, host: str, node: int) -> None:
        self.host = host
        with (folder.path / LOG).open("ab") as log:
            self._ssh = subprocess.Popen(
                command(host, launch), stdin=subprocess.PIPE, stdout=log, stderr=log, bufsize=0, start_new_session=True
            )
        exports = "".join(f"export {name}={shlex.quote(os.environ[name])}\n" for name in forwarded_variables())
        self._send(exports + script(launch, folder.path, host, node))

    def _send(self, text: str) -> None:
        if self._ssh.stdin and not self._ssh.stdin.closed:
            with suppress(BrokenPipeError):
                self._ssh.stdin.write(os.fsencode(text))

    def keep_alive(self) -> None:
        self._send("\n")

    @property
    def exit_code(self) -> int | None:
        return self._ssh.poll()

    @property
    def is_lost(self) -> bool:
        """Whether it was the connection that ended, and not the node's job."""
        code = self.exit_code
        return code is not None and (code == _SSH_ERROR or code < 0)

    def ask_to_end(self) -> None:
        if self._ssh.stdin:
            self._ssh.stdin.close()

    def hang_up(self) -> None:
        self.ask_to_end()
        self._ssh.kill()
        self._ssh.wait()
