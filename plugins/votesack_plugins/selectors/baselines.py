"""The plain baselines of a paper. Each names one ensemble, without a look at the objective."""

from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from votesack import plugin
from votesack.plugin import Ints


class _Baseline(plugin.Selector):
    is_baseline: ClassVar[bool] = True
    survives_fork: ClassVar[bool] = True

    def _take_in_order(self, search: plugin.Search, candidates: Ints, most: int | None = None) -> plugin.Stop:
        """Takes each of the candidates that still fits."""
        members: list[int] = []
        while len(members) != most and (candidates := search.budget.additions(members, candidates)).size:
            members.append(int(candidates[0]))
            candidates = candidates[1:]
        search.consider(members)
        return plugin.Stop("baseline")


class TopK(_Baseline):
    """The most accurate members. One that no longer fits the budget is passed over."""

    kind: Literal["top-k"] = "top-k"
    k: Annotated[int, Field(ge=1)] | None = None
    """By default, as many as fit."""

    def declines(self, search: plugin.Search) -> str | None:
        return None if search.pool.has_accuracy else "it needs the members' accuracies"

    def run(self, search: plugin.Search) -> plugin.Stop:
        pool, members = search.pool, search.budget.affordable
        order = np.lexsort((pool.name_rank[members], pool.cost[members], -pool.accuracy[members]))
        return self._take_in_order(search, members[order], self.k)


class Random(_Baseline):
    """Members in a random order, each if it still fits the budget."""

    kind: Literal["random"] = "random"
    k: Annotated[int, Field(ge=1)] | None = None
    """By default, as many as fit."""

    def run(self, search: plugin.Search) -> plugin.Stop:
        # By name first, so that the order of the table changes nothing.
        members = search.budget.affordable[np.argsort(search.pool.name_rank[search.budget.affordable])]
        return self._take_in_order(search, search.rng.permutation(members), self.k)


class All(_Baseline):
    """Every member that is not excluded. It declines a budget that does not pay for them all."""

    kind: Literal["all"] = "all"

    def declines(self, search: plugin.Search) -> str | None:
        budget = search.budget
        # The columns after the limits are constraints. A member that is over one by itself is barred.
        constraints = slice(len(budget.limits), None)
        is_allowed = (budget.costs[:, constraints] <= budget.ceilings[constraints]).all(axis=1)
        fits = budget.fits(np.flatnonzero(is_allowed).tolist())
        return None if fits else "the limits do not allow all the members together"

    def run(self, search: plugin.Search) -> plugin.Stop:
        return self._take_in_order(search, search.budget.affordable)
