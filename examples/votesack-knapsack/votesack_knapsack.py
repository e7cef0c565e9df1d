"""The classic 0/1 knapsack as a votesack objective, and a selector that solves any linear objective."""

from typing import ClassVar, Literal, Protocol, runtime_checkable

import numpy as np

import votesack
from votesack import plugin


@runtime_checkable
class Linear(Protocol):
    """A capability: the error is `total` less the chosen members' `values`."""

    values: plugin.Floats
    total: float


class Knapsack(plugin.Objective):
    """The value that is left behind, read from the column `value`."""

    kind: Literal["knapsack"] = "knapsack"

    needs: ClassVar[tuple[str, ...]] = ("value",)
    honours: ClassVar[tuple[str, ...]] = ("weights", "quorum")

    def bind(self, pool: votesack.Pool) -> plugin.Scorer:
        return KnapsackScorer(pool)


class KnapsackScorer(plugin.Scorer):
    capabilities = (Linear,)

    def __init__(self, pool: votesack.Pool) -> None:
        super().__init__(pool)
        self.values = pool.column("value")
        self.total = float(self.values.sum())

    def error(self, members: plugin.Members) -> float:
        return float(np.delete(self.values, np.asarray(members)).sum())

    def accuracy(self, members: plugin.Members) -> None:
        return None


class Milp(plugin.Selector):
    """Mixed-integer programming, for linear objectives."""

    kind: Literal["milp"] = "milp"

    def declines(self, search: plugin.Search) -> str | None:
        return None if search.scorer.offered(Linear) else "the objective is not linear"

    def run(self, search: plugin.Search) -> plugin.Stop:
        # Imported here, because every votesack command loads this module.
        with plugin.off_the_clock():
            from scipy.optimize import Bounds, LinearConstraint, milp

        scorer, budget = search.scorer.offered(Linear), search.budget
        assert scorer is not None
        everyone = np.ones(len(search.pool))
        constraints = [LinearConstraint(everyone, 1, budget.max_size)]
        constraints += [
            LinearConstraint(*limit)
            for limit in zip(budget.costs.T, 0 * budget.ceilings, budget.ceilings, strict=True)
        ]
        # At its default gap of 1e-4, milp reports success for answers that are only nearly optimal.
        options = {"mip_rel_gap": 0, "time_limit": search.seconds_left}
        answer = milp(
            -scorer.values,
            constraints=constraints,
            integrality=everyone,
            bounds=Bounds(0, 1),
            options=options,
        )
        if answer.x is None:
            return plugin.Stop("time-limit" if answer.status == 1 else "solver-failed")

        members = np.flatnonzero(answer.x > 0.5)
        floor = scorer.total + answer.mip_dual_bound
        search.bound = floor - 1e-6
        error = search.consider(members)
        # The solver has tolerances of its own, so its answer is checked in ours.
        if answer.success and budget.fits(members) and error <= floor + 1e-9 * abs(scorer.total):
            return plugin.Stop("proved", optimal=True)
        return plugin.Stop("solver-tolerance" if answer.success else "time-limit")


@plugin.hookimpl
def votesack_components() -> list[type]:
    return [Knapsack, Milp]
