"""Opening a W&B run, and the separate process in which that is always done, so that W&B can stall nothing."""

import importlib.util
import os
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from ....trainer.config import WandbConfig
from ....trainer.errors import UserError
from ...processes import deaf_to, python_module
from ...terminal.output import say

_CONNECT_SECONDS = 20
FLUSH_SECONDS = 60
_STEADY_SECONDS = 60  # a process that has lived so long is started again at once
_LONGEST_PAUSE = 600  # seconds
_LONGEST_NAME = 128
GAVE_UP = re.compile("filestream: fatal error|Fatal error while uploading")  # and then the client still exits 0
CUT_OFF = ".wandb-cut-off"  # marks a folder whose W&B process did not end well
HEADER = 7  # bytes of the client's file before its first record


def require_good_names(settings: WandbConfig) -> None:
    """Refuse now the names that the client or the server would refuse later, in another process."""
    if settings.mode == "disabled":
        return
    for key, name in (("project", settings.project), ("entity", settings.entity)):
        if name is None:
            continue
        if not name.strip() or len(name) > _LONGEST_NAME or set(name) & set("/\\#?%:"):
            fix = "; a team goes in wandb.entity" if key == "project" and "/" in name else ""
            raise UserError(
                f"wandb.{key}={name} must be 1 to {_LONGEST_NAME} characters, with none of / \\ # ? % :{fix}"
            )
    if len(settings.group or "") > _LONGEST_NAME:
        raise UserError(f"wandb.group must be at most {_LONGEST_NAME} characters")


class Sender:
    """Runs `python -m MODULE FOLDER`, whose standard input closes when it is to finish."""

    def __init__(self, module: str, folder: Path, mode: str) -> None:
        self._folder = folder
        self._log = folder / "logs" / "wandb.log"
        self._command = [*deaf_to("USR1", "TERM", "HUP"), *python_module(module, str(folder))]
        is_wanted = mode != "disabled" and importlib.util.find_spec("wandb")
        self._process = self._start() if is_wanted else None
        self._deaths = 0  # in a row, each soon after its start
        self._died_at: float | None = None

    def _start(self) -> "subprocess.Popen[bytes]":
        self._log.parent.mkdir(exist_ok=True)
        self._started_at = time.monotonic()
        with self._log.open("ab") as log:
            return subprocess.Popen(
                self._command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True
            )

    def _last_logged_line(self) -> str:
        with suppress(OSError, IndexError), self._log.open("rb") as log:
            log.seek(max(0, self._log.stat().st_size - 2000))
            lines = log.read().decode(errors="replace").strip().splitlines()
            return f"{lines[-1][:300]}; see {self._log}"
        return f"see {self._log}"

    def revive(self) -> str | None:
        """Start it again if it has died: at once, and ever later if it keeps dying. Returns a warning of each death."""
        if self._process is None or self._process.poll() is None:
            return None
        if self._died_at is None:
            self._died_at = time.monotonic()
            self._deaths = 1 if self._died_at - self._started_at > _STEADY_SECONDS else self._deaths + 1
            return f"the copy to W&B has stopped, and will be started again ({self._last_logged_line()})"
        pause = min(_LONGEST_PAUSE, 4 ** (self._deaths - 1) - 1)  # 0, 3, 15, 63, ... seconds
        if time.monotonic() - self._died_at >= pause:
            with suppress(OSError):
                self._process = self._start()
                self._died_at = None
        return None

    def close(self, seconds: float = FLUSH_SECONDS) -> str | None:
        """Let it send the last rows. Returns a warning if it could not."""
        if self._process is None:
            return None
        deadline = time.monotonic() + seconds
        try:
            self._process.communicate(timeout=seconds)
            if self._process.returncode:  # as when Slurm's SIGTERM has ended the client's own process
                self._process = self._start()
                self._process.communicate(timeout=max(0, deadline - time.monotonic()))
            cause = self._last_logged_line()
        except subprocess.TimeoutExpired:
            cause = f"it was not done in {seconds:g} s; see {self._log}"
            self._process.kill()
            self._process.wait()
        except OSError as error:
            cause = str(error)
        if self._process.returncode:
            with suppress(OSError):
                (self._folder / CUT_OFF).touch()
            return f"W&B may lack some rows ({cause}); `widthwise upload` sends them"
        return None


def confine_to(folder: Path, own_id: bool) -> None:
    """Keep the client's files in `folder`, and its service process its own. Call this before the client starts.

    With `own_id`, the run keeps its id even under `wandb agent`.
    """
    os.environ.pop("WANDB_SERVICE", None)
    for variable in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        os.environ.setdefault(variable, str(folder / "wandb" / "staging"))
    if own_id:
        for variable in ("WANDB_SWEEP_ID", "WANDB_RUN_ID", "WANDB_SWEEP_PARAM_PATH"):
            os.environ.pop(variable, None)  # under `wandb agent`, these beat the id that the client is given


def client() -> Any:
    """The `wandb` module, which is imported only when it is needed."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # contact only what the user configured
    import wandb

    return wandb


def start(
    settings: WandbConfig, folder: Path, run_id: str, name: str | None, config: dict[str, Any], job_type: str = "train"
) -> Any:
    """Open a W&B run: online if the user is logged in and the server answers, and otherwise offline in `folder`."""
    wandb = client()
    mode = settings.mode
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
