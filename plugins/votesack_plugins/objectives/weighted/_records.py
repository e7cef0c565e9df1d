"""Each member's record, and what the rest of the pool says about a member who seldom answers."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

import votesack
from votesack import plugin
from votesack.plugin import Floats
from votesack_plugins.objectives.weighted._sample import Sample

MOST_OWN_WEIGHTS = 64
# Fewer members cannot tell which examples are easy.
_LEAST_JUDGES, _MOST_JUDGES = 10, 60
_PSEUDO_COUNTS = (2, 4, 8, 16, 32, 64)


class Records:
    """How many examples each member answered and got right, and its accuracy when it answers.

    Attributes:
        weights: What each example counts for, in independent examples; None if each counts as one.
        examples: Their total.
        rows: The examples in random order. Large pools are searched on the first of them.
    """

    def __init__(self, pool: votesack.Pool) -> None:
        votes = pool.votes
        assert votes is not None
        self._votes, self.weights = votes, _independent_weights(pool, votes)
        self.examples = pool.examples if self.weights is None else float(self.weights.sum())
        self.rows = np.random.default_rng(0).permutation(pool.examples)
        self.right = np.array([self.count(answers == votes.truth) for answers in votes.codes])
        self.answered = np.array([self.count(answers >= 0) for answers in votes.codes])
        self.accuracy = shrunk_accuracy(self.right, self.answered, self.examples)

    def count(self, where: NDArray[np.bool_]) -> float:
        return float(np.count_nonzero(where) if self.weights is None else self.weights @ where)

    def sample(self, size: int) -> Sample:
        return Sample(self.rows[:size], self.weights)

    def thinned_sample(self, size: int) -> Sample:
        """Compares ensembles as well as `sample` does. Weights that are to be served need the whole one."""
        if len(self.right) < _LEAST_JUDGES:
            return self.sample(size)
        judges = np.argsort(-self.right, kind="stable")
        return self.sample(size).thinned(self._votes, judges[:: -(-len(judges) // _MOST_JUDGES)])

    def sharing_weights(self, members: Sequence[int]) -> list[list[int]]:
        """Groups with a weight each. In a large ensemble, those with the fewest right votes share one."""
        if len(members) <= MOST_OWN_WEIGHTS:
            return [[member] for member in members]
        ranked = sorted(members, key=lambda member: -self.right[member])
        return [*([member] for member in ranked[:MOST_OWN_WEIGHTS]), ranked[MOST_OWN_WEIGHTS:]]


def _independent_weights(pool: votesack.Pool, votes: plugin.Votes) -> Floats | None:
    """Uneven weights and similar rows in a group tell less than their number, so the priors must count
    more."""
    if pool.weights is None and pool.groups is None:
        return None
    weights = np.ones(pool.examples) if pool.weights is None else pool.weights / pool.weights.mean()
    inflation = float(np.mean(weights**2))
    if pool.groups is not None:
        ease = (votes.codes[:50] == votes.truth).mean(axis=0)
        deviations = weights * (ease - np.average(ease, weights=weights))
        by_group = np.bincount(pool.groups, deviations)
        inflation *= max(1.0, (by_group @ by_group) / (deviations @ deviations + 1e-12))
    return np.asarray(weights / inflation)


def by_member(groups: list[list[int]], weights: Floats) -> dict[int, float]:
    return {member: float(weight) for group, weight in zip(groups, weights, strict=True) for member in group}


def shrunk_accuracy(right: Floats, answered: Floats, examples: float) -> Floats:
    """Pulled toward the pool's mean by a beta-binomial fit, in proportion to the answers that are missing."""
    mean = (right.sum() + 0.5) / (answered.sum() + 1)

    def likelihood(pseudo_count: float) -> float:
        a, b = pseudo_count * mean, pseudo_count * (1 - mean)
        wins, losses = (right + a).tolist(), (answered - right + b).tolist()
        return sum(map(_log_beta, wins, losses)) - len(right) * _log_beta(a, b)

    pull = max(_PSEUDO_COUNTS, key=likelihood) * (1 - answered / examples)
    return np.asarray((right + pull * mean + 0.5) / (answered + pull + 1))


def _log_beta(a: float, b: float) -> float:
    """scipy has this, but takes longer to import than a small selection does to run."""
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
