"""The warning that a budget is not being held."""

import logging
import math
from collections import deque

# Enough to see a rise of a tenth at a typical spread, and few enough to see it soon.
_WINDOW = 10_000
_FEWEST = 50
# It is tested after every decision, so the bar is far higher than for a single test.
_LEAST_Z = 4.5
# A lasting rise looks like one endless burst, and must not be excused as noise.
_MOST_CORRELATION = 0.96
_ROUNDING = 1e-9

_log = logging.getLogger("votesack")


class Overspending:
    """Is the mean cost of the latest decisions over the budget, by more than chance would put it?

        z = (mean − budget) / √( variance / n · (1 + ρ) / (1 − ρ) )

    Requests come in bursts that cost alike, and ρ, the correlation of neighbouring costs, allows for that. It
    is 1 − (their mean squared difference) / (2 · variance).
    """

    def __init__(self, budget: float, recorded_spread: float, cause: str = "", fewest: int = _FEWEST) -> None:
        """A few decisions may all happen to cost the same, so the spread is at least the recorded one."""
        self._cause = cause
        self._fewest = fewest
        self.is_over = False
        self._budget = budget
        self._recorded_spread = recorded_spread
        # For each decision in the window: its cost, the square of that, and of the step from the cost before.
        self._window: deque[tuple[float, float, float]] = deque()
        self._costs = self._squares = self._squared_steps = 0.0

    def add(self, cost: float) -> None:
        """Note a decision's cost. It warns once, and again only after the mean has been within the budget."""
        step = cost - self._window[-1][0] if self._window else 0
        self._window.append((cost, cost**2, step**2))
        old_cost, old_square, old_step = self._window.popleft() if len(self._window) > _WINDOW else (0, 0, 0)
        self._costs += cost - old_cost
        self._squares += cost**2 - old_square
        self._squared_steps += step**2 - old_step
        count = len(self._window)
        mean = self._costs / count
        excess = mean - self._budget * (1 + _ROUNDING)
        if excess <= 0:
            self.is_over = False
        elif not self.is_over and count >= self._fewest and excess > _LEAST_Z * self._standard_error(count):
            self.is_over = True
            latest = f"The mean cost of the last {count:,} decisions is {mean:.4g}"
            _log.warning("%s: over the budget of %.4g beyond noise.%s", latest, self._budget, self._cause)

    def _standard_error(self, count: int) -> float:
        variance = self._squares / count - (self._costs / count) ** 2
        is_constant = variance <= _ROUNDING * self._squares / count
        correlation = 0 if is_constant else 1 - self._squared_steps / (count - 1) / (2 * variance)
        correlation = min(max(correlation, 0), _MOST_CORRELATION)
        independent = count * (1 - correlation) / (1 + correlation)
        return math.sqrt(max(variance, self._recorded_spread**2) / independent)
