"""When a fixed chain should stop, so that it earns the most within a mean cost.

With a price on cost, each stage's best threshold follows by backward induction, from one cumulative sum over
the examples in order of assurance. The price is bisected to meet the budget, and then one threshold is moved
to spend what is left.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from votesack.plugin import Floats, Ints

_BISECTIONS = 9
# Assurances closer than this are one value: a threshold puts them all on one side.
_SAME = 1e-6


class Stage:
    """The examples as they stand after some members were asked. All figures are weighted to sum to means.

    Attributes:
        rank: Each example's place among the distinct assurances, from 1. It is 0 where the last member gave
            no answer, and the cascade must go on.
    """

    def __init__(self, assurance: Floats, reward: Floats, order: Ints | None = None) -> None:
        self.reward = reward
        order = np.argsort(assurance) if order is None else order
        ordered = assurance[order]
        is_new = np.append(True, np.diff(ordered) > _SAME)
        self.rank = np.empty(len(order), dtype=np.intp)
        self.rank[order] = np.cumsum(is_new)
        self._lows, self._highs = ordered[is_new], ordered[np.append(is_new[1:], True)]

    def threshold(self, cut: int) -> float | None:
        """For stopping at ranks above `cut`. None if it never stops."""
        if cut >= len(self._lows):
            return None
        return -2.0 if cut == 0 else float(self._highs[cut - 1] + self._lows[cut]) / 2

    @property
    def ranks(self) -> int:
        return len(self._lows)


class Plan(NamedTuple):
    reward: float
    cost: float
    cuts: tuple[int, ...]
    """At each stage but the last, the examples up to this rank go on."""
    price: float


class Chain:
    def __init__(
        self, stages: Sequence[Stage], costs: Sequence[Floats], answered: Sequence[NDArray[np.bool_]]
    ) -> None:
        self.stages, self._costs = stages, costs
        self.ranks = [stage.rank * given for stage, given in zip(stages[:-1], answered, strict=False)]

    def at_price(self, price: float, earlier: Plan | None = None) -> Plan:
        """Each threshold is fitted to the examples that reach it under the earlier plan."""
        reach = self.reach(earlier.cuts) if earlier else None
        reward, cost, cuts = self.stages[-1].reward, self._costs[-1], []
        for place in range(len(self.ranks) - 1, -1, -1):
            stage, rank = self.stages[place], self.ranks[place]
            gain = reward - stage.reward - price * cost
            # Examples that do not arrive count a little, so that a stage which nobody reaches can come alive.
            gain = gain * (reach[place] + 0.02) if reach and place else gain
            cuts.append(cut := int(np.bincount(rank, gain).cumsum().argmax()))
            going_on = rank <= cut
            reward, cost = np.where(going_on, reward, stage.reward), self._costs[place] + going_on * cost
        return Plan(float(reward.sum()), float(cost.sum()), tuple(cuts[::-1]), price)

    def within(self, budget: float) -> Plan | None:
        """None if even the most frugal plan is too dear."""
        rich = self.at_price(0, self.at_price(0))
        if rich.cost <= budget:
            return rich
        frugal = self._played((0,) * len(self.ranks), math.inf)
        if frugal.cost > budget:
            return None
        for _ in range(_BISECTIONS if len(self.ranks) > 1 else 0):
            # The price at which both are worth the same either yields a plan between them, or there is none.
            price = max(0.0, (rich.reward - frugal.reward) / (rich.cost - frugal.cost))
            plan = self.at_price(price, rich)
            if plan.reward - price * plan.cost <= rich.reward - price * rich.cost + 2e-5:
                break
            frugal, rich = (plan, rich) if plan.cost <= budget else (frugal, plan)
        price = max(0.0, (rich.reward - frugal.reward) / (rich.cost - frugal.cost))
        moved = (
            self._moved(plan, place, budget) for plan in (frugal, rich) for place in range(len(self.ranks))
        )
        return max([frugal, *filter(None, moved)], key=lambda plan: plan.reward)._replace(price=price)

    def reach(self, cuts: Sequence[int]) -> list[NDArray[np.bool_]]:
        reach = [np.ones(len(self._costs[0]), dtype=bool)]
        for rank, cut in zip(self.ranks, cuts, strict=True):
            reach.append(reach[-1] & (rank <= cut))
        return reach

    def spent(self, cuts: Sequence[int]) -> Floats:
        return np.asarray(
            sum(cost * reached for cost, reached in zip(self._costs, self.reach(cuts), strict=True))
        )

    def _played(self, cuts: tuple[int, ...], price: float) -> Plan:
        reward, cost = self._onward(cuts, 0)
        return Plan(float(reward.sum()), float(cost.sum()), cuts, price)

    def _onward(self, cuts: Sequence[int], start: int) -> tuple[Floats, Floats]:
        """Each example's reward and cost, if it reaches this stage."""
        reward, cost = self.stages[-1].reward, self._costs[-1]
        for place in range(len(self.ranks) - 1, start - 1, -1):
            going_on = self.ranks[place] <= cuts[place]
            reward, cost = (
                np.where(going_on, reward, self.stages[place].reward),
                self._costs[place] + going_on * cost,
            )
        return reward, cost

    def _moved(self, plan: Plan, place: int, budget: float) -> Plan | None:
        """The best affordable plan that differs only in this stage's threshold."""
        reward, cost = self._onward(plan.cuts, place + 1)
        arrives, rank, stage = self.reach(plan.cuts)[place], self.ranks[place], self.stages[place]
        gains, bills = (
            np.bincount(rank, arrives * part, stage.ranks + 1).cumsum()
            for part in (reward - stage.reward, cost)
        )
        gains, bills = (
            plan.reward + gains - gains[plan.cuts[place]],
            plan.cost + bills - bills[plan.cuts[place]],
        )
        if not (affordable := int(np.searchsorted(bills, budget, "right"))):
            return None
        cut = int(gains[:affordable].argmax())
        return Plan(
            float(gains[cut]),
            float(bills[cut]),
            (*plan.cuts[:place], cut, *plan.cuts[place + 1 :]),
            plan.price,
        )
