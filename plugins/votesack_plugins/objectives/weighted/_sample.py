"""The examples that a fit looks at, and what each of them counts for."""

from dataclasses import dataclass

import numpy as np

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.objectives.weighted._softmax import Singles, draws_along

_LEAST_ROWS_TO_THIN = 1500
# The share of wrong members from which on an example is always kept, and the least chance of any example.
_HARD, _LEAST_CHANCE = 0.5, 0.15


@dataclass(frozen=True, eq=False)
class Sample:
    rows: Ints
    """In random order."""
    weights: Floats | None
    """For each example of the whole pool; None if each counts as one."""

    @property
    def counts(self) -> Singles | None:
        return None if self.weights is None else self.weights[self.rows].astype(np.float32)

    def total(self, rows: Ints) -> float:
        return len(rows) if self.weights is None else float(self.weights[rows].sum())

    def thinned(self, votes: plugin.Votes, judges: Ints) -> "Sample":
        """Without most of the examples that these members find easy; those that stay count for more.

        Nearly all of an ensemble's loss comes from the hard examples, so this is about as exact with half
        the rows, and has no bias. The best judge comes first.
        """
        if len(self.rows) <= _LEAST_ROWS_TO_THIN:
            return self
        wrong = np.array([votes.codes[judge].take(self.rows) for judge in judges]) != votes.truth[self.rows]
        if not wrong[0].any():
            return self
        hardness = wrong.mean(axis=0)
        # Where members err apart from each other, far fewer than half of them already make an example hard.
        hard = min(_HARD, hardness[wrong[0]].mean())
        chances = np.maximum((hardness / hard) ** 2, wrong[0]).clip(_LEAST_CHANCE, 1)
        # In order of hardness, so that each degree of it keeps its share.
        order = np.argsort(chances, kind="stable")
        kept = np.sort(order[draws_along(np.cumsum(chances[order])) > 0])
        weights = np.ones(len(votes.truth)) if self.weights is None else self.weights.copy()
        weights[self.rows] /= chances
        return Sample(self.rows[kept], weights)
