"""The classic greedy baselines, and the ranking of members by merit and price that all heuristics share."""

from typing import Literal

import numpy as np

from votesack import plugin
from votesack.plugin import Floats, Ints

Order = Literal["ratio", "accuracy", "gain"]


class Greedy(plugin.Selector):
    """Adds one member at a time while any fits, and keeps the best prefix."""

    kind: Literal["greedy"] = "greedy"
    order: Order = "ratio"
    """Who is next: the most accuracy per cost, the most accuracy, or the least error after joining."""

    def run(self, search: plugin.Search) -> plugin.Stop:
        best_prefix(search, self.order)
        return plugin.Stop("budget-spent")


def best_prefix(search: plugin.Search, order: Order, patience: int | None = None) -> list[int]:
    """Add members until none fits or, with `patience`, until that many in a row have not helped."""
    members: list[int] = []
    best_size, best_error = 0, np.inf
    candidates = ranked(search, order)
    while (candidates := search.budget.additions(members, candidates)).size:
        place = int(search.consider_each(members, candidates).argmin()) if order == "gain" else 0
        members.append(int(candidates[place]))
        candidates = np.delete(candidates, place)
        if (error := search.consider(members)) < best_error:
            best_size, best_error = len(members), error
        if len(members) - best_size == patience:
            break
    return members[:best_size]


def own_merit(search: plugin.Search) -> Floats:
    """Each affordable member's accuracy, or mean score from 0 to 1; or else what it scores alone, from 0."""
    candidates = search.budget.affordable
    if search.pool.scores:
        lowest, highest = search.pool.scores.range
        return np.asarray((search.pool.accuracy[candidates] - lowest) / (highest - lowest or 1)).clip(0, 1)
    if search.pool.has_accuracy:
        return search.pool.accuracy[candidates]
    errors = search.consider_each([], candidates)
    return np.asarray(max(1.0, errors.max()) - errors)


def budget_share(search: plugin.Search) -> Floats:
    """Each member's shares of the limits, summed. With no limit, its cost."""
    budget = search.budget
    limited = budget.ceilings > 0
    if not limited.any():
        return search.pool.cost
    with np.errstate(over="ignore"):
        return np.asarray((budget.costs[:, limited] / budget.ceilings[limited]).sum(axis=1))


def ranked(search: plugin.Search, order: Order) -> Ints:
    """The affordable members, best first. Equals go by price, then by name."""
    candidates = search.budget.affordable
    merit = np.zeros(len(candidates)) if order == "gain" else own_merit(search)
    price = budget_share(search)[candidates]
    first = merit
    if order == "ratio":
        with np.errstate(over="ignore"):
            first = np.divide(merit, price, out=np.full(len(price), np.inf), where=price > 0)
    return np.asarray(candidates[np.lexsort((search.pool.name_rank[candidates], price, -merit, -first))])


class Shortlist:
    """The `candidates` worth a look. In a huge pool, the most promising and a sample of the rest."""

    def __init__(self, search: plugin.Search, most: int) -> None:
        self.search = search
        self.budget = search.budget
        self.price = budget_share(search)
        self.candidates = search.budget.affordable
        huge = len(self.candidates) > most
        self._promising = [ranked(search, order)[: most // 3] for order in ("ratio", "accuracy") if huge]
        self.resample()

    def resample(self) -> None:
        if self._promising:
            sample = self.search.rng.choice(self.budget.affordable, len(self._promising[0]))
            self.candidates = np.unique([*self._promising, sample])

    def outsiders(self, members: list[int]) -> Ints:
        """The candidates that are not among the members."""
        inside = np.zeros(len(self.price), dtype=bool)
        inside[members] = True
        return np.asarray(self.candidates[~inside[self.candidates]])

    def best_members(self) -> list[int]:
        assert self.search.best is not None
        return list(self.search.best.members)


def without(members: list[int], *leavers: int) -> list[int]:
    return [member for member in members if member not in leavers]
