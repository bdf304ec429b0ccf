"""A run's verdict: `health` in one word, a tone (good, warn, bad or idle), a headline, and details."""

import time
from collections import Counter
from typing import Any

from ...trainer.config import Config
from ...trainer.run.folder import RunFolder
from ..stored.find import DAMAGE
from ..terminal.output import format_duration
from .band import above_band, below_band
from .history import History
from .learning import FEWEST_STEPS, Finding, Learning
from .waste import batch_note

Verdict = dict[str, Any]
_SETTLED = 5  # ordinary steps after a spike, as the detector asks
_WATCH_SECONDS = 20
_SURVIVED = {"spike": "spike", "rewind": "divergence", "restart": "crash", "killed": "kill"}
_SURVIVED |= {"damaged_checkpoint": "corrupt checkpoint"}
_TOLD_BY_EVENTS = ("healthy", "unknown", "failed", "spiking", "restarting", "recovering", "high_lr")


def _counted(count: int, what: str) -> str:
    return f"{count:,} {what}" + ("" if count == 1 else "es" if what.endswith("sh") else "s")


def _stalled(history: History, config: Config, frozen: bool) -> Finding | None:
    if not (frozen or history.silent_for_too_long()):
        return None
    if frozen:
        detail = "Its processes are suspended, as by SIGSTOP or Ctrl-Z. SIGCONT lets them go on."
    else:
        usual = f"A step usually takes {seconds:.2g} s. " if (seconds := history.step_seconds()) else ""
        detail = f"{usual}If they hang, the job restarts its ranks within {format_duration(config.launch.timeout)}."
    return Finding("stalled", "bad", f"No step for {format_duration(history.silence())}", detail)


def _not_yet_recovered(history: History, config: Config, state: str) -> Finding | None:
    """A run has recovered once it is past the step where it went wrong."""
    if state == "finished":
        return None
    crash, rewind = history.last_event("restart", "killed"), history.last_event("rewind")
    step = history.rows[-1]["step"] if history.rows else 0
    if crash and not any(row["attempt"] > crash["attempt"] or row["time"] > crash["time"] for row in history.last_rows):
        headline = "Restarting after a crash" if state == "running" else "No step since a crash"
        return Finding("restarting", "warn", headline, f"{crash['message'][:1].upper()}{crash['message'][1:]}.")
    if rewind and step < (past := rewind.get("from_step", 0) + config.health.patience):
        detail = f"It went back to step {rewind['step']:,}, and has recovered once it is past step {past:,}."
        return Finding("recovering", "warn", "Rewound after a divergence, and not yet past it", detail)
    return None


def _in_a_spike(history: History, state: str) -> Finding | None:
    last, spike = history.rows[-1], history.last_event("spike")
    if not spike or spike["attempt"] != last["attempt"]:
        return None
    if last["step"] - (history.last_event("spike", "skip") or spike)["step"] >= _SETTLED:
        return None
    return Finding("spiking", "warn", "In a spike" if state == "running" else "Ended in a spike")


def _all_well(history: History) -> Finding:
    counts = Counter(event["kind"] for event in history.events)
    *most, last = [_counted(counts[kind], what) for kind, what in _SURVIVED.items() if counts[kind]] or [""]
    headline = "Recovered from " + " and ".join(filter(None, (", ".join(most), last))) if last else "Healthy"
    early = history.rows[-1]["step"] < FEWEST_STEPS
    return Finding("healthy", "good", headline, "There are too few steps to tell whether it learns." if early else "")


def peak_learning_rate(folder: RunFolder, config: Config) -> float:
    """The one in force, after any automatic lowering."""
    return folder.recovery().applied_to(config.optim).lr


def _findings(history: History, config: Config, summary: dict[str, Any], state: str, frozen: bool) -> list[Finding]:
    """The gravest first."""
    if state in ("diverged", "failed"):
        return [Finding(state, "bad", state.capitalize())]
    found = [_stalled(history, config, frozen) if state == "running" else None]
    found.append(_not_yet_recovered(history, config, state))
    if not history.rows:
        headline = {"queued": "Waiting to start", "running": "Starting"}.get(state, "No steps yet")
        headline = f"The mean of {len(summary['averaged'])} checkpoints" if summary.get("averaged") else headline
        return [*filter(None, found)] or [Finding("unknown", "idle", headline)]
    learning = Learning(history, config, summary, peak_learning_rate(history.folder, config))
    if dead := learning.exploded() or learning.not_learning():
        found.append(dead)
    else:
        found += [_in_a_spike(history, state), learning.rising(), learning.unstable()]
        # Before a high learning rate, which raises no alert.
        found += [
            above_band(history, config, state == "finished"),
            learning.high_learning_rate(),
            learning.validation(),
        ]
    return sorted(filter(None, found), key=lambda finding: finding.tone != "bad") or [_all_well(history)]


def judge(history: History, config: Config, summary: dict[str, Any], frozen: bool = False) -> Verdict:
    """`summary` may have the run's true `state`, which is otherwise taken to be its status."""
    state = summary.get("state", summary["status"])
    findings = _findings(history, config, summary, state, frozen)
    health, tone, headline, _ = findings[0]
    details = [summary.get("message"), *(finding.detail for finding in findings)]
    details.append(below_band(history, config, state == "finished"))
    if (lr := peak_learning_rate(history.folder, config)) != config.optim.lr:
        details.append(f"Rewinds lowered the learning rate from optim.lr={config.optim.lr:g} to {lr:.3g}.")
    details += [f"Some text in {e['source']} is much harder than most." for e in history.standing_events("hard_data")]
    if (slow := history.last_event("straggler")) and history.rows and slow["attempt"] == history.rows[-1]["attempt"]:
        details.append(f"At step {slow['step']:,}: {slow['message']}.")
    if tone != "bad" and (note := batch_note(history, config)) and note[0]:
        tone, headline = "warn", f"{headline}; {note[0]}"
        details.append(note[1])
    if state == "queued" and history.rows and health == "healthy":
        tone, headline = "idle", f"Waiting to go on; {headline[:1].lower()}{headline[1:]} so far"
    return {"health": health, "tone": tone, "headline": headline, "details": [*filter(None, details)]}


def of_folder(folder: RunFolder) -> Verdict:
    """For the run's own job, or for a run that has ended."""
    return judge(History(folder), folder.config(), folder.summary())


def in_words(verdict: Verdict) -> str:
    return " ".join([f"{verdict['headline']}.", *verdict["details"]])


class Watch:
    """Follows a live run's verdict, and may be asked often."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._looked = folder, time.monotonic()
        self._told: set[str] = set(_TOLD_BY_EVENTS)

    def look(self, now: bool = False) -> Verdict | None:
        """The verdict, if it is time to look again. Watching must never end a run."""
        if not now and time.monotonic() - self._looked < _WATCH_SECONDS:
            return None
        self._looked = time.monotonic()
        try:
            return of_folder(self._folder)
        except DAMAGE:
            return None

    def is_news(self, verdict: Verdict) -> bool:
        """True once for each thing that is wrong, and that no event has announced."""
        news = verdict["health"] not in self._told and self._folder.summary()["status"] != "diverged"
        self._told.add(verdict["health"])
        return news
