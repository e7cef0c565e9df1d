"""How the examples stand once a set of members has answered, and a ridge regression on what is known then.

    figure ≈ curve(s) + by_label[decision] · (1 − s),       s = the vote's stopping score

             + ( by_trait + by_trait_in_doubt · (1 − s) ) · traits,      with a forecast from the inputs

The curve is a linear spline. Its prior is a straight line, and the labels' is 0. The traits' prior is wide
along the skills of the members in play, and narrow elsewhere. The design depends neither on the figure nor on
the price of cost, so one inverse serves them all.
"""

from functools import cached_property

import numpy as np
from scipy.linalg import block_diag

from votesack.plugin import Floats
from votesack_plugins._memo import memoised
from votesack_plugins.evidence._softmax import Floats32
from votesack_plugins.objectives.cascade._examples import Examples
from votesack_plugins.rules._batch_accumulators import Standing, stopping_score
from votesack_plugins.rules._pick import Pick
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
# A gain's variance over the prior's: a member's skill counts 0.7 either way, and any other trait 0.15.
_SKILL_RIDGE, _TRAIT_RIDGE = 0.2, 4.5
# Closer knots are one.
_KNOT_DECIMALS = 5
# Keeps the design invertible where a knot has no example near it.
_LEAST_RIDGE = 1e-3
# Of all the stages kept: rows × stages. One takes about 200 bytes.
_CELLS_CACHED = 1_500_000


class Stage:
    """All its arrays are by example. `scores` are stopping scores, and `rewards` what stopping here earns."""

    def __init__(
        self,
        examples: Examples,
        asked: Asked,
        decider: SubsetVote | Pick | None,
        standing: Standing,
        *,
        by_label: bool,
    ) -> None:
        self._examples = examples
        self._asked = asked
        self.decider = decider
        self.decisions = standing.decision
        self.confidence = standing.confidence
        self.rewards = examples.rewards(standing) if asked else np.zeros(len(self.decisions))
        self._counts = examples.counts[: min(len(self.rewards), _ROWS_TO_REGRESS)]
        gains = np.array(examples.gains) if examples.gains else None
        self.scores = stopping_score(standing.confidence, standing.probabilities, gains)
        self._labels = len(examples.labels) * by_label
        self._projections: dict[int | None, Floats32] = {}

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

    def regressed(self, figures: Floats32, member: int) -> tuple[Floats32, Floats32]:
        """From prices × examples gains of asking it: prices × features coefficients, and predictions."""
        features, counted, gram = self._design
        if self._examples.is_informed:
            if member not in self._projections:
                inverse = np.linalg.inv(gram + self._prior_precision(member))
                self._projections[member] = inverse.astype(np.float32)
            coefficients = figures @ counted.T @ self._projections[member]
        else:
            if not self._projections:
                inverse = np.linalg.inv(gram + self._prior_precision(member))
                self._projections[None] = counted.T @ inverse.astype(np.float32)
            coefficients = figures @ self._projections[None]
        return coefficients, coefficients @ features

    def parts(self, coefficients: Floats) -> list[Floats]:
        """Split along the last axis: the curve, by label, by trait, and by trait in doubt."""
        ends = np.cumsum([len(self.knots), self._labels, self._examples.traits.shape[1]])
        return np.split(coefficients, ends, axis=-1)

    def predicted(self, coefficients: Floats) -> Floats:
        """On all the examples, for each row of coefficients, and as exactly as a saved rule."""
        curves, by_label, by_trait, in_doubt = self.parts(coefficients)
        predicted = curves @ self._hats
        if self._labels:
            predicted += by_label.take(self.decisions, axis=1) * self._doubts
        if self._examples.is_informed:
            traits = self._examples.traits[: len(self.scores)].T
            predicted += by_trait @ traits + in_doubt @ traits * (1 - self.scores)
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
    def _design(self) -> tuple[Floats32, Floats32, Floats32]:
        """Features × examples; the same times the counts; and their Gram matrix."""
        rows = len(self._counts)
        features = np.zeros((len(self.knots) + self._labels, rows), dtype=np.float32)
        features[: len(self.knots)] = self._hats[:, :rows]
        if self._labels:
            features[len(self.knots) :][self.decisions[:rows], np.arange(rows)] = self._doubts[:rows]
        if self._examples.is_informed:
            traits = self._examples.traits[:rows].T
            features = np.vstack([features, traits, traits * (1 - self.scores[:rows])], dtype=np.float32)
        counted = features * self._counts.astype(np.float32)
        return features, counted, counted @ features.T

    def _prior_precision(self, member: int) -> Floats:
        size = len(self.knots)
        typical_doubt = np.mean((1 - self.scores) ** 2) + _LEAST_RIDGE**2
        precision = np.diag([_LEAST_RIDGE] * size + [_LABEL_RIDGE * typical_doubt] * self._labels)
        if size > 2:
            slope = self.knots - self.knots.mean()
            off_the_line = np.eye(size) - 1 / size - np.outer(slope, slope) / (slope @ slope)
            precision[:size, :size] += _STRAIGHTNESS * off_the_line
        if not self._examples.is_informed:
            return precision
        skills = np.array([self._examples.loadings(own) for own in (member, *sorted(self._asked))])
        spread = skills.T @ skills / _SKILL_RIDGE + np.eye(skills.shape[1]) / _TRAIT_RIDGE
        by_trait = np.linalg.inv(spread)
        return np.asarray(block_diag(precision, by_trait, by_trait))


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
        if not asked:
            nothing = Standing(np.full(self.rows, -1), np.zeros(self.rows), None)
            return Stage(examples, asked, None, nothing, by_label=False)
        members = examples.best_first(asked)
        heard = {
            examples.pool.names[member]: examples.evidence(member).take(slice(self.rows))
            for member in members
        }
        decider, standing = examples.decided(members, heard, is_draft=self._is_draft)
        return Stage(examples, asked, decider, standing, by_label=not self._is_draft)
