"""Is the model learning? Findings from its losses, against guessing and against its own past."""

import math
from statistics import fmean, median, stdev
from typing import Any, NamedTuple

from ...trainer.config import Config
from ...trainer.config.schedule import warmup_steps
from ...trainer.health.plateau import far_above_usual, no_better_than
from ...trainer.run.lines import Row
from .history import History, loss_of

_PARTS, _FEWEST_IN_A_PART = 8, 4
FEWEST_STEPS = 15  # in which a healthy loss surely falls
_PLATEAU_STEPS = 150  # a healthy run rests near the unigram loss for a while
_BROKEN = 10
_OVERFIT = 1.03
_REPEATING = 1.5  # epochs


class Finding(NamedTuple):
    health: str
    tone: str
    headline: str
    detail: str = ""


class _Part(NamedTuple):
    """A stretch of the run."""

    step: int
    loss: float
    error: float  # the standard error of that mean
    grad_norm: float | None


def _parts(rows: list[Row]) -> list[_Part]:
    """Skipped steps say nothing of the model's trend."""
    rows = [row for row in rows if math.isfinite(loss_of(row)) and not row.get("train/skipped")]
    count, parts = min(_PARTS, len(rows) // _FEWEST_IN_A_PART), []
    for index in range(count):
        own = rows[index * len(rows) // count : (index + 1) * len(rows) // count]
        losses, norms = [loss_of(row) for row in own], [row.get("train/grad_norm") for row in own]
        error = stdev(losses) / math.sqrt(len(own))
        norm = math.exp(fmean(map(math.log, known))) if (known := [one for one in norms if one]) else None
        parts.append(_Part(own[0]["step"], fmean(losses), error, norm))
    return parts


class Learning:
    """`lr` is the peak learning rate in force, after any automatic lowering."""

    def __init__(self, history: History, config: Config, summary: dict[str, Any], lr: float) -> None:
        self._history, self._config, self._summary, self._lr = history, config, summary, lr
        # Losses under an earlier mixture say nothing of this one.
        change = (history.standing_events("mixture") or [{"step": 0, **summary}])[-1]
        self._mixed_at, self._unigram = change["step"] if "shares" in change else 0, change.get("unigram_loss")
        self._rows = [row for row in history.rows if row["step"] >= self._mixed_at] or history.rows
        self._parts, self._begun = _parts(self._rows), max(self._mixed_at, summary.get("parent_step", 0))
        self._step, self._first = self._rows[-1]["step"], loss_of(self._rows[0])
        self._taken = self._step - self._begun  # steps on this data
        self._warmup = warmup_steps(config.schedule, config.train.steps)
        self._uniform = math.log(config.model.vocab_size or 2)
        self._usual = config.usual_lr
        self._too_high = far_above_usual(config, lr)
        self._continued = bool(config.model.init_from or config.train.branch_from)

    def exploded(self) -> Finding | None:
        last = self._rows[-_BROKEN:]
        broken = all(
            row.get("train/skipped") and None in (row.get("train/loss"), row.get("train/grad_norm")) for row in last
        )
        if broken and len(last) == _BROKEN:
            return Finding("diverged", "bad", "Diverged", f"Its last steps were not finite. {self._advice(True)}")
        taken = [loss_of(row) for row in self._rows[-2 * _BROKEN :] if not row.get("train/skipped")][-_BROKEN:]
        if (
            taken
            and not (self._begun and self._taken < _PLATEAU_STEPS / 2)
            and (level := median(taken)) > 1.25 * max(self._uniform, min(self._first, 2 * self._uniform))
        ):
            detail = f"The loss is {level:,.1f}, where guessing at random gives {self._uniform:.1f}."
            return Finding("diverged", "bad", "Diverged", f"{detail} {self._advice(True)}")
        return None

    def not_learning(self) -> Finding | None:
        if self._taken < FEWEST_STEPS or not self._parts:
            return None
        level, unigram = self._parts[-1].loss, self._unigram
        baseline, name = (unigram, "each token by its frequency") if unigram else (self._uniform, "at random")
        if not no_better_than(baseline, level):
            return None
        warm = self._step >= min(self._warmup, self._config.train.steps)
        far_too_low = self._usual is not None and self._lr < self._usual / 1000
        unmoved = level > baseline and abs(self._first - level) < 0.1 * (self._first - baseline)
        if unmoved and (far_too_low or (warm and self._taken >= _PLATEAU_STEPS / 2)):
            detail = f"The loss has gone from {self._first:.2f} to {level:.2f} in {self._taken:,} steps."
            return Finding("not_learning", "bad", "Not learning", f"{detail} {self._advice(self._too_high)}")
        halfway = min(self._parts, key=lambda part: abs(part.step - self._step + self._taken / 2))
        late = self._step >= self._config.train.steps / 2 and level > baseline
        stuck = self._taken >= _PLATEAU_STEPS and (level > 0.95 * halfway.loss or late)
        flat = level > 0.99 * baseline and level > 0.98 * halfway.loss
        if not (warm and (stuck or self._too_high or (flat and self._taken >= _PLATEAU_STEPS / 3))):
            return None
        detail = f"The loss is {level:.2f} after {self._step:,} steps, and guessing {name} gives {baseline:.2f}."
        return Finding("not_learning", "bad", "Not learning", f"{detail} {self._advice(self.lower_would_help())}")

    def lower_would_help(self) -> bool | None:
        """Of the learning rate. None if it is of the usual size, or no usual size is known."""
        if self._usual is None or self._usual / 20 <= self._lr <= self._usual:
            return None
        return self._lr > self._usual

    def _advice(self, lower: bool | None) -> str:
        if lower is None:
            return "Check that the data is what you meant, and find a learning rate with `widthwise sweep`."
        usual = f" This model's usual one is {self._usual / 2:.2g}." if self._usual else ""
        return f"Try a {'lower' if lower else 'higher'} learning rate than {self._lr:.3g}.{usual}"

    def rising(self) -> Finding | None:
        """Not across a change of the data or the settings, nor while a trained model warms up again."""
        changes = self._history.standing_events("shift")
        changes += [e for e in self._history.standing_events("config_change") if "optim.lr" in e.get("changes", ())]
        settled = 2 * self._config.health.patience
        warm: list[float] = [self._warmup] if self._continued else []
        warm += [self._begun, (self._config.schedule.rewarmup or (0, 0))[1]] if self._begun else []
        since = max((step + settled for step in (*warm, *(event["step"] for event in changes))), default=0)
        if len(parts := _parts([row for row in self._rows if row["step"] > since])) < 2:
            return None
        low, now = min(parts, key=lambda part: part.loss + 2 * part.error), parts[-1]
        confirmed = any(event["step"] > since for event in self._history.standing_events("rise"))
        bar = 0.05 * max(1, low.loss) if confirmed else 0.09 * max(1, low.loss) + 3 * math.hypot(low.error, now.error)
        if now.loss - low.loss <= bar:
            return None
        detail = f"The training loss is {now.loss:.3g}, up from {low.loss:.3g} near step {low.step:,}."
        return Finding("rising", "warn", "The loss is rising", f"{detail} A lower optim.lr usually cures that.")

    def unstable(self) -> Finding | None:
        norms = [part.grad_norm for part in self._parts if part.grad_norm and part.step > self._warmup]
        if not norms or norms[-1] <= 10 * min(norms):
            return None
        detail = f"The gradient norm is {norms[-1]:.3g}, up from {min(norms):.3g}."
        return Finding("unstable", "warn", "Gradients are growing", f"{detail} That often comes before a divergence.")

    def high_learning_rate(self) -> Finding | None:
        if self._too_high:
            return Finding("high_lr", "warn", "The learning rate is far above the usual", self._advice(True))
        if far_above_usual(self._config, self._config.optim.lr):
            detail = "The lower one is only a safe guess; `widthwise sweep` finds the best."
            return Finding("high_lr", "warn", "optim.lr was far too high, and had to be lowered", detail)
        return None

    def validation(self) -> Finding | None:
        settled = (self._config.schedule.rewarmup or (0, 0))[1]
        rows = [row for row in self._history.validations if row["step"] >= max(self._mixed_at, settled)]
        before = None if self._mixed_at else self._summary.get("initial_val_loss")
        losses = [row["val/loss"] for row in rows]
        if losses and before and self._summary["status"] == "finished" and losses[-1] > _OVERFIT * before:
            detail = f"The validation loss is {losses[-1]:.3f}, and was {before:.3f} before training."
            return Finding("worse", "warn", "It ended worse than it began", f"{detail} Try a lower optim.lr.")
        epochs = self._rows[-1].get("train/epoch") or 0
        advice = f"The run has read its data {epochs:.1f} times; use more data or fewer steps."
        guessing = self._unigram if self._unigram and epochs >= _REPEATING else self._uniform
        if losses and self._parts and losses[-1] > guessing and self._parts[-1].loss < 0.75 * guessing:
            detail = f"The validation loss is {losses[-1]:.3f}, and guessing gives {guessing:.2f}."
            if epochs >= _REPEATING:
                return Finding("overfitting", "warn", "It has learned its data by heart", f"{detail} {advice}")
            detail += " The validation text may be unlike the training text."
            return Finding("worse", "warn", "It is worse than guessing on the validation text", detail)
        if len(losses) < 2 or (min(losses[-2:]) <= _OVERFIT * min(losses) and losses[-1] <= 1.15 * min(losses)):
            return None
        best = f"{min(losses):.3f} at step {rows[losses.index(min(losses))]['step']:,}"
        detail = f"The validation loss is {losses[-1]:.3f}, up from {best}."
        if epochs < _REPEATING:
            return Finding("rising", "warn", "The validation loss is rising", detail)
        return Finding("overfitting", "warn", "The validation loss is rising", f"{detail} {advice}")
