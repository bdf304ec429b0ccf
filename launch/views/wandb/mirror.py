"""Copies a run folder's rows to W&B, as a process of its own, so that W&B can never stall a rank.

It follows the folder until its standard input closes, which also happens if its parent is killed.
"""

import itertools
import os
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import psutil

from ....trainer import files
from ....trainer.run.folder import RunFolder
from ....trainer.run.lineage import lineage_of
from ....trainer.run.lines import Lines, Row
from ...health import verdict
from ...health.band import band_rows
from ...stored.ancestry import parent_of
from ...stored.study_folder import is_trial
from ...terminal.output import say
from . import artifacts, client_files
from .client import CUT_OFF, FLUSH_SECONDS, GAVE_UP, Sender, client, confine_to, start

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
    "straggler",
    "requeue_failed",
)
_TABLE_ROWS = 10_000  # the most that W&B shows
_TABLE_SECONDS = 60.0  # between two uploads of the tables, each of which is a new artifact
_SPIKE_ALERT_SECONDS = 600
_FRESH_SECONDS = 300  # an alert that a dying client may have lost goes again, if it is this new
_BATCH_ROWS = 10_000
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
    """Whether the client's files cannot be trusted: one was killed, or an earlier release wrote them."""
    saved = _bookmark(folder)
    is_older = "metrics" in saved and "asked" not in saved and bool(client_files.unsent(folder.path))
    return is_older or "open_since" in saved or (folder.path / CUT_OFF).exists()


def _rows_logged(bookmark: Row) -> int:
    """Where no count was kept, no row is shorter than 50 bytes."""
    return bookmark.get("rows", (bookmark.get("metrics", 0) + bookmark.get("events", 0)) // 50)


class _Copy:
    """wandb.json's id and offsets make this one W&B run across launches, with no row dropped."""

    def __init__(self, folder: RunFolder, offline: bool, online: bool = False) -> None:
        self._folder, self._path, self._config = folder, folder.path / "wandb.json", folder.config()
        saved, lineage = _bookmark(folder), lineage_of(folder.path)
        self._metrics = Lines(folder.metrics.path, saved.get("metrics", 0))
        self._events = Lines(folder.events.path, saved.get("events", 0))
        self._alerted, self._was_killed = self._events.offset, "open_since" in saved
        self._asked = [self._config.wandb.entity, self._config.wandb.project]
        if has_moved := saved.get("asked", self._asked) != self._asked:
            client_files.set_aside(folder.path, client_files.unsent(folder.path))
            saved = {"id": saved["id"]}
            self._metrics.offset = self._events.offset = 0
        if was_cut_off(folder):
            (folder.path / CUT_OFF).touch()
        unsent = client_files.unsent(folder.path)
        (folder.path / "wandb").mkdir(exist_ok=True)
        client_files.journal(folder).mend()
        self.run = self._started(saved, "offline" if offline else "online" if online else self._config.wandb.mode)
        self._is_online = not (self.run.offline or self.run.disabled)
        # W&B drops a row whose own step goes back, and offline it starts each launch at zero. So its step only
        # counts rows, and ours is an ordinary column.
        self.run.log({}, commit=False)  # until something is logged, a resumed run gives its step as 0
        self._count = max(self.run.step, _rows_logged(saved))
        if again := self._is_online and bool(unsent or has_moved or (folder.path / CUT_OFF).exists()):
            self._count = self.run.step  # the server knows what it has
            client_files.rewind(folder, self._count, self._metrics, self._events)
        elif "open_since" in saved:  # the client's file may lack its last rows
            for lines, began in zip((self._metrics, self._events), saved["open_since"], strict=True):
                lines.offset = max(began, lines.offset - _BUFFERED_BYTES)
        self._count += 1  # a client that is ended may send the empty row above, and our first must not share its step
        self._began, self._saved = [self._metrics.offset, self._events.offset], saved
        self._artifacts = artifacts.Artifacts(folder, self.run, saved.get("artifacts", []), again)
        self._keep_place()
        if again:
            client_files.set_aside(folder.path, unsent)
            (folder.path / CUT_OFF).unlink(missing_ok=True)
        self._client_log, self._client = Path(self.run.settings.log_internal), psutil.Process().children()
        self._log_read, self._finishing = 0, False
        self._tables_due, self._tables_at = False, -_TABLE_SECONDS
        self._watch = verdict.Watch(folder)
        for key in ("step", "tokens", "attempt", "time"):
            self.run.define_metric(key, hidden=True)
        self.run.define_metric("*", step_metric="step")
        if not self._metrics.offset:  # a parent's curve, which leads into the branch's, and the forecast
            for row in (*(lineage.curve if lineage else ()), *band_rows(folder, self._config)):
                self.log(row | {"attempt": -1})

    def _started(self, saved: Row, mode: Any) -> Any:
        """Under `wandb agent`, a new run takes the agent's id and project, and keeps them."""
        folder, described = self._folder, asdict(self._config)
        confine_to(folder.path, own_id=self._path.exists() or is_trial(folder))
        if lineage := lineage_of(folder.path):
            parent = parent_of(folder)
            parent_id = _bookmark(parent)["id"] if parent and (parent.path / "wandb.json").exists() else None
            described["parent"] = {"name": Path(lineage.parent).name, "step": lineage.step, "wandb_id": parent_id}
        entity, project = saved.get("place") or (self._config.wandb.entity, self._config.wandb.project)
        settings = replace(self._config.wandb, mode=mode, entity=entity, project=project)
        run = start(settings, folder.path, saved["id"], self._config.run.name, described)
        self._place = [run.entity or None, run.project] if "WANDB_SWEEP_ID" in os.environ else saved.get("place")
        return run

    def _keep_place(self) -> None:
        now = {"id": self.run.id if not self.run.disabled else self._saved["id"], "url": self.run.url}
        now |= {"metrics": self._metrics.offset, "events": self._events.offset, "rows": self._count}
        now |= {"artifacts": list(self._artifacts.logged), "asked": self._asked, "place": self._place}
        if now != self._saved:
            files.write_json(self._path, VERSION, now | {"open_since": self._began})
            self._saved = now

    def _trouble(self, running: bool = True) -> str | None:
        """The client says nothing when it gives up, or when its own process is killed."""
        if running and any(not one.is_running() or one.status() == psutil.STATUS_ZOMBIE for one in self._client):
            return "the client's process has ended"
        if self._is_online and self._client_log.exists():
            with self._client_log.open("rb") as file:
                file.seek(max(0, self._log_read - 200))
                if found := GAVE_UP.search(text := file.read().decode(errors="replace")):
                    return "the client gave up: " + text[found.start() :].split(" url=")[0][:200]
                self._log_read = file.tell()
        return None

    def end_at_trouble(self, finished: threading.Event) -> None:
        """In a thread, since the client's calls may then never return. The job starts this process again."""
        while not finished.wait(0.5):
            if trouble := self._trouble(running=not self._finishing):
                say(trouble)
                os._exit(1)

    def log(self, row: Row) -> None:
        values = {key: value for key, value in row.items() if value is not None and key not in ("version", "tasks")}
        self.run.log(values, step=self._count, commit=True)
        self._count += 1

    def _next_rows(self) -> list[Row]:
        """Noted in the journal before they are handed over."""
        place = {"step": self._count, "metrics": self._metrics.offset, "events": self._events.offset}
        if rows := list(itertools.islice(self._metrics.new_rows(), _BATCH_ROWS)):
            client_files.journal(self._folder).append(place | {"count": len(rows)})
        return rows

    def catch_up(self, last: bool) -> None:
        while rows := self._next_rows():
            for row in rows:
                self.log(row)
        for event in self._events.new_rows():
            self.log({"step": event["step"], "attempt": event["attempt"], f"events/{event['kind']}": 1})
            self._tables_due |= event["kind"] in (*_TROUBLES, "sample", "finished")
            may_be_lost = self._was_killed and time.time() - event["time"] < _FRESH_SECONDS
            if (event.get("alert") or event["kind"] == "spike") and (
                self._events.offset > self._alerted or may_be_lost
            ):
                # W&B sends one alert of a title in each wait, so a burst of spikes is one message.
                wait = _SPIKE_ALERT_SECONDS if event["kind"] == "spike" else 0
                self.run.alert(f"Widthwise: {event['kind']}", event["message"][:4000], "WARN", wait)
        if self._tables_due and (last or time.monotonic() - self._tables_at > _TABLE_SECONDS):
            self._log_tables()
        self._artifacts.log_new(last)
        self._keep_place()

    def show_verdict(self, now: bool = False) -> None:
        if found := self._watch.look(now):
            self.run.summary.update({"health": found["health"], "verdict": verdict.in_words(found)})
            if self._watch.is_news(found):
                self.run.alert(f"Widthwise: {found['health']}", verdict.in_words(found)[:4000], "WARN")

    def finish(self, failed: bool) -> None:
        self._finishing = True
        self.run.finish(exit_code=int(failed))
        if trouble := self._trouble(running=False):
            sys.exit(trouble)
        if self._is_online:
            artifacts.release(self._folder.path)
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
            try:
                self.log(filled)
            except Exception as error:  # the client asks the server about each table, and rows matter more
                say(f"The tables were not sent: {error}")
        self._tables_due, self._tables_at = False, time.monotonic()


def _worst(event: Row) -> Row:
    return (event.get("sequences") or [{}])[0]


def follow(
    folder: RunFolder, figures: Callable[[RunFolder], Row] | None = None, offline: bool = False, online: bool = False
) -> None:
    """`figures` gives what to log last. The other two overrule the run's wandb.mode."""
    ended, finished = threading.Event(), threading.Event()

    def watch_input() -> None:
        sys.stdin.buffer.read()
        ended.set()

    threading.Thread(target=watch_input, daemon=True).start()
    copy = _Copy(folder, offline, online)
    threading.Thread(target=copy.end_at_trouble, args=(finished,), daemon=True).start()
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
    finished.set()


def main(figures: Callable[[RunFolder], Row] | None = None) -> None:
    folder = RunFolder(Path(sys.argv[1]))
    with folder.locked("wandb", wait=FLUSH_SECONDS):
        try:
            follow(folder, figures, offline="--offline" in sys.argv[2:], online="--online" in sys.argv[2:])
        except Exception:  # an ordinary exit would crash on the thread that reads standard input, and hide the cause
            traceback.print_exc()
            os._exit(1)


if __name__ == "__main__":
    main()
