"""`widthwise spikes`: the trainer's own detector, over a finished curve."""

import math
from pathlib import Path
from typing import Any

from ...trainer.config.batch_sizes import planned
from ...trainer.config.schedule import default_warmup, last_warmup_step
from ...trainer.errors import UserError
from ...trainer.health.detector import Detector, Verdict
from ...trainer.tracking.folder import RunFolder
from ..terminal.table import table
from .curves import Sample, read_curve

_PATIENCE = 50
Event = dict[str, Any]


def _stretch(detector: Detector, samples: list[Sample], warmup: int, patience: int) -> list[Event]:
    """One event for each stretch of trouble. One that comes back after all was a spike, however long."""
    events: dict[int, Event] = {}

    def note(verdict: Verdict, sample: Sample) -> None:
        # A slow climb stays one event, whatever else happens on the way up.
        climb = next((e for e in events.values() if e["kind"] == "divergence"), None)
        fresh = {"step": verdict.onset, "kind": "spike", "peak_loss": 0.0, "steps": 0, "skipped": 0}
        event = climb or events.setdefault(verdict.onset, {**fresh, "reason": verdict.reason})
        if verdict.kind == "divergence" and not climb:
            event |= {"kind": "divergence", "reason": verdict.reason, "found_at": sample.step}
        event["last_step"] = sample.step
        event["peak_loss"] = max(event["peak_loss"], sample.loss if math.isfinite(sample.loss) else math.inf)
        event["steps"] += 1
        event["skipped"] += verdict.skip

    for sample in samples:
        verdict = detector.judge(*sample, warmup, patience)
        if verdict.kind in ("spike", "divergence"):
            note(verdict, sample)
        elif verdict.kind == "ok" and detector.onset is None and detector.near_best == detector.steps[0]:
            for event in events.values():
                event["kind"] = "spike"
    if (last := detector.at_end()) and last.onset in events:
        events[last.onset] |= {"kind": "divergence", "reason": last.reason}
    return list(events.values())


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
        for r in folder.metrics.rows()
    ]


def judge_run(folder: RunFolder) -> list[Event]:
    config, samples = folder.config(), _run_samples(folder)
    warmup = last_warmup_step(config, planned(config))
    return judge(samples, warmup, config.health.patience) if samples else []


def spikes(
    name: str, step: str | None, loss: str | None, grad_norm: str | None, warmup: int | None, encoding: str
) -> dict[str, Any]:
    path = Path(name)
    if (folder := RunFolder(path)).holds_run:
        samples, events = _run_samples(folder), judge_run(folder)
    elif path.is_file():
        samples = read_curve(path, step, loss, grad_norm, encoding)
        last = max(sample.step for sample in samples)
        events = judge(samples, default_warmup(last) if warmup is None else warmup)
    else:
        raise UserError(f"{name} is neither a file nor a run folder")
    return {
        "rows": len(samples),
        "events": events,
        "spike_share": sum(event["steps"] for event in events) / max(1, len(samples)),
        "skipped_steps": sum(event["skipped"] for event in events),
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
    return f"{listing}\n{result['rows']:,} steps read: {share}; {result['skipped_steps']} would be skipped."
