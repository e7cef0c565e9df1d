"""The classic greedy baselines."""

from collections.abc import Callable
from typing import Literal

import numpy as np

import votesack
from votesack import Floats, Ints


class Greedy(votesack.Selector):
    """Adds one member at a time while any fits, and keeps the best prefix."""

    kind: Literal["greedy"] = "greedy"
    order: Literal["ratio", "accuracy", "gain"] = "ratio"
    """Who is next: the most accuracy per cost, the most accuracy, or the least error after joining."""

    def run(self, search: votesack.Search) -> votesack.Stop:
        members: list[int] = []
        candidates = self._ranked(search)
        pick: Callable[[Ints], int] = (
            (lambda among: int(search.consider_each(members, among).argmin()))
            if self.order == "gain"
            else (lambda _: 0)
        )
        while (candidates := search.budget.additions(members, candidates)).size:
            place = pick(candidates)
            members.append(int(candidates[place]))
            candidates = np.delete(candidates, place)
            search.consider(members)
        return votesack.Stop("budget-spent")

    def _ranked(self, search: votesack.Search) -> Ints:
        candidates = search.budget.affordable
        merit = np.zeros(len(candidates)) if self.order == "gain" else own_merit(search)
        price = budget_share(search)[candidates]
        if self.order == "ratio":
            with np.errstate(over="ignore"):
                first = np.divide(merit, price, out=np.full(len(price), np.inf), where=price > 0)
        else:
            first = merit
        names = np.array(search.pool.names, dtype=object)[candidates]
        ranked: Ints = candidates[np.lexsort((np.argsort(np.argsort(names)), price, -merit, -first))]
        return ranked


def own_merit(search: votesack.Search) -> Floats:
    """Each affordable member's accuracy. In a pool without any, what it scores alone, from 0 upward."""
    candidates = search.budget.affordable
    if search.pool.has_accuracy:
        return search.pool.accuracy[candidates]
    errors = search.consider_each([], candidates)
    return np.asarray(max(1.0, errors.max()) - errors)


def budget_share(search: votesack.Search) -> Floats:
    """One price for each member: its shares of the limits, summed. With no limit, its cost."""
    budget = search.budget
    limited = budget.ceilings > 0
    if not limited.any():
        return search.pool.cost
    with np.errstate(over="ignore"):
        return np.asarray((budget.costs[:, limited] / budget.ceilings[limited]).sum(axis=1))
