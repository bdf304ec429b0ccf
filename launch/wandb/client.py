"""Opening a W&B run, and the separate process in which that is always done, so that W&B can stall nothing."""

import importlib.util
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from ...trainer.config import WandbConfig
from ..processes import deaf_to
from ..terminal.output import say

_CONNECT_SECONDS = 20
FLUSH_SECONDS = 60
CUT_OFF = ".wandb-cut-off"  # marks a folder whose W&B process did not end well
HEADER = 7  # bytes of the client's file before its first record


class Sender:
    """Runs `python -m MODULE FOLDER`, whose standard input closes when it is to finish."""

    def __init__(self, module: str, folder: Path, mode: str) -> None:
        self._log = folder / "logs" / "wandb.log"
        self._process = None
        if mode != "disabled" and importlib.util.find_spec("wandb"):
            self._log.parent.mkdir(exist_ok=True)
            with self._log.open("ab") as log:
                self._process = subprocess.Popen(
                    [*deaf_to("USR1", "TERM"), sys.executable, "-P", "-m", module, str(folder)],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )

    def close(self, seconds: float = FLUSH_SECONDS) -> str | None:
        """Let it send the last rows. Returns a warning if it could not."""
        if self._process is None:
            return None
        cause = f"see {self._log}"
        try:
            self._process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            cause = f"it was not done in {seconds:g} s; {cause}"
            self._process.kill()
            self._process.wait()
        if self._process.returncode:
            with suppress(OSError):
                (self._log.parents[1] / CUT_OFF).touch()
            return f"W&B may lack some rows ({cause}); `widthwise upload` sends them"
        return None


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
            resume="allow" if mode == "online" else None,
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
