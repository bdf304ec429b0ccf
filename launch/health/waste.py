"""Does a healthy run waste its tokens: by too large a batch, or by its weight decay?"""

import math
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ...trainer.batch.noise import largest_useful_batch
from ...trainer.config import Config
from ...trainer.run.lines import Row
from ..config.advice import decay_warnings
from ..stored.ancestry import was_studied
from ..stored.find import DAMAGE
from ..stored.study_folder import StudyFolder
from .history import History

_WASTEFUL_SHARE = 0.5  # of the tokens
_RECENT_ROWS = 16  # in which an estimate of the noise scale is looked for


class Note(NamedTuple):
    warning: str | None  # a few words for the headline, if something is wasted
    facts: str


class _NoiseScale(NamedTuple):
    tokens: float
    low: float  # the ends of its interval
    high: float


@lru_cache(maxsize=64)
def _possible_studies(parent: Path, changed: int) -> list[Path]:
    """The folders in `parent` that may be studies. `changed` only keeps the cache fresh."""
    return [path for path in parent.glob("*/") if not os.path.exists(path / "config.yaml")]


def _measurement(history: History, studies: Iterable[Path]) -> dict[str, Any] | None:
    """The answer of the critical-batch study that branched latest from this run: one beside it, or in `studies`."""
    run = history.folder
    beside = _possible_studies(run.path.parent, run.path.parent.stat().st_mtime_ns) if history.events else []
    results = []
    for study in map(StudyFolder, {*beside, *studies}):
        with suppress(*DAMAGE):
            result = study.saved()["result"]
            if result["waste"] is not None and was_studied(run, study):
                results.append(result | {"name": study.path.name})
    return max(results, key=lambda result: (result["step"], result["name"]), default=None)


def _latest_noise_scale(rows: list[Row]) -> _NoiseScale | None:
    """The preconditioned estimate if a recent row has one, and else the plain one."""
    for prefix in ("noise/adam_", "noise/"):
        for row in reversed(rows[-_RECENT_ROWS:]):
            if scale := row.get(f"{prefix}scale_tokens"):
                return _NoiseScale(
                    scale, row.get(f"{prefix}low_tokens") or 0, row.get(f"{prefix}high_tokens") or math.inf
                )
    return None


def batch_note(history: History, config: Config, studies: Iterable[Path] = ()) -> Note | None:
    """What is known of the tokens that the run's batch wastes. None if nothing is.

    That is by a measurement if there is one, and else by the noise scale.
    """
    rows = history.rows
    batch = max((row.get("noise/batch_tokens") or 0 for row in rows[-2:]), default=0)  # a ramp's last step is short
    if study := _measurement(history, studies):
        facts = f"Measured from step {study['step']:,}, in {study['name']}: {study['finding']}"
        if study["waste"] >= _WASTEFUL_SHARE and study["bound"] != "at least" and batch >= study["batch_tokens"]:
            return Note(f"the batch wastes {study['waste']:.0%} of its tokens", facts)
        return Note(None, facts)

    noise = _latest_noise_scale(rows)
    if not (batch and noise) or rows[-1]["step"] <= (config.schedule.warmup or 0):
        return None
    facts = f"The batch is {batch:,.0f} tokens, and the noise scale about {noise.tokens:,.0f}."
    run_tokens = config.train.steps * config.batch_tokens
    advice = "The noise scale is only a proxy: widthwise critical-batch measures the waste."
    if batch > largest_useful_batch(run_tokens, noise.tokens):
        if batch > largest_useful_batch(run_tokens, noise.high):
            advice = f"It may be wasting tokens. {advice}"
        else:
            advice = f"The estimate is too uncertain to tell whether that wastes tokens. {advice}"
        return Note(f"batch {batch / noise.tokens:.0f}x above the estimate", f"{facts} {advice}")
    if batch > largest_useful_batch(run_tokens, noise.low):
        return Note(None, f"{facts} The estimate is too uncertain to tell whether that wastes tokens. {advice}")
    return Note(None, f"{facts} That shows no sign of wasted tokens.")


def decay_note(config: Config) -> Note | None:
    """The warning of a weight decay whose timescale is far from the published ones."""
    warning = next(decay_warnings(config), None)
    return Note("the weight decay is far off", warning[0].upper() + warning[1:]) if warning else None
