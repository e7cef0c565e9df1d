"""How the examples stand once a set of members has answered, and a ridge regression on what is known then.

    figure ≈ curve(s) + by_label[decision] · (1 − s),       s = the vote's stopping score

The curve is a linear spline. Its prior is a straight line, and the labels' is 0. The design depends neither on
the figure nor on the price of cost, so one inverse serves them all.
"""

import os
from functools import cached_property, lru_cache

import numpy as np

from votesack.plugin import Floats
from votesack_plugins.evidence._softmax import Floats32
from votesack_plugins.objectives.cascade._examples import Examples
from votesack_plugins.rules._batch_accumulators import stopping_score
from votesack_plugins.rules._subset_vote import SubsetVote

Asked = frozenset[int]
"""A state: the members that have been asked."""

T = eval(f"dict({os.environ.get('T', '')})")
_ROWS_IN_DRAFT = T.get("dr", 2000)
_FEWEST_KNOTS, _MOST_KNOTS = 4, T.get("mk", 8)
# In examples of typical doubt: how firmly the curve is held straight, and the labels alike.
_STRAIGHTNESS, _LABEL_RIDGE = T.get("sm", 3.0), T.get("lr", 30.0)
# Keeps the design invertible where a knot has no example near it.
_LEAST_RIDGE = 1e-3
# Of all the stages kept: rows × stages. One takes about 200 bytes.
_CELLS_CACHED = 1_500_000


class Stage:
    """
    Attributes:
        rewards: By example: what stopping here earns.
        features: Features × examples: one for each knot, and then perhaps one for each label.
    """

    def __init__(self, examples: Examples, vote: SubsetVote, standing, *, by_label: bool) -> None:
        self.vote = vote
        self.decisions = standing.decision
        self.confidence = standing.confidence
        self.rewards = examples.rewards(standing)
        self._counts = examples.counts[: len(self.rewards)]
        gains = np.array(examples.gains) if examples.gains else None
        self._scores = stopping_score(standing.confidence, standing.probabilities, gains)
        self._labels = len(examples.labels) * by_label

    @cached_property
    def knots(self) -> Floats:
        """They go where the doubt is, since sure examples gain nothing from any member."""
        count = int(np.clip(self._counts.sum() ** 0.25, _FEWEST_KNOTS, _MOST_KNOTS))
        scores = np.sort(self._scores)
        doubt = np.cumsum(np.maximum(1 - scores, 1e-12) ** T.get("kp", 0.5))
        places = np.searchsorted(doubt, np.linspace(0, doubt[-1], count)).clip(max=len(scores) - 1)
        return np.unique(scores[places].round(5))

    @cached_property
    def features(self) -> Floats:
        knots, scores = self.knots, self._scores
        features = np.zeros((len(knots) + self._labels, len(scores)))
        # Each ramp rises from one knot to the next, and the difference of two is a knot's hat function.
        ramps = ((scores - knots[:-1, np.newaxis]) / np.diff(knots)[:, np.newaxis]).clip(0, 1)
        features[0] = 1
        features[1 : len(knots)] = ramps
        features[: len(knots) - 1] -= ramps
        if self._labels:
            decided = np.flatnonzero(self.decisions >= 0)
            features[len(knots) + self.decisions[decided], decided] = 1 - scores[decided]
        return features

    def regressed(self, figures: Floats32) -> tuple[Floats32, Floats32]:
        """For prices × examples figures: the prices × features coefficients, and their predictions."""
        features, projection = self._solved
        coefficients = figures @ projection
        return coefficients, coefficients @ features

    @cached_property
    def _solved(self) -> tuple[Floats32, Floats32]:
        """The features in single precision, and the examples × features map to the coefficients."""
        counted = self.features * self._counts
        projection = np.linalg.inv(counted @ self.features.T + self._prior_precision()) @ counted
        return self.features.astype(np.float32), projection.T.astype(np.float32)

    def _prior_precision(self) -> Floats:
        size = len(self.knots)
        typical_doubt = np.mean((1 - self._scores) ** 2) + _LEAST_RIDGE**2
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
        self._is_draft = is_draft
        self.of = lru_cache(max(64, _CELLS_CACHED // self.rows))(self._stage)

    def _stage(self, asked: Asked) -> Stage:
        examples = self.examples
        members = examples.best_first(np.array(list(asked)))
        heard = {
            examples.pool.names[member]: examples.evidence(member).take(slice(self.rows)) for member in members
        }
        if self._is_draft:
            vote = examples.votes.guessed(members)
        else:
            vote = examples.votes.corrected(examples.votes.fitted(members), heard, self.rows)
        return Stage(examples, vote, vote.many(heard, examples.gains), by_label=not self._is_draft or T.get("dl", 0))
