"""Is the batch so large that it wastes tokens? By a measurement if there is one, or else by the noise scale."""

import math
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from ...trainer.batch.noise import largest_useful_batch
from ...trainer.config import Config
from ..stored.ancestry import was_studied
from ..stored.find import DAMAGE
from ..stored.study_folder import StudyFolder
from .history import History

_MUCH = 0.5


@lru_cache(maxsize=64)
def _not_runs(parent: Path, changed: int) -> list[Path]:
    """The folders in `parent` that may be studies. `changed` only keeps the cache fresh."""
    return [path for path in parent.glob("*/") if not os.path.exists(path / "config.yaml")]


def _measured(history: History, studies: Iterable[Path]) -> dict[str, Any] | None:
    """The answer of the critical-batch study that branched latest from this run: one beside it, or in `studies`."""
    run = history.folder
    beside = _not_runs(run.path.parent, run.path.parent.stat().st_mtime_ns) if history.events else []
    results = []
    for study in map(StudyFolder, {*beside, *studies}):
        with suppress(*DAMAGE):
            result = study.saved()["result"]
            if result["waste"] is not None and was_studied(run, study):
                results.append(result | {"name": study.path.name})
    return max(results, key=lambda result: (result["step"], result["name"]), default=None)


def batch_note(history: History, config: Config, studies: Iterable[Path] = ()) -> tuple[str | None, str] | None:
    """A few words of warning if they are due, and the facts."""
    rows = history.rows
    batch = max((row.get("noise/batch_tokens") or 0 for row in rows[-2:]), default=0)  # a ramp's last step is short
    if found := _measured(history, studies):
        wasteful = found["waste"] >= _MUCH and found["bound"] != "at least" and batch >= found["batch_tokens"]
        facts = f"Measured from step {found['step']:,}, in {found['name']}: {found['finding']}"
        return f"the batch wastes {found['waste']:.0%} of its tokens" if wasteful else None, facts
    forms = ((row, form) for form in ("noise/adam_", "noise/") for row in reversed(rows[-16:]))
    row, form = next(((row, form) for row, form in forms if row.get(f"{form}scale_tokens")), ({}, ""))
    if not (batch and row) or rows[-1]["step"] <= (config.schedule.warmup or 0):
        return None
    scale, high = row[f"{form}scale_tokens"], row.get(f"{form}high_tokens") or math.inf
    facts = f"The batch is {batch:,.0f} tokens, and the noise scale about {scale:,.0f}."
    if batch <= largest_useful_batch(config.train.steps * config.batch_tokens, high):
        return None, f"{facts} That shows no sign of wasted tokens."
    advice = "It may be wasting tokens. The noise scale is only a proxy: widthwise critical-batch measures the waste."
    return f"batch {batch / scale:.0f}x above the estimate", f"{facts} {advice}"
