"""Members by merit and by price, whatever the objective and the budget."""

from typing import Literal

import numpy as np

from votesack import plugin
from votesack.plugin import Floats, Ints

Order = Literal["ratio", "accuracy", "gain"]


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
    """The members worth a look. In a huge pool, these are the most promising and a sample of the rest."""

    def __init__(self, search: plugin.Search, most: int) -> None:
        self._search, self._share = search, most // 3
        huge = len(search.budget.affordable) > most
        self._promising = [ranked(search, order)[: self._share] for order in ("ratio", "accuracy") if huge]

    def draw(self) -> Ints:
        everyone = self._search.budget.affordable
        if not self._promising:
            return everyone
        return np.unique([*self._promising, self._search.rng.choice(everyone, self._share)])
