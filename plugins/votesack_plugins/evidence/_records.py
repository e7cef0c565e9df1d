"""Each member's record, and what each example counts for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.evidence._softmax import Floats32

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
