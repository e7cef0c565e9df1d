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
from itertools import combinations
from typing import NamedTuple

import numpy as np

from votesack import plugin
from votesack.plugin import Floats
from votesack_plugins.evidence._softmax import Floats32
from votesack_plugins.objectives.cascade._stages import Asked, Stage, Stages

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
