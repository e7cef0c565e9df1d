"""What routers among any members would earn, going by the forecast alone.

    value(price) = the mean over the examples of max_m ( skill_m − price · cost_m )

No router within a mean budget earns more than value(price) + price · budget, and at the best price one earns
just that, if it can draw lots.
"""

from collections.abc import Collection

import numpy as np

import votesack
from votesack.plugin import Floats, Ints
from votesack_plugins._memo import memoised
from votesack_plugins.evidence._softmax import Floats32
from votesack_plugins.forecasts._prices import price_grid
from votesack_plugins.rules._forecast import Foreseen

# Enough to see a speciality that is one example in a hundred.
_ROWS = 2000
# One takes a quarter of a megabyte.
_MEMBERS_CACHED = 128


class Routers:
    def __init__(self, pool: votesack.Pool, foreseen: Foreseen, counts: Floats) -> None:
        """The examples are in random order."""
        self._pool = pool
        self._foreseen = foreseen.take(slice(_ROWS))
        self._shares = (counts[:_ROWS] / counts[:_ROWS].sum()).astype(np.float32)
        self._prices = price_grid(pool.mean_cost)
        self._merits = memoised(self._merits_of, _MEMBERS_CACHED)
        self._values = memoised(self._values_of)

    def bound(self, members: Collection[int], budget: float) -> float:
        """−∞ if they are all too dear."""
        costs = self._pool.mean_cost[list(members)]
        if costs.min() > budget:
            return -np.inf
        values = self._values(frozenset(members))
        return float(values[0] if budget == np.inf else (values + self._prices * budget).min())

    def most_used(self, members: Ints) -> list[int]:
        """Those that are ever asked, by their largest share of the examples at any price."""
        best = self._best(members.tolist())
        shares = {
            member: ((self._merits(member) == best) @ self._shares).max() for member in members.tolist()
        }
        used = [member for member, share in shares.items() if share]
        return sorted(used, key=lambda member: (-shares[member], self._pool.name_rank[member]))

    def _values_of(self, members: frozenset[int]) -> Floats:
        return np.asarray(self._best(members) @ self._shares, dtype=float)

    def _best(self, members: Collection[int]) -> Floats32:
        first, *others = members
        best = self._merits(first).copy()
        for member in others:
            np.maximum(best, self._merits(member), out=best)
        return best

    def _merits_of(self, member: int) -> Floats32:
        """Prices × examples."""
        name = self._pool.names[member]
        charges = np.outer(self._prices, self._foreseen.cost(name))
        return np.asarray(self._foreseen.skill(name) - charges, dtype=np.float32)
