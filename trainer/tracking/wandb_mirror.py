"""Copies a run folder's rows to W&B, as a process of its own, so that W&B can never stall a rank.

It follows the folder until its standard input closes, which also happens if its parent is killed.
"""

import sys
import threading
import uuid
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .. import files
from .folder import RunFolder
from .lines import Lines, Row
from .wandb_client import FLUSH_SECONDS, Sender, start

VERSION = 1


class Mirror(Sender):
    """The parent's handle on that process."""

    def __init__(self, folder: RunFolder, mode: str) -> None:
        super().__init__(__spec__.name, folder.path, mode)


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
    config = folder.config()
    run = start(config.wandb, folder.path, saved["id"], config.run.name, asdict(config))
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
    with run_folder.locked("wandb", wait=FLUSH_SECONDS):
        follow(run_folder)
