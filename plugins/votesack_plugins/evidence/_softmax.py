"""Fits the weights of a vote: a softmax regression of the true slot, under a Gaussian prior.

    P(truth = k) = softmax over k of Σ_j weight[j] · features[j, k]

    weight[0] ~ Normal(0, 1)                                            for the bias
    weight[m] ~ Normal(level, MEMBER_SD²),  level ~ Normal(0, 1)        for the members

So the members' common level moves freely, but each one stays near it until the data say otherwise.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from votesack import plugin
from votesack.plugin import Floats, Ints

Floats32: TypeAlias = NDArray[np.float32]
"""The large arrays are in single precision, which halves the time of a fit."""

# Evidence is calibrated already, so weights differ only as far as some members share more errors than others.
_MEMBER_SD = 0.2
# In nats for each example: the gain at which a fit ends. It takes that last step too, which leaves far less.
_TOLERANCE = 1e-4
# Without a better start, members are taken to share this much of their errors, as in a typical real pool.
_USUAL_CORRELATION = 0.3

# Newton's method needs the Hessian only roughly, and it is the dear part. So it comes from a subsample of
# this many examples, or of this many for each weight if that is more.
_HESSIAN_ROWS, _HESSIAN_ROWS_PER_WEIGHT = 300, 6
# Gives an example that is certain some chance in that subsample, so that its count there stays bounded.
_LEAST_UNCERTAINTY = 1e-3


@cache
def prior_precision(members: int) -> Floats:
    """The inverse covariance of the bias's weight, and then the members'."""
    covariance = np.eye(members + 1) * _MEMBER_SD**2
    covariance[1:, 1:] += 1
    covariance[0, 0] = 1
    return np.asarray(np.linalg.inv(covariance))


def systematic_draws(expected: Floats | Floats32) -> Floats:
    """How often each example is drawn. Even steps along the running total leave less to luck than lots do."""
    drawn = np.floor(np.cumsum(expected, dtype=float) + 0.5)
    drawn[1:] -= drawn[:-1].copy()
    return np.asarray(drawn)


@dataclass(frozen=True)
class Design:
    """The data of one fit. Each example has some slots, one of which is the truth."""

    features: Floats32
    """Features × slots × examples."""
    truth: Ints
    """Each example's true slot."""
    counts: Floats32 | None = None
    """What each example counts for."""
    offsets: Floats32 | None = None
    """Slots × examples, added to the scores. Very negative where a slot does not exist."""
    constant: float = 0.0
    """The part of the loss that no weight changes."""

    @property
    def examples(self) -> float:
        return len(self.truth) if self.counts is None else float(self.counts.sum())

    def scores(self, weights: Floats) -> Floats32:
        """Slots × examples."""
        flat = weights.astype(np.float32) @ self.features.reshape(len(weights), -1)
        scores = flat.reshape(self.features.shape[1:])
        if self.offsets is not None:
            scores += self.offsets
        return np.asarray(scores)

    def loss(self, weights: Floats) -> tuple[float, Floats32]:
        """The negative log likelihood in nats, and the slots × examples probabilities."""
        scores = self.scores(weights)
        scores -= scores.max(axis=0)
        of_truth = scores.take(self._true_cells)
        chances = np.exp(scores, out=scores)
        totals = chances.sum(axis=0)
        chances /= totals
        return float(self.counted(np.log(totals) - of_truth).sum(dtype=float)) + self.constant, chances

    def counted(self, values: Floats32) -> Floats32:
        return values if self.counts is None else values * self.counts

    def residuals(self, chances: Floats32) -> Floats32:
        """Slots × examples. The loss's gradient is their inner product with each feature."""
        residuals = chances.copy()
        residuals.ravel()[self._true_cells] -= 1
        return self.counted(residuals)

    def gradient(self, chances: Floats32) -> Floats:
        flat = self.features.reshape(len(self.features), -1)
        return np.asarray(flat @ self.residuals(chances).ravel(), dtype=float)

    def hessian(self, chances: Floats32) -> Floats:
        subsample = self.hessian_subsample(chances)
        whitened = subsample.whitened(self.features.take(subsample.rows, axis=2))
        return np.asarray(whitened @ whitened.T, dtype=float)

    def hessian_subsample(self, chances: Floats32) -> "HessianSubsample":
        """Examples in proportion to their uncertainty, since the certain ones add nothing to the Hessian."""
        wanted = max(_HESSIAN_ROWS, _HESSIAN_ROWS_PER_WEIGHT * len(self.features))
        counts = self.counted(np.ones(len(self.truth), dtype=np.float32))
        if len(counts) <= 2 * wanted:
            return HessianSubsample(np.arange(len(counts)), chances, counts)
        uncertainty = np.float32(1 + _LEAST_UNCERTAINTY) - np.einsum("kr,kr->r", chances, chances)
        expected = uncertainty * counts
        expected *= wanted / expected.sum()
        draws = systematic_draws(expected)
        rows = np.flatnonzero(draws > 0)
        reweighted = counts[rows] * draws[rows] / expected[rows]
        return HessianSubsample(rows, chances.take(rows, axis=1), reweighted.astype(np.float32))

    @cached_property
    def _true_cells(self) -> Ints:
        """The truths' places in a flattened slots × examples array."""
        return np.asarray(self.truth * np.intp(len(self.truth)) + np.arange(len(self.truth)))


class HessianSubsample(NamedTuple):
    """The examples that stand for all in the loss's second derivatives."""

    rows: Ints
    chances: Floats32
    counts: Floats32

    def whitened(self, features: Floats32) -> Floats32:
        """Overwrites these examples' features, so that their inner products are the second derivatives."""
        features -= np.einsum("jkr,kr->jr", features, self.chances)[:, np.newaxis]
        features *= np.sqrt(self.chances * self.counts)
        return np.asarray(features.reshape(len(features), -1))


class Prior(NamedTuple):
    """A Gaussian prior on the weights."""

    mean: Floats
    precision: Floats


class Fit(NamedTuple):
    weights: Floats
    loss: float
    """The negative log of the likelihood times the prior, in nats."""


def start_weights(members: int, correlation: float = _USUAL_CORRELATION, bias: float = 0.5) -> Floats:
    """The weights that would be best if all members were alike, with this correlation between any two."""
    return np.append(bias, np.full(members, 1 / (1 + max(members - 1, 0) * correlation)))


def fit(
    design: Design, start: Floats | None = None, prior: Prior | None = None, tolerance: float | None = None
) -> Fit:
    """The most probable weights, by default under the prior above. `tolerance` is in nats, in all."""
    members = len(design.features) - 1
    mean, precision = prior or (np.zeros(members + 1), prior_precision(members))

    def penalised_loss(weights: Floats) -> plugin.Expansion:
        loss, chances = design.loss(weights)
        prior_gradient = precision @ (weights - mean)
        return plugin.Expansion(
            value=loss + float((weights - mean) @ prior_gradient) / 2,
            gradient=lambda: design.gradient(chances) + prior_gradient,
            hessian=lambda: design.hessian(chances) + precision,
        )

    start = start_weights(members) if start is None else start
    return Fit(*plugin.minimise(penalised_loss, start, tolerance or _TOLERANCE * design.examples))
