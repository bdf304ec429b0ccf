"""Tells a warm-up wobble, a spike, a lasting rise and a divergence apart. Pure: no torch, no clock, no files.

The baseline is a median and a median deviation of accepted steps. An outlier opens a spike, during which the baseline
is frozen, so that a rising loss cannot teach the detector to expect it. A rise too slow to make an outlier is found by
comparing the loss's level with the best level so far.

A loss also rises when the data gets harder. In a run, the detector asks the model which it was. A bare curve cannot
answer, so there only a large rise, or one with growing gradients, is called a divergence.
"""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean, median
from typing import Literal, NamedTuple, Protocol, TypeVar

WINDOW = 128  # accepted steps that the noise is measured over
LEVEL = 16  # accepted steps that the loss's level is the median of
_CALM = 5  # ordinary steps in a row that end a spike
_BROKEN = 10  # non-finite steps in a row that are a divergence
_MEASURE_EVERY = 8  # accepted steps between two measurements of the noise, which changes slowly
_LUCK = 1.25  # sigmas by which the lowest of many levels lies under the true one
_HOLD = 500  # steps for which the best level stays put after a false alarm, which limits the cost of asking
_GRADIENT_GROWTH = 10  # the factor by which the gradient norm may grow before a warning
_FALLING = 0.8  # a spike is ending if its last third has less than this share of its first third's excess
_FEWEST_FOR_BEST = 3  # losses of a bare curve, before their level may be the best

# For a normal variable x, sigma is this many times the median of |x|, and the upper quartile of |x| this many sigmas.
_MAD_TO_SIGMA = 1.4826
_UPPER_QUARTILE_SIGMAS = 1.15

_T = TypeVar("_T")


class Verdict(NamedTuple):
    """What a step was, and whether its update must be skipped.

    A `wobble` is a small outlier in the warm-up. `rise` and `gradient_growth` are warnings. A `shift` is a rise that
    the data caused.
    """

    kind: Literal["ok", "wobble", "spike", "divergence", "rise", "shift", "gradient_growth"]
    skip: bool = False
    onset: int = 0  # the step at which the spike or the rise began
    reason: str = ""


class _Run(Protocol):
    """What a run can find out, and a curve cannot."""

    def classify_outlier(self) -> bool:
        """Whether this step's outlier is text that keeps coming back, and so must be learned."""

    def worsening(self, scored: list[list[float]]) -> float:
        """Return how many nats worse the model is now on the batches of those [step, loss] pairs."""


class _Bar(NamedTuple):
    """A threshold on a rise of the loss, which must pass all three. Sigmas alone raise alarms on any smooth curve."""

    sigmas: float
    share: float  # of the level
    nats: float

    def height(self, level: float, sigma: float = 0.0) -> float:
        """Return the threshold in nats, for a loss at that level and with that noise."""
        return max(self.sigmas * sigma, self.share * abs(level), self.nats)


# For one step's loss over the level. A large outlier's update is skipped.
_ORDINARY = _Bar(sigmas=3, share=0.05, nats=0.05)
_OUTLIER = _Bar(sigmas=6, share=0.10, nats=0.1)
_LARGE = _Bar(sigmas=10, share=0.25, nats=0.25)
_LARGE_IN_WARMUP = _Bar(sigmas=10, share=1.0, nats=1.0)
# For the level over the best level. A rise is warned of, and a climb is a divergence.
# The model confirms either if it is worse by half of the bar. A bare curve must pass the unconfirmed one.
_RISE = _Bar(sigmas=0, share=0.05, nats=0.05)
_RISE_UNCONFIRMED = _Bar(sigmas=0, share=0.09, nats=0.09)
_CLIMB = _Bar(sigmas=0, share=0.15, nats=0.15)
_CLIMB_UNCONFIRMED = _Bar(sigmas=0, share=0.25, nats=0.25)
_CLIMB_IN_REWARMUP = _Bar(sigmas=0, share=0.5, nats=1.0)


class _NormBar(NamedTuple):
    """A threshold on a rise of the gradient norm's logarithm, which must pass both."""

    sigmas: float
    factor: float  # on the usual norm

    def height(self, sigma: float) -> float:
        return max(self.sigmas * sigma, math.log(self.factor))


_NORM_OUTLIER = _NormBar(sigmas=6, factor=5)
_NORM_LARGE = _NormBar(sigmas=8, factor=10)
_NORM_LARGE_IN_WARMUP = _NormBar(sigmas=8, factor=100)


def _sigmas(values: list[float]) -> tuple[float, float]:
    """Return two estimates of the noise's sigma, from the gaps between neighbours, which a trend hardly enters.

    The first is from their median. The second is from their upper quartile, so it also sees a mixture whose batches
    are mostly of one kind.
    """
    gaps = sorted(abs(b - a) for a, b in pairwise(values)) or [0.0]
    upper_quartile = gaps[3 * len(gaps) // 4]
    # The difference of two values has sqrt(2) times the sigma of one.
    sigma = _MAD_TO_SIGMA * median(gaps) / math.sqrt(2)
    wide_sigma = upper_quartile / (_UPPER_QUARTILE_SIGMAS * math.sqrt(2))
    return sigma, wide_sigma


def _appended(values: list[_T], value: _T, keep: int) -> list[_T]:
    """Return a new list of the last `keep` entries, of which `value` is the last."""
    return [*values, value][-keep:]


def _divergence(onset: int, reason: str) -> Verdict:
    return Verdict("divergence", skip=True, onset=onset, reason=reason)


def _lasting_rise(onset: int, before: float, now: float, harder_data: bool) -> Verdict:
    kind: Literal["shift", "rise"] = "shift" if harder_data else "rise"
    return Verdict(kind, onset=onset, reason=f"the loss rose from {before:.3g} to {now:.3g}")


@dataclass
class Detector:
    """Judges a loss curve one step at a time. An accepted step is one outside any spike.

    Its fields are its whole state, and are plain JSON. A field added after a release needs a default.
    """

    losses: list[float] = field(default_factory=list)  # of the last WINDOW accepted steps
    log_norms: list[float] = field(default_factory=list)  # the logarithms of their gradient norms
    steps: list[int] = field(default_factory=list)  # of the last LEVEL accepted losses
    best: float | None = None  # the lowest level so far
    near_best: int = 0  # the last step known to be at about that level
    log_norm_at_best: float | None = None
    climbing: int = 0  # counts up while the level is far above the best, and down while it is not
    onset: int | None = None  # of the spike in hand
    trouble: list[float | None] = field(default_factory=list)  # that spike's latest losses; None is non-finite
    calm: int = 0  # ordinary steps in a row within that spike
    accepted: int = 0  # all accepted steps so far
    sigma: float = 0.0  # of the loss
    wide_sigma: float = 0.0  # see `_sigmas`
    log_norm_sigma: float = 0.0
    scored: list[list[float]] = field(default_factory=list)  # [step, loss] of the last LEVEL ordinary steps
    scored_at_best: list[list[float]] = field(default_factory=list)
    mean: float = 0.0  # of the whole window, which shows a rise that is small beside the noise
    mean_error: float = 0.0  # by how much two such means may differ by luck
    lowest_mean: float | None = None
    rising: int = 0  # like `climbing`, for a smaller rise
    warned: bool = False  # whether the rise in hand has had its warning
    held_until: int = 0  # up to this step, the best level is not lowered
    rewarming_until: int = 0  # up to this step, a trained model meets a higher learning rate, and may get worse
    lowest_log_norm: float | None = None  # since the warm-up, or since the last warning

    def __post_init__(self) -> None:
        if not self.accepted:  # a state of format 1 has losses, but no sigmas
            self._measure_noise()

    @property
    def level(self) -> float | None:
        """The usual loss of late, or None before any step is accepted."""
        return median(self.losses[-LEVEL:]) if self.losses else None

    @property
    def sound_until(self) -> int:
        """The step before which no divergence that is found later will be dated."""
        return min(self.near_best, self.onset or self.near_best)

    def is_usual(self, loss: float) -> bool:
        """Whether that loss is finite, and no outlier."""
        return math.isfinite(loss) and loss <= self._loss_at(_OUTLIER)

    def judge(
        self, step: int, loss: float, grad_norm: float | None, warmup: int, patience: int, run: _Run | None = None
    ) -> Verdict:
        """Take in one step, and return the verdict on it.

        `warmup` is the warm-up's last step. `patience` is how many steps the loss may stay up before that is a
        divergence. `run` answers questions about the model, and is None for a bare curve.
        """
        is_finite = math.isfinite(loss) and (grad_norm is None or math.isfinite(grad_norm))
        is_warming = step <= max(warmup, self.rewarming_until)

        # Judge the step by itself.
        if is_finite:
            verdict = self._judge_alone(step, loss, grad_norm, is_warming)
        else:
            culprit = "gradient" if math.isfinite(loss) else "loss"
            verdict = Verdict("spike", skip=True, onset=step, reason=f"the {culprit} is not finite")
        is_hard_data = verdict.kind == "spike" and is_finite and run is not None and run.classify_outlier()
        if is_hard_data:
            verdict = Verdict("ok")
        if verdict.kind == "spike" and self.onset is None:
            self.onset = step

        # Outside a spike, the step joins the baseline, which is watched for slow changes.
        if self.onset is None:
            self._accept(step, loss, grad_norm)
            if not is_hard_data:  # the first steps of a sick model look like hard data too
                self.scored = _appended(self.scored, [step, loss], keep=LEVEL)
            return self._watch_level(step, patience, run) or self._watch_gradient_norm(step, is_warming) or verdict

        # Within a spike, the baseline stands still.
        self.trouble = _appended(self.trouble, loss if is_finite else None, keep=patience + 1)
        is_calm = is_hard_data or (verdict.kind != "spike" and loss <= self._loss_at(_ORDINARY))
        self.calm = self.calm + 1 if is_calm else 0
        return self._follow_spike(step, verdict._replace(onset=self.onset), patience, run)

    def at_end(self, run: _Run | None = None) -> Verdict | None:
        """Return a divergence if the curve ends in a spike that looks like one, but had no time to prove it."""
        if self.onset is None or len(self.trouble) < _CALM:
            return None
        if not self._stays_up(_CALM) or self._is_falling():
            return None
        if not self._model_is_to_blame(_CALM, is_large=False, run=run):
            return None
        return _divergence(self.onset, f"the loss ended far above {self.level or 0:.3g}")

    # One step.

    def _loss_at(self, bar: _Bar) -> float:
        """Return the loss that is just at that bar, over the present level."""
        level = self.level
        if level is None:
            return math.inf
        return level + bar.height(level, self.sigma)

    def _judge_alone(self, step: int, loss: float, grad_norm: float | None, is_warming: bool) -> Verdict:
        """Compare one finite step's loss and gradient norm with the baseline."""
        if len(self.losses) < LEVEL:
            return Verdict("ok")
        reason = ""
        is_large = False

        if loss > self._loss_at(_OUTLIER):
            reason = f"loss {loss:.3g} against a usual {self.level:.3g}"
            is_large = loss > self._loss_at(_LARGE_IN_WARMUP if is_warming else _LARGE)

        if grad_norm and len(self.log_norms) >= LEVEL:
            usual = median(self.log_norms[-2 * LEVEL :])
            rise = math.log(grad_norm) - usual
            if rise > _NORM_OUTLIER.height(self.log_norm_sigma):
                reason = reason or f"gradient norm {grad_norm:.3g} against a usual {math.exp(usual):.3g}"
                large_bar = _NORM_LARGE_IN_WARMUP if is_warming else _NORM_LARGE
                is_large = is_large or rise > large_bar.height(self.log_norm_sigma)

        if not reason:
            return Verdict("ok")
        if is_warming and not is_large:
            return Verdict("wobble", onset=step, reason=reason)
        return Verdict("spike", skip=is_large, onset=step, reason=reason)

    def _accept(self, step: int, loss: float, grad_norm: float | None) -> None:
        """Add the step to the baseline."""
        self.losses = _appended(self.losses, loss, keep=WINDOW)
        self.steps = _appended(self.steps, step, keep=LEVEL)
        if grad_norm:
            self.log_norms = _appended(self.log_norms, math.log(grad_norm), keep=WINDOW)
        self.accepted += 1
        if self.accepted % _MEASURE_EVERY == 0 or len(self.log_norms) == LEVEL:
            self._measure_noise()

    def _measure_noise(self) -> None:
        self.sigma, self.wide_sigma = _sigmas(self.losses)
        self.log_norm_sigma, _ = _sigmas(self.log_norms)
        if len(self.losses) >= WINDOW:
            self.mean = fmean(self.losses)
            deviation = math.dist(self.losses, [self.mean] * len(self.losses)) / math.sqrt(WINDOW)
            self.mean_error = deviation / 2
            self.lowest_mean = min(self.mean, self.lowest_mean or self.mean)

    # A spike, from its first outlier to its end.

    def _follow_spike(self, step: int, verdict: Verdict, patience: int, run: _Run | None) -> Verdict:
        """Decide whether the spike goes on, has ended, or is a divergence. `verdict` is that on this step alone."""
        onset = verdict.onset
        usual = self.level or 0.0
        if self.trouble[-_BROKEN:].count(None) == _BROKEN:
            return _divergence(onset, f"{_BROKEN} steps in a row were not finite")

        # A curve that is logged sparsely has few rows for many steps.
        is_long = len(self.trouble) >= patience or (step - onset >= 4 * patience and len(self.trouble) >= _BROKEN)
        stays_up = is_long and self._stays_up(_BROKEN)
        has_calmed = self.calm >= _CALM
        if not has_calmed and (not is_long or (stays_up and self._is_falling())):
            return verdict  # it is too early to tell
        if stays_up and self._model_is_to_blame(_BROKEN, is_large=verdict.skip, run=run):
            return _divergence(onset, f"the loss stayed far above {usual:.3g}")

        # The spike is over. If the loss has settled higher, that is the new baseline.
        if not has_calmed:
            self.losses += [value for value in self.trouble[-LEVEL:] if value is not None]
            self.log_norms = []
        self.onset = None
        self.trouble = []
        self.calm = 0
        if not stays_up:
            return verdict
        self._start_from_here(step)
        return _lasting_rise(onset, usual, self.level or 0.0, harder_data=run is not None)

    def _model_is_to_blame(self, count: int, is_large: bool, run: _Run | None) -> bool:
        """Whether the spike's last `count` losses are high because the model got worse, and not the data harder."""
        usual = self.level or 0.0
        now = median(self._spike_losses()[-count:])
        if run and self.scored and math.isfinite(now):
            return run.worsening(self.scored) > _OUTLIER.height(usual) / 2
        return is_large or now > usual + _CLIMB_UNCONFIRMED.height(usual)

    def _spike_losses(self) -> list[float]:
        return [math.inf if value is None else value for value in self.trouble]

    def _stays_up(self, count: int) -> bool:
        """Whether most of the spike's last `count` losses are outliers."""
        return median(self._spike_losses()[-count:]) >= self._loss_at(_OUTLIER)

    def _is_falling(self) -> bool:
        """Whether the excess over the baseline is shrinking fast enough to be a spike's tail."""
        losses = self._spike_losses()
        level = self.level or 0.0
        third = max(1, len(losses) // 3)
        first_excess = median(losses[:third]) - level
        last_excess = median(losses[-third:]) - level
        return last_excess < _FALLING * first_excess

    # A rise too slow to make an outlier.

    def _log_norm_level(self) -> float | None:
        return median(self.log_norms[-LEVEL:]) if self.log_norms else None

    def _set_best(self, level: float) -> None:
        self.best = level
        self.log_norm_at_best = self._log_norm_level()
        self.scored_at_best = self.scored

    def _start_from_here(self, step: int) -> None:
        """Take the present level as the best, because the earlier ones are no longer a fair comparison."""
        self._set_best(self.level or 0.0)
        self.near_best = step
        self.climbing = 0
        self.rising = 0
        self.warned = False
        self.lowest_mean = None
        self.held_until = step + WINDOW  # until the window holds only the new level

    def _update_best(self, step: int, level: float, run: _Run | None) -> float:
        """Lower the best level if this one is better, and return the level to compare with."""
        if 0 < self.rewarming_until < step and not self.climbing:  # the rewarming is over, and went well
            self.rewarming_until = 0
            self._start_from_here(step)
        # A few losses may all be of easy batches. So a nat is added, and they only catch a run that explodes at once.
        count = len(self.losses)
        candidate = level if count >= LEVEL else level + 1
        if step <= self.held_until:
            self.lowest_mean = None
        elif (self.best is None or candidate < self.best) and (run or count >= _FEWEST_FOR_BEST):
            self._set_best(candidate)
        return level if self.best is None else self.best

    def _watch_level(self, step: int, patience: int, run: _Run | None) -> Verdict | None:
        """Return a verdict if the level has stayed above the best for long, and else None."""
        level = median(self.losses[-LEVEL:])
        best = self._update_best(step, level, run)
        climb_bar = _CLIMB_IN_REWARMUP if self.rewarming_until else _CLIMB
        rise_bar = _CLIMB_IN_REWARMUP if self.rewarming_until else _RISE

        # Measure how far the loss is above its best, by the level and by the window's mean, beyond luck.
        excess = level - best - _LUCK * self.wide_sigma
        mean_excess = self.mean - self.lowest_mean - self.mean_error if self.lowest_mean else 0.0
        rise = max(excess, mean_excess)
        is_near_best = rise <= rise_bar.height(best)
        if is_near_best:
            self.near_best = self.steps[0]

        # Count how long that has lasted.
        # At far too high a learning rate the loss rises only a little, to that of guessing, but the gradients grow.
        is_straining = not is_near_best and self._gradients_have_doubled()
        is_climbing = excess > climb_bar.height(best) or is_straining
        is_rising = not is_near_best and (run is not None or rise > _RISE_UNCONFIRMED.height(best))
        self.climbing = self.climbing + 1 if is_climbing else max(0, self.climbing - 1)
        self.rising = min(self.rising + 1, 2 * patience) if is_rising else max(0, self.rising - 1)
        if is_near_best and not self.rising:
            self.warned = False
        has_climbed = self.climbing >= patience
        has_risen = self.rising >= 2 * patience and not self.warned
        if not (has_climbed or has_risen):
            return None

        # It has lasted. A run can ask the model whether it really got worse; a bare curve needs a larger rise.
        onset = self.near_best
        if run and self.scored_at_best:
            worsening = run.worsening(self.scored_at_best)
            if worsening <= _RISE.height(best) / 2:
                self._start_from_here(step)
                self.held_until = step + _HOLD
                return _lasting_rise(onset, best, level, harder_data=True)
            has_diverged = has_climbed and worsening > climb_bar.height(best) / 2
            self.climbing = 0
        else:
            lasting_excess = excess - level + median(self.losses[-patience:])
            has_diverged = has_climbed and (is_straining or lasting_excess > _CLIMB_UNCONFIRMED.height(best))

        if has_diverged:
            return _divergence(onset, f"the loss climbed from {best:.3g} to {level:.3g}")
        if self.warned:
            return None
        self.warned = True
        return _lasting_rise(onset, best, level, harder_data=False)

    def _gradients_have_doubled(self) -> bool:
        """Whether the gradient norm is over twice what it was at the best level."""
        then = self.log_norm_at_best
        now = self._log_norm_level()
        return then is not None and now is not None and now > then + math.log(2)

    def _watch_gradient_norm(self, step: int, is_warming: bool) -> Verdict | None:
        """Return a warning if the gradient norm has grown far above its lowest, and else None."""
        if is_warming or len(self.log_norms) < LEVEL or self.accepted % _MEASURE_EVERY:
            return None
        now = fmean(self.log_norms[-WINDOW // 2 :])
        lowest = self.lowest_log_norm
        if lowest is None or now < lowest:
            self.lowest_log_norm = now
            return None
        if now <= lowest + math.log(_GRADIENT_GROWTH):
            return None
        self.lowest_log_norm = now  # so that the next warning needs as much growth again
        reason = f"the gradient norm has grown from {math.exp(lowest):.3g} to {math.exp(now):.3g}"
        return Verdict("gradient_growth", onset=step, reason=reason)
