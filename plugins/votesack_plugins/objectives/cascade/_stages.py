"""How the examples stand once a set of members has answered, and a ridge regression on what is known then.

    figure ≈ curve(s) + by_label[decision] · (1 − s),       s = the vote's stopping score

The curve is a linear spline. Its prior is a straight line, and the labels' is 0. The design depends neither
on the figure nor on the price of cost, so one inverse serves them all.
"""

from functools import cached_property

import numpy as np

from votesack.plugin import Floats
from votesack_plugins._memo import memoised
from votesack_plugins.evidence._softmax import Floats32
from votesack_plugins.objectives.cascade._examples import Examples
from votesack_plugins.rules._batch_accumulators import Standing, stopping_score
from votesack_plugins.rules._subset_vote import SubsetVote

Asked = frozenset[int]
"""A state: the members that have been asked."""

# Twice as many rows gain a hundredth of a point.
_ROWS_IN_DRAFT = 1200
# The regressions have few terms, and more rows no longer move them.
_ROWS_TO_REGRESS = 6000
# Gains are nearly straight in the doubt, and more knots only fit noise.
_KNOTS = 6
# In examples: how firmly the curve is held straight, and the labels alike. A third or thrice does as well.
_STRAIGHTNESS, _LABEL_RIDGE = 10.0, 100.0
# Closer knots are one.
_KNOT_DECIMALS = 5
# Keeps the design invertible where a knot has no example near it.
_LEAST_RIDGE = 1e-3
# Of all the stages kept: rows × stages. One takes about 200 bytes.
_CELLS_CACHED = 1_500_000


class Stage:
    """All its arrays are by example. `scores` are stopping scores, and `rewards` what stopping here earns."""

    def __init__(
        self, examples: Examples, asked: Asked, vote: SubsetVote, standing: Standing, *, by_label: bool
    ) -> None:
        self._examples = examples
        self._asked = asked
        self.vote = vote
        self.decisions = standing.decision
        self.confidence = standing.confidence
        self.rewards = examples.rewards(standing)
        self._counts = examples.counts[: min(len(self.rewards), _ROWS_TO_REGRESS)]
        gains = np.array(examples.gains) if examples.gains else None
        self.scores = stopping_score(standing.confidence, standing.probabilities, gains)
        self._labels = len(examples.labels) * by_label

    @cached_property
    def outcomes(self) -> Floats:
        """Examples × 3, for stopping here: the reward, and all calls' foreseen and recorded cost."""
        costs = np.sum([self._examples.costs(member) for member in sorted(self._asked)], axis=0)
        return np.column_stack([self.rewards, *costs])

    @cached_property
    def knots(self) -> Floats:
        scores = np.sort(self.scores[: len(self._counts)])
        places = np.linspace(0, len(scores) - 1, _KNOTS).astype(np.intp)
        return np.unique(scores[places].round(_KNOT_DECIMALS))

    def regressed(self, figures: Floats32) -> tuple[Floats32, Floats32]:
        """For prices × examples figures: the prices × features coefficients, and their predictions."""
        features, projection = self._solved
        coefficients = figures @ projection
        return coefficients, coefficients @ features

    def predicted(self, coefficients: Floats) -> Floats:
        """On all the examples, for each row of coefficients, and as exactly as a saved rule."""
        curves, by_label = np.hsplit(coefficients, [len(self.knots)])
        predicted = curves @ self._hats
        if self._labels:
            predicted += by_label.take(self.decisions, axis=1) * self._doubts
        return np.asarray(predicted)

    @cached_property
    def _hats(self) -> Floats:
        """Knots × examples. A ramp rises from one knot to the next, and two differ by a hat function."""
        knots = self.knots
        ramps = ((self.scores - knots[:-1, np.newaxis]) / np.diff(knots)[:, np.newaxis]).clip(0, 1)
        hats = np.vstack([np.ones(len(self.scores)), ramps])
        hats[:-1] -= ramps
        return hats

    @cached_property
    def _doubts(self) -> Floats:
        return np.asarray((1 - self.scores) * (self.decisions >= 0))

    @cached_property
    def _solved(self) -> tuple[Floats32, Floats32]:
        """The features × examples design, and the examples × features map to the coefficients."""
        rows = len(self._counts)
        features = np.zeros((len(self.knots) + self._labels, rows), dtype=np.float32)
        features[: len(self.knots)] = self._hats[:, :rows]
        if self._labels:
            features[len(self.knots) :][self.decisions[:rows], np.arange(rows)] = self._doubts[:rows]
        counted = features * self._counts.astype(np.float32)
        inverse = np.linalg.inv(counted @ features.T + self._prior_precision())
        return features, counted.T @ inverse.astype(np.float32)

    def _prior_precision(self) -> Floats:
        size = len(self.knots)
        typical_doubt = np.mean((1 - self.scores) ** 2) + _LEAST_RIDGE**2
        precision = np.diag([_LEAST_RIDGE] * size + [_LABEL_RIDGE * typical_doubt] * self._labels)
        if size > 2:
            slope = self.knots - self.knots.mean()
            off_the_line = np.eye(size) - 1 / size - np.outer(slope, slope) / (slope @ slope)
            precision[:size, :size] += _STRAIGHTNESS * off_the_line
        return precision


class Stages:
    """Each state's stage, made when it is first needed.

    A draft is for comparing many sets of members: it has fewer rows, and votes that are not fitted.
    """

    def __init__(self, examples: Examples, *, is_draft: bool) -> None:
        self.examples = examples
        self.rows = min(len(examples.rows), _ROWS_IN_DRAFT) if is_draft else len(examples.rows)
        self.regressed_rows = min(self.rows, _ROWS_TO_REGRESS)
        self._is_draft = is_draft
        self.of = memoised(self._stage, max(64, _CELLS_CACHED // self.rows))

    def _stage(self, asked: Asked) -> Stage:
        examples = self.examples
        members = examples.best_first(asked)
        heard = {
            examples.pool.names[member]: examples.evidence(member).take(slice(self.rows))
            for member in members
        }
        if self._is_draft:
            vote = examples.votes.guessed(members)
        else:
            vote = examples.votes.corrected(examples.votes.fitted(members), heard)
        return Stage(examples, asked, vote, vote.many(heard, examples.gains), by_label=not self._is_draft)
