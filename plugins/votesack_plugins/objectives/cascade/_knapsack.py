"""The best plan for any budget, where the members give only a few patterns of answers.

A price ranks groups of alike examples by gain for cost. When the groups are large, the best one may not fit
the budget while a lesser one does: a knapsack problem. So each group, from the longest paths back, gets its
front: the pairs of cost and reward that nothing beats.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins._memo import memoised
from votesack_plugins.objectives.cascade._examples import Examples
from votesack_plugins.objectives.cascade._induction import Layout
from votesack_plugins.objectives.cascade._plans import Choice, Plan, Planned
from votesack_plugins.objectives.cascade._stages import Asked, Stages

# The work grows with their square. This allows six members on two labels, four on three, or two on ten.
_MOST_PATTERNS = 128
# A front keeps one point for each such step of the reward: a two-hundredth of a point.
_RESOLUTION = 5e-5
# Closer stopping scores are one.
_SCORE_DECIMALS = 8

_Calls = tuple[tuple[Asked, int, int], ...]
"""Each is a state, an example that stands for its group there, and the member that they go on to."""


class _Front(NamedTuple):
    """By rising cost. Both figures are parts of the mean over all examples."""

    costs: Floats
    rewards: Floats
    calls: list[_Calls]


def patterns_of(examples: Examples, members: Asked) -> Ints | None:
    """A number for each example's answers; None if they are many, or come with confidences or inputs."""
    if not examples.labels or examples.is_informed or any(examples.table(own).table for own in members):
        return None
    keys = np.zeros(len(examples.rows), dtype=np.int64)
    for member in sorted(members):
        keys = keys * (len(examples.labels) + 1) + examples.evidence(member).codes + 1
    distinct, patterns = np.unique(keys, return_inverse=True)
    return patterns if len(distinct) <= _MOST_PATTERNS else None


class Knapsack:
    """It stands in for `Plans`."""

    def __init__(self, stages: Stages, layout: Layout, first: int, patterns: Ints) -> None:
        self._stages = stages
        self._layout = layout
        self._first = first
        self._patterns = patterns
        self._examples = np.unique(patterns, return_index=True)[1]
        """One for each pattern."""
        self._stopping = memoised(self._stopping_in)
        self._front_of = memoised(self._group_front)
        self._front = self._after_asking(first, frozenset(), np.arange(len(self._examples)))
        self._plan = memoised(self._plan_at)

    def within(self, budget: float) -> Planned | None:
        costs = self._front.costs
        if not (affordable := int(np.searchsorted(costs, budget, "right"))):
            return None
        plan = self._plan(affordable - 1)
        # Groups that share a stopping score cannot be told apart when served, so the plan may differ.
        return Planned(plan, 0.0) if plan.cost <= budget else None

    def cost_noise(self, budget: float) -> float:
        planned = self.within(budget)
        return self._stages.examples.standard_error(planned.plan.outcomes[:, 2]) if planned else 0.0

    def _stopping_in(self, asked: Asked) -> Floats:
        """Cost and reward × patterns."""
        counts = self._stages.examples.counts
        reward, *costs = (
            np.bincount(self._patterns, own * counts) / counts.sum()
            for own in self._stages.of(asked).outcomes.T
        )
        return np.array([np.max(costs, axis=0), reward])

    def _stopping_front(self, asked: Asked, patterns: Ints) -> _Front:
        cost, reward = self._stopping(asked)[:, patterns].sum(axis=1, keepdims=True)
        return _Front(cost, reward, [()])

    def _after_asking(self, member: int, before: Asked, patterns: Ints) -> _Front:
        """The member's answers split the group, and each part goes its own way."""
        if not self._layout[before | {member}]:
            return self._stopping_front(before | {member}, patterns)
        answers = self._stages.examples.evidence(member).codes[self._examples[patterns]]
        front = _Front(np.zeros(1), np.zeros(1), [()])
        for answer in np.unique(answers):
            part = tuple(patterns[answers == answer].tolist())
            front = _sum(front, self._front_of(before | {member}, part, bool(answer >= 0)))
        return front

    def _group_front(self, asked: Asked, patterns: tuple[int, ...], may_stop: bool) -> _Front:
        plugin.checkpoint()
        options = [self._stopping_front(asked, np.array(patterns))] if may_stop else []
        for member in self._layout[asked]:
            call = (asked, int(self._examples[patterns[0]]), member)
            further = self._after_asking(member, asked, np.array(patterns))
            options.append(further._replace(calls=[(call, *calls) for calls in further.calls]))
        return _union(options)

    def _plan_at(self, place: int) -> Plan:
        """Each distinct stopping score becomes a knot, with the gain 1 for the member to ask, or else −1."""
        choices = {}
        for asked, successors in self._layout.items():
            if not successors:
                continue
            scores = self._stages.of(asked).scores
            knots = np.unique(scores[self._examples].round(_SCORE_DECIMALS))
            curves = np.full((len(successors), len(knots)), -1.0)
            for state, example, member in self._front.calls[place]:
                if state == asked:
                    curves[successors.index(member), np.abs(knots - scores[example]).argmin()] = 1
            gains = np.array([np.interp(scores[self._examples], knots, curve) for curve in curves])
            choices[asked] = Choice.of(knots, curves, gains.take(self._patterns, axis=1))
        return Plan(self._stages, self._layout, self._first, choices)


def _sum(first: _Front, second: _Front) -> _Front:
    costs = np.add.outer(first.costs, second.costs).ravel()
    rewards = np.add.outer(first.rewards, second.rewards).ravel()
    kept = _unbeaten(costs, rewards)
    pairs = zip(*np.divmod(kept, len(second.costs)), strict=True)
    return _Front(
        costs[kept], rewards[kept], [first.calls[ours] + second.calls[theirs] for ours, theirs in pairs]
    )


def _union(fronts: Iterable[_Front]) -> _Front:
    all_costs, all_rewards, all_calls = zip(*fronts, strict=True)
    costs, rewards = np.concatenate(all_costs), np.concatenate(all_rewards)
    calls = [own for part in all_calls for own in part]
    kept = _unbeaten(costs, rewards)
    return _Front(costs[kept], rewards[kept], [calls[place] for place in kept])


def _unbeaten(costs: Floats, rewards: Floats) -> Ints:
    order = np.lexsort((-rewards, costs))
    best_so_far = np.maximum.accumulate((rewards[order] - rewards[order[0]]) // _RESOLUTION)
    return np.asarray(order[np.diff(best_so_far, prepend=-1) > 0])
