"""Opening a W&B run, and the separate process in which that is always done, so that W&B can stall nothing."""

import importlib.util
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from ....trainer.config import WandbConfig
from ....trainer.errors import UserError
from ...processes import deaf_to
from ...terminal.output import say

_CONNECT_SECONDS = 20
FLUSH_SECONDS = 60
_STEADY_SECONDS, _LONGEST_PAUSE = 60, 600
GAVE_UP = re.compile("filestream: fatal error|Fatal error while uploading")  # and then the client still exits 0
CUT_OFF = ".wandb-cut-off"  # marks a folder whose W&B process did not end well
HEADER = 7  # bytes of the client's file before its first record


def require_good_names(settings: WandbConfig) -> None:
    """As the client and the server would, later and in another process."""
    if settings.mode == "disabled":
        return
    for key, name in (("project", settings.project), ("entity", settings.entity)):
        if name is not None and not (name.strip() and len(name) <= 128 and set(name).isdisjoint("/\\#?%:")):
            fix = "; a team goes in wandb.entity" if key == "project" and "/" in name else ""
            raise UserError(f"wandb.{key}={name} must be 1 to 128 characters, with none of / \\ # ? % :{fix}")
    if len(settings.group or "") > 128:
        raise UserError("wandb.group must be at most 128 characters")


class Sender:
    """Runs `python -m MODULE FOLDER`, whose standard input closes when it is to finish."""

    def __init__(self, module: str, folder: Path, mode: str) -> None:
        self._log = folder / "logs" / "wandb.log"
        self._command = [*deaf_to("USR1", "TERM", "HUP"), sys.executable, "-P", "-m", module, str(folder)]
        self._process = self._started() if mode != "disabled" and importlib.util.find_spec("wandb") else None
        self._deaths = 0
        self._died_at: float | None = None

    def _started(self) -> "subprocess.Popen[bytes]":
        self._log.parent.mkdir(exist_ok=True)
        self._began = time.monotonic()
        with self._log.open("ab") as log:
            return subprocess.Popen(
                self._command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
            )

    def _last_words(self) -> str:
        with suppress(OSError, IndexError), self._log.open("rb") as log:
            log.seek(max(0, self._log.stat().st_size - 2000))
            return f"{log.read().decode(errors='replace').strip().splitlines()[-1][:300]}; see {self._log}"
        return f"see {self._log}"

    def revive(self) -> str | None:
        """Start it again if it has died: at once, and ever later if it keeps dying. Returns a warning of each death."""
        if self._process is None or self._process.poll() is None:
            return None
        if self._died_at is None:
            self._died_at = time.monotonic()
            self._deaths = 1 if self._died_at - self._began > _STEADY_SECONDS else self._deaths + 1
            return f"the copy to W&B has stopped, and will be started again ({self._last_words()})"
        if time.monotonic() - self._died_at >= min(_LONGEST_PAUSE, 4 ** (self._deaths - 1) - 1):
            with suppress(OSError):
                self._process, self._died_at = self._started(), None
        return None

    def close(self, seconds: float = FLUSH_SECONDS) -> str | None:
        """Let it send the last rows. Returns a warning if it could not."""
        if self._process is None:
            return None
        deadline = time.monotonic() + seconds
        try:
            self._process.communicate(timeout=seconds)
            if self._process.returncode:  # as when Slurm's SIGTERM has ended the client's own process
                self._process = self._started()
                self._process.communicate(timeout=max(0, deadline - time.monotonic()))
            cause = self._last_words()
        except subprocess.TimeoutExpired:
            cause = f"it was not done in {seconds:g} s; see {self._log}"
            self._process.kill()
            self._process.wait()
        except OSError as error:
            cause = str(error)
        if self._process.returncode:
            with suppress(OSError):
                (self._log.parents[1] / CUT_OFF).touch()
            return f"W&B may lack some rows ({cause}); `widthwise upload` sends them"
        return None


def confine_to(folder: Path, own_id: bool) -> None:
    """Before the client starts. It would stage copies in the home folder, and share a parent's service process."""
    os.environ.pop("WANDB_SERVICE", None)
    for variable in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        os.environ.setdefault(variable, str(folder / "wandb" / "staging"))
    for variable in ("WANDB_SWEEP_ID", "WANDB_RUN_ID", "WANDB_SWEEP_PARAM_PATH") if own_id else ():
        os.environ.pop(variable, None)  # under `wandb agent`, these beat the id that the client is given


def client() -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # contact only what the user configured
    import wandb

    return wandb


def start(
    settings: WandbConfig, folder: Path, run_id: str, name: str | None, config: dict[str, Any], job_type: str = "train"
) -> Any:
    """Online if the user is logged in and the server answers, and otherwise offline in `folder`."""
    wandb, mode = client(), settings.mode
    if mode == "auto" and os.environ.get("WANDB_MODE") in ("offline", "disabled"):
        mode = os.environ["WANDB_MODE"]  # type: ignore[assignment]

    def init(mode: Literal["online", "offline", "disabled"]) -> Any:
        return wandb.init(
            id=run_id,
            resume="allow",  # offline too, or each launch's rows would replace the last one's when they are sent
            mode=mode,
            dir=folder,
            name=name,
            project=settings.project,
            entity=settings.entity,
            group=settings.group,
            job_type=job_type,
            config=config,
            allow_val_change=True,
            settings=wandb.Settings(console="off", init_timeout=_CONNECT_SECONDS, save_code=False),
        )

    if mode in ("auto", "online"):
        try:
            if wandb.login(prompt=False, verify=False):
                return init("online")
        except wandb.Error as error:
            say(f"W&B cannot be reached, so this run is kept offline: {error}")
            wandb.teardown()
    return init("disabled" if mode == "disabled" else "offline")
