"""Copies a run folder's rows to W&B, as a process of its own, so that W&B can never stall a rank.

It follows the folder until its standard input closes, which also happens if its parent is killed.
"""

import hashlib
import sys
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from ...trainer import files
from ...trainer.checkpoint import Checkpoint
from ...trainer.tracking._lineage import lineage_of
from ...trainer.tracking.folder import RunFolder
from ...trainer.tracking.lines import Lines, Row
from .._health import verdict
from .._health.band import band_rows
from .client import CUT_OFF, FLUSH_SECONDS, Sender, client, start

VERSION = 1
_TROUBLES = (
    "spike",
    "divergence",
    "rewind",
    "restart",
    "damaged_checkpoint",
    "diverged",
    "failed",
    "killed",
    "rise",
    "gradient_growth",
    "shift",
    "hard_data",
)
_TABLE_ROWS = 10_000  # the most that W&B shows
_TABLE_SECONDS = 60.0  # between two uploads of the tables, each of which is a new artifact
_SPIKE_ALERT_SECONDS = 600
_BUFFERED_BYTES = 2**16  # twice the block in which the client writes its file, and which a kill loses


class Mirror(Sender):
    """The parent's handle on that process. `module` is one that calls `main` with more to show."""

    def __init__(self, folder: RunFolder, mode: str, module: str | None = None) -> None:
        super().__init__(module or __spec__.name, folder.path, mode)


def _bookmark(folder: RunFolder) -> Row:
    path = folder.path / "wandb.json"
    return files.read_json(path, VERSION) if path.exists() else {"id": uuid.uuid4().hex[:12]}


def is_behind(folder: RunFolder) -> bool:
    """Whether the client may lack rows of a run that has ended."""
    saved = _bookmark(folder)
    lacking = "open_since" in saved or any(Lines(folder.metrics.path, saved.get("metrics", 0)).new_rows())
    return lacking and folder.config().wandb.mode != "disabled"


def was_cut_off(folder: RunFolder) -> bool:
    """Whether the W&B process of any launch was killed."""
    return "open_since" in _bookmark(folder) or (folder.path / CUT_OFF).exists()


def start_over(folder: RunFolder) -> None:
    """Have the next copy begin at the run's first row. Its W&B steps go on rising, so that none is dropped."""
    saved = _bookmark(folder)
    (folder.path / CUT_OFF).touch()
    files.write_json(folder.path / "wandb.json", VERSION, {"id": saved["id"], "rows": _rows_logged(saved)})


def _rows_logged(bookmark: Row) -> int:
    """Where no count was kept, no row is shorter than 50 bytes."""
    return bookmark.get("rows", (bookmark.get("metrics", 0) + bookmark.get("events", 0)) // 50)


class _Copy:
    """wandb.json's id and offsets make this one W&B run across launches, with no row dropped."""

    def __init__(self, folder: RunFolder, offline: bool) -> None:
        self._folder, self._path, self._config = folder, folder.path / "wandb.json", folder.config()
        saved = _bookmark(folder)
        self._metrics = Lines(folder.metrics.path, saved.get("metrics", 0))
        self._events = Lines(folder.events.path, saved.get("events", 0))
        self._alerted = self._events.offset
        if "open_since" in saved:  # killed, so its last rows go again
            (folder.path / CUT_OFF).touch()
            for lines, began in zip((self._metrics, self._events), saved["open_since"], strict=True):
                lines.offset = max(began, lines.offset - _BUFFERED_BYTES)
        self._began = [self._metrics.offset, self._events.offset]
        settings = replace(self._config.wandb, mode="offline") if offline else self._config.wandb
        described, lineage = asdict(self._config), lineage_of(folder.path)
        if lineage:
            parent = RunFolder(Path(lineage.parent))
            parent_id = _bookmark(parent)["id"] if (parent.path / "wandb.json").exists() else None
            described["parent"] = {"name": parent.path.name, "step": lineage.step, "wandb_id": parent_id}
        self.run = start(settings, folder.path, saved["id"], self._config.run.name, described)
        # W&B drops a row whose own step goes back, and offline it starts each launch at zero. So its step only
        # counts rows, and ours is an ordinary column.
        self._count = max(self.run.step, _rows_logged(saved))
        self._saved, self._artifacts = saved, list(saved.get("artifacts", []))
        self._tables_due, self._tables_at = False, -_TABLE_SECONDS
        self._watch = verdict.Watch(folder)
        for key in ("step", "tokens", "attempt", "time"):
            self.run.define_metric(key, hidden=True)
        self.run.define_metric("*", step_metric="step")
        for row in lineage.curve if lineage and not self._metrics.offset else ():
            self.log(row | {"attempt": -1})  # the parent's curve, which leads into the branch's
        for row in () if self._metrics.offset else band_rows(folder, self._config):
            self.log(row | {"attempt": -1})

    def log(self, row: Row) -> None:
        values = {key: value for key, value in row.items() if value is not None and key not in ("version", "tasks")}
        self.run.log(values, step=self._count, commit=True)
        self._count += 1

    def catch_up(self, last: bool) -> None:
        for row in self._metrics.new_rows():
            self.log(row)
        for event in self._events.new_rows():
            self.log({"step": event["step"], "attempt": event["attempt"], f"events/{event['kind']}": 1})
            self._tables_due |= event["kind"] in (*_TROUBLES, "sample", "finished")
            if (event.get("alert") or event["kind"] == "spike") and self._events.offset > self._alerted:
                # W&B sends one alert of a title in each wait, so a burst of spikes is one message.
                wait = _SPIKE_ALERT_SECONDS if event["kind"] == "spike" else 0
                self.run.alert(f"Widthwise: {event['kind']}", event["message"][:4000], "WARN", wait)
        if self._tables_due and (last or time.monotonic() - self._tables_at > _TABLE_SECONDS):
            self._log_tables()
        self._log_checkpoints(last)
        offsets = {"metrics": self._metrics.offset, "events": self._events.offset, "rows": self._count}
        now = {"id": self._saved["id"], "url": self.run.url, **offsets, "artifacts": list(self._artifacts)}
        if now != self._saved:
            files.write_json(self._path, VERSION, now | {"open_since": self._began})
            self._saved = now

    def show_verdict(self, now: bool = False) -> None:
        if found := self._watch.look(now):
            self.run.summary.update({"health": found["health"], "verdict": verdict.in_words(found)})
            if self._watch.is_news(found):
                self.run.alert(f"Widthwise: {found['health']}", verdict.in_words(found)[:4000], "WARN")

    def finish(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))
        files.write_json(self._path, VERSION, self._saved)

    def _log_tables(self) -> None:
        """Whole, from the run folder, since a table does not outlive a launch."""
        events, summary = self._folder.events.rows(), self._folder.summary()
        troubles = [
            [
                e["step"],
                e["attempt"],
                e["kind"],
                e["message"],
                *(_worst(e).get(key, "") for key in ("source", "excerpt")),
            ]
            for e in events
            if e["kind"] in _TROUBLES
        ]
        samples = [[one["step"], one["prompt"], one["sample"]] for one in (*events, summary) if one.get("sample")]
        tables = {
            "tables/troubles": (["step", "attempt", "kind", "message", "source", "text"], troubles),
            "tables/samples": (["step", "prompt", "sample"], samples),
        }
        if filled := {key: client().Table(head, rows[-_TABLE_ROWS:]) for key, (head, rows) in tables.items() if rows}:
            self.log(filled)
        self._tables_due, self._tables_at = False, time.monotonic()

    def _log_checkpoints(self, last: bool) -> None:
        wanted, steps = self._config.wandb.checkpoints, self._folder.checkpoint_steps()
        if wanted != "all":
            steps = steps[-1:] if wanted == "last" and last and self._folder.summary()["status"] == "finished" else []
        for step in filter(None, steps):
            path = self._folder.checkpoint(step)
            with suppress(FileNotFoundError, ValueError):  # it was retired while it was being copied
                # A step may be saved again after a rewind.
                mark = f"{step}-{hashlib.sha256(Checkpoint(path).manifest().encode()).hexdigest()[:8]}"
                if mark not in self._artifacts:
                    artifact = client().Artifact(f"checkpoint-{self._saved['id']}", "model", metadata={"step": step})
                    artifact.add_dir(str(path), f"checkpoints/{path.name}", skip_cache=True)
                    for extra in (
                        "config.yaml",
                        "data.json",
                        "tokenizer/tokenizer.json",
                        "tokenizer/tokenizer_config.json",
                    ):
                        if (self._folder.path / extra).exists():
                            artifact.add_file(str(self._folder.path / extra), extra)
                    self.run.log_artifact(artifact, aliases=[f"step-{step}"])
                    self._artifacts.append(mark)


def _worst(event: Row) -> Row:
    return (event.get("sequences") or [{}])[0]


def follow(folder: RunFolder, figures: Callable[[RunFolder], Row] | None = None, offline: bool = False) -> None:
    """`figures` gives what to log last."""
    ended = threading.Event()

    def watch_input() -> None:
        sys.stdin.buffer.read()
        ended.set()

    threading.Thread(target=watch_input, daemon=True).start()
    copy = _Copy(folder, offline)
    while not ended.is_set():
        copy.catch_up(last=False)
        copy.show_verdict()
        ended.wait(2)
    copy.catch_up(last=True)
    if figures and (drawn := figures(folder)):
        copy.log(drawn)
        copy.catch_up(last=True)
    summary = folder.summary()
    left_out = ("step", "tokens", "health", "verdict")
    copy.run.summary.update({key: value for key, value in summary.items() if key not in left_out})
    copy.show_verdict(now=True)
    copy.finish(failed=summary["status"] not in ("finished", "stopped"))


def main(figures: Callable[[RunFolder], Row] | None = None) -> None:
    folder = RunFolder(Path(sys.argv[1]))
    with folder.locked("wandb", wait=FLUSH_SECONDS):
        follow(folder, figures, offline="--offline" in sys.argv[2:])


if __name__ == "__main__":
    main()
