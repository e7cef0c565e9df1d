"""Members that fail together, because some examples are hard for all of them.

Each example has a standard normal ease z, and member i is right on it with the chance
Φ((Φ⁻¹(p_i) + √ρ·z) / √(1 − ρ)). Given z, members err independently.
"""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

import votesack
from votesack import plugin
from votesack.plugin import Floats, Members
from votesack_plugins.objectives.independent import CountingScorer, WithProvider

_HIGHEST_CORRELATION = 0.999
# For models that were trained for one task. docs/performance.md has what it predicts on real pools.
_USUAL_CORRELATION = 0.7
# In a sparse crowd, the usual correlation counts for so many examples on which members met.
_PSEUDO_EXAMPLES = 5
# More examples no longer move a fitted correlation.
_EXAMPLES_TO_FIT = 20_000
# Values of z × members, which is 240 MB. In a huge pool, it limits the size of an ensemble.
_MOST_CELLS = 30_000_000
# Importing scipy takes far longer than Φ of so many values does in Python.
_MOST_CELLS_WITHOUT_SCIPY = 20_000
_MOST_CLASSES_MODELLED = 20


class Correlated(WithProvider):
    """The predicted error when examples differ in difficulty. Without a provider, the vote is a majority."""

    kind: Literal["correlated"] = "correlated"
    correlation: Annotated[float, Field(ge=0, le=_HIGHEST_CORRELATION)] | None = None
    """ρ, the correlation of the members' latent scores. By default it is fitted to the votes, or else 0.7."""

    honours: ClassVar[tuple[str, ...]] = ("weights", "quorum")

    def bind(self, pool: votesack.Pool) -> plugin.Scorer:
        correlation = correlation_in(pool) if self.correlation is None else self.correlation
        return CorrelatedScorer(pool, self.chosen_provider(), correlation)


class CorrelatedScorer(CountingScorer):
    def __init__(self, pool: votesack.Pool, provider: plugin.Provider, correlation: float) -> None:
        super().__init__(pool, provider)
        self.details = {"correlation": correlation}
        self.note = (
            f"The accuracy is a prediction that assumes a shared difficulty with correlation "
            f"{correlation:.3g}, and otherwise independent errors."
        )
        if not (pool.votes or pool.sparse):
            self.note += " Recorded votes would show how far these members really fail together."
        self._correlation = correlation
        too_large = (
            size for size in (64, 256, 1024, 4096) if len(_ease(correlation, size)) * len(pool) > _MOST_CELLS
        )
        if correlation and (size := next(too_large, None)):
            self.max_size = min(self.max_size or size, size // 4)
        self._scenarios: dict[int, tuple[Floats, Floats]] = {}

    def scenarios(self, size: int) -> tuple[Floats, Floats]:
        if self._correlation == 0:
            return super().scenarios(size)
        largest = 4 ** max(1, math.ceil(math.log2(size) / 2))
        if largest not in self._scenarios:
            self._scenarios[largest] = _quadrature(self.pool.accuracy, self._correlation, largest)
        return self._scenarios[largest]


def _quadrature(accuracy: Floats, correlation: float, size: int) -> tuple[Floats, Floats]:
    """Weights and chances of a wrong vote that integrate over z to 1e-12, for up to `size` members."""
    ease = _ease(correlation, size)
    weights = np.exp(-(ease**2) / 2)
    skills = np.where(accuracy > 0, np.inf, -np.inf)
    is_fallible = (accuracy > 0) & (accuracy < 1)
    skills[is_fallible] = list(map(NormalDist().inv_cdf, accuracy[is_fallible]))
    scores = skills + math.sqrt(correlation) * ease[:, np.newaxis]
    scores /= -math.sqrt(1 - correlation)
    if scores.size <= _MOST_CELLS_WITHOUT_SCIPY:
        return weights / weights.sum(), np.vectorize(math.erfc)(scores / -math.sqrt(2)) / 2
    with plugin.off_the_clock():
        from scipy.special import ndtr
    return weights / weights.sum(), ndtr(scores, out=scores)


def _ease(correlation: float, size: int) -> Floats:
    """The values of z to integrate over.

    The trapezoid rule converges exponentially here, once its step is finer than the range of z over which
    the vote turns. That range narrows as ρ and the size grow, which is why no fixed set of nodes will do.
    """
    step = 0.7 / math.sqrt(1 + size * correlation / (1 - correlation) / 1.5)
    return np.arange(-10, 8, step, dtype=float)


def correlation_in(pool: votesack.Pool) -> float:
    """ρ as the pool's votes show it, or else the usual one."""
    if votes := pool.votes:
        right = np.zeros(pool.examples)
        for answers in votes.codes:
            right += answers == votes.truth
        observed = np.average(right * (right - 1), weights=pool.weights)
        return _matching(pool.accuracy, observed, lambda p: p.sum(axis=0) ** 2 - (p**2).sum(axis=0))
    return _correlation_in_a_crowd(pool, pool.sparse) if pool.sparse else _USUAL_CORRELATION


def _correlation_in_a_crowd(pool: votesack.Pool, votes: plugin.SparseVotes) -> float:
    """ρ, fitted to the pairs of answers that were given to one example."""
    with plugin.off_the_clock():
        from scipy.sparse import csr_array

    shared = np.flatnonzero(np.bincount(votes.examples) > 1)
    rows = np.random.default_rng(0).permutation(shared)[:_EXAMPLES_TO_FIT]
    if not rows.size:
        return _USUAL_CORRELATION
    votes = votes.take(rows)
    weights = np.ones(len(rows)) if pool.weights is None else pool.weights[rows]

    def pairs(by_answer: Floats, chances: Floats | float = 1.0) -> float:
        sums, squares = (np.bincount(votes.examples, by_answer**power, len(rows)) for power in (1, 2))
        return float(weights @ (chances * (sums**2 - squares)))

    # Examples × members.
    asked = csr_array((np.ones(len(votes.codes)), (votes.examples, votes.members)), (len(rows), len(pool)))
    expected = pool.accuracy[votes.members]
    # By way of the covariance, since shrunk accuracies need not add up to the right answers.
    observed = pairs(expected) + sum(
        pairs(hits - expected, chances) for chances, hits in votes.possible_hits()
    )
    # Members × members: how often two met.
    met = asked.T @ asked.multiply(weights[:, np.newaxis])
    met.setdiag(0)
    fitted = _matching(pool.accuracy, observed, lambda p: (p * (met @ p)).sum(axis=0))
    return (len(rows) * fitted + _PSEUDO_EXAMPLES * _USUAL_CORRELATION) / (len(rows) + _PSEUDO_EXAMPLES)


def _matching(accuracy: Floats, observed: float, pairs_right: Callable[[Floats], Floats]) -> float:
    """The ρ at which the model has as many pairs of members right together as were observed.

    `pairs_right` takes each member's chance of being right, as members × values of z, and counts by z.
    """
    with plugin.off_the_clock():
        from scipy.optimize import brentq

    def surplus(correlation: float) -> float:
        weights, wrong = _quadrature(accuracy, correlation, 4)
        return float(weights @ pairs_right(1 - wrong.T) - observed)

    if surplus(0) >= -1e-9:
        return 0.0
    if surplus(_HIGHEST_CORRELATION) <= 0:
        return _HIGHEST_CORRELATION
    # Rounded, so that the order of the sums cannot show in the result.
    return round(float(brentq(surplus, 0, _HIGHEST_CORRELATION)), 6)


class Crowd(plugin.Objective):
    """The predicted error of a plurality vote among members that were each judged on their own examples."""

    kind: Literal["crowd"] = "crowd"

    needs: ClassVar[tuple[str, ...]] = ("accuracy",)
    honours: ClassVar[tuple[str, ...]] = ("weights", "quorum")

    def bind(self, pool: votesack.Pool) -> plugin.Scorer:
        answered = pool.sparse or pool.votes
        if answered is None:
            raise self.decline("it needs a votes table")
        return _CrowdScorer(pool, [answered.labels[code] for code in np.unique(answered.truth)])


def _rival_classes(pool: votesack.Pool, classes: int) -> int:
    """As many equally likely classes as make two wrong answers agree as often as they do."""
    if (votes := pool.sparse) is None:
        return classes
    is_wrong = (votes.codes >= 0) & (votes.codes != votes.truth[votes.examples])
    examples = votes.examples[is_wrong].astype(np.int64)
    answers = examples * len(votes.labels) + votes.codes[is_wrong]
    counts = (np.unique(keys, return_counts=True)[1] for keys in (examples, answers))
    pairs, agreeing = (int(sizes @ (sizes - 1)) for sizes in counts)
    # With few pairs, it leans on all the classes.
    return min(classes, 1 + round((pairs + classes - 1) / (agreeing + 1)))


class _CrowdScorer(CorrelatedScorer):
    def __init__(self, pool: votesack.Pool, labels: list[str]) -> None:
        self._labels = labels
        self._classes = min(max(len(labels), 2), _MOST_CLASSES_MODELLED)
        plurality = {"kind": "closed-form", "classes": _rival_classes(pool, self._classes)}
        super().__init__(pool, plugin.Provider.of(plurality), round(correlation_in(pool), 6))
        self.note = f"{self.note} It is for asking every chosen member about every example."

    def rule(self, members: Members) -> plugin.Rule:
        """Plurality, with every vote worth the members' mean log odds, so that it gives probabilities."""
        if not 2 <= len(self._labels) <= _MOST_CLASSES_MODELLED or len(members) > 200:
            return plugin.Vote()
        accuracy = float(np.clip(self.pool.accuracy[list(members)].mean(), 0.01, 0.999))
        worth = round(max(0.01, math.log(accuracy * (self._classes - 1) / (1 - accuracy))), 4)
        names = [self.pool.names[member] for member in members]
        return plugin.Vote(
            weights=dict.fromkeys(names, worth),
            labels=self._labels,
            bias=[0] * self._classes,
            tables=dict.fromkeys(names, (worth * np.eye(self._classes)).tolist()),
        )
