"""Fits the weights of softmax(Σ_j w_j · evidence_j) by Newton's method, under a Gaussian prior.

Feature 0 is a bias, and the others are members. Evidence is already on the scale of log odds, so weights of
1 are naive Bayes. The prior lets the members' common level move freely, which undoes the double counting of
correlated members, but holds each member near that level until the data say otherwise.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from votesack.plugin import Floats, Ints

Singles = NDArray[np.float32]

_MEMBER_SPREAD = 0.2
# Newton's method needs the curvature only roughly, and it is the dear part.
_CELLS_FOR_CURVATURE, _LEAST_ROWS, _ROWS_PER_WEIGHT = 3000, 300, 6
_LEAST_DOUBT = 1e-3
# In nats: the gain below which one more step is predicted instead of taken.
EXACT, ROUGH = 0.02, 1.0
_STEP_LENGTHS = 0.4 ** np.arange(8)


def prior_covariance(members: int) -> Floats:
    covariance = np.eye(members + 1) * _MEMBER_SPREAD**2
    covariance[1:, 1:] += 1
    covariance[0, 0] = 1
    return covariance


@cache
def prior_precision(members: int) -> Floats:
    return np.asarray(np.linalg.inv(prior_covariance(members)))


def draws_along(passed: Floats) -> Floats:
    """How often each example is drawn, from the running total of the draws that they deserve.

    Even steps leave less to luck than drawing lots.
    """
    return np.diff(np.floor(passed + 0.5), prepend=0)


@dataclass(frozen=True)
class Design:
    """Each example has some slots, one of which is the truth."""

    features: Singles
    """Features × slots × examples."""
    truth: Ints
    offsets: Singles | None = None
    """Added to the scores; very negative where a slot does not exist."""
    constant: float = 0.0
    """The part of the loss that no weight changes."""
    counts: Singles | None = None
    """What each example counts for."""

    @cached_property
    def _true_cells(self) -> Ints:
        return np.asarray(self.truth * np.intp(len(self.truth)) + np.arange(len(self.truth)))

    def scores(self, weights: Floats) -> Singles:
        scores = (weights.astype(np.float32) @ self.features.reshape(len(weights), -1)).reshape(
            self.features.shape[1:]
        )
        if self.offsets is not None:
            scores += self.offsets
        return np.asarray(scores)

    def loss(self, weights: Floats) -> tuple[float, Singles]:
        """The negative log likelihood, and the slots × examples probabilities."""
        scores = self.scores(weights)
        scores -= scores.max(axis=0)
        of_truth = scores.take(self._true_cells)
        chances = np.exp(scores, out=scores)
        totals = chances.sum(axis=0)
        chances /= totals
        return float(self.counted(np.log(totals) - of_truth).sum(dtype=float)) + self.constant, chances

    def counted(self, values: Singles) -> Singles:
        return values if self.counts is None else values * self.counts

    def residuals(self, chances: Singles) -> Singles:
        """The loss's gradient is their inner product with each feature."""
        residuals = chances.copy()
        residuals.ravel()[self._true_cells] -= 1
        return self.counted(residuals)

    def in_doubt(self, chances: Singles) -> "Doubts":
        """Examples in proportion to their doubt: the certain ones add nothing to the curvature."""
        wanted = max(_CELLS_FOR_CURVATURE // len(chances), _LEAST_ROWS, _ROWS_PER_WEIGHT * len(self.features))
        rows, counts = np.arange(len(self.truth)), self.counted(np.ones(len(self.truth), dtype=np.float32))
        if len(rows) > 2 * wanted:
            doubt = np.float32(1 + _LEAST_DOUBT) - np.einsum("kr,kr->r", chances, chances)
            passed = np.cumsum(doubt * counts, dtype=float)
            step = passed[-1] / wanted
            draws = draws_along(passed / step)
            rows = np.flatnonzero(draws)
            counts = (draws[rows] * step / doubt[rows]).astype(np.float32)
        return Doubts(rows, chances.take(rows, axis=1), counts)


class Doubts(NamedTuple):
    """The examples that stand for all in the loss's second derivatives."""

    rows: Ints
    chances: Singles
    counts: Singles

    def whitened(self, features: Singles) -> Singles:
        """Overwrites these examples' features, so that their inner products are the second derivatives."""
        features -= np.einsum("jkr,kr->jr", features, self.chances)[:, np.newaxis]
        features *= np.sqrt(self.chances * self.counts)
        return np.asarray(features.reshape(len(features), -1))


@dataclass(frozen=True)
class Fit:
    value: float
    """The penalised negative log likelihood."""
    weights: Floats


def gradient(features: Singles, residuals: Singles) -> Floats:
    return np.asarray(features.reshape(len(features), -1) @ residuals.ravel(), dtype=float)


def fit(
    design: Design,
    start: Floats | None = None,
    precision: Floats | None = None,
    centre: Floats | float = 0.0,
    tolerance: float = EXACT,
) -> Fit:
    """`precision` and `centre` describe another prior than the usual one."""
    members = len(design.features) - 1
    prior = prior_precision(members) if precision is None else precision

    def penalised(weights: Floats) -> tuple[float, Singles]:
        loss, chances = design.loss(weights)
        return loss + float((weights - centre) @ prior @ (weights - centre)) / 2, chances

    weights = np.append(0.5, np.full(members, max(members, 1) ** -0.6)) if start is None else start
    value, chances = penalised(weights)
    curvature = None
    for _ in range(40):
        slope = gradient(design.features, design.residuals(chances)) + prior @ (weights - centre)
        # Near the end, the last step's curvature is still good.
        if curvature is None or slope @ (step := np.linalg.solve(curvature, slope)) / 2 > tolerance:
            doubts = design.in_doubt(chances)
            rows = doubts.whitened(design.features.take(doubts.rows, axis=2))
            step = np.linalg.solve(curvature := rows @ rows.T + prior, slope)
        if (gain := float(slope @ step) / 2) <= tolerance:
            return Fit(value - gain, weights - step)
        for length in _STEP_LENGTHS:
            trial, trial_chances = penalised(weights - length * step)
            if trial < value:
                break
        else:
            break
        weights, value, chances = weights - length * step, trial, trial_chances
    return Fit(value, weights)
