"""The rule on ties, as the exact search kernels apply it to a whole branch."""

import math

from votesack import plugin
from votesack_plugins._jit import kernel

TOLERANCE = 1e-12

Incumbent = tuple[float, float, int]
"""The error, cost and size of the best ensemble so far."""


def incumbent(search: plugin.Search) -> Incumbent:
    best = search.best
    return (best.error, best.cost, len(best.members)) if best else (math.inf, math.inf, 0)


@kernel
def may_win(error: float, cost: float, size: int, best: Incumbent) -> bool:
    """Whether an ensemble with at least this error, cost and size could replace the incumbent."""
    if error * (1 - TOLERANCE) > best[0]:
        return False
    if error < best[0] * (1 - TOLERANCE):
        return True
    if cost * (1 - TOLERANCE) > best[1]:
        return False
    return cost < best[1] * (1 - TOLERANCE) or size <= best[2]
