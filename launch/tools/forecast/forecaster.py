"""A scaling law with honest limits: which forecasts its runs support, and how wrong each may be.

A law errs in its form far more than by noise, so a bootstrap's intervals are too narrow. These come from a backtest:
the largest size is held out and forecast from the others, and that error is scaled to how far a forecast reaches.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ....trainer.errors import UserError
from .law import EXPONENTS, Law, Numbers, Runs, fit

SAME_SIZE = 1.25  # models within this factor are one rung
_FEWEST_RUNGS = 3
_FEWEST_RUNS = 6
_LEAST_SPAN = 3.0  # the largest model over the smallest
_LAW_NUMBERS = 4  # E, A, B and the exponent
_ON_A_LINE = math.log(1.2)  # runs that stray less from a line in log N and log D cannot tell the two apart
_LOOSE_FIT = 0.02  # a mean error that is warned of
_WORST_FIT = 0.03  # a median error that is refused
# Error in log loss for each factor of e in reach: the least that is claimed, and what is assumed with no backtest.
_LEAST_DRIFT, _UNTESTED_DRIFT = 0.01, 0.02
_LEAST_SCATTER = 0.003
# A ladder under this size errs by so much more. A small model may rest on a plateau that a larger one leaves, as by
# learning to copy from its context, and no law foresees that.
_TINY, _TINY_DRIFT = 1e6, 0.05
_FAR = 1000  # times the largest run's compute
_ADD_LENGTHS = "Add runs of the same sizes at half and at twice the tokens"


class _Backtest(NamedTuple):
    held_out: Runs
    errors: Numbers
    reach: float


def _rung_sizes(parameters: Numbers) -> list[float]:
    """The smallest size on each rung, which is a group of models of about one size."""
    starts: list[float] = []
    for size in np.unique(parameters).tolist():
        if not starts or size > SAME_SIZE * starts[-1]:
            starts.append(size)
    return starts


def _off_line(runs: Runs, parameters: ArrayLike, tokens: ArrayLike) -> Numbers:
    """The distance, in logs, from the line that the runs lie nearest to."""
    points = np.log(np.stack([runs.parameters, runs.tokens], axis=-1))
    _, axes = np.linalg.eigh(np.cov(points.T))
    across = axes[:, 0]  # the direction in which the runs vary least
    offsets = np.log(np.stack([parameters, tokens], axis=-1)) - points.mean(axis=0)
    return np.asarray(np.abs(offsets @ across))


def _is_a_line(runs: Runs) -> bool:
    return bool(_off_line(runs, runs.parameters, runs.tokens).max() < _ON_A_LINE)


def what_is_lacking(runs: Runs) -> str | None:
    """Why those runs cannot support a fit, and what to add. None if they can."""
    if not len(runs.loss):
        return "it has no finished run"
    smallest, largest = runs.parameters.min(), runs.parameters.max()
    rungs = len(_rung_sizes(runs.parameters))
    if rungs < _FEWEST_RUNGS:
        sizes = "1 model size" if rungs == 1 else f"{rungs} model sizes"
        wanted = " and ".join(f"{largest * 2**doublings:.2g}" for doublings in range(1, _FEWEST_RUNGS - rungs + 1))
        return f"it has {sizes}, and a fit needs {_FEWEST_RUNGS}; add runs of about {wanted} parameters"
    enough = _LEAST_SPAN * smallest
    if largest < enough:
        return f"its sizes span only {largest / smallest:.2g}x; add runs of over {enough:.2g} parameters"
    count = len(set(zip(runs.parameters, runs.tokens, strict=True)))
    needed = _LAW_NUMBERS if _is_a_line(runs) else _FEWEST_RUNS
    if count < needed:
        return f"it has {count} different runs, and a fit needs {needed}; add a size, or each size at twice the tokens"
    return None


def _outside(value: Numbers, known: Numbers) -> Numbers:
    """How far `value` lies outside the range of `known`; 0 inside it."""
    return np.maximum(0, np.maximum(value - known.max(), known.min() - value))


def _reach(runs: Runs, parameters: ArrayLike, tokens: ArrayLike) -> Numbers:
    """How far outside the runs a point lies, in logs: in size, in tokens, and in tokens for each parameter."""
    log_parameters, log_tokens = np.log(parameters), np.log(tokens)
    outside = [
        _outside(log_parameters, np.log(runs.parameters)),
        _outside(log_tokens, np.log(runs.tokens)),
        _outside(log_tokens - log_parameters, np.log(runs.tokens / runs.parameters)),
    ]
    return np.asarray(np.linalg.norm(outside, axis=0))


def _backtest(runs: Runs) -> _Backtest | None:
    """Forecast the largest size from those under two thirds of it, if they are enough for a fit."""
    small = runs.parameters < runs.parameters.max() / 1.5
    lower, upper = runs.where(small), runs.where(~small)
    too_few = len(_rung_sizes(lower.parameters)) < _FEWEST_RUNGS or len(lower.loss) < _LAW_NUMBERS
    if too_few or _is_a_line(lower) != _is_a_line(runs):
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
    """A law that is fitted to those runs, or a refusal if they support none. `where` names the runs in messages."""

    def __init__(self, runs: Runs, where: str) -> None:
        self.runs = runs
        self._where = where
        if lacking := what_is_lacking(runs):
            raise UserError(f"{where} cannot support a fit: {lacking}")
        self.law = fit(runs)
        self.on_a_line = _is_a_line(runs)  # then size and length cannot be told apart
        self.errors = self.law.errors(runs)
        self._require_a_law()
        self._backtest = _backtest(runs)

    @property
    def backtest(self) -> dict[str, float] | None:
        """How many runs were held out, and the mean error on them. None if the runs are too few for that."""
        if not self._backtest:
            return None
        errors = self._backtest.errors
        return {"runs": len(errors), "mean_error": float(np.abs(errors).mean())}

    def _gain(self, coefficient: float, values: Numbers) -> float:
        """How much one term of the law falls across the runs, as a share of their lowest loss."""
        exponent = self.law.exponent
        return coefficient * (values.min() ** -exponent - values.max() ** -exponent) / self.runs.loss.min()

    def _require_a_law(self) -> None:
        from_size = self._gain(self.law.of_parameters, self.runs.parameters)
        from_length = self._gain(self.law.of_tokens, self.runs.tokens)
        typical = float(np.median(np.abs(self.errors)))
        if typical > _WORST_FIT:
            raise UserError(
                f"{self._where} follows no scaling law: the best fit misses half of the runs by over {typical:.1%}. "
                "Keep only finished runs of one recipe, scored on one validation set"
            )
        least = max(0.002, 2 * typical)
        if from_size + from_length < least or (from_size < least and not self.on_a_line):
            raise UserError(
                f"{self._where} cannot support a fit: larger models are not better in it. Train them on more tokens, "
                "and check their learning rate"
            )
        if from_length < least and not self.on_a_line:
            raise UserError(
                f"{self._where} cannot support a fit: longer runs are not better in it. Add runs that differ more in "
                "length, on data that is not repeated"
            )

    def interval(self, parameters: float, tokens: float) -> tuple[float, float, float]:
        """The loss, and the two ends of its 90% interval."""
        if self.on_a_line and _off_line(self.runs, parameters, tokens) > 2 * _ON_A_LINE:
            raise self._refusal_on_a_line("can only forecast runs that go on in the same way")
        loss = float(self.law.loss(parameters, tokens))
        reach = float(_reach(self.runs, parameters, tokens))
        length = tokens / parameters
        # A fit of four numbers lies nearer to its own runs than to new ones.
        freedom = math.sqrt(len(self.errors) / max(1, len(self.errors) - _LAW_NUMBERS))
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
            raise self._refusal_on_a_line("cannot say how to divide a budget")
        parameters = math.sqrt(flops / 6 / self.law.best_tokens_per_parameter)
        return parameters, flops / 6 / parameters

    def is_surely_better(self, one: tuple[float, float], other: tuple[float, float]) -> bool:
        """Whether the runs show that the first of two pairs of parameters and tokens has the lower loss.

        Its lead must exceed the runs' scatter around the law, and hold when any one size is left out of the fit.
        """

        def lead(law: Law) -> float:
            return math.log(law.loss(*other) / law.loss(*one))

        scatter = max(_LEAST_SCATTER, float(np.sqrt(np.mean(self.errors**2))))
        rung = np.searchsorted(_rung_sizes(self.runs.parameters), self.runs.parameters, side="right")
        refitted = (fit(self.runs.where(rung != left_out)) for left_out in set(rung.tolist()))
        return lead(self.law) > scatter and all(lead(law) > 0 for law in refitted)

    def has_seen(self, tokens_per_parameter: float) -> bool:
        """Whether the runs come within a factor of two of so long a run."""
        ratios = self.runs.tokens / self.runs.parameters
        return bool(ratios.min() / 2 <= tokens_per_parameter <= 2 * ratios.max())

    def _refusal_on_a_line(self, consequence: str) -> UserError:
        return UserError(f"in {self._where}, a run's size determines its tokens, so it {consequence}. {_ADD_LENGTHS}")

    def reach(self, parameters: float, tokens: float) -> dict[str, float]:
        """That run's parameters, tokens and compute, as multiples of the most among the runs."""
        runs = self.runs
        return {
            "parameters": float(parameters / runs.parameters.max()),
            "tokens": float(tokens / runs.tokens.max()),
            "compute": float(parameters * tokens / (runs.parameters * runs.tokens).max()),
        }

    def cautions(self, parameters: float, tokens: float) -> list[str]:
        """The reasons to doubt the forecast of that run, each with what to do about it."""
        return [*self._cautions_of_reach(parameters, tokens), *self._cautions_of_fit()]

    def _cautions_of_reach(self, parameters: float, tokens: float) -> list[str]:
        cautions = []
        compute = self.reach(parameters, tokens)["compute"]
        if compute > _FAR:
            cautions.append(
                f"This is {compute:,.0f}x the compute of the largest run. Add a larger size before you rely on it."
            )
        if not (self.on_a_line or self.has_seen(tokens / parameters)):
            ratios = self.runs.tokens / self.runs.parameters
            cautions.append(
                f"It has {tokens / parameters:.3g} tokens per parameter, and the runs have {ratios.min():.3g} to "
                f"{ratios.max():.3g}. Add a small run with as many."
            )
        if self.doubt_if_tiny(parameters, tokens):
            cautions.append("Models of under 1M parameters follow a law poorly, so this is a rough forecast.")
        return cautions

    def _cautions_of_fit(self) -> list[str]:
        cautions = []
        errors = np.abs(self.errors)
        held_out_error = np.abs(self._backtest.errors).mean() if self._backtest else 0
        if errors.mean() > _LOOSE_FIT or held_out_error > 2 * _LOOSE_FIT:
            cautions.append(
                "The runs follow the law only loosely, so the interval may be too narrow. Leave out any that were "
                "too short to train properly, or had another recipe."
            )
        if not self._backtest:
            cautions.append(
                "The runs are too few to hold any out, so the interval's width is assumed. Add a larger size."
            )
        if self.law.exponent in (EXPONENTS[0], EXPONENTS[-1]):
            cautions.append(
                f"The exponent, {self.law.exponent:.2g}, is at the edge of its range: the law's form fits badly."
            )
        worst = errors.argmax()
        if errors[worst] > max(0.05, 10 * float(np.median(errors))):
            cautions.append(
                f"The run of {self.runs.parameters[worst]:.3g} parameters and {self.runs.tokens[worst]:.3g} tokens is "
                f"{errors[worst]:.0%} off the law. It hardly moves the fit, but may widen the interval, so leave it "
                "out if it went wrong."
            )
        return cautions
