"""Starting points for the local search, which moves between sizes only slowly."""

import numpy as np

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.selectors._members import budget_share, own_merit
from votesack_plugins.selectors.greedy import best_prefix

_SIZES_DESCENDED = 2
_SIZES_WITHOUT_GAIN = 12


def starts(search: plugin.Search) -> list[list[int]]:
    """The best few of a knapsack's answers at each size, and the greedy ensemble."""
    merit = own_merit(search)
    # For a majority, the log of the error is close to a sum of the members' log odds.
    values = np.log((merit + 1e-3) / (1 - merit + 1e-3)) if search.pool.has_accuracy else merit
    price = budget_share(search)[search.budget.affordable]
    scored: list[tuple[float, list[int]]] = []
    size = 1
    while size <= search.budget.max_size:
        if members := _most_valuable(search.budget, values, price, size):
            scored.append((search.consider(members), members))
            if len(scored) - scored.index(min(scored)) > _SIZES_WITHOUT_GAIN:
                break
        # Steps stay odd, so that both parities are tried.
        size += size // 16 * 2 + 1
    return [*(members for _, members in sorted(scored)[:_SIZES_DESCENDED]), best_prefix(search, "gain", 2)]


def _most_valuable(budget: plugin.Budget, values: Floats, price: Floats, size: int) -> list[int]:
    """The best by value less a rate times price, at the lowest rate that makes them affordable."""

    def best_at(log_rate: float) -> Ints:
        return np.asarray(budget.affordable[np.argpartition(2**log_rate * price - values, size - 1)[:size]])

    low, high = -20.0, 40.0
    if not budget.fits(best_at(high)):
        return []
    for _ in range(14):
        middle = (low + high) / 2
        low, high = (low, middle) if budget.fits(best_at(middle)) else (middle, high)
    return [int(member) for member in best_at(high)]
