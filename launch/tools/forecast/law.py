"""The scaling law L = E + A / N^a + B / D^a, in parameters N and tokens D, and its fit.

The two terms share their exponent, which forecasts better than one each.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Numbers = NDArray[np.float64]

EXPONENTS = np.geomspace(0.02, 1.5, 240)
_HUBER = 1e-3  # an error in log loss beyond this counts linearly, so that one bad run cannot drag the fit
_ITERATIONS = 60


class Runs(NamedTuple):
    """Finished, cooled-down runs."""

    parameters: Numbers
    tokens: Numbers
    loss: Numbers

    def where(self, chosen: NDArray[np.bool_]) -> "Runs":
        return Runs(self.parameters[chosen], self.tokens[chosen], self.loss[chosen])


@dataclass(frozen=True)
class Law:
    floor: float  # E
    of_parameters: float  # A
    of_tokens: float  # B
    exponent: float

    def loss(self, parameters: ArrayLike, tokens: ArrayLike) -> Numbers:
        n, d = np.asarray(parameters, dtype=np.float64), np.asarray(tokens, dtype=np.float64)
        return self.floor + self.of_parameters * n**-self.exponent + self.of_tokens * d**-self.exponent

    def errors(self, runs: Runs) -> Numbers:
        """The law's error on each run, in log loss, which is about the relative error."""
        return np.log(self.loss(runs.parameters, runs.tokens) / runs.loss)

    @property
    def best_tokens_per_parameter(self) -> float:
        """The ratio at which a budget of 6 N D gives the lowest loss. With one exponent, every budget has the same."""
        return float((self.of_tokens / self.of_parameters) ** (1 / self.exponent))


def _huber(errors: Numbers) -> Numbers:
    size = np.abs(errors)
    return np.asarray(np.where(size < _HUBER, size**2 / 2, _HUBER * (size - _HUBER / 2)).sum(axis=-1))


def _coefficients(terms: Numbers, loss: Numbers) -> tuple[Numbers, Numbers]:
    """For each exponent's `terms` [exponents, runs, terms]: the best coefficients, and their Huber loss.

    Given the exponent the law is linear, so reweighted least squares finds them from any start.
    """
    weights = np.ones(terms.shape[:2])  # [exponents, runs]
    fitted = np.broadcast_to(loss, terms.shape[:2])
    for _ in range(_ITERATIONS):
        rows = terms / fitted[..., None]  # log L, linearized around the last fit
        weighted = (rows * weights[..., None]).transpose(0, 2, 1)
        normal = weighted @ rows + 1e-12 * np.eye(terms.shape[2])  # two terms may be the same, along a line
        solution = np.linalg.solve(normal, weighted @ (1 + np.log(loss / fitted))[..., None])
        fitted = np.maximum((terms @ solution)[..., 0], loss / 10)
        weights = _HUBER / np.maximum(np.abs(np.log(fitted / loss)), _HUBER)
    usable = (solution >= 0).all(axis=(1, 2))
    return solution[..., 0], np.where(usable, _huber(np.log(fitted / loss)), np.inf)


def fit(runs: Runs) -> Law:
    """The law with the least Huber loss on log L, over a grid of exponents, with no coefficient under zero."""
    # N and D are counted in their geometric means, which keeps the terms near 1.
    parameter_unit = float(np.exp(np.log(runs.parameters).mean()))
    token_unit = float(np.exp(np.log(runs.tokens).mean()))
    parameter_term = (runs.parameters / parameter_unit) ** -EXPONENTS[:, None]  # [exponents, runs]
    token_term = (runs.tokens / token_unit) ** -EXPONENTS[:, None]
    terms = np.stack([np.ones_like(parameter_term), parameter_term, token_term], axis=-1)

    # To keep E, A and B from going under zero, each choice of them is fitted with the others held at zero.
    best = Law(floor=float(np.median(runs.loss)), of_parameters=0, of_tokens=0, exponent=1)
    least_cost = np.inf
    for free in ([0, 1, 2], [1, 2], [0, 1], [0, 2], [1], [2]):
        solutions, costs = _coefficients(terms[..., free], runs.loss)
        index = int(costs.argmin())
        if costs[index] < least_cost:
            exponent = float(EXPONENTS[index])
            coefficients = np.zeros(3)
            coefficients[free] = solutions[index]
            floor, a, b = coefficients.tolist()
            best = Law(floor, a * parameter_unit**exponent, b * token_unit**exponent, exponent)
            least_cost = costs[index]
    return best
