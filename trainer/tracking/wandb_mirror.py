"""Copies a run folder's rows to W&B, as a process of its own, so that W&B can never stall a rank.

It follows the folder until its standard input closes, which also happens if its parent is killed.
"""

import importlib.util
import os
import subprocess
import sys
import threading
import uuid
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from .. import files
from .folder import RunFolder
from .lines import Lines, Row

VERSION = 1
_CONNECT_SECONDS = 20
_FLUSH_SECONDS = 60


class Mirror:
    """The parent's handle on that process."""

    def __init__(self, folder: RunFolder, mode: str) -> None:
        self._log = folder.logs / "wandb.log"
        self._process = None
        if mode != "disabled" and importlib.util.find_spec("wandb"):
            with self._log.open("ab") as log:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __spec__.name, str(folder.path)],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )

    def close(self) -> str | None:
        """Let it send the last rows. Returns a warning if it could not."""
        if self._process is None:
            return None
        try:
            self._process.communicate(timeout=_FLUSH_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        if self._process.returncode:
            return f"W&B may lack some rows (see {self._log}); the run folder has them all"
        return None


def _start(folder: RunFolder, run_id: str) -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # contact only what the user configured
    import wandb

    config = folder.config()
    mode = config.wandb.mode
    if mode == "auto" and os.environ.get("WANDB_MODE") in ("offline", "disabled"):
        mode = os.environ["WANDB_MODE"]  # type: ignore[assignment]

    def init(mode: Literal["online", "offline", "disabled"]) -> Any:
        return wandb.init(
            id=run_id,
            resume="allow" if mode == "online" else None,
            mode=mode,
            dir=folder.path,
            name=config.run.name,
            project=config.wandb.project,
            entity=config.wandb.entity,
            group=config.wandb.group,
            config=asdict(config),
            allow_val_change=True,
            settings=wandb.Settings(console="off", init_timeout=_CONNECT_SECONDS, save_code=False),
        )

    if mode in ("auto", "online"):
        try:
            if wandb.login(prompt=False, verify=False):
                return init("online")
        except wandb.Error as error:
            print(f"W&B cannot be reached, so this run is kept offline: {error}", flush=True)
            wandb.teardown()
    return init("disabled" if mode == "disabled" else "offline")


def _log_event(run: Any, event: Row) -> None:
    run.log({"step": event["step"], "attempt": event["attempt"], f"events/{event['kind']}": 1})
    if event.get("alert"):
        run.alert(title=f"Widthwise: {event['kind']}", text=event["message"][:4000], level="WARN", wait_duration=0)


def follow(folder: RunFolder) -> None:
    ended = threading.Event()

    def watch_input() -> None:
        sys.stdin.buffer.read()
        ended.set()

    threading.Thread(target=watch_input, daemon=True).start()
    # The id and the offsets make this one W&B run across resumes, with no row dropped.
    path = folder.path / "wandb.json"
    saved: Row = files.read_json(path, VERSION) if path.exists() else {"id": uuid.uuid4().hex[:12]}
    metrics = Lines(folder.metrics.path, saved.get("metrics", 0))
    events = Lines(folder.events.path, saved.get("events", 0))
    run = _start(folder, saved["id"])
    # W&B drops a row whose own step goes back, so ours is an ordinary column, and the axis.
    run.define_metric("*", step_metric="step")
    while True:
        last = ended.is_set()
        for row in metrics.new_rows():
            run.log({key: value for key, value in row.items() if value is not None})
        for event in events.new_rows():
            _log_event(run, event)
        now = {"id": saved["id"], "url": run.url, "metrics": metrics.offset, "events": events.offset}
        if now != saved:
            files.write_json(path, VERSION, saved := now)
        if last:
            break
        ended.wait(2)
    summary = folder.summary()
    run.summary.update({key: value for key, value in summary.items() if key not in ("step", "tokens")})
    run.finish(exit_code=int(summary["status"] not in ("finished", "stopped")))


if __name__ == "__main__":
    run_folder = RunFolder(Path(sys.argv[1]))
    with run_folder.locked("wandb", wait=_FLUSH_SECONDS):
        follow(run_folder)
