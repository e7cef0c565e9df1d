"""Each member's record, and what the rest of the pool says about a member who seldom answers."""

from collections.abc import Sequence

import numpy as np

import votesack
from votesack import Floats, Ints

with votesack.off_the_clock():
    from scipy.special import betaln

_MOST_OWN_WEIGHTS = 64
_PSEUDO_COUNTS = (2, 4, 8, 16, 32, 64)


class Records:
    """How many examples each member answered and got right, and its accuracy when it answers."""

    def __init__(self, votes: votesack.Votes) -> None:
        self.right: Ints = np.array([np.count_nonzero(answers == votes.truth) for answers in votes.codes])
        self.answered: Ints = np.array([np.count_nonzero(answers >= 0) for answers in votes.codes])
        self.accuracy = shrunk_accuracy(self.right, self.answered, len(votes.truth))

    def sharing_weights(self, members: Sequence[int]) -> list[list[int]]:
        """Groups with a weight each. In a large ensemble, those with the fewest right votes share one."""
        if len(members) <= _MOST_OWN_WEIGHTS:
            return [[member] for member in members]
        ranked = sorted(members, key=lambda member: -self.right[member])
        return [*([member] for member in ranked[:_MOST_OWN_WEIGHTS]), ranked[_MOST_OWN_WEIGHTS:]]


def by_member(groups: list[list[int]], weights: Floats) -> dict[int, float]:
    return {member: float(weight) for group, weight in zip(groups, weights, strict=True) for member in group}


def shrunk_accuracy(right: Ints, answered: Ints, examples: int) -> Floats:
    """Pulled toward the pool's mean by a beta-binomial fit, in proportion to the answers that are missing."""
    mean = (right.sum() + 0.5) / (answered.sum() + 1)

    def likelihood(pseudo_count: float) -> float:
        a, b = pseudo_count * mean, pseudo_count * (1 - mean)
        return float((betaln(right + a, answered - right + b) - betaln(a, b)).sum())

    pull = max(_PSEUDO_COUNTS, key=likelihood) * (1 - answered / examples)
    return np.asarray((right + pull * mean + 0.5) / (answered + pull + 1))
