"""Fits the weights of a vote: a softmax regression of the true slot, under a Gaussian prior.

    P(truth = k) = softmax over k of Σ_j weight[j] · features[j, k]

    weight[0] ~ Normal(0, 1)                                            for the bias
    weight[m] ~ Normal(level, MEMBER_SD²),  level ~ Normal(0, 1)        for the members

So the members' common level moves freely, but each one stays near it until the data say otherwise.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

import votesack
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


# MERGED Each member's record, and what each example counts for.

MOST_OWN_WEIGHTS = 64
"""A fit takes time in the square of its weights, so any further members share one more."""
# Enough members to tell how easy each example is.
_MEMBERS_TO_JUDGE_EASE = 50


@dataclass(frozen=True, eq=False)
class Sample:
    """The examples that a fit looks at."""

    rows: Ints
    weights: Floats | None
    """What each example of the whole pool counts for; None if each counts as one."""

    @property
    def counts(self) -> Floats32 | None:
        """What each of `rows` counts for."""
        return None if self.weights is None else self.weights[self.rows].astype(np.float32)

    def total(self, rows: Ints) -> float:
        return len(rows) if self.weights is None else float(self.weights[rows].sum())


class Records:
    """How many examples each member `answered` and got `right`, and its `accuracy` when it answers.

    Attributes:
        weights: What each example counts for, in independent examples; None if each counts as one.
        examples: Their total.
        rows: The examples in a fixed random order. A sample is the first so many.
    """

    def __init__(self, pool: votesack.Pool) -> None:
        votes = pool.votes
        assert votes is not None
        self.weights = effective_weights(
            pool, lambda: (votes.codes[:_MEMBERS_TO_JUDGE_EASE] == votes.truth).mean(axis=0)
        )
        self.examples = pool.examples if self.weights is None else float(self.weights.sum())
        self.rows = np.random.default_rng(0).permutation(pool.examples)
        self.right = np.array([self._count(answers == votes.truth) for answers in votes.codes])
        self.answered = np.array([self._count(answers >= 0) for answers in votes.codes])
        self.accuracy = self.accuracy_among(self.answered)

    def accuracy_among(self, answered: Floats) -> Floats:
        """Each member's share of right answers. The more it skipped, the more it leans on the mean."""
        mean, pseudo_count = plugin.accuracy_prior(self.right, answered)
        pseudo_counts = pseudo_count * (1 - answered / self.examples)
        # Jeffreys' half count keeps a flawless member's evidence finite.
        return np.asarray((self.right + pseudo_counts * mean + 0.5) / (answered + pseudo_counts + 1))

    def sample(self, size: int) -> Sample:
        return Sample(self.rows[:size], self.weights)

    def weight_groups(self, members: Sequence[int]) -> list[list[int]]:
        """The members for each weight: one each, but in a large ensemble the last holds the weakest."""
        if len(members) <= MOST_OWN_WEIGHTS:
            return [[member] for member in members]
        ranked = sorted(members, key=lambda member: -self.right[member])
        return [*([member] for member in ranked[:MOST_OWN_WEIGHTS]), ranked[MOST_OWN_WEIGHTS:]]

    def _count(self, where: NDArray[np.bool_]) -> float:
        return float(np.count_nonzero(where) if self.weights is None else self.weights @ where)


def effective_weights(pool: votesack.Pool, ease_of_examples: Callable[[], Floats]) -> Floats | None:
    """Uneven weights, and alike rows in a group, tell less than their number: Kish's design effect."""
    if pool.weights is None and pool.groups is None:
        return None
    weights = np.ones(pool.examples) if pool.weights is None else pool.weights / pool.weights.mean()
    design_effect = float(np.mean(weights**2))
    if pool.groups is not None:
        ease = ease_of_examples()
        deviations = weights * (ease - np.average(ease, weights=weights))
        by_group = np.bincount(pool.groups, deviations)
        design_effect *= max(1.0, float(by_group @ by_group) / float(deviations @ deviations + 1e-12))
    return np.asarray(weights / design_effect)
