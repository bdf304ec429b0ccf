"""Running Slurm's commands: in an environment that cannot change their meaning, and through a slow controller."""

import os
import re
import subprocess
import time
from collections.abc import Collection
from pathlib import Path

from .....trainer.errors import UserError
from ..base import JobRejectedError

_OF_SLURM = ("SLURM_", "SLURMD_", "SBATCH_", "SRUN_", "SALLOC_", "SQUEUE_", "SCANCEL_", "SCONTROL_", "SINFO_")
WHERE_SLURM_IS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
# A site's or a user's defaults, which count where the job does not set that option.
_DEFAULTS = {f"SBATCH_{name.upper()}": name for name in ("account", "partition", "qos", "reservation", "constraint")}
_DEFAULTS |= {"SBATCH_TIMELIMIT": "time", "SBATCH_WCKEY": "wckey", "SBATCH_EXCLUSIVE": "exclusive"}
_DEFAULTS |= {"SBATCH_CLUSTERS": "clusters", "SLURM_CLUSTERS": "clusters"}
_PASSING = re.compile(
    r"timed out|unable to contact|connect failure|connection (refused|reset|failure)|temporarily|standby|zero bytes",
    re.I,
)
PAUSES = (1, 2, 4)  # seconds between tries


class RejectedError(JobRejectedError):
    """One of Slurm's commands is missing, or said no."""


class SilentError(UserError):
    """The controller did not answer, so what was asked may or may not have been done."""


def environment(options_set: Collection[str] | None = None) -> dict[str, str]:
    """Slurm's variables beat a script's own lines, and those of an enclosing job would be taken for this one's."""
    kept = {*WHERE_SLURM_IS}
    if options_set is not None:
        kept |= {name for name, option in _DEFAULTS.items() if option not in options_set}
    return {name: value for name, value in os.environ.items() if name in kept or not name.startswith(_OF_SLURM)}


def inherited_environment() -> dict[str, str]:
    """For a job that submits its own script again. It has only those of the defaults that counted the first time."""
    return environment(options_set=())


def ask_once(
    *command: str, cwd: Path | None = None, env: dict[str, str] | None = None, seconds: float = 60, script: str = ""
) -> str:
    """Raises a UserError with Slurm's own words. `script` is the command's standard input."""
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            cwd=cwd,
            env=env or environment(),
            timeout=seconds,
            input=script,
        )
    except FileNotFoundError:
        raise RejectedError(f"there is no {command[0]} here; use a cluster's login node, or launch=local") from None
    except subprocess.TimeoutExpired:
        raise SilentError(f"{command[0]} did not answer") from None
    require_success(done.returncode, done.stderr)
    return done.stdout


def require_success(exit_code: int, said: str) -> None:
    if exit_code < 0 or (exit_code and _PASSING.search(said)):
        raise SilentError(f"Slurm did not answer: {said.strip()}")
    if exit_code:
        raise RejectedError(f"Slurm refused: {said.strip()}")


def ask(*command: str) -> str:
    """For a command that may be repeated."""
    for pause in PAUSES:
        try:
            return ask_once(*command)
        except SilentError:
            time.sleep(pause)
    return ask_once(*command)
