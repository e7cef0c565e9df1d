"""A judge's scores in a unit of their own, so that the user's unit changes no decision.

Two values become 0 and 1. Any others get the mean ½ and the standard deviation ½, like a fair coin's hits,
for which the learners' constants were chosen.
"""

import numpy as np

import votesack
from votesack.plugin import Floats, Ints
from votesack_plugins.evidence._records import effective_weights

# Far above the rounding that a change of unit brings, and far below any difference that matters.
_DECIMALS = 6
# In examples, for a member that has hardly any known scores: how firmly it is held to the pool's mean.
_PSEUDO_COUNTS = 10.0
# A known score stands for at most so many. Beyond that, its noise does more harm than a flatter fit.
_MOST_WEIGHT = 10.0


class StandardScores:
    """
    Attributes:
        known: Members × examples; NaN where the score is not known.
        counts: What each example counts for, in independent examples; None if each counts as one.
        means: By member. The more of its scores are unknown, the more it leans on the pool's.
    """

    def __init__(self, pool: votesack.Pool) -> None:
        assert pool.scores is not None
        self.known = _standardised(pool.scores.values)
        is_known = ~np.isnan(self.known)
        self.lowest = float(self.known[is_known].min(initial=0))
        weights = np.ones(pool.examples) if pool.weights is None else pool.weights / pool.weights.mean()
        judged, totals = is_known @ weights, np.nan_to_num(self.known) @ weights
        pseudo_counts = _PSEUDO_COUNTS * (1 - is_known.mean(axis=1))
        means = (totals + pseudo_counts * totals.sum() / (judged.sum() or 1)) / (judged + pseudo_counts)
        self.means: Floats = np.where(judged > 0, means, self.lowest).round(_DECIMALS + 3)
        self._stands_for = pool.examples / np.maximum(judged, pool.examples / _MOST_WEIGHT)
        self.counts = effective_weights(pool, lambda: self.on(np.arange(pool.examples)).mean(axis=0))

    def on(self, rows: Ints, members: Ints | slice = np.s_[:]) -> Floats:
        """Members × those rows. A known score also stands for unknown ones, which would flatten a fit."""
        means = self.means[members, np.newaxis]
        deviations = np.nan_to_num(self.known[members].take(rows, axis=1) - means)
        return np.asarray(means + deviations * self._stands_for[members, np.newaxis])

    def served(self, members: Ints) -> Floats:
        """By example, for the member that is served there, or −1 for none."""
        deviations = np.nan_to_num(self.known[members, np.arange(len(members))] - self.means[members])
        return np.where(
            members < 0, self.lowest, self.means[members] + deviations * self._stands_for[members]
        )


def _standardised(scores: Floats) -> Floats:
    known = scores[~np.isnan(scores)]
    if not known.size or known.min() == known.max():
        return scores * 0
    lowest, span = known.min(), np.ptp(known)
    shares = (known - lowest) / span
    centre, spread = (0.5, 0.5) if np.isin(shares, (0, 1)).all() else (shares.mean(), shares.std())
    return np.asarray((0.5 + ((scores - lowest) / span - centre) / (2 * spread)).round(_DECIMALS))
