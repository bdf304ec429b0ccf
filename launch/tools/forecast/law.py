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
        """In log loss, so about the relative error."""
        return np.log(self.loss(runs.parameters, runs.tokens) / runs.loss)

    @property
    def best_tokens_per_parameter(self) -> float:
        """Where a budget of 6 N D gives the lowest loss. With one exponent, it is the same for every budget."""
        return float((self.of_tokens / self.of_parameters) ** (1 / self.exponent))


def _huber(errors: Numbers) -> Numbers:
    size = np.abs(errors)
    return np.asarray(np.where(size < _HUBER, size**2 / 2, _HUBER * (size - _HUBER / 2)).sum(axis=-1))


def _coefficients(terms: Numbers, loss: Numbers) -> tuple[Numbers, Numbers]:
    """For each exponent's `terms` [exponents, runs, terms]: the best coefficients, and their Huber loss.

    Given the exponent the law is linear, so reweighted least squares finds them from any start.
    """
    weights, fitted = np.ones(terms.shape[:2]), np.broadcast_to(loss, terms.shape[:2])
    for _ in range(_ITERATIONS):
        rows = terms / fitted[..., None]  # log L, linearized around the last fit
        weighted = (rows * weights[..., None]).transpose(0, 2, 1)
        normal = weighted @ rows + 1e-12 * np.eye(terms.shape[2])  # two terms may be the same, along a line
        found = np.linalg.solve(normal, weighted @ (1 + np.log(loss / fitted))[..., None])
        fitted = np.maximum((terms @ found)[..., 0], loss / 10)
        weights = _HUBER / np.maximum(np.abs(np.log(fitted / loss)), _HUBER)
    usable = (found >= 0).all(axis=(1, 2))
    return found[..., 0], np.where(usable, _huber(np.log(fitted / loss)), np.inf)


def fit(runs: Runs) -> Law:
    """By Huber loss on log L, over a grid of exponents, with no coefficient under zero."""
    units = [float(np.exp(np.log(values).mean())) for values in (runs.parameters, runs.tokens)]
    powers = [(values / unit) ** -EXPONENTS[:, None] for values, unit in zip(runs[:2], units, strict=True)]
    terms = np.stack([np.ones_like(powers[0]), *powers], axis=-1)
    best, least = Law(float(np.median(runs.loss)), 0, 0, 1), np.inf
    for kept in ([0, 1, 2], [1, 2], [0, 1], [0, 2], [1], [2]):  # the others are zero
        found, costs = _coefficients(terms[..., kept], runs.loss)
        if costs[index := int(costs.argmin())] < least:
            values, exponent = np.zeros(3), float(EXPONENTS[index])
            values[kept] = found[index]
            floor, a, b = (values * [1, units[0] ** exponent, units[1] ** exponent]).tolist()
            best, least = Law(floor, a, b, exponent), costs[index]
    return best
