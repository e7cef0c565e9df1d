"""The best cascade of some members within a budget: who is asked first, and whether branches pay."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache

import numpy as np

from votesack.plugin import Floats
from votesack_plugins.objectives.cascade._examples import Examples
from votesack_plugins.objectives.cascade._induction import Layout, any_order, induce, one_order, prices_for
from votesack_plugins.objectives.cascade._plans import Planned, Plans
from votesack_plugins.objectives.cascade._stages import Stages

# Between one price and the next. A moved threshold fills the gaps, so finer steps gain nothing.
_PRICE_RATIO, _DRAFT_PRICE_RATIO = 1.75, 2.5
# In standard errors of the reward: what each further member must earn.
_MEMBER_PENALTY = 0.15
# In standard errors of the paired difference: what branches must earn over a chain.
_BEYOND_NOISE = 1.0
# In standard errors of the cost: what is kept in hand. A sample's mean must also hold for the rows outside it.
_RESERVE, _RESERVE_ON_A_SAMPLE = 0.25, 2.0
# Where many examples look alike, the next cheaper plan may be far worse. No more reserves are given up for one.
_MOST_RESERVES = 3
# The first members that get a plan, where examples look alike and so a guess may be far off.
_MOST_FIRSTS = 2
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
        self._drafted = cache(self._draft)
        self._branches = lru_cache(_INDUCTIONS_CACHED)(self._branches_from)
        self._chain = lru_cache(_INDUCTIONS_CACHED)(lambda order: self._plans(one_order(order), order[1:]))

        leader = self._drafts.of(frozenset(examples.best_first(range(len(examples.pool)))[:1]))
        noise = examples.standard_error(leader.rewards) * math.sqrt(self._drafts.rows / self.stages.rows)
        self.member_penalty = _MEMBER_PENALTY * noise + 1e-6
        """In units of the reward."""

    def guesses(self, members: frozenset[int], budgets: Sequence[float]) -> Floats:
        """First members, ascending, × budgets: roughly the most reward, or −∞ where that one is too dear.

        This is the Lagrangian bound of a draft, which takes it that lots can be drawn between any two plans.
        """
        prices, values = self._drafted(members)
        costs = self._costs[sorted(members)]
        left = np.minimum(budgets, costs.sum()) - costs[:, np.newaxis]
        bounds = (values[:, np.newaxis] + left[:, :, np.newaxis] * prices).min(axis=2)
        return np.where(left >= 0, bounds, -np.inf)

    def plan(self, members: frozenset[int], budget: float) -> Planned | None:
        """None if no plan keeps to the budget. It need not ask all the members."""
        guesses = dict(zip(sorted(members), self.guesses(members, [budget])[:, 0], strict=True))
        plans: list[Planned] = []
        to_beat = -math.inf
        for first in sorted(self.examples.best_first(members), key=lambda first: -guesses[first]):
            if guesses[first] <= to_beat or len(plans) == _MOST_FIRSTS:
                break
            if planned := self._plan_from(first, members, budget):
                plans.append(planned)
                # Another first member gets a plan only where this one's falls short of its guess.
                to_beat = max(to_beat, guesses[first] - planned.shortfall + self.member_penalty)
        return max(plans, key=self._merit, default=None)

    def _merit(self, planned: Planned) -> float:
        return planned.plan.reward - self.member_penalty * len(planned.plan.members)

    def _plan_from(self, first: int, members: frozenset[int], budget: float) -> Planned | None:
        """A chain, unless branches earn more beyond noise."""
        branches = self._branches(members, first)
        if len(branches.members) < 3:
            return self._with_reserve(branches, budget)
        chains = [self._chain(order) for order in self._orders(branches, budget)]
        chain = max(chains, key=lambda own: own.bounds(budget).min())
        chained = self._with_reserve(chain, budget)
        if not self._branching:
            return chained
        differences = branches.values_at(budget) - chain.values_at(budget)
        noise = max(_BEYOND_NOISE * self.examples.standard_error(differences), self.member_penalty)
        # The two bounds are loose alike, so their difference says whether branches stand a chance.
        if chained and branches.bounds(budget).min() - chain.bounds(budget).min() + chained.shortfall <= noise:
            return chained
        branched = self._with_reserve(branches, budget)
        return chained if chained and not (branched and self._merit(branched) > self._merit(chained) + noise) else branched

    def _orders(self, branches: Plans, budget: float) -> list[tuple[int, ...]]:
        """For a chain: as most examples go through the branches, and by cost."""
        first, name_rank = branches.first, self.examples.pool.name_rank
        by_cost = sorted(branches.members - {first}, key=lambda member: (self._costs[member], name_rank[member]))
        visits = [visit for plan in branches.around(budget) for visit in plan.visits]
        travelled = [first]
        for _ in by_cost:
            rows = Counter[int]()
            for (*before, member), own, _ in visits:
                rows[member] += len(own) * (set(before) == set(travelled))
            travelled.append(max((member for member in by_cost if member not in travelled), key=rows.__getitem__))
        return list(dict.fromkeys([tuple(travelled), (first, *by_cost)]))

    def _with_reserve(self, plans: Plans, budget: float) -> Planned | None:
        examples = self.examples
        is_sample = len(examples.rows) < examples.pool.examples
        reserve = plans.cost_noise(budget) * (_RESERVE_ON_A_SAMPLE if is_sample else _RESERVE)
        safe = plans.within(budget - reserve)
        if safe and (safe.too_dear is None or safe.plan.cost >= budget - _MOST_RESERVES * reserve):
            return safe
        return plans.within(budget)

    def _draft(self, members: frozenset[int]) -> tuple[Floats, Floats]:
        """The prices; and members × prices, the mean value of asking each one first."""
        # The cheapest is mostly asked first, so no price need be high enough to deter from it.
        prices = prices_for(np.sort(self._costs[list(members)])[1:], _DRAFT_PRICE_RATIO)
        induction = induce(self._drafts, any_order(self.examples.best_first(members)), prices)
        return prices, np.array([induction.mean_values(first) for first in sorted(members)])

    def _branches_from(self, members: frozenset[int], first: int) -> Plans:
        return self._plans(any_order(self.examples.best_first(members), first), members - {first})

    def _plans(self, layout: Layout, later: Iterable[int]) -> Plans:
        prices = prices_for(self._costs[list(later)], _PRICE_RATIO)
        return Plans(self.stages, induce(self.stages, layout, prices))
