"""The classic greedy baselines."""

from typing import Literal

import numpy as np

from votesack import plugin
from votesack_plugins.selectors._members import Order, ranked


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
