"""A scaling law with honest limits: which forecasts its runs support, and how wrong each may be.

A law errs in its form far more than by noise, so a bootstrap's intervals are too narrow. These come from a backtest:
the largest size is held out and forecast from the others, and that error is scaled to how far a forecast reaches.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ....trainer.errors import UserError
from .law import EXPONENTS, Numbers, Runs, fit

SAME_SIZE = 1.25  # models within this factor are one rung
_FEWEST_RUNGS, _FEWEST_RUNS, _LEAST_SPAN = 3, 6, 3.0
_ON_A_LINE = math.log(1.2)  # runs that stray less from a line in log N and log D cannot tell the two apart
_LOOSE_FIT, _WORST_FIT = 0.02, 0.03  # a mean error that is warned of, and a median one that is refused
# Error in log loss for each factor of e in reach: the least that is claimed, and what is assumed with no backtest.
_LEAST_DRIFT, _UNTESTED_DRIFT = 0.01, 0.02
_LEAST_SCATTER = 0.003
# A ladder under this size errs by so much more. A small model may rest on a plateau that a larger one leaves, as by
# learning to copy from its context, and no law foresees that.
_TINY, _TINY_DRIFT = 1e6, 0.05
FAR = 1000  # times the largest run's compute


class _Backtest(NamedTuple):
    held_out: Runs
    errors: Numbers
    reach: float


def rungs(parameters: Numbers) -> list[float]:
    """The smallest size of each."""
    starts: list[float] = []
    for size in np.unique(parameters).tolist():
        if not starts or size > SAME_SIZE * starts[-1]:
            starts.append(size)
    return starts


def _off_line(runs: Runs, parameters: ArrayLike, tokens: ArrayLike) -> Numbers:
    """The distance, in logs, from the line that the runs lie nearest to."""
    points = np.log(np.stack(runs[:2], axis=-1))
    across = np.linalg.eigh(np.cov(points.T))[1][:, 0]
    return np.asarray(np.abs((np.log(np.stack([parameters, tokens], axis=-1)) - points.mean(axis=0)) @ across))


def _is_a_line(runs: Runs) -> bool:
    return bool(_off_line(runs, runs.parameters, runs.tokens).max() < _ON_A_LINE)


def what_is_lacking(runs: Runs) -> str | None:
    if not len(runs.loss):
        return "it has no finished run"
    sizes, count = rungs(runs.parameters), len(set(zip(runs.parameters, runs.tokens, strict=True)))
    smallest, largest = runs.parameters.min(), runs.parameters.max()
    if len(sizes) < _FEWEST_RUNGS:
        return (
            f"it has {len(sizes)} model size{'s' * (len(sizes) > 1)}, and a fit needs {_FEWEST_RUNGS}; "
            f"add runs of about {' and '.join(f'{largest * 2**n:.2g}' for n in range(1, 4 - len(sizes)))} parameters"
        )
    if largest < _LEAST_SPAN * smallest:
        enough = _LEAST_SPAN * smallest
        return f"its sizes span only {largest / smallest:.2g}x; add runs of over {enough:.2g} parameters"
    if count < (needed := 4 if _is_a_line(runs) else _FEWEST_RUNS):
        return f"it has {count} different runs, and a fit needs {needed}; add a size, or each size at twice the tokens"
    return None


def _reach(runs: Runs, parameters: ArrayLike, tokens: ArrayLike) -> Numbers:
    """How far outside the runs a point lies, in logs: in size, in tokens, and in tokens for each parameter."""
    n, d = np.log(parameters), np.log(tokens)
    known = np.log([runs.parameters, runs.tokens, runs.tokens / runs.parameters])
    outside = [np.maximum(0, np.maximum(x - k.max(), k.min() - x)) for x, k in zip((n, d, d - n), known, strict=True)]
    return np.asarray(np.linalg.norm(outside, axis=0))


def _backtest(runs: Runs) -> _Backtest | None:
    """Forecast the largest size from those under two thirds of it, if they are enough for a fit."""
    small = runs.parameters < runs.parameters.max() / 1.5
    lower, upper = runs.where(small), runs.where(~small)
    if len(rungs(lower.parameters)) < _FEWEST_RUNGS or len(lower.loss) < 4 or _is_a_line(lower) != _is_a_line(runs):
        return None
    reach = float(np.median(_reach(lower, upper.parameters, upper.tokens)))
    return _Backtest(upper, fit(lower).errors(upper), reach)


def _usual_error(runs: Runs, errors: Numbers, tokens_per_parameter: float) -> float:
    """The size that 90% of the errors stay under. A run counts less the less its length is like the one asked for."""
    distance = np.log2(runs.tokens / runs.parameters / tokens_per_parameter) ** 2
    order = np.argsort(np.abs(errors))
    shares = np.cumsum(np.exp((distance.min() - distance[order]) / 2))
    return float(np.abs(errors)[order][np.searchsorted(shares, 0.9 * shares[-1])])


class Forecaster:
    """`where` names the runs in messages."""

    def __init__(self, runs: Runs, where: str) -> None:
        self.runs, self._where = runs, where
        if lacking := what_is_lacking(runs):
            raise UserError(f"{where} cannot support a fit: {lacking}")
        self.law, self.on_a_line = fit(runs), _is_a_line(runs)
        self.errors = self.law.errors(runs)
        self._require_a_law()
        self._backtest = _backtest(runs)

    @property
    def backtest(self) -> dict[str, float] | None:
        if not (found := self._backtest):
            return None
        return {"runs": len(found.errors), "mean_error": float(np.abs(found.errors).mean())}

    def _require_a_law(self) -> None:
        runs, law = self.runs, self.law
        gains = [
            coefficient * (values.min() ** -law.exponent - values.max() ** -law.exponent) / runs.loss.min()
            for coefficient, values in ((law.of_parameters, runs.parameters), (law.of_tokens, runs.tokens))
        ]
        typical = float(np.median(np.abs(self.errors)))
        if typical > _WORST_FIT:
            raise UserError(
                f"{self._where} follows no scaling law: the best fit misses half of the runs by over {typical:.1%}. "
                "Keep only finished runs of one recipe, scored on one validation set"
            )
        least = max(0.002, 2 * typical)
        if sum(gains) < least or (gains[0] < least and not self.on_a_line):
            raise UserError(
                f"{self._where} cannot support a fit: larger models are not better in it. Train them on more tokens, "
                "and check their learning rate"
            )
        if gains[1] < least and not self.on_a_line:
            raise UserError(
                f"{self._where} cannot support a fit: longer runs are not better in it. Add runs that differ more in "
                "length, on data that is not repeated"
            )

    def interval(self, parameters: float, tokens: float) -> tuple[float, float, float]:
        """The loss, and the two ends of its 90% interval."""
        if self.on_a_line and _off_line(self.runs, parameters, tokens) > 2 * _ON_A_LINE:
            raise UserError(f"{self._one_line()}, so it can only forecast runs that go on in the same way. {_ADD}")
        loss = float(self.law.loss(parameters, tokens))
        reach, length = float(_reach(self.runs, parameters, tokens)), tokens / parameters
        # A fit of four numbers lies nearer to its own runs than to new ones.
        freedom = math.sqrt(len(self.errors) / max(1, len(self.errors) - 4))
        scatter = max(_LEAST_SCATTER, freedom * _usual_error(self.runs, self.errors, length))
        drift = _UNTESTED_DRIFT * reach
        if tested := self._backtest:  # what the scatter does not explain grows with the reach, like a random walk
            unexplained = max(0, _usual_error(tested.held_out, tested.errors, length) ** 2 - scatter**2)
            drift = math.sqrt(unexplained * reach / tested.reach)
        width = math.hypot(scatter, max(drift, _LEAST_DRIFT * reach)) + self.doubt_if_tiny(parameters, tokens)
        return loss, loss * math.exp(-width), loss * math.exp(width)

    def doubt_if_tiny(self, parameters: float, tokens: float) -> float:
        """The part of the interval's width, in log loss, that only a ladder of tiny models has."""
        return _TINY_DRIFT * float(_reach(self.runs, parameters, tokens)) if self.runs.parameters.max() < _TINY else 0

    def best_size(self, flops: float) -> tuple[float, float]:
        """The parameters and tokens with the lowest loss, if training costs 6 N D."""
        if self.on_a_line:
            raise UserError(f"{self._one_line()}, so it cannot say how to divide a budget. {_ADD}")
        parameters = math.sqrt(flops / 6 / self.law.best_tokens_per_parameter)
        return parameters, flops / 6 / parameters

    def has_seen(self, tokens_per_parameter: float) -> bool:
        """Whether the runs come within a factor of two of so long a run."""
        ratios = self.runs.tokens / self.runs.parameters
        return bool(ratios.min() / 2 <= tokens_per_parameter <= 2 * ratios.max())

    def _one_line(self) -> str:
        return f"in {self._where}, a run's size determines its tokens"

    def reach(self, parameters: float, tokens: float) -> dict[str, float]:
        """As multiples of the most among the runs."""
        n, d, _ = self.runs
        ratios = {"parameters": parameters / n.max(), "tokens": tokens / d.max()}
        return {key: float(ratio) for key, ratio in (ratios | {"compute": parameters * tokens / (n * d).max()}).items()}

    def cautions(self, parameters: float, tokens: float) -> list[str]:
        found, ratios = [], self.runs.tokens / self.runs.parameters
        if (compute := self.reach(parameters, tokens)["compute"]) > FAR:
            found.append(
                f"This is {compute:,.0f}x the compute of the largest run. Add a larger size before you rely on it."
            )
        if not (self.on_a_line or self.has_seen(tokens / parameters)):
            found.append(
                f"It has {tokens / parameters:.3g} tokens per parameter, and the runs have {ratios.min():.3g} to "
                f"{ratios.max():.3g}. Add a small run with as many."
            )
        if self.doubt_if_tiny(parameters, tokens):
            found.append("Models of under 1M parameters follow a law poorly, so this is a rough forecast.")
        held_out = np.abs(self._backtest.errors).mean() if self._backtest else 0
        if np.abs(self.errors).mean() > _LOOSE_FIT or held_out > 2 * _LOOSE_FIT:
            found.append(
                "The runs follow the law only loosely, so the interval may be too narrow. Leave out any that were "
                "too short to train properly, or had another recipe."
            )
        if not self._backtest:
            found.append("The runs are too few to hold any out, so the interval's width is assumed. Add a larger size.")
        if self.law.exponent in (EXPONENTS[0], EXPONENTS[-1]):
            found.append(
                f"The exponent, {self.law.exponent:.2g}, is at the edge of its range: the law's form fits badly."
            )
        if (worst := float(np.abs(self.errors).max())) > max(0.05, 10 * float(np.median(np.abs(self.errors)))):
            n, d, _ = (values[np.abs(self.errors).argmax()] for values in self.runs)
            found.append(
                f"The run of {n:.3g} parameters and {d:.3g} tokens is {worst:.0%} off the law. It hardly moves the "
                "fit, but may widen the interval, so leave it out if it went wrong."
            )
        return found


_ADD = "Add runs of the same sizes at half and at twice the tokens"
