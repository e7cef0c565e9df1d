"""The best cascade of some members within a budget: who is asked first, and whether branches pay."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from itertools import combinations
from typing import NamedTuple

import numpy as np

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.cascades.examples import Examples
from votesack_plugins.cascades.induction import (
    ROUTED,
    Asked,
    Layout,
    Stages,
    any_order,
    induce,
    one_order,
    prices_for,
)
from votesack_plugins.cascades.plans import Choice, Plan, Planned, Plans
from votesack_plugins.shortcuts import memoised

# MERGED The best plan for any budget, where the members give only a few patterns of answers.
#
# A price ranks groups of alike examples by gain for cost. When the groups are large, the best one may not fit
# the budget while a lesser one does: a knapsack problem. So each group, from the longest paths back, gets its
# front: the pairs of cost and reward that nothing beats.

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


FEW_MEMBERS = 4
"""Among so few, the fitted stages choose a subset. For more, that is left to the drafts."""
# Between one price and the next. A moved threshold fills the gaps, so finer steps gain nothing.
_PRICE_RATIO, _DRAFT_PRICE_RATIO = 1.75, 3.0
# In standard errors of the reward: what each further member must earn.
_MEMBER_PENALTY = 0.07
# In standard errors of the paired difference: what branches must earn over a chain.
_BEYOND_NOISE = 1.0
# Likewise: what routing must earn over asking one member first.
_ROUTING_MARGIN = 0.5
# In standard errors of a sample's mean cost: what it keeps in hand. That fails under 1% of the time.
_RESERVE = 2.5
# In standard errors of the reward: a shortfall that is not worth further work.
_NEGLIGIBLE = 0.3
# Where examples look alike, a plan may fall far short of its bound. So many subsets then get a try.
_MOST_SUBSETS = 4
# In standard errors of the reward: what an exact plan must gain, since it rests on single groups of examples.
_KNAPSACK_MARGIN = 0.5
# Bounds the memory of a frontier.
_INDUCTIONS_CACHED = 48


class Planner:
    """All its work is kept, and serves any budget."""

    def __init__(self, examples: Examples, *, branching: bool) -> None:
        self.examples = examples
        self._branching = branching
        self._costs = examples.pool.mean_cost
        self._drafts = Stages(examples, is_draft=True)
        self.stages = Stages(examples, is_draft=False)
        self._drafted = memoised(self._draft)
        self._branches = memoised(self._branches_from, _INDUCTIONS_CACHED)
        self._chain = memoised(self._chain_in, _INDUCTIONS_CACHED)

        self._patterns = lru_cache(_INDUCTIONS_CACHED)(partial(patterns_of, examples))
        self._knapsack = memoised(self._knapsack_from, _INDUCTIONS_CACHED)

        leader = self._drafts.of(frozenset(examples.best_first(range(len(examples.pool)))[:1]))
        noise = examples.standard_error(leader.rewards) * math.sqrt(self._drafts.rows / self.stages.rows)
        self.noise = noise
        """The standard error of the best member's mean reward."""
        self.member_penalty = _MEMBER_PENALTY * noise + 1e-6
        """In units of the reward."""

    def guesses(self, members: frozenset[int], budgets: Sequence[float]) -> Floats:
        """`_firsts` × budgets: roughly the most reward, or −∞ where that one is too dear.

        This is the Lagrangian bound of a draft, which takes it that lots can be drawn between any two plans.
        """
        prices, values = self._drafted(members)
        costs = self._costs[sorted(members)]
        limits = np.minimum(budgets, costs.sum())
        left = limits - costs[:, np.newaxis]
        is_affordable = left >= 0
        if self._may_route(members):
            left = np.vstack([left, limits])
            is_affordable = np.vstack([is_affordable, is_affordable.any(axis=0)])
        bounds = (values[:, np.newaxis] + left[:, :, np.newaxis] * prices).min(axis=2)
        return np.where(is_affordable, bounds, -np.inf)

    def plan(
        self, members: frozenset[int], budget: float, optional: frozenset[int] = frozenset()
    ) -> Planned | None:
        """None if no plan keeps to the budget. It may do without the `optional` ones among the members."""
        fixed = self._with_one_first(members, budget, optional)
        if not self._may_route(members) or self._costs[list(members)].min() > budget:
            return fixed
        routed = max(self._plans_by_price(ROUTED, members, optional, budget), key=self._merit, default=None)
        if routed is None or fixed is None:
            return routed or fixed
        noise = self.examples.standard_error(routed.plan.outcomes[:, 0] - fixed.plan.outcomes[:, 0])
        return routed if self._merit(routed) > self._merit(fixed) + _ROUTING_MARGIN * noise else fixed

    def _may_route(self, members: frozenset[int]) -> bool:
        return self._branching and self.examples.is_informed and len(members) > 1

    def _firsts(self, members: frozenset[int]) -> list[int]:
        return [*sorted(members), *([ROUTED] if self._may_route(members) else [])]

    def _with_one_first(
        self, members: frozenset[int], budget: float, optional: frozenset[int]
    ) -> Planned | None:
        guesses = dict(zip(self._firsts(members), self.guesses(members, [budget])[:, 0], strict=True))
        affordable = [first for first in self.examples.best_first(members) if guesses[first] > -math.inf]
        firsts = sorted(affordable, key=lambda first: -guesses[first])
        for first in firsts:
            if plans := self._plans_by_price(first, members, optional, budget):
                break
        else:
            return None
        best = max(plans, key=self._merit)
        within_reach = self._merit(plans[0]) + plans[0].shortfall
        to_beat = self._merit(best) + _KNAPSACK_MARGIN * self.noise
        if not self._branching or within_reach <= to_beat:
            return best
        knapsacks = self._knapsacks(members, optional, firsts, first)
        exact = filter(None, (self._within(knapsack, budget) for knapsack in knapsacks))
        return max((own for own in exact if self._merit(own) > to_beat), key=self._merit, default=best)

    def _plans_by_price(
        self, first: int, members: frozenset[int], optional: frozenset[int], budget: float
    ) -> list[Planned]:
        """For the subset with the best bound; and for the next, while a shortfall leaves them a chance."""

        def net_bound(branches: Plans) -> float:
            return branches.bound(budget) - self.member_penalty * len(branches.members)

        may_leave = self.examples.best_first(optional - {first}) if len(members) <= FEW_MEMBERS else []
        leavers = (own for size in range(len(may_leave), -1, -1) for own in combinations(may_leave, size))
        stayers = (members.difference(own) for own in leavers)
        subsets = [self._branches(own, first) for own in stayers if first != ROUTED or len(own) > 1]
        plans: list[Planned] = []
        to_beat = -math.inf
        for branches in sorted(subsets, key=net_bound, reverse=True):
            if net_bound(branches) <= to_beat or len(plans) == _MOST_SUBSETS:
                break
            if planned := self._shaped(branches, budget):
                plans.append(planned)
                to_beat = max(to_beat, net_bound(branches) - planned.shortfall + self.member_penalty)
        return plans

    def _knapsacks(
        self, members: frozenset[int], optional: frozenset[int], firsts: list[int], best_first: int
    ) -> list[Knapsack]:
        """For all the members, if their answers have few patterns; or else for the pairs that do."""
        if self._patterns(members) is not None:
            return [self._knapsack(members, first) for first in firsts]
        pairs = [frozenset([best_first, other]) for other in sorted(members - {best_first})]
        allowed = [pair for pair in pairs if members - pair <= optional and self._patterns(pair) is not None]
        return [self._knapsack(pair, best_first) for pair in allowed]

    def _merit(self, planned: Planned) -> float:
        return planned.plan.reward - self.member_penalty * len(planned.plan.members)

    def _shaped(self, branches: Plans, budget: float) -> Planned | None:
        """A chain, unless branches earn more beyond noise."""
        if len(branches.members) < 3 or branches.first == ROUTED:
            return self._within(branches, budget)
        chain = max(map(self._chain, self._orders(branches, budget)), key=lambda own: own.bound(budget))
        chained = self._within(chain, budget)
        if not self._branching:
            return chained
        if chained is None:
            return self._within(branches, budget)
        differences = branches.values_at(budget) - chain.values_at(budget)
        noise = max(
            _BEYOND_NOISE * self.examples.standard_error(differences.astype(float)), self.member_penalty
        )
        # The two bounds are loose alike, so their difference says whether branches stand a chance.
        if branches.bound(budget) - chain.bound(budget) + chained.shortfall <= noise:
            return chained
        branched = self._within(branches, budget)
        return branched if branched and self._merit(branched) > self._merit(chained) + noise else chained

    def _orders(self, branches: Plans, budget: float) -> list[tuple[int, ...]]:
        """For a chain: as most examples go through the branches, and by cost."""
        first, name_rank = branches.first, self.examples.pool.name_rank
        by_cost = sorted(
            branches.members - {first}, key=lambda member: (self._costs[member], name_rank[member])
        )
        visits = [visit for plan in branches.around(budget) for visit in plan.visits]
        travelled = [first]
        for _ in by_cost:
            rows = Counter[int]()
            for (*before, member), own, _ in visits:
                rows[member] += len(own) * (set(before) == set(travelled))
            travelled.append(
                max((member for member in by_cost if member not in travelled), key=rows.__getitem__)
            )
        return list(dict.fromkeys([tuple(travelled), (first, *by_cost)]))

    def _within(self, plans: Plans | Knapsack, budget: float) -> Planned | None:
        """A sample's plan must also fit the rows outside the sample."""
        outside = 1 - len(self.examples.rows) / self.examples.pool.examples
        if not outside:
            return plans.within(budget)
        reserve = _RESERVE * math.sqrt(outside) * plans.cost_noise(budget)
        return plans.within(budget - reserve) or plans.within(budget)

    def _draft(self, members: frozenset[int]) -> tuple[Floats, Floats]:
        """The prices; and `_firsts` × prices, the mean value of asking each one first."""
        # The cheapest is mostly asked first, so no price need be high enough to deter from it.
        prices = prices_for(np.sort(self._costs[list(members)])[1:], _DRAFT_PRICE_RATIO)
        layout = any_order(self.examples.best_first(members), ROUTED if self._may_route(members) else None)
        induction = induce(self._drafts, layout, prices)
        return prices, np.array([induction.mean_values(first) for first in self._firsts(members)])

    def _branches_from(self, members: frozenset[int], first: int) -> Plans:
        return self._plans(any_order(self.examples.best_first(members), first), members - {first})

    def _chain_in(self, order: tuple[int, ...]) -> Plans:
        return self._plans(one_order(order), order[1:])

    def _knapsack_from(self, members: frozenset[int], first: int) -> Knapsack:
        patterns = self._patterns(members)
        assert patterns is not None
        return Knapsack(self.stages, any_order(self.examples.best_first(members), first), first, patterns)

    def _plans(self, layout: Layout, later: Iterable[int]) -> Plans:
        prices = prices_for(self._costs[list(later)], _PRICE_RATIO)
        return Plans(self.stages, induce(self.stages, layout, prices), _NEGLIGIBLE * self.noise)
