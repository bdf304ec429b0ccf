"""Is this run healthy, and is it wasting money? In words."""

import math
from collections import Counter
from typing import Any

import numpy as np

from ...trainer.batch.noise import largest_useful_batch
from ...trainer.config import Config
from ...trainer.tracking.lines import Row
from .series import Series

_SETTLED = 5  # ordinary steps after a spike, as the detector asks
_OVERFIT = 1.03
_TROUBLES = {"spike": "spike", "rewind": "divergence", "restart": "crash", "damaged_checkpoint": "corrupt checkpoint"}


def _counted(count: int, what: str) -> str:
    return f"{count:,} {what}" + ("" if count == 1 else "es" if what.endswith("sh") else "s")


def _health(run: dict[str, Any], series: Series) -> tuple[str, str]:
    state, counts = run["state"], Counter(event["kind"] for event in series.events)
    if state in ("diverged", "failed"):
        return "bad", state.capitalize()
    if not series.count:
        return "idle", {"queued": "Waiting to start", "running": "Starting"}.get(state, "No steps yet")
    spikes = [e for e in series.events if e["kind"] in ("spike", "skip") and e["attempt"] == series.attempt[-1]]
    if spikes and counts["spike"] and series.step[-1] - spikes[-1]["step"] < _SETTLED:
        return "warn", "In a spike" if state == "running" else "Ended in a spike"
    troubles = [_counted(counts[kind], what) for kind, what in _TROUBLES.items() if counts[kind]]
    if troubles:
        return "good", "Recovered from " + " and ".join(filter(None, (", ".join(troubles[:-1]), troubles[-1])))
    return "good", "Healthy"


def _batch(series: Series, config: Config) -> tuple[str | None, str] | None:
    form = "noise/adam_" if series.last("noise/adam_scale_tokens") else "noise/"
    batch = series.column("noise/batch_tokens").values[-2:].max(initial=0)  # a ramp's last step takes what is left
    scale = series.last(f"{form}scale_tokens")
    if not (batch and scale) or series.step[-1] <= (config.schedule.warmup or 0):
        return None
    facts = f"The batch is {batch:,.0f} tokens, and the noise scale about {scale:,.0f}."
    # An infinite top of the band is not stored, so the last one that is may be from an earlier step.
    scales, highs = (series.column(f"{form}{key}_tokens") for key in ("scale", "high"))
    high = highs.values[-1] if len(highs.rows) and highs.rows[-1] == scales.rows[-1] else math.inf
    if batch <= largest_useful_batch(config.train.steps * config.batch_tokens, high):
        return None, f"{facts} That shows no sign of wasted tokens."
    advice = "It may be wasting tokens. The noise scale is only a proxy: widthwise critical-batch measures the waste."
    return f"batch {batch / scale:.0f}x above the estimate", f"{facts} {advice}"


def _overfit(series: Series) -> tuple[str, str] | None:
    rows, losses = series.column("val/loss")
    rows, losses = (part[~series.abandoned[rows]] for part in (rows, losses))
    if len(losses) < 3 or min(losses[-2:]) <= _OVERFIT * losses.min():
        return None
    best = f"{losses.min():.3f} at step {series.step[rows[np.argmin(losses)]]:,.0f}"
    return "validation loss is rising", f"The validation loss is {losses[-1]:.3f}, up from {best}."


def verdict(run: dict[str, Any], series: Series, config: Config) -> dict[str, Any]:
    """`run` is its overview. The tone is good, warn, bad or idle."""
    tone, headline = _health(run, series)
    details = [run["message"]] if run.get("message") else []
    if lost := int(series.abandoned.sum()):
        details.append(f"{lost / series.count:.0%} of the logged steps were abandoned at a rewind or a restart.")
    for warning, detail in filter(None, () if tone == "bad" else (_batch(series, config), _overfit(series))):
        details.append(detail)
        if warning:
            tone, headline = "warn", f"{headline}; {warning}"
    return {"tone": tone, "headline": headline, "details": details}


def responses(events: list[Row], index: int) -> list[str]:
    """What was done about the spike at that index."""
    spike, skipped, done = events[index], [], []
    for event in events[index + 1 : index + 2000]:
        if event["kind"] == "skip":
            skipped.append(event["step"])
        elif event["kind"] in ("divergence", "rewind", "diverged"):
            if event.get("onset", 0) > max([spike["step"], *skipped]) + _SETTLED:
                break
            done.append(event["message"][:1].upper() + event["message"][1:].removesuffix(".") + ".")
        if event["kind"] in ("spike", "rewind", "resume", "diverged"):
            break
    if not skipped:
        return done or ["The step was taken, with its gradient clipped if the clip is on."]
    steps = (
        f"step {skipped[0]:,}" if len(skipped) == 1 else f"{len(skipped)} steps from {skipped[0]:,} to {skipped[-1]:,}"
    )
    return [f"Skipped {steps}, leaving the weights and moments as they were.", *done]
