"""Is the model learning? Findings from its losses, against guessing and against its own past."""

import math
from statistics import fmean, median, stdev
from typing import Any, NamedTuple

from ...trainer.config import Config
from ...trainer.config.schedule import warmup_steps
from ...trainer.health.plateau import far_above_usual, is_only_guessing
from ...trainer.run.lines import Row
from .history import History, loss_of

_STRETCHES = 8  # into which a curve is cut, to see its trend
_FEWEST_IN_A_STRETCH = 4
FEWEST_STEPS = 15  # in which a healthy loss surely falls
_PLATEAU_STEPS = 150  # a healthy run rests near the unigram loss for a while
_LAST_ROWS = 10  # by which a divergence is judged
_EXPLODED = 1.25  # times the loss of guessing, or the first loss
_GROWN_NORM = 10  # times the lowest gradient norm
_WORSE = 1.03  # times an earlier validation loss
_MUCH_WORSE = 1.15  # so much that one validation is enough to tell
_REPEATING = 1.5  # epochs


class Finding(NamedTuple):
    """One thing that can be said of a run's health."""

    health: str  # one word, such as "diverged"
    tone: str  # good, warn, bad or idle
    headline: str
    detail: str = ""


class _Stretch(NamedTuple):
    """Consecutive rows of a run: their first step, their mean loss, and the geometric mean of their gradient norms."""

    step: int
    loss: float
    error: float  # the standard error of that mean
    grad_norm: float | None


def _stretches(rows: list[Row]) -> list[_Stretch]:
    """Cut a curve into equal stretches. Skipped steps are left out, since they say nothing of the model's trend."""
    rows = [row for row in rows if math.isfinite(loss_of(row)) and not row.get("train/skipped")]
    count = min(_STRETCHES, len(rows) // _FEWEST_IN_A_STRETCH)
    stretches = []
    for index in range(count):
        own = rows[index * len(rows) // count : (index + 1) * len(rows) // count]
        losses = [loss_of(row) for row in own]
        error = stdev(losses) / math.sqrt(len(own))
        norms = [row["train/grad_norm"] for row in own if row.get("train/grad_norm")]
        norm = math.exp(fmean(map(math.log, norms))) if norms else None
        stretches.append(_Stretch(own[0]["step"], fmean(losses), error, norm))
    return stretches


def _was_not_finite(row: Row) -> bool:
    return bool(row.get("train/skipped")) and None in (row.get("train/loss"), row.get("train/grad_norm"))


class Learning:
    """The checks of a run that has logged steps. Each returns its finding, or None if all is well.

    `lr` is the peak learning rate in force, after any automatic lowering.
    """

    def __init__(self, history: History, config: Config, summary: dict[str, Any], lr: float) -> None:
        self._history = history
        self._config = config
        self._summary = summary

        # Losses under an earlier mixture say nothing of this one.
        mixtures = history.standing_events("mixture")
        mixture = mixtures[-1] if mixtures else summary
        self._mixed_at = mixture.get("step", 0) if "shares" in mixture else 0
        self._rows = [row for row in history.rows if row["step"] >= self._mixed_at] or history.rows
        self._stretches = _stretches(self._rows)
        self._first_loss = loss_of(self._rows[0])

        # The losses of guessing: each token by its frequency, and at random.
        self._unigram_loss = mixture.get("unigram_loss")
        known = [one["unigram_loss"] for one in (summary, *mixtures) if one.get("unigram_loss")]
        self._lowest_unigram_loss = min(known, default=None)  # a phase of garbage must not lower the bar
        self._uniform_loss = math.log(config.model.vocab_size or 2)

        self._step = self._rows[-1]["step"]
        self._data_began_at = max(self._mixed_at, summary.get("parent_step", 0))
        self._steps_on_data = self._step - self._data_began_at
        self._warmup_end = warmup_steps(config.schedule, config.train.steps)
        self._rewarmup_end = config.schedule.rewarmup[1] if config.schedule.rewarmup else 0

        self._lr = lr
        self._safe_lr = config.safe_lr
        self._lr_too_high = far_above_usual(config, lr)

    def exploded(self) -> Finding | None:
        """The last steps were not finite, or their loss is far above that of guessing."""
        last = self._rows[-_LAST_ROWS:]
        if len(last) == _LAST_ROWS and all(map(_was_not_finite, last)):
            return Finding("diverged", "bad", "Diverged", f"Its last steps were not finite. {self._advice(lower=True)}")
        losses = [loss_of(row) for row in self._rows[-2 * _LAST_ROWS :] if not row.get("train/skipped")]
        data_is_new = self._data_began_at and self._steps_on_data < _PLATEAU_STEPS / 2
        if not losses or data_is_new:
            return None
        loss = median(losses[-_LAST_ROWS:])
        untrained_loss = max(self._uniform_loss, min(self._first_loss, 2 * self._uniform_loss))
        if loss > _EXPLODED * untrained_loss:
            detail = f"The loss is {loss:,.1f}, where guessing at random gives {self._uniform_loss:.1f}."
            return Finding("diverged", "bad", "Diverged", f"{detail} {self._advice(lower=True)}")
        return None

    def not_learning(self) -> Finding | None:
        """The loss is no better than guessing, and has had time to be."""
        steps = self._steps_on_data
        if steps < FEWEST_STEPS or not self._stretches:
            return None
        loss = self._stretches[-1].loss
        guessing = self._unigram_loss or self._uniform_loss
        if not is_only_guessing(guessing, loss):
            return None
        warm = self._step >= min(self._warmup_end, self._config.train.steps)

        # It has hardly left its first loss.
        lr_far_too_low = self._safe_lr is not None and self._lr < self._safe_lr / 1000
        unmoved = loss > guessing and abs(self._first_loss - loss) < 0.1 * (self._first_loss - guessing)
        if unmoved and (lr_far_too_low or (warm and steps >= _PLATEAU_STEPS / 2)):
            detail = f"The loss has gone from {self._first_loss:.2f} to {loss:.2f} in {steps:,} steps."
            return Finding("not_learning", "bad", "Not learning", f"{detail} {self._advice(lower=self._lr_too_high)}")

        # It has come down to about the loss of guessing, and stays there.
        halfway = min(self._stretches, key=lambda stretch: abs(stretch.step - self._step + steps / 2))
        late = self._step >= self._config.train.steps / 2 and loss > guessing
        stuck = steps >= _PLATEAU_STEPS and (loss > 0.95 * halfway.loss or late)
        flat = steps >= _PLATEAU_STEPS / 3 and loss > 0.99 * guessing and loss > 0.98 * halfway.loss
        if warm and (stuck or flat or self._lr_too_high):
            how = "each token by its frequency" if self._unigram_loss else "at random"
            detail = f"The loss is {loss:.2f} after {self._step:,} steps, and guessing {how} gives {guessing:.2f}."
            advice = self._advice(lower=self._lower_lr_would_help())
            return Finding("not_learning", "bad", "Not learning", f"{detail} {advice}")
        return None

    def undecided(self) -> Finding | None:
        """Nothing is known to be wrong, but the model has not shown that it learns."""
        loss = self._stretches[-1].loss if self._stretches else loss_of(self._rows[-1])
        guessing = self._unigram_loss or self._uniform_loss
        if self._step < FEWEST_STEPS:
            detail = "There are too few steps to tell whether it learns."
        elif is_only_guessing(guessing, loss):
            detail = f"The loss is {loss:.2f}, which is not yet clearly under the {guessing:.2f} of guessing."
        else:
            return None
        has_ended = self._summary["status"] == "finished"
        return Finding(
            "unknown", "idle", "Cannot tell whether it learned" if has_ended else "Too early to tell", detail
        )

    def _lower_lr_would_help(self) -> bool | None:
        """None if the learning rate is of the usual size, or no usual size is known."""
        if self._safe_lr is None or self._safe_lr / 20 <= self._lr <= self._safe_lr:
            return None
        return self._lr > self._safe_lr

    def _advice(self, lower: bool | None) -> str:
        if lower is None:
            return "Check that the data is what you meant, and find a learning rate with `widthwise sweep`."
        usual = f" This model's usual one is {self._config.untuned_lr:.2g}." if self._safe_lr else ""
        return f"Try a {'lower' if lower else 'higher'} learning rate than {self._lr:.3g}.{usual}"

    def _undisturbed_since(self) -> float:
        """The step from which no change of the data or the learning rate, and no new warm-up, explains a rise."""
        disturbances: list[float] = [event["step"] for event in self._history.standing_events("shift")]
        for event in self._history.standing_events("config_change"):
            if "optim.lr" in event.get("changes", ()):
                disturbances.append(event["step"])
        if self._config.model.init_from or self._config.train.branch_from:
            disturbances.append(self._warmup_end)
        if self._data_began_at:
            disturbances += [self._data_began_at, self._rewarmup_end]
        return max(disturbances) + 2 * self._config.health.patience if disturbances else 0

    def rising(self) -> Finding | None:
        """The training loss is clearly above its lowest."""
        since = self._undisturbed_since()
        stretches = _stretches([row for row in self._rows if row["step"] > since])
        if len(stretches) < 2:
            return None
        low = min(stretches, key=lambda stretch: stretch.loss + 2 * stretch.error)
        now = stretches[-1]
        detector_saw_it = any(event["step"] > since for event in self._history.standing_events("rise"))
        if detector_saw_it:
            margin = 0.05 * max(1, low.loss)
        else:
            margin = 0.09 * max(1, low.loss) + 3 * math.hypot(low.error, now.error)
        if now.loss - low.loss <= margin:
            return None
        detail = f"The training loss is {now.loss:.3g}, up from {low.loss:.3g} near step {low.step:,}."
        return Finding("rising", "warn", "The loss is rising", f"{detail} A lower optim.lr usually cures that.")

    def unstable(self) -> Finding | None:
        """The gradient norm is far above its lowest since the warm-up."""
        norms = [
            stretch.grad_norm for stretch in self._stretches if stretch.grad_norm and stretch.step > self._warmup_end
        ]
        if not norms or norms[-1] <= _GROWN_NORM * min(norms):
            return None
        detail = f"The gradient norm is {norms[-1]:.3g}, up from {min(norms):.3g}."
        return Finding("unstable", "warn", "Gradients are growing", f"{detail} That often comes before a divergence.")

    def high_learning_rate(self) -> Finding | None:
        """The learning rate is far above the usual, or was until rewinds lowered it."""
        if self._lr_too_high:
            return Finding("high_lr", "warn", "The learning rate is far above the usual", self._advice(lower=True))
        if far_above_usual(self._config, self._config.optim.lr):
            detail = "The lower one is only a safe guess; `widthwise sweep` finds the best."
            return Finding("high_lr", "warn", "optim.lr was far too high, and had to be lowered", detail)
        return None

    def validation(self) -> Finding | None:
        """The validation loss is worse than before training, than guessing, or than its own best."""
        since = max(self._mixed_at, self._rewarmup_end)
        rows = [row for row in self._history.validations if row["step"] >= since]
        if not rows:
            return None
        losses = [row["val/loss"] for row in rows]
        latest, best = losses[-1], min(losses)

        before = None if self._mixed_at else self._summary.get("initial_val_loss")
        if before and self._summary["status"] == "finished" and latest > _WORSE * before:
            detail = f"The validation loss is {latest:.3f}, and was {before:.3f} before training."
            return Finding("worse", "warn", "It ended worse than it began", f"{detail} Try a lower optim.lr.")

        epochs = self._rows[-1].get("train/epoch") or 0
        repeats_data = epochs >= _REPEATING
        advice = f"The run has read its data {epochs:.1f} times; use more data or fewer steps."
        guessing = self._unigram_loss if self._unigram_loss and repeats_data else self._uniform_loss
        fits_training_text = self._stretches and self._stretches[-1].loss < 0.75 * guessing
        if fits_training_text and latest > guessing:
            detail = f"The validation loss is {latest:.3f}, and guessing gives {guessing:.2f}."
            if repeats_data:
                return Finding("overfitting", "warn", "It has learned its data by heart", f"{detail} {advice}")
            detail += " The validation text may be unlike the training text."
            return Finding("worse", "warn", "It is worse than guessing on the validation text", detail)

        unigram = self._lowest_unigram_loss
        has_had_time = self._step >= _PLATEAU_STEPS or self._mixed_at
        if unigram and latest > unigram and has_had_time and self._summary["status"] == "finished":
            detail = (
                f"The validation loss is {latest:.3f}, and guessing each token by its frequency gave {unigram:.2f}."
            )
            detail += " Check that the data is what you meant, in every phase, and that the last is long enough."
            return Finding("worse", "warn", "It ended no better than guessing", detail)

        near_best = min(losses[-2:]) <= _WORSE * best and latest <= _MUCH_WORSE * best
        if len(losses) < 2 or near_best:
            return None
        best_step = rows[losses.index(best)]["step"]
        detail = f"The validation loss is {latest:.3f}, up from {best:.3f} at step {best_step:,}."
        if repeats_data:
            return Finding("overfitting", "warn", "The validation loss is rising", f"{detail} {advice}")
        return Finding("rising", "warn", "The validation loss is rising", detail)
