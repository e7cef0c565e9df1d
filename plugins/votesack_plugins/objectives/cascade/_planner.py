"""The best cascade of some members within a budget: who is asked first, and whether branches pay."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache, partial
from itertools import combinations

import numpy as np

from votesack.plugin import Floats
from votesack_plugins._memo import memoised
from votesack_plugins.objectives.cascade._examples import Examples
from votesack_plugins.objectives.cascade._induction import (
    ROUTED,
    Layout,
    any_order,
    induce,
    one_order,
    prices_for,
)
from votesack_plugins.objectives.cascade._knapsack import Knapsack, patterns_of
from votesack_plugins.objectives.cascade._plans import Planned, Plans
from votesack_plugins.objectives.cascade._stages import Stages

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
