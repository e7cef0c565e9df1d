"""The best cascade of some members within a budget: who is asked first, and whether branches pay."""

import math
from collections import Counter
from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np

from votesack.plugin import Floats
from votesack_plugins.objectives.cascade._examples import Examples
from votesack_plugins.objectives.cascade._induction import Layout, any_order, induce, one_order, prices_for
from votesack_plugins.objectives.cascade._plans import Plan, Plans
from votesack_plugins.objectives.cascade._stages import Stages, T

# Between one price and the next. A moved threshold fills the gaps, so finer steps gain nothing.
_PRICE_RATIO, _DRAFT_PRICE_RATIO = T.get("pr", 1.6), T.get("dpr", 2.0)
# In standard errors of the reward: what each further member must earn.
_MEMBER_PENALTY = T.get("pen", 0.15)
# In standard errors of the paired difference: what branches must earn over a chain.
_BEYOND_NOISE = T.get("z", 2.0)
# In standard errors of the cost: what is kept in hand. A sample's mean must also hold for the rows outside it.
_RESERVE, _RESERVE_ON_A_SAMPLE = T.get("res", 0.25), 2.0
# Where many examples look alike, the next cheaper plan may be far worse. No more reserves are given up for one.
_MOST_RESERVES = 3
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

        leader = self._drafts.of(frozenset(examples.best_first(np.arange(len(examples.pool)))[:1]))
        noise = examples.standard_error(leader.rewards) * math.sqrt(self._drafts.rows / self.stages.rows)
        self.member_penalty = _MEMBER_PENALTY * noise + 1e-6
        """In units of the reward."""

    def guesses(self, members: frozenset[int], budget: float) -> dict[int, float]:
        """For each member that can be asked first: roughly the most reward within the budget, best first.

        This is the Lagrangian bound of a draft, which takes it that lots can be drawn between any two plans.
        """
        firsts, prices, values = self._drafted(members)
        left = min(budget, self._costs[firsts].sum()) - self._costs[firsts]
        bounds = (values + np.outer(left, prices)).min(axis=1)
        return {firsts[place]: float(bounds[place]) for place in np.argsort(-bounds, kind="stable") if left[place] >= 0}

    def plan(self, members: frozenset[int], first: int, budget: float) -> tuple[Plan | None, float]:
        """And how far its reward falls short of the bound, as it does where examples look alike."""
        branches = self._branches(members, first)
        budget = min(budget, self._costs[list(members)].sum() * (1 + 1e-9))
        price = int((bounds := branches.bounds(budget)).argmin())
        chains = [self._chain(order) for order in self._orders(branches.at_price(price), members)]
        chain = max(chains, key=lambda chain: chain.bounds(budget).min())
        best = self._with_reserve(chain, budget)
        if self._branching and len(members) > 2:
            differences = branches.induction.values[first][price] - chain.induction.values[first][price]
            noise = max(_BEYOND_NOISE * self.examples.standard_error(differences), self.member_penalty)
            to_beat = best.reward + noise if best else -math.inf
            if bounds[price] > to_beat and (other := self._with_reserve(branches, budget)):
                best = other if other.reward > to_beat else best
        return best, float(bounds[price]) - best.reward if best else math.inf

    def next_dearer(self, members: frozenset[int], first: int, budget: float) -> Plan | None:
        """The cheapest plan that is over the budget, if any is."""
        return self._branches(members, first).cheapest_too_dear(min(budget, 1e300))

    def _orders(self, plan: Plan, members: frozenset[int]) -> list[tuple[int, ...]]:
        """For a chain: as most examples go under this plan, and by cost."""
        by_cost = sorted(members, key=lambda member: (self._costs[member], self.examples.pool.name_rank[member]))
        travelled = [plan.first]
        for _ in by_cost[1:]:
            rows = Counter[int]()
            for visit in plan.visits:
                if set(visit.path[:-1]) == set(travelled):
                    rows[visit.path[-1]] += len(visit.rows)
            travelled.append(max((member for member in by_cost if member not in travelled), key=rows.__getitem__))
        return list(dict.fromkeys([tuple(travelled), tuple(dict.fromkeys([plan.first, *by_cost]))]))

    def _with_reserve(self, plans: Plans, budget: float) -> Plan | None:
        examples = self.examples
        typical = plans.at_price(int(plans.bounds(budget).argmin()))
        is_sample = len(examples.rows) < examples.pool.examples
        reserve = examples.standard_error(typical.outcomes[2]) * (_RESERVE_ON_A_SAMPLE if is_sample else _RESERVE)
        safe = plans.within(budget - reserve)
        if safe and safe.cost >= budget - _MOST_RESERVES * reserve:
            return safe
        return plans.within(budget)

    def _draft(self, members: frozenset[int]) -> tuple[list[int], Floats, Floats]:
        """The members, the prices, and the mean value of asking each one first at each price."""
        firsts = self.examples.best_first(np.array(list(members)))
        # The cheapest is mostly asked first, so no price need be high enough to deter from it.
        prices = prices_for(np.sort(self._costs[firsts])[1:], _DRAFT_PRICE_RATIO)
        values = induce(self._drafts, any_order(firsts), prices).values
        counts = self.examples.counts[: self._drafts.rows]
        return firsts, prices, np.array([values[first] @ counts for first in firsts]) / counts.sum()

    def _branches_from(self, members: frozenset[int], first: int) -> Plans:
        best_first = self.examples.best_first(np.array(list(members)))
        return self._plans(any_order(best_first, first), list(members - {first}))

    def _plans(self, layout: Layout, later) -> Plans:
        prices = prices_for(self._costs[list(later)], _PRICE_RATIO)
        return Plans(self.stages, induce(self.stages, layout, prices))
