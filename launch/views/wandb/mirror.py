"""Copies a run folder's rows to W&B, as a process of its own, so that W&B can never stall a rank.

It follows the folder until its standard input closes, which also happens if its parent is killed.

The folder's wandb.json is a bookmark, by which all launches make one W&B run with no row dropped:

    id, url           the W&B run's
    metrics, events   the bytes of those files that have been handed to the client
    rows              the next W&B step
    artifacts         the checkpoints that have been logged
    asked             the entity and project in the config
    place             the entity and project that `wandb agent` chose instead, if it did
    open_since        the two offsets at which this launch began; a clean end removes it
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
from .client import CUT_OFF, FLUSH_SECONDS, GAVE_UP, Sender, confine_to, start
from .tables import changes_tables, tables_of

VERSION = 1  # of wandb.json
_BOOKMARK = "wandb.json"
_LONGEST_ALERT = 4000  # characters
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
    """The content of wandb.json, or a new id if there is none."""
    path = folder.path / _BOOKMARK
    return files.read_json(path, VERSION) if path.exists() else {"id": uuid.uuid4().hex[:12]}


def is_behind(folder: RunFolder) -> bool:
    """Whether the client may lack rows of a run that has ended."""
    saved = _bookmark(folder)
    lacking = "open_since" in saved or any(Lines(folder.metrics.path, saved.get("metrics", 0)).new_rows())
    return lacking and folder.config().wandb.mode != "disabled"


def was_cut_off(folder: RunFolder) -> bool:
    """Whether the client's files cannot be trusted: one was killed, or an earlier release wrote them."""
    saved = _bookmark(folder)
    from_earlier_release = "metrics" in saved and "asked" not in saved and bool(client_files.unsent(folder.path))
    return from_earlier_release or "open_since" in saved or (folder.path / CUT_OFF).exists()


def _rows_logged(bookmark: Row) -> int:
    """How many rows earlier launches logged. Where no count was kept, it is a bound: no row is under 50 bytes."""
    return bookmark.get("rows", (bookmark.get("metrics", 0) + bookmark.get("events", 0)) // 50)


class _ClientWatch:
    """Notices that the client has given up, or that its own process was killed. It says nothing of either."""

    def __init__(self, log: Path, is_online: bool) -> None:
        self._log = log
        self._log_read = 0  # bytes
        self._is_online = is_online
        self._processes = psutil.Process().children()
        self.finishing = False  # from then on, the client's process is meant to end

    def trouble(self) -> str | None:
        if not self.finishing:
            for process in self._processes:
                if not process.is_running() or process.status() == psutil.STATUS_ZOMBIE:
                    return "the client's process has ended"
        if self._is_online and self._log.exists():
            with self._log.open("rb") as file:
                file.seek(max(0, self._log_read - 200))  # the last read may have ended inside the message
                text = file.read().decode(errors="replace")
                if match := GAVE_UP.search(text):
                    return "the client gave up: " + text[match.start() :].split(" url=")[0][:200]
                self._log_read = file.tell()
        return None

    def exit_at_trouble(self, finished: threading.Event) -> None:
        """Run this in a thread, since the client's calls may then never return. The job starts this process again."""
        while not finished.wait(0.5):
            if trouble := self.trouble():
                say(trouble)
                os._exit(1)


class _Copy:
    """One launch's part of the W&B run. It begins where the bookmark says, or where the server does.

    W&B drops a row whose own step goes back, and offline it starts each launch at zero. So its step only counts
    rows, and ours is an ordinary column.
    """

    def __init__(self, folder: RunFolder, offline: bool, online: bool = False) -> None:
        self._folder = folder
        self._path = folder.path / _BOOKMARK
        self._config = folder.config()
        saved = _bookmark(folder)
        self._metrics = Lines(folder.metrics.path, saved.get("metrics", 0))
        self._events = Lines(folder.events.path, saved.get("events", 0))
        self._alerted_up_to = self._events.offset
        self._was_killed = "open_since" in saved

        # Another entity or project has none of the rows.
        self._asked = [self._config.wandb.entity, self._config.wandb.project]
        has_moved = saved.get("asked", self._asked) != self._asked
        if has_moved:
            client_files.set_aside(folder.path, client_files.unsent(folder.path))
            saved = {"id": saved["id"]}
            self._metrics.offset = self._events.offset = 0
        self._saved = saved

        # What earlier launches left behind.
        cut_off_mark = folder.path / CUT_OFF
        if was_cut_off(folder):
            cut_off_mark.touch()
        unsent = client_files.unsent(folder.path)
        (folder.path / "wandb").mkdir(exist_ok=True)
        client_files.journal(folder).mend()

        # Open the run, and find the first row to send.
        self.run = self._open_run(offline, online)
        self._is_online = not (self.run.offline or self.run.disabled)
        resend = self._is_online and bool(unsent or has_moved or cut_off_mark.exists())
        self._next_step = self._seek(resend)
        self._open_since = [self._metrics.offset, self._events.offset]
        self._artifacts = artifacts.Artifacts(folder, self.run, saved.get("artifacts", []), resend)
        self._save_bookmark()
        if resend:  # only now that the bookmark has gone back
            client_files.set_aside(folder.path, unsent)
            cut_off_mark.unlink(missing_ok=True)

        self.client_watch = _ClientWatch(Path(self.run.settings.log_internal), self._is_online)
        self._verdict_watch = verdict.VerdictWatch(folder)
        self._tables_due = False
        self._tables_at = -_TABLE_SECONDS
        for key in ("step", "tokens", "attempt", "time"):
            self.run.define_metric(key, hidden=True)
        self.run.define_metric("*", step_metric="step")
        if not self._metrics.offset:
            self._log_parent_and_forecast()

    def _open_run(self, offline: bool, online: bool) -> Any:
        """Start the client's run. Under `wandb agent`, a new run takes the agent's id and project, and keeps them."""
        folder = self._folder
        confine_to(folder.path, own_id=self._path.exists() or is_trial(folder))
        described = asdict(self._config)
        if lineage := lineage_of(folder.path):
            parent = parent_of(folder)
            parent_id = _bookmark(parent)["id"] if parent and (parent.path / _BOOKMARK).exists() else None
            described["parent"] = {"name": Path(lineage.parent).name, "step": lineage.step, "wandb_id": parent_id}

        self._place = self._saved.get("place")
        entity, project = self._place or (self._config.wandb.entity, self._config.wandb.project)
        settings = replace(self._config.wandb, entity=entity, project=project)
        if offline or online:
            settings = replace(settings, mode="offline" if offline else "online")
        run = start(settings, folder.path, self._saved["id"], self._config.run.name, described)
        if "WANDB_SWEEP_ID" in os.environ:
            self._place = [run.entity or None, run.project]
        return run

    def _seek(self, resend: bool) -> int:
        """Move both files to the first rows to send, and return the W&B step for the first."""
        self.run.log({}, commit=False)  # until something is logged, a resumed run gives its step as 0
        if resend:
            step = self.run.step  # the server knows what it has
            client_files.rewind(self._folder, step, self._metrics, self._events)
        else:
            step = max(self.run.step, _rows_logged(self._saved))
            if "open_since" in self._saved:  # the last launch was killed, and the client's file may lack its last rows
                for lines, began in zip((self._metrics, self._events), self._saved["open_since"], strict=True):
                    lines.offset = max(began, lines.offset - _BUFFERED_BYTES)
        return step + 1  # a client that is ended may send the empty row above, and our first must not share its step

    def _log_parent_and_forecast(self) -> None:
        """Log the curve that leads into a branch, and the forecast's band. They belong to no attempt."""
        lineage = lineage_of(self._folder.path)
        parent_rows = lineage.curve if lineage else []
        for row in (*parent_rows, *band_rows(self._folder, self._config)):
            self.log(row | {"attempt": -1})

    def _save_bookmark(self) -> None:
        bookmark = {
            "id": self._saved["id"] if self.run.disabled else self.run.id,
            "url": self.run.url,
            "metrics": self._metrics.offset,
            "events": self._events.offset,
            "rows": self._next_step,
            "artifacts": list(self._artifacts.logged),
            "asked": self._asked,
            "place": self._place,
        }
        if bookmark != self._saved:
            files.write_json(self._path, VERSION, bookmark | {"open_since": self._open_since})
            self._saved = bookmark

    def log(self, row: Row) -> None:
        values = {key: value for key, value in row.items() if value is not None and key not in ("version", "tasks")}
        self.run.log(values, step=self._next_step, commit=True)
        self._next_step += 1

    def _next_rows(self) -> list[Row]:
        """The next batch of metrics, which is noted in the journal before it is handed over."""
        place = {"step": self._next_step, "metrics": self._metrics.offset, "events": self._events.offset}
        if rows := list(itertools.islice(self._metrics.new_rows(), _BATCH_ROWS)):
            client_files.journal(self._folder).append(place | {"count": len(rows)})
        return rows

    def catch_up(self, last: bool) -> None:
        """Hand over all that is new in the run folder. `last` says that the job has ended."""
        while rows := self._next_rows():
            for row in rows:
                self.log(row)
        for event in self._events.new_rows():
            self.log({"step": event["step"], "attempt": event["attempt"], f"events/{event['kind']}": 1})
            self._tables_due |= changes_tables(event)
            self._alert_if_due(event)
        if self._tables_due and (last or time.monotonic() - self._tables_at > _TABLE_SECONDS):
            self._log_tables()
        self._artifacts.log_new(last)
        self._save_bookmark()

    def _alert_if_due(self, event: Row) -> None:
        is_spike = event["kind"] == "spike"
        is_new = self._events.offset > self._alerted_up_to
        may_be_lost = self._was_killed and time.time() - event["time"] < _FRESH_SECONDS
        if (event.get("alert") or is_spike) and (is_new or may_be_lost):
            # W&B sends one alert of a title in each wait, so a burst of spikes is one message.
            wait = _SPIKE_ALERT_SECONDS if is_spike else 0
            self.run.alert(f"Widthwise: {event['kind']}", event["message"][:_LONGEST_ALERT], "WARN", wait)

    def show_verdict(self, now: bool = False) -> None:
        """Put the run's verdict into its summary, and send an alert if it is bad news."""
        latest = self._verdict_watch.look(now)
        if not latest:
            return
        words = verdict.in_words(latest)
        self.run.summary.update({"health": latest["health"], "verdict": words})
        if self._verdict_watch.is_news(latest):
            self.run.alert(f"Widthwise: {latest['health']}", words[:_LONGEST_ALERT], "WARN")

    def finish(self, failed: bool) -> None:
        """Wait until the client has sent all, and then mark the bookmark as cleanly closed."""
        self.client_watch.finishing = True
        self.run.finish(exit_code=int(failed))
        if trouble := self.client_watch.trouble():
            sys.exit(trouble)
        if self._is_online:
            artifacts.release_held(self._folder.path)
        files.write_json(self._path, VERSION, self._saved)  # without open_since

    def _log_tables(self) -> None:
        if tables := tables_of(self._folder):
            try:
                self.log(tables)
            except Exception as error:  # the client asks the server about each table, and rows matter more
                say(f"The tables were not sent: {error}")
        self._tables_due = False
        self._tables_at = time.monotonic()


def follow(
    folder: RunFolder, figures: Callable[[RunFolder], Row] | None = None, offline: bool = False, online: bool = False
) -> None:
    """Copy the run to W&B until standard input closes.

    `figures` gives what to log last. `offline` and `online` overrule the run's wandb.mode.
    """
    job_ended = threading.Event()
    finished = threading.Event()

    def watch_input() -> None:
        sys.stdin.buffer.read()
        job_ended.set()

    threading.Thread(target=watch_input, daemon=True).start()
    copy = _Copy(folder, offline, online)
    threading.Thread(target=copy.client_watch.exit_at_trouble, args=(finished,), daemon=True).start()
    while not job_ended.is_set():
        copy.catch_up(last=False)
        copy.show_verdict()
        job_ended.wait(2)

    copy.catch_up(last=True)
    drawn = figures(folder) if figures else None
    if drawn:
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
