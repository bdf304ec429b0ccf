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
from .curves import Curve, Sample, read_curve

_PATIENCE = 50  # steps
_LEAST_PATIENCE = 10  # rows, in a curve that is logged sparsely
_MOST_RESTARTS = 200  # a file whose steps go back more often is not one run in order
_RUN_COLUMNS: dict[str, str | None] = {"step": "step", "loss": "train/loss", "grad_norm": "train/grad_norm"}
_CANNOT_TELL = "A curve cannot tell whether a rise comes from harder data or from a worse model. A validation loss can."
Event = dict[str, Any]


def _height(loss: float) -> float:
    """The loss, with NaN as the highest of all."""
    return loss if math.isfinite(loss) else math.inf


def _new_event(verdict: Verdict) -> Event:
    counts = {"peak_loss": 0.0, "steps": 0, "skipped": 0}
    return {"step": verdict.onset, "kind": verdict.kind, "reason": verdict.reason, **counts}


class _Replay:
    """Feeds a curve to a detector, and gathers its verdicts on single steps into one event for each spike or rise."""

    def __init__(self, warmup: int, patience: int) -> None:
        self._detector = Detector()
        self._warmup = warmup
        self._patience = patience
        self._by_onset: dict[int, Event] = {}
        self._lasting: Event | None = None  # a slow climb stays one event, whatever else happens on the way up
        self._growth: Event | None = None  # of the gradient norm, which is one event for the whole curve

    def events(self, samples: list[Sample]) -> list[Event]:
        for sample in samples:
            self._judge(sample)
        last = self._detector.at_end()
        if last and last.onset in self._by_onset:
            self._by_onset[last.onset] |= {"kind": "divergence", "reason": last.reason}
        events = list(self._by_onset.values())
        if self._growth:
            events.append(self._growth)
        return events

    def _judge(self, sample: Sample) -> None:
        verdict = self._detector.judge(*sample, self._warmup, self._patience)
        if verdict.kind == "gradient_growth":
            event = self._growth_event(verdict)
        elif verdict.kind in ("spike", "rise", "divergence"):
            event = self._loss_event(verdict, sample.step)
        else:
            self._note_recovery()
            return
        event["last_step"] = sample.step
        event["peak_loss"] = max(event["peak_loss"], _height(sample.loss))
        event["steps"] += 1
        event["skipped"] += verdict.skip

    def _growth_event(self, verdict: Verdict) -> Event:
        """Its reason reads "... from A to B", with the first verdict's A and the latest one's B."""
        self._growth = self._growth or _new_event(verdict)
        start = self._growth["reason"].rpartition(" to ")[0]
        end = verdict.reason.rpartition(" to ")[2]
        self._growth["reason"] = f"{start} to {end}"
        return self._growth

    def _loss_event(self, verdict: Verdict, step: int) -> Event:
        """The event that this verdict belongs to. One that began as a spike may turn out to be worse."""
        detector = self._detector
        if self._lasting and self._lasting["kind"] == "divergence":
            return self._lasting
        if self._lasting and verdict.kind == "divergence" and detector.onset is None:
            event = self._lasting
        else:
            event = self._by_onset.setdefault(verdict.onset, _new_event(verdict))
        if verdict.kind != "spike":
            event |= {"kind": verdict.kind, "reason": verdict.reason, "found_at": step}
            self._lasting = event if detector.onset or detector.rising or detector.climbing else None
        return event

    def _note_recovery(self) -> None:
        """A loss that comes back to its best after all was a spike, however long."""
        detector = self._detector
        is_calm = detector.onset is None and not (detector.rising or detector.climbing)
        if self._lasting and is_calm and detector.near_best == detector.steps[0]:
            self._lasting["kind"] = "spike"
            self._lasting = None


def judge(samples: list[Sample], warmup: int, patience: int = _PATIENCE) -> list[Event]:
    """A curve's spikes, rises and divergences. Where its steps go back, as after a rewind, the detector does too."""
    restarts = [index for index in range(1, len(samples)) if samples[index].step < samples[index - 1].step]
    if len(restarts) > _MOST_RESTARTS:
        raise UserError(f"the steps go back {len(restarts)} times; sort the file by step, and keep one run in it")
    events: dict[tuple[int, str], Event] = {}
    curve: list[Sample] = []
    for start, stop in pairwise([0, *restarts, len(samples)]):
        curve = [sample for sample in curve if sample.step < samples[start].step] + samples[start:stop]
        for event in _Replay(warmup, patience).events(curve):
            events.setdefault((event["step"], event["kind"]), event)
    return sorted(events.values(), key=lambda event: event["step"])


def _run_samples(folder: RunFolder) -> list[Sample]:
    """The run's curve. It stores a value that is not finite as null."""
    samples = []
    for row in step_rows(folder.metrics.rows()):
        loss = math.nan if row["train/loss"] is None else row["train/loss"]
        grad_norm = row["train/grad_norm"]
        if grad_norm is None and "train/loss_scale" not in row:  # an fp16 overflow is no trouble, and stays None
            grad_norm = math.nan
        samples.append(Sample(row["step"], loss, grad_norm))
    return samples


def judge_run(folder: RunFolder) -> list[Event]:
    """The spikes, rises and divergences in a run's curve, judged with the run's own settings."""
    config = folder.config()
    samples = _run_samples(folder)
    warmup = last_warmup_step(config, planned(config))
    mixture_steps = [event["step"] for event in folder.events.rows() if event["kind"] == "mixture"]
    events = []
    for first, end in pairwise([0, *sorted(set(mixture_steps)), math.inf]):  # each mixture has a baseline of its own
        if own := [sample for sample in samples if first <= sample.step < end]:
            events += judge(own, warmup, config.health.patience)
    return events


def _with_high_ending(samples: list[Sample], events: list[Event]) -> list[Event]:
    """Add a divergence if a sparsely logged curve ends far above its lowest, in too few rows for the detector."""
    lowest = min(_height(sample.loss) for sample in samples)
    far_above = max(2 * lowest, lowest + 1.5)
    first = len(samples)
    while first > 1 and not samples[first - 1].loss < far_above:  # which holds for NaN too
        first -= 1
    tail = samples[first:]
    known = any(event["kind"] == "divergence" and event["last_step"] == samples[-1].step for event in events)
    if known or not 0 < len(tail) < LEVEL or tail[-1].step - samples[first - 1].step < _PATIENCE:
        return events
    ending = {
        "step": tail[0].step,
        "kind": "divergence",
        "reason": f"the loss ended far above {lowest:.3g}",
        "last_step": tail[-1].step,
        "peak_loss": max(_height(sample.loss) for sample in tail),
        "steps": len(tail),
        "skipped": len(tail),
    }
    earlier = [event for event in events if event["step"] < tail[0].step]
    return [*earlier, ending]


def _judged_file(curve: Curve, warmup: int | None) -> tuple[Curve, list[Event]]:
    """The curve with any further notes, and its events."""
    samples = curve.samples
    spacing = median([abs(b.step - a.step) for a, b in pairwise(samples)] or [1]) or 1
    if warmup is None:
        warmup = default_warmup(max(sample.step for sample in samples))
    events = judge(samples, warmup, patience=max(_LEAST_PATIENCE, round(_PATIENCE / spacing)))
    if spacing > 1:
        events = _with_high_ending(samples, events)
    if restarts := [f"from {a.step:,} to {b.step:,}" for a, b in pairwise(samples) if b.step < a.step]:
        note = f"The steps go back {', '.join(restarts[:5])}, as after a restart. Each attempt is judged."
        curve = curve._replace(notes=[*curve.notes, note])
    return curve, events


def _judged_run(folder: RunFolder) -> tuple[Curve, list[Event]]:
    """A run's curve and its events. The run could ask its model about a rise, so its word stands over the curve's."""
    samples = _run_samples(folder)
    events = judge_run(folder)
    logged = folder.events.rows()
    explanations = [event for event in logged if event["kind"] in ("shift", "hard_data")]
    shift_steps = [event["step"] for event in logged if event["kind"] == "shift"]
    skipped_steps = {event["step"] for event in logged if event["kind"] == "skip"}
    for event in events:
        steps = range(event["step"], event["last_step"] + 1)
        if event["kind"] in ("rise", "divergence") and any(step in steps for step in shift_steps):
            event["kind"] = "shift"
        if explanations:
            event["skipped"] = sum(step in skipped_steps for step in steps)
    notes = [f"At step {event['step']:,}, {event['message']}." for event in explanations]
    return Curve(samples, dict(_RUN_COLUMNS), notes), events


def spikes(
    name: str, step: str | None, loss: str | None, grad_norm: str | None, warmup: int | None, encoding: str
) -> dict[str, Any]:
    """Judge a run, a file with a curve, or a checkpoint of transformers. `step`, `loss` and `grad_norm` are columns."""
    path = Path(name).expanduser()
    if (path / "trainer_state.json").is_file():
        path /= "trainer_state.json"
    if path.is_file():
        curve, events = _judged_file(read_curve(path, step, loss, grad_norm, encoding), warmup)
    else:
        try:
            folder = find_run(name)
        except UserError as error:
            raise UserError(f"{name} is neither a file nor a run folder ({error})") from None
        curve, events = _judged_run(folder)

    notes = list(curve.notes)
    if len(curve.samples) < 2 * LEVEL:
        notes.append(f"The first {LEVEL} rows only set the baseline, so a curve this short says little.")
    if any(event["kind"] == "rise" for event in events):
        notes.append(_CANNOT_TELL)
    troubled_rows = sum(event["steps"] for event in events if event["kind"] in ("spike", "divergence"))
    return {
        "rows": len(curve.samples),
        "columns": curve.columns,
        "events": events,
        "spike_share": troubled_rows / max(1, len(curve.samples)),
        "skipped_steps": sum(event["skipped"] for event in events),
        "notes": notes,
    }


def describe_spikes(result: dict[str, Any]) -> str:
    rows = [
        [e["kind"], str(e["step"]), str(e["last_step"]), f"{e['peak_loss']:.3g}", str(e["skipped"]), e["reason"]]
        for e in result["events"]
    ]
    header = ["", "from step", "to step", "peak loss", "skipped", "why"]
    listing = table(header, rows) if rows else "No spike or divergence."
    share = f"{result['spike_share']:.3%} in spikes or divergences"
    lines = [listing, f"{result['rows']:,} steps read: {share}; {result['skipped_steps']} would be skipped."]
    if columns := result.get("columns"):
        absent = {"step": "none, so rows count from 1", "grad_norm": "none"}
        taken = (f"{role.replace('_', ' ')}: {repr(name) if name else absent[role]}" for role, name in columns.items())
        lines.append(f"Columns taken for {'; '.join(taken)}")
    return printable("\n".join([*lines, *result.get("notes", ())]))
