"""Tells a warm-up wobble, a spike, a lasting rise and a divergence apart. Pure: no torch, no clock, no files.

The baseline is a median and a median deviation of accepted steps. An outlier opens a spike, during which the baseline
is frozen, so that a rising loss cannot teach the detector to expect it.

A loss also rises when the data gets harder. In a run, the detector asks the model which it was. A bare curve cannot
answer, so there only a large rise, or one with growing gradients, is called a divergence.
"""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean, median
from typing import Literal, NamedTuple, Protocol

WINDOW = 128  # accepted steps that the noise is measured over
LEVEL = 16  # accepted steps that the loss's level is the median of
_CALM = 5  # ordinary steps in a row that end a spike
_BROKEN = 10  # non-finite steps in a row that are a divergence
_MEASURE_EVERY = 8  # accepted steps between two measurements of the noise, which changes slowly
_MAD_TO_SIGMA = 1.4826
_LUCK = 1.25  # sigmas by which the lowest of many levels lies under the true one
_HOLD = 500  # steps for which the best level stays put after a false alarm, which limits the cost of asking
_GRADIENT_GROWTH = 10


class Verdict(NamedTuple):
    """`rise` and `gradient_growth` are warnings. `shift` is a rise that the data caused."""

    kind: Literal["ok", "wobble", "spike", "divergence", "rise", "shift", "gradient_growth"]
    skip: bool = False
    onset: int = 0  # the step at which the spike or the rise began
    reason: str = ""


class _Run(Protocol):
    """What a run can find out, and a curve cannot."""

    def has_hard_data(self) -> bool:
        """Whether this step's outlier is text that keeps coming back, and so must be learned."""

    def worsening(self, scored: list[list[float]]) -> float:
        """How many nats worse the model is now on the batches of those [step, loss] pairs."""


class _Bar(NamedTuple):
    """A rise must pass all three. Sigmas alone would raise alarms on any smooth, healthy curve."""

    sigmas: float
    share: float  # of the level
    nats: float

    def height(self, level: float, sigma: float = 0.0) -> float:
        return max(self.sigmas * sigma, self.share * abs(level), self.nats)


_ORDINARY = _Bar(3, 0.05, 0.05)
_OUTLIER = _Bar(6, 0.10, 0.1)
_LARGE = _Bar(10, 0.25, 0.25)
_LARGE_IN_WARMUP = _Bar(10, 1.0, 1.0)
# Of the level over the best level. The model confirms a rise if it is worse by half of the bar.
_RISE = _Bar(0, 0.05, 0.05)
_RISE_UNCONFIRMED = _Bar(0, 0.09, 0.09)
_CLIMB = _Bar(0, 0.15, 0.15)
_CLIMB_UNCONFIRMED = _Bar(0, 0.25, 0.25)
_CLIMB_IN_REWARMUP = _Bar(0, 0.5, 1.0)


def _noise(values: list[float]) -> tuple[float, float]:
    """Sigma from neighbours' differences, which a trend hardly enters: by their median, and by their upper quartile.

    The second also sees a mixture whose batches are mostly of one kind.
    """
    gaps = sorted(abs(b - a) for a, b in pairwise(values)) or [0.0]
    return _MAD_TO_SIGMA * median(gaps) / math.sqrt(2), gaps[3 * len(gaps) // 4] / (1.15 * math.sqrt(2))


@dataclass
class Detector:
    """Its fields are its whole state, and are plain JSON. A field added after a release needs a default."""

    losses: list[float] = field(default_factory=list)
    log_norms: list[float] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)  # of the last LEVEL accepted losses
    best: float | None = None  # the lowest level so far
    near_best: int = 0  # the last step known to be at about that level
    log_norm_at_best: float | None = None
    climbing: int = 0  # rises while the level is far above the best, and falls while it is not
    onset: int | None = None  # of the spike in hand
    trouble: list[float | None] = field(default_factory=list)  # its latest losses; None is non-finite
    calm: int = 0
    accepted: int = 0
    sigma: float = 0.0  # of the loss
    wide_sigma: float = 0.0
    log_norm_sigma: float = 0.0
    scored: list[list[float]] = field(default_factory=list)  # [step, loss] of the last LEVEL ordinary steps
    scored_at_best: list[list[float]] = field(default_factory=list)
    mean: float = 0.0  # of the whole window, which shows a rise that is small beside the noise
    mean_error: float = 0.0  # by how much two such means may differ by luck
    lowest_mean: float | None = None
    rising: int = 0  # like `climbing`, for a smaller rise
    warned: bool = False  # of the rise in hand
    held_until: int = 0  # up to this step, the best level is not lowered
    rewarming_until: int = 0  # up to this step, a trained model meets a higher learning rate, and may get worse
    lowest_log_norm: float | None = None  # since the warm-up, or since the last warning

    def __post_init__(self) -> None:
        if not self.accepted:  # a state of format 1
            self._measure_noise()

    @property
    def level(self) -> float | None:
        return median(self.losses[-LEVEL:]) if self.losses else None

    @property
    def sound_until(self) -> int:
        """No divergence that is found later will be dated before this step."""
        return min(self.near_best, self.onset or self.near_best)

    def judge(
        self, step: int, loss: float, grad_norm: float | None, warmup: int, patience: int, run: _Run | None = None
    ) -> Verdict:
        """`patience` is how many steps the loss may stay up before that is a divergence."""
        finite = math.isfinite(loss) and (grad_norm is None or math.isfinite(grad_norm))
        warming = step <= max(warmup, self.rewarming_until)
        if finite:
            verdict = self._single(step, loss, grad_norm, warming)
        else:
            verdict = Verdict("spike", True, step, f"the {'gradient' if math.isfinite(loss) else 'loss'} is not finite")
        hard = verdict.kind == "spike" and finite and run is not None and run.has_hard_data()
        if hard:
            verdict = Verdict("ok")
        if verdict.kind == "spike" and self.onset is None:
            self.onset = step
        if self.onset is None:
            self._accept(step, loss, grad_norm)
            if not hard:  # the first steps of a sick model look like hard data too
                self.scored = [*self.scored[1 - LEVEL :], [step, loss]]
            return self._climb(step, patience, run) or self._gradient_growth(step, warming) or verdict
        self.trouble = [*self.trouble[-patience:], loss if finite else None]
        self.calm = self.calm + 1 if hard or (verdict.kind != "spike" and loss <= self._bar(_ORDINARY)) else 0
        return self._in_spike(step, verdict._replace(onset=self.onset), patience, run)

    def at_end(self, run: _Run | None = None) -> Verdict | None:
        """A divergence, if the curve ends in a spike that it had no time to prove one."""
        if self.onset is None or len(self.trouble) < _CALM or not self._stays_up(_CALM) or self._falling():
            return None
        if not self._spike_is_the_models(_CALM, False, run):
            return None
        return Verdict("divergence", True, self.onset, f"the loss ended far above {self.level or 0:.3g}")

    # One step.

    def _bar(self, bar: _Bar) -> float:
        return math.inf if (level := self.level) is None else level + bar.height(level, self.sigma)

    def _single(self, step: int, loss: float, grad_norm: float | None, warming: bool) -> Verdict:
        if len(self.losses) < LEVEL:
            return Verdict("ok")
        reason, large = "", False
        if loss > self._bar(_OUTLIER):
            reason = f"loss {loss:.3g} against a usual {self.level:.3g}"
            large = loss > self._bar(_LARGE_IN_WARMUP if warming else _LARGE)
        if grad_norm and len(self.log_norms) >= LEVEL:
            usual = median(self.log_norms[-2 * LEVEL :])
            rise, sigma = math.log(grad_norm) - usual, self.log_norm_sigma
            if rise > max(6 * sigma, math.log(5)):
                reason = reason or f"gradient norm {grad_norm:.3g} against a usual {math.exp(usual):.3g}"
                large = large or rise > max(8 * sigma, math.log(100 if warming else 10))
        if not reason:
            return Verdict("ok")
        return Verdict("wobble" if warming and not large else "spike", large, step, reason)

    def _accept(self, step: int, loss: float, grad_norm: float | None) -> None:
        self.losses = [*self.losses[1 - WINDOW :], loss]
        self.steps = [*self.steps[1 - LEVEL :], step]
        if grad_norm:
            self.log_norms = [*self.log_norms[1 - WINDOW :], math.log(grad_norm)]
        self.accepted += 1
        if self.accepted % _MEASURE_EVERY == 0 or len(self.log_norms) == LEVEL:
            self._measure_noise()

    def _measure_noise(self) -> None:
        (self.sigma, self.wide_sigma), self.log_norm_sigma = _noise(self.losses), _noise(self.log_norms)[0]
        if len(self.losses) >= WINDOW:
            self.mean = fmean(self.losses)
            self.mean_error = math.dist(self.losses, [self.mean] * len(self.losses)) / math.sqrt(WINDOW) / 2
            self.lowest_mean = min(self.mean, self.lowest_mean or self.mean)

    # A spike, from its first outlier to its end.

    def _in_spike(self, step: int, verdict: Verdict, patience: int, run: _Run | None) -> Verdict:
        onset, usual = verdict.onset, self.level or 0.0
        if self.trouble[-_BROKEN:] == [None] * _BROKEN:
            return Verdict("divergence", True, onset, f"{_BROKEN} steps in a row were not finite")
        # A curve that is logged sparsely has few rows for many steps.
        long = len(self.trouble) >= patience or (step - onset >= 4 * patience and len(self.trouble) >= _BROKEN)
        stays_up = long and self._stays_up(_BROKEN)
        if self.calm < _CALM and (not long or (stays_up and self._falling())):
            return verdict
        if stays_up and self._spike_is_the_models(_BROKEN, verdict.skip, run):
            return Verdict("divergence", True, onset, f"the loss stayed far above {usual:.3g}")
        if self.calm < _CALM:  # it settled higher; the watch for a climb takes over from here
            self.losses += [value for value in self.trouble[-LEVEL:] if value is not None]
            self.log_norms = []
        self.onset, self.trouble, self.calm = None, [], 0
        if not stays_up:
            return verdict
        self._start_from_here(step)
        return _lasting_rise(onset, usual, self.level or 0.0, harder_data=run is not None)

    def _spike_is_the_models(self, count: int, large: bool, run: _Run | None) -> bool:
        usual, now = self.level or 0.0, median(self._recent()[-count:])
        if run and self.scored and math.isfinite(now):
            return run.worsening(self.scored) > _OUTLIER.height(usual) / 2
        return large or now > usual + _CLIMB_UNCONFIRMED.height(usual)

    def _recent(self) -> list[float]:
        return [math.inf if value is None else value for value in self.trouble]

    def _stays_up(self, count: int) -> bool:
        return median(self._recent()[-count:]) >= self._bar(_OUTLIER)

    def _falling(self) -> bool:
        """Whether the excess over the baseline is shrinking fast enough to be a spike's tail."""
        recent, level = self._recent(), self.level or 0.0
        third = max(1, len(recent) // 3)
        return median(recent[-third:]) - level < 0.8 * (median(recent[:third]) - level)

    # A rise too slow to make an outlier.

    def _log_norm(self) -> float | None:
        return median(self.log_norms[-LEVEL:]) if self.log_norms else None

    def _new_best(self, level: float) -> None:
        self.best, self.log_norm_at_best, self.scored_at_best = level, self._log_norm(), self.scored

    def _start_from_here(self, step: int) -> None:
        self._new_best(self.level or 0.0)
        self.near_best, self.climbing, self.rising, self.warned = step, 0, 0, False
        self.lowest_mean, self.held_until = None, step + WINDOW  # until the window holds only the new level

    def _climb(self, step: int, patience: int, run: _Run | None) -> Verdict | None:
        level, count = median(self.losses[-LEVEL:]), len(self.losses)
        if 0 < self.rewarming_until < step and not self.climbing:
            self.rewarming_until = 0
            self._start_from_here(step)
        # A few losses may all be of easy batches, so they only serve to catch a run that explodes at once.
        candidate = level if count >= LEVEL else level + 1
        if step <= self.held_until:
            self.lowest_mean = None
        elif (self.best is None or candidate < self.best) and (run or count >= 3):
            self._new_best(candidate)
        best = level if self.best is None else self.best
        excess = level - best - _LUCK * self.wide_sigma
        bar = _CLIMB_IN_REWARMUP if self.rewarming_until else _CLIMB
        rise = max(excess, self.mean - self.lowest_mean - self.mean_error if self.lowest_mean else 0.0)
        near = rise <= (bar if self.rewarming_until else _RISE).height(best)
        if near:
            self.near_best = self.steps[0]
        # At far too high a learning rate the loss rises only a little, to that of guessing, but the gradients grow.
        straining = not near and self._gradients_have_doubled()
        self.climbing = self.climbing + 1 if excess > bar.height(best) or straining else max(0, self.climbing - 1)
        risen = not near and (run is not None or rise > _RISE_UNCONFIRMED.height(best))
        self.rising = min(self.rising + 1, 2 * patience) if risen else max(0, self.rising - 1)
        self.warned = self.warned and (self.rising > 0 or not near)
        if self.climbing < patience and (self.rising < 2 * patience or self.warned):
            return None
        onset, climbed = self.near_best, self.climbing >= patience
        if run and self.scored_at_best:
            worse = run.worsening(self.scored_at_best)
            if worse <= _RISE.height(best) / 2:
                self._start_from_here(step)
                self.held_until = step + _HOLD
                return _lasting_rise(onset, best, level, harder_data=True)
            diverged, self.climbing = climbed and worse > bar.height(best) / 2, 0
        else:
            lasting = excess - level + median(self.losses[-patience:])
            diverged = climbed and (straining or lasting > _CLIMB_UNCONFIRMED.height(best))
        if diverged:
            return Verdict("divergence", True, onset, f"the loss climbed from {best:.3g} to {level:.3g}")
        warned, self.warned = self.warned, True
        return None if warned else _lasting_rise(onset, best, level, harder_data=False)

    def _gradients_have_doubled(self) -> bool:
        then, now = self.log_norm_at_best, self._log_norm()
        return then is not None and now is not None and now > then + math.log(2)

    def _gradient_growth(self, step: int, warming: bool) -> Verdict | None:
        if warming or len(self.log_norms) < LEVEL or self.accepted % _MEASURE_EVERY:
            return None
        now, lowest = fmean(self.log_norms[-WINDOW // 2 :]), self.lowest_log_norm
        if lowest is not None and lowest <= now <= lowest + math.log(_GRADIENT_GROWTH):
            return None
        self.lowest_log_norm = now
        if lowest is None or now < lowest:
            return None
        reason = f"the gradient norm has grown from {math.exp(lowest):.3g} to {math.exp(now):.3g}"
        return Verdict("gradient_growth", False, step, reason)


def _lasting_rise(onset: int, before: float, now: float, harder_data: bool) -> Verdict:
    return Verdict("shift" if harder_data else "rise", False, onset, f"the loss rose from {before:.3g} to {now:.3g}")
