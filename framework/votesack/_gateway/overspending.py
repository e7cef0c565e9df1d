"""Is the mean cost of the latest decisions over the budget, by more than chance would put it?

    z = (mean − budget) / (spread / √n)

It is tested after every decision, so the bar is far higher than for a single test.
"""

import logging
import math
from collections import deque

# Enough to see a rise of a tenth at a typical spread, and few enough to see it soon.
_WINDOW = 10_000
_FEWEST = 20
_LEAST_Z = 4.5
_ROUNDING = 1e-9

_log = logging.getLogger("votesack")


class Overspending:
    def __init__(self, budget: float, recorded_spread: float) -> None:
        """A few decisions may all happen to cost the same, so the spread is at least the recorded one."""
        self.is_over = False
        self._budget = budget
        self._recorded_spread = recorded_spread
        self._costs: deque[float] = deque()
        self._sum = 0.0
        self._sum_of_squares = 0.0

    def add(self, cost: float) -> None:
        """It warns once, and again only after the mean has been back within the budget."""
        self._costs.append(cost)
        oldest = self._costs.popleft() if len(self._costs) > _WINDOW else 0.0
        self._sum += cost - oldest
        self._sum_of_squares += cost * cost - oldest * oldest
        count = len(self._costs)
        mean = self._sum / count
        excess = mean - self._budget * (1 + _ROUNDING)
        if excess <= 0:
            self.is_over = False
        elif not self.is_over and count >= _FEWEST and excess > _LEAST_Z * self._noise(mean, count):
            self.is_over = True
            _log.warning(
                "The mean cost of the last %s decisions is %.4g: over the budget of %.4g beyond noise.",
                f"{count:,}",
                mean,
                self._budget,
            )

    def _noise(self, mean: float, count: int) -> float:
        variance = max(self._sum_of_squares / count - mean * mean, self._recorded_spread**2)
        return math.sqrt(variance / count)
