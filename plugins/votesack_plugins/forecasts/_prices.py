"""The price on cost at which a router meets a budget. It sends each example to the highest of

value − price · cost
"""

import math
from collections.abc import Callable

import numpy as np

from votesack.plugin import Floats

# What the dearest call is charged at the two ends of the search, in units of the value.
_NO_CHARGE, _ENDLESS_CHARGE = 1e-7, 1e7
# Enough to part two neighbours among a million lottery tickets.
_HALVINGS = 32
# Of the prices for a bound. Closer ones would change no choice of members.
_PRICE_RATIO = 1.5


def price_within(budget: float, spending: Callable[[float], float], dearest: float) -> float | None:
    """The lowest that was found. None if even the highest spends too much."""
    too_low, enough = _NO_CHARGE / (dearest or 1), _ENDLESS_CHARGE / (dearest or 1)
    if spending(too_low) <= budget:
        return too_low
    if spending(enough) > budget:
        return None
    for _ in range(_HALVINGS):
        middle = math.sqrt(too_low) * math.sqrt(enough)
        if spending(middle) <= budget:
            enough = middle
        else:
            too_low = middle
    return enough


def price_grid(costs: Floats) -> Floats:
    """From 0 to where a whole unit of value no longer pays for the second cheapest member."""
    steps = np.diff(np.unique(costs))
    if not steps.size:
        return np.zeros(1)
    low, high = 1e-3 / costs.max(), 1 / max(steps[0], 1e-4 * costs.max())
    return np.append(0, np.geomspace(low, high, 2 + int(math.log(high / low, _PRICE_RATIO))))
