"""Backward induction by regression, as Longstaff and Schwartz do for optimal stopping.

With a price λ on cost, and from the largest states down, for each example:

    going on with m = value(state + m) − λ · cost(m)
    gain(state, m)  = the regression of ( going on with m − reward(state) ) on what is known in that state
    value(state)    = going on with the m of the largest gain, if that is above 0; else reward(state)

Decisions go by the regression, but values are the recorded ones, so its errors do not add up. All prices are
done at once: each array here is prices × examples. What the inputs foretell of a call's cost is known
exactly, and is kept out of the regression.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from votesack import plugin
from votesack.plugin import Floats
from votesack_plugins.cascades.examples import Examples
from votesack_plugins.cascades.graph import Pick, SubsetVote
from votesack_plugins.shortcuts import memoised
from votesack_plugins.voting.softmax import Floats32
from votesack_plugins.voting.tally import Standing, stopping_score

# MERGED How the examples stand once a set of members has answered, and a ridge regression on what is known then.
#
#     figure ≈ curve(s) + by_label[decision] · (1 − s),       s = the vote's stopping score
#
#              + ( by_trait + by_trait_in_doubt · (1 − s) ) · traits,      with a forecast from the inputs
#
# The curve is a linear spline. Its prior is a straight line, and the labels' is 0. The traits' prior is wide
# along the skills of the members in play, and narrow elsewhere. The design depends neither on the figure nor on
# the price of cost, so one inverse serves them all.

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


Layout = Mapping[Asked, Sequence[int]]
"""Whom each state may ask next. The largest states come first."""

ROUTED = -1
"""In place of a first member: the inputs decide, in the state where nobody has been asked."""

# Prices matter while some call costs between these, in units of the reward: a twentieth of a point, and
# nearly a whole hit.
_LEAST_CHARGE, _MOST_CHARGE = 0.0005, 0.8
# At the last price, no call is worth making, even where a reward is a log likelihood.
_PROHIBITIVE_CHARGE = 30.0
# A member that is cheaper than this part of the dearest counts as free, which bounds the number of prices.
_FREE = 1e-6


def any_order(members: Sequence[int], first: int | None = None) -> Layout:
    """Without a `first`, any member may be."""
    sizes = range(len(members), -1 if first == ROUTED else 0, -1)
    subsets = (subset for size in sizes for subset in combinations(members, size))
    return {
        frozenset(subset): [member for member in members if member not in subset]
        for subset in subsets
        if first in (None, ROUTED, *subset)
    }


def one_order(order: Sequence[int]) -> Layout:
    return {frozenset(order[:size]): order[size : size + 1] for size in range(len(order), 0, -1)}


def prices_for(costs: Floats, ratio: float) -> Floats:
    """Ascending, for calls of these costs. They are powers of `ratio`, so that all sets share them."""
    dearest = costs.max(initial=0)
    if not dearest:
        return np.zeros(1)
    cheapest = costs[costs > _FREE * dearest].min()
    low, high = math.log(_LEAST_CHARGE / dearest, ratio), math.log(_MOST_CHARGE / cheapest, ratio)
    powers = ratio ** np.arange(math.floor(low), math.ceil(high), dtype=float)
    return np.append(powers, _PROHIBITIVE_CHARGE / cheapest)


class _Values(NamedTuple):
    at_best: Floats32
    going_on: Floats32
    """Where stopping is not allowed."""


@dataclass(frozen=True, eq=False)
class Induction:
    """
    Attributes:
        coefficients: By state, for each member that it may ask: prices × features, of the gain.
        values: By first member: each example's reward, less the price of the further calls. For `ROUTED`,
            less that of all calls.
    """

    prices: Floats
    layout: Layout
    coefficients: dict[Asked, list[Floats32]]
    values: dict[int, Floats32]
    shares: Floats32
    """What each example counts for, in all 1."""

    @property
    def first(self) -> int:
        """For a layout that has one first member, or that is routed."""
        return min(self.values)

    def mean_values(self, first: int) -> Floats:
        """By price."""
        return np.asarray(self.values[first] @ self.shares, dtype=float)


def induce(stages: Stages, layout: Layout, prices: Floats) -> Induction:
    examples, first_rows = stages.examples, slice(stages.regressed_rows)
    charges = {
        member: np.outer(prices, examples.costs(member)[0, first_rows]).astype(np.float32)
        for member in set[int]().union(*layout.values())
    }
    known_charges = {
        member: np.outer(prices, examples.forecast_costs(member)[first_rows]).astype(np.float32)
        for member in (charges if examples.is_informed else ())
    }
    missing = {
        member: np.flatnonzero(examples.is_missing(member)[first_rows]) for member in next(iter(layout))
    }
    values: dict[Asked, _Values] = {}
    coefficients: dict[Asked, list[Floats32]] = {}

    def once_asked(asked: Asked, latest: int) -> Floats32:
        at_best, going_on = values[asked]
        if going_on is at_best or not missing[latest].size:
            return at_best
        mixed = at_best.copy()
        mixed[:, missing[latest]] = going_on[:, missing[latest]]
        return mixed

    def gain_of(stage: Stage, member: int, outcome: Floats32) -> tuple[Floats32, Floats32]:
        if not examples.is_informed:
            return stage.regressed(outcome, member)
        own, gain = stage.regressed(outcome + known_charges[member], member)
        return own, gain - known_charges[member]

    for asked, successors in layout.items():
        plugin.checkpoint()
        stage = stages.of(asked)
        rewards = stage.rewards[first_rows].astype(np.float32)
        outcomes = [once_asked(asked | {member}, member) - charges[member] - rewards for member in successors]
        fits = [gain_of(stage, member, outcome) for member, outcome in zip(successors, outcomes, strict=True)]
        coefficients[asked] = [own for own, _ in fits]
        values[asked] = _best_of(rewards, zip(outcomes, (gain for _, gain in fits), strict=True), len(prices))
    firsts = [member for asked in layout if len(asked) == 1 for member in asked]
    by_first = {first: once_asked(frozenset([first]), first) for first in firsts}
    if frozenset() in layout:
        by_first[ROUTED] = values[frozenset()].going_on
    counts = examples.counts[first_rows]
    return Induction(prices, layout, coefficients, by_first, (counts / counts.sum()).astype(np.float32))


def _best_of(rewards: Floats32, branches: Iterable[tuple[Floats32, Floats32]], prices: int) -> _Values:
    """Each branch comes as what it really gains, and what the regression predicts."""
    branches = iter(branches)
    if (first := next(branches, None)) is None:
        stopping = np.broadcast_to(rewards, (prices, len(rewards)))
        return _Values(stopping, stopping)
    outcome, gain = first
    for other_outcome, other_gain in branches:
        # Several times quicker than `where`, whose branches cannot be foreseen.
        outcome += (other_gain > gain) * (other_outcome - outcome)
        np.maximum(gain, other_gain, out=gain)
    return _Values(rewards + outcome * (gain > 0), rewards + outcome)
