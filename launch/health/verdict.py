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
from .learning import Finding, Learning
from .waste import batch_note, decay_note

Verdict = dict[str, Any]
CALM_STEPS = 5  # ordinary steps after which a spike is over, as the detector has it
_WATCH_SECONDS = 20
# What the run has survived, by the kind of the event that shows it.
_SURVIVED = {
    "spike": "spike",
    "rewind": "divergence",
    "restart": "crash",
    "killed": "kill",
    "hardware_fault": "hardware fault",
    "damaged_checkpoint": "corrupt checkpoint",
}
# These need no alert of their own: nothing is wrong, or an event has announced it.
_TOLD_BY_EVENTS = ("healthy", "unknown", "failed", "spiking", "restarting", "recovering", "high_lr")


def _counted(count: int, noun: str) -> str:
    if count != 1:
        noun += "es" if noun.endswith("sh") else "s"
    return f"{count:,} {noun}"


def _stalled(history: History, config: Config, frozen: bool) -> Finding | None:
    if not (frozen or history.silent_for_too_long()):
        return None
    if frozen:
        detail = "Its processes are suspended, as by SIGSTOP or Ctrl-Z. SIGCONT lets them go on."
    else:
        seconds = history.step_seconds()
        usual = f"A step usually takes {seconds:.2g} s. " if seconds else ""
        detail = f"{usual}If they hang, the job restarts its ranks within {format_duration(config.launch.timeout)}."
    return Finding("stalled", "bad", f"No step for {format_duration(history.silence())}", detail)


def _not_yet_recovered(history: History, config: Config, state: str) -> Finding | None:
    """A run has recovered once it is past the step where it went wrong."""
    if state == "finished":
        return None
    crash = history.last_event("restart", "killed")
    if crash and not any(row["attempt"] > crash["attempt"] or row["time"] > crash["time"] for row in history.last_rows):
        headline = "Restarting after a crash" if state == "running" else "No step since a crash"
        return Finding("restarting", "warn", headline, f"{crash['message'][:1].upper()}{crash['message'][1:]}.")
    rewind = history.last_event("rewind")
    if not rewind:
        return None
    step = history.rows[-1]["step"] if history.rows else 0
    past = rewind.get("from_step", 0) + config.health.patience
    if step < past:
        detail = f"It went back to step {rewind['step']:,}, and has recovered once it is past step {past:,}."
        return Finding("recovering", "warn", "Rewound after a divergence, and not yet past it", detail)
    return None


def _in_a_spike(history: History, state: str) -> Finding | None:
    last_row = history.rows[-1]
    spike = history.last_event("spike")
    if not spike or spike["attempt"] != last_row["attempt"]:
        return None
    last_trouble = history.last_event("spike", "skip") or spike
    if last_row["step"] - last_trouble["step"] >= CALM_STEPS:
        return None
    return Finding("spiking", "warn", "In a spike" if state == "running" else "Ended in a spike")


def _nothing_wrong(history: History, undecided: Finding | None) -> Finding:
    """What the run has survived. It is healthy only if it has shown that it learns."""
    counts = Counter(event["kind"] for event in history.events)
    survived = [_counted(counts[kind], noun) for kind, noun in _SURVIVED.items() if counts[kind]]
    if not survived:
        return undecided or Finding("healthy", "good", "Healthy")
    listing = survived[0] if len(survived) == 1 else f"{', '.join(survived[:-1])} and {survived[-1]}"
    if undecided:
        return undecided._replace(headline=f"Recovered from {listing}; {undecided.headline.lower()}")
    return Finding("healthy", "good", f"Recovered from {listing}")


def _no_steps(summary: dict[str, Any], state: str) -> Finding:
    if summary.get("averaged"):
        headline = f"The mean of {len(summary['averaged'])} checkpoints"
    else:
        headline = {"queued": "Waiting to start", "running": "Starting"}.get(state, "No steps yet")
    return Finding("unknown", "idle", headline)


def peak_learning_rate(folder: RunFolder, config: Config) -> float:
    """The peak learning rate in force, after any automatic lowering."""
    return folder.recovery().applied_to(config.optim).lr


def _findings(history: History, config: Config, summary: dict[str, Any], state: str, frozen: bool) -> list[Finding]:
    """At least one finding, with the gravest first."""
    if state in ("diverged", "failed"):
        return [Finding(state, "bad", state.capitalize())]
    findings = []
    if state == "running":
        findings.append(_stalled(history, config, frozen))
    findings.append(_not_yet_recovered(history, config, state))
    if not history.rows:
        return list(filter(None, findings)) or [_no_steps(summary, state)]

    learning = Learning(history, config, summary, peak_learning_rate(history.folder, config))
    if fatal := learning.exploded() or learning.not_learning():
        findings.append(fatal)
    else:
        findings += [
            _in_a_spike(history, state),
            learning.rising(),
            learning.unstable(),
            above_band(history, config, state == "finished"),  # before a high learning rate, which raises no alert
            learning.high_learning_rate(),
            learning.validation(),
        ]
    gravest_first = sorted(filter(None, findings), key=lambda finding: finding.tone != "bad")
    return gravest_first or [_nothing_wrong(history, learning.undecided())]


def _remarks(history: History, config: Config, state: str) -> list[str]:
    """What is worth knowing, but has no bearing on the run's health."""
    remarks = []
    if better := below_band(history, config, state == "finished"):
        remarks.append(better)
    lr = peak_learning_rate(history.folder, config)
    if lr != config.optim.lr:
        remarks.append(f"Rewinds lowered the learning rate from optim.lr={config.optim.lr:g} to {lr:.3g}.")
    for event in history.standing_events("hard_data"):
        remarks.append(f"Some text in {event['source']} is much harder than most.")
    for event in history.events:
        if event["kind"] in ("fallback", "excluded"):
            remarks.append(f"At step {event['step']:,}: {event['message']}.")
    if fault := history.last_event("hardware_fault"):
        remarks.append(f"At step {fault['step']:,}: {fault['message']}.")
    straggler = history.last_event("straggler")
    if straggler and history.rows and straggler["attempt"] == history.rows[-1]["attempt"]:
        remarks.append(f"At step {straggler['step']:,}: {straggler['message']}.")
    return remarks


def judge(history: History, config: Config, summary: dict[str, Any], frozen: bool = False) -> Verdict:
    """The run's verdict. `frozen` says that its processes are suspended.

    `summary` may have the run's true `state`, which is otherwise taken to be its status.
    """
    state = summary.get("state", summary["status"])
    findings = _findings(history, config, summary, state, frozen)
    gravest = findings[0]
    tone, headline = gravest.tone, gravest.headline
    details = [summary.get("message"), *(finding.detail for finding in findings), *_remarks(history, config, state)]
    if tone != "bad":
        for note in (batch_note(history, config), decay_note(config)):
            if note and note.warning:
                tone = "warn"
                headline = f"{headline}; {note.warning}"
                details.append(note.facts)
    if state == "queued" and history.rows and gravest.health in ("healthy", "unknown"):
        tone = "idle"
        headline = f"Waiting to go on; {headline[:1].lower()}{headline[1:]} so far"
    return {"health": gravest.health, "tone": tone, "headline": headline, "details": list(filter(None, details))}


def of_folder(folder: RunFolder) -> Verdict:
    """The verdict by the folder alone. That is right for the run's own job, and for a run that has ended."""
    return judge(History(folder), folder.config(), folder.summary())


def in_words(verdict: Verdict) -> str:
    return " ".join([f"{verdict['headline']}.", *verdict["details"]])


class VerdictWatch:
    """Follows a live run's verdict, and may be asked often."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._looked_at = time.monotonic()
        self._told: set[str] = set(_TOLD_BY_EVENTS)

    def look(self, now: bool = False) -> Verdict | None:
        """The verdict, if it is time to look again. Watching must never end a run."""
        if not now and time.monotonic() - self._looked_at < _WATCH_SECONDS:
            return None
        self._looked_at = time.monotonic()
        try:
            return of_folder(self._folder)
        except DAMAGE:
            return None

    def is_news(self, verdict: Verdict) -> bool:
        """True once for each thing that is wrong, and that no event has announced."""
        news = verdict["health"] not in self._told and self._folder.summary()["status"] != "diverged"
        self._told.add(verdict["health"])
        return news
