"""`widthwise spikes`: the trainer's own detector, over a finished curve."""

import math
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from ...trainer.config.batch_sizes import planned
from ...trainer.config.schedule import default_warmup, last_warmup_step
from ...trainer.errors import UserError
from ...trainer.health.detector import LEVEL, Detector, Verdict
from ...trainer.run.folder import RunFolder
from ...trainer.run.lines import step_rows
from ..stored.find import find_run
from ..terminal.output import printable
from ..terminal.table import table
from .curves import Sample, read_curve_with_notes

_PATIENCE = 50  # steps
_LEAST_PATIENCE = 10  # rows, in a curve that is logged sparsely
_RUN_COLUMNS = {"step": "step", "loss": "train/loss", "grad_norm": "train/grad_norm"}
_CANNOT_TELL = "A curve cannot tell whether a rise comes from harder data or from a worse model. A validation loss can."
Event = dict[str, Any]


def _stretch(detector: Detector, samples: list[Sample], warmup: int, patience: int) -> list[Event]:
    """One event for each spike or rise. One that comes back after all was a spike, however long."""
    events: dict[int, Event] = {}
    lasting: Event | None = None  # a slow climb stays one event, whatever else happens on the way up
    growth: Event | None = None

    def new(verdict: Verdict) -> Event:
        counts = {"peak_loss": 0.0, "steps": 0, "skipped": 0}
        return {"step": verdict.onset, "kind": verdict.kind, "reason": verdict.reason, **counts}

    for sample in samples:
        verdict = detector.judge(*sample, warmup, patience)
        if verdict.kind == "gradient_growth":
            event = growth = growth or new(verdict)
            event["reason"] = f"{event['reason'].rpartition(' to ')[0]} to {verdict.reason.rpartition(' to ')[2]}"
        elif verdict.kind in ("spike", "rise", "divergence"):
            diverged = lasting is not None and lasting["kind"] == "divergence"
            joins = lasting if diverged or (verdict.kind == "divergence" and detector.onset is None) else None
            event = joins or events.setdefault(verdict.onset, new(verdict))
            if verdict.kind != "spike" and not diverged:
                event |= {"kind": verdict.kind, "reason": verdict.reason, "found_at": sample.step}
                lasting = event if detector.onset or detector.rising or detector.climbing else None
        else:
            back = detector.onset is None and not (detector.rising or detector.climbing)
            if lasting and back and detector.near_best == detector.steps[0]:
                lasting["kind"], lasting = "spike", None
            continue
        event["last_step"] = sample.step
        event["peak_loss"] = max(event["peak_loss"], sample.loss if math.isfinite(sample.loss) else math.inf)
        event["steps"] += 1
        event["skipped"] += verdict.skip
    if (last := detector.at_end()) and last.onset in events:
        events[last.onset] |= {"kind": "divergence", "reason": last.reason}
    return [*events.values(), *([growth] if growth else [])]


def judge(samples: list[Sample], warmup: int, patience: int = _PATIENCE) -> list[Event]:
    """Where the steps go back, as after a rewind, the detector goes back with them."""
    backs = [i for i in range(1, len(samples)) if samples[i].step < samples[i - 1].step]
    if len(backs) > 200:
        raise UserError(f"the steps go back {len(backs)} times; sort the file by step, and keep one run in it")
    events: dict[tuple[int, str], Event] = {}
    kept: list[Sample] = []
    for start, stop in zip([0, *backs], [*backs, len(samples)], strict=True):
        kept = [sample for sample in kept if sample.step < samples[start].step] + samples[start:stop]
        for event in _stretch(Detector(), kept, warmup, patience):
            events.setdefault((event["step"], event["kind"]), event)
    return sorted(events.values(), key=lambda event: event["step"])


def _run_samples(folder: RunFolder) -> list[Sample]:
    def number(value: float | None) -> float:
        return math.nan if value is None else value

    # An fp16 overflow is no trouble, so such a row's gradient norm is left out.
    return [
        Sample(
            r["step"],
            number(r["train/loss"]),
            r["train/grad_norm"] if "train/loss_scale" in r else number(r["train/grad_norm"]),
        )
        for r in step_rows(folder.metrics.rows())
    ]


def judge_run(folder: RunFolder) -> list[Event]:
    config, samples = folder.config(), _run_samples(folder)
    warmup = last_warmup_step(config, planned(config))
    changes = [event["step"] for event in folder.events.rows() if event["kind"] == "mixture"]
    found = []
    for first, end in pairwise([0, *sorted(set(changes)), math.inf]):  # each mixture has a baseline of its own
        if own := [sample for sample in samples if first <= sample.step < end]:
            found += judge(own, warmup, config.health.patience)
    return found


def _ending_high(samples: list[Sample], events: list[Event]) -> list[Event]:
    """A curve that is logged sparsely may end far above where it was in too few rows for the detector."""
    lowest = min((sample.loss for sample in samples if math.isfinite(sample.loss)), default=math.inf)
    first = len(samples)
    while first > 1 and not samples[first - 1].loss < max(2 * lowest, lowest + 1.5):
        first -= 1
    tail = samples[first:]
    known = any(event["kind"] == "divergence" and event["last_step"] == samples[-1].step for event in events)
    if known or not 0 < len(tail) < LEVEL or tail[-1].step - samples[first - 1].step < _PATIENCE:
        return events
    ending = {"step": tail[0].step, "kind": "divergence", "reason": f"the loss ended far above {lowest:.3g}"}
    peak = max(sample.loss if math.isfinite(sample.loss) else math.inf for sample in tail)
    ending |= {"last_step": tail[-1].step, "peak_loss": peak, "steps": len(tail), "skipped": len(tail)}
    return [*(event for event in events if event["step"] < tail[0].step), ending]


def _what_the_run_knew(folder: RunFolder, events: list[Event]) -> list[str]:
    """A run could ask its model, so its word stands over the curve's. Returns its notes."""
    known = [event for event in folder.events.rows() if event["kind"] in ("shift", "hard_data")]
    skipped = {event["step"] for event in folder.events.rows() if event["kind"] == "skip"}
    for event in events:
        steps = range(event["step"], event["last_step"] + 1)
        if event["kind"] in ("rise", "divergence") and any(k["kind"] == "shift" and k["step"] in steps for k in known):
            event["kind"] = "shift"
        if known:
            event["skipped"] = sum(step in skipped for step in steps)
    return [f"At step {event['step']:,}, {event['message']}." for event in known]


def spikes(
    name: str, step: str | None, loss: str | None, grad_norm: str | None, warmup: int | None, encoding: str
) -> dict[str, Any]:
    path = Path(name).expanduser()
    path = state if (state := path / "trainer_state.json").is_file() else path
    if path.is_file():
        samples, columns, notes = read_curve_with_notes(path, step, loss, grad_norm, encoding)
        spacing = median([abs(b.step - a.step) for a, b in pairwise(samples)] or [1]) or 1
        warmup = default_warmup(max(sample.step for sample in samples)) if warmup is None else warmup
        events = judge(samples, warmup, max(_LEAST_PATIENCE, round(_PATIENCE / spacing)))
        events = _ending_high(samples, events) if spacing > 1 else events
        if backs := [f"from {a.step:,} to {b.step:,}" for a, b in pairwise(samples) if b.step < a.step]:
            notes.append(f"The steps go back {', '.join(backs[:5])}, as after a restart. Each attempt is judged.")
    else:
        try:
            folder = find_run(name)
        except UserError as error:
            raise UserError(f"{name} is neither a file nor a run folder ({error})") from None
        samples, events, columns = _run_samples(folder), judge_run(folder), dict(_RUN_COLUMNS)
        notes = _what_the_run_knew(folder, events)
    if len(samples) < 2 * LEVEL:
        notes.append(f"The first {LEVEL} rows only set the baseline, so a curve this short says little.")
    if any(event["kind"] == "rise" for event in events):
        notes.append(_CANNOT_TELL)
    troubled = sum(event["steps"] for event in events if event["kind"] in ("spike", "divergence"))
    return {
        "rows": len(samples),
        "columns": columns,
        "events": events,
        "spike_share": troubled / max(1, len(samples)),
        "skipped_steps": sum(event["skipped"] for event in events),
        "notes": notes,
    }


def describe_spikes(result: dict[str, Any]) -> str:
    rows = [
        [e["kind"], str(e["step"]), str(e["last_step"]), f"{e['peak_loss']:.3g}", str(e["skipped"]), e["reason"]]
        for e in result["events"]
    ]
    listing = (
        table(["", "from step", "to step", "peak loss", "skipped", "why"], rows) if rows else "No spike or divergence."
    )
    share = f"{result['spike_share']:.3%} in spikes or divergences"
    lines = [listing, f"{result['rows']:,} steps read: {share}; {result['skipped_steps']} would be skipped."]
    if columns := result.get("columns"):
        absent = {"step": "none, so rows count from 1", "grad_norm": "none"}
        taken = (f"{role.replace('_', ' ')}: {repr(name) if name else absent[role]}" for role, name in columns.items())
        lines.append(f"Columns taken for {'; '.join(taken)}")
    return printable("\n".join([*lines, *result.get("notes", ())]))
