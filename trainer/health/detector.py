"""Tells a warm-up wobble, a spike and a divergence apart. Pure: no torch, no clock, no files.

The baseline is a median and a median deviation of accepted steps. An outlier opens a stretch of trouble,
during which the baseline is frozen, so that a rising loss cannot teach the detector to expect it.
"""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import Literal, NamedTuple

WINDOW = 128  # accepted steps that the noise is measured over
LEVEL = 16  # accepted steps that the loss's level is the median of
_CALM = 5  # ordinary steps in a row that end a stretch of trouble
_BROKEN = 10  # non-finite steps in a row that are a divergence
_MAD_TO_SIGMA = 1.4826


class Verdict(NamedTuple):
    kind: Literal["ok", "wobble", "spike", "divergence"]
    skip: bool = False
    onset: int = 0  # the step at which the trouble began
    reason: str = ""


class _Bar(NamedTuple):
    """A rise must pass all three. Sigmas alone would raise alarms on any smooth, healthy curve."""

    sigmas: float
    share: float  # of the level
    nats: float

    def above(self, level: float, sigma: float) -> float:
        return level + max(self.sigmas * sigma, self.share * abs(level), self.nats)


_ORDINARY = _Bar(3, 0.05, 0.05)
_OUTLIER = _Bar(6, 0.10, 0.1)
_WILD = _Bar(10, 0.25, 0.25)
_WILD_IN_WARMUP = _Bar(10, 1.0, 1.0)
_CLIMB = _Bar(1.5, 0.15, 0.15)


def _noise(values: list[float]) -> float:
    """From neighbours' differences, which a trend hardly enters."""
    return _MAD_TO_SIGMA * median(abs(b - a) for a, b in pairwise(values)) / math.sqrt(2) if len(values) > 1 else 0.0


@dataclass
class Detector:
    """Its fields are its whole state, and are plain JSON."""

    losses: list[float] = field(default_factory=list)
    log_norms: list[float] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)  # of the last LEVEL accepted losses
    best: float | None = None  # the lowest level so far
    near_best: int = 0  # the last step known to be at about that level
    log_norm_at_best: float | None = None
    climbing: int = 0  # rises while the level is far above the best, and falls while it is not
    onset: int | None = None  # of the trouble in hand
    trouble: list[float | None] = field(default_factory=list)  # its latest losses; None is non-finite
    calm: int = 0

    @property
    def level(self) -> float | None:
        return median(self.losses[-LEVEL:]) if self.losses else None

    @property
    def sound_until(self) -> int:
        """No trouble that is found later will be dated before this step."""
        return min(self.near_best, self.onset or self.near_best)

    def judge(self, step: int, loss: float, grad_norm: float | None, warmup: int, patience: int) -> Verdict:
        """`patience` is how many steps the loss may stay up before that is a divergence."""
        verdict = self._single(step, loss, grad_norm, warming=step <= warmup)
        if verdict.kind == "spike" and self.onset is None:
            self.onset = step
        if self.onset is None:
            self._accept(step, loss, grad_norm)
            if self.climbing >= patience:
                return Verdict(
                    "divergence", True, self.near_best, f"the loss climbed from {self.best:.3g} to {self.level:.3g}"
                )
            return verdict
        usable = math.isfinite(loss) and (grad_norm is None or math.isfinite(grad_norm))
        self.trouble = [*self.trouble[-patience:], loss if usable else None]
        verdict = verdict._replace(onset=self.onset)
        self.calm = self.calm + 1 if verdict.kind != "spike" and loss <= self._bar(_ORDINARY) else 0
        # A curve that is logged sparsely has few rows for many steps.
        long = len(self.trouble) >= patience or (step - self.onset >= 4 * patience and len(self.trouble) >= _BROKEN)
        if self.trouble[-_BROKEN:] == [None] * _BROKEN:
            return Verdict("divergence", True, self.onset, f"{_BROKEN} steps in a row were not finite")
        if long and self._stays_up(_BROKEN) and not self._falling():
            return Verdict("divergence", True, self.onset, f"the loss stayed far above {self.level or 0:.3g}")
        if self.calm >= _CALM or (long and not self._stays_up(_BROKEN)):
            if self.calm < _CALM:  # it settled a little higher; the watch for a climb takes over from here
                self.losses += [value for value in self.trouble[-LEVEL:] if value is not None]
                self.log_norms = []
            self.onset, self.trouble, self.calm = None, [], 0
        return verdict

    def at_end(self) -> Verdict | None:
        """A divergence, if the curve ends in trouble that it had no time to prove."""
        if self.onset is not None and len(self.trouble) >= _CALM and self._stays_up(_CALM) and not self._falling():
            return Verdict("divergence", True, self.onset, f"the loss ended far above {self.level or 0:.3g}")
        return None

    def _bar(self, bar: _Bar) -> float:
        return math.inf if self.level is None else bar.above(self.level, _noise(self.losses))

    def _single(self, step: int, loss: float, grad_norm: float | None, warming: bool) -> Verdict:
        if not math.isfinite(loss) or (grad_norm is not None and not math.isfinite(grad_norm)):
            return Verdict("spike", True, step, f"the {'gradient' if math.isfinite(loss) else 'loss'} is not finite")
        if len(self.losses) < LEVEL:
            return Verdict("ok")
        reason, wild = "", False
        if loss > self._bar(_OUTLIER):
            reason = f"loss {loss:.3g} against a usual {self.level:.3g}"
            wild = loss > self._bar(_WILD_IN_WARMUP if warming else _WILD)
        if grad_norm and len(self.log_norms) >= LEVEL:
            usual = median(self.log_norms[-2 * LEVEL :])
            rise, sigma = math.log(grad_norm) - usual, _noise(self.log_norms)
            if rise > max(6 * sigma, math.log(5)):
                reason = reason or f"gradient norm {grad_norm:.3g} against a usual {math.exp(usual):.3g}"
                wild = wild or rise > max(8 * sigma, math.log(100 if warming else 10))
        if not reason:
            return Verdict("ok")
        return Verdict("wobble" if warming and not wild else "spike", wild, step, reason)

    def _accept(self, step: int, loss: float, grad_norm: float | None) -> None:
        self.losses = [*self.losses[1 - WINDOW :], loss]
        self.steps = [*self.steps[1 - LEVEL :], step]
        if grad_norm:
            self.log_norms = [*self.log_norms[1 - WINDOW :], math.log(grad_norm)]
        level = median(self.losses[-LEVEL:])
        log_norm = median(self.log_norms[-LEVEL:]) if self.log_norms else None
        if self.best is None or level < self.best:
            self.best, self.log_norm_at_best = level, log_norm
        limit = _CLIMB.above(self.best, _noise(self.losses))
        near = level <= self.best + (limit - self.best) / 3
        if near:
            self.near_best = self.steps[0]
        # At far too high a rate the loss rises only a little, to that of guessing, but the gradients grow.
        then = self.log_norm_at_best
        straining = log_norm is not None and then is not None and log_norm > then + math.log(2)
        self.climbing = self.climbing + 1 if level > limit or (straining and not near) else max(0, self.climbing - 1)

    def _recent(self) -> list[float]:
        return [math.inf if value is None else value for value in self.trouble]

    def _stays_up(self, count: int) -> bool:
        return median(self._recent()[-count:]) >= self._bar(_OUTLIER)

    def _falling(self) -> bool:
        """Whether the excess over the baseline is shrinking fast enough to be a spike's tail."""
        recent, level = self._recent(), self.level or 0.0
        third = max(1, len(recent) // 3)
        return median(recent[-third:]) - level < 0.8 * (median(recent[:third]) - level)
