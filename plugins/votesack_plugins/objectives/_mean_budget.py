"""What cascades and routers share about a limit on the mean cost."""

import numpy as np

import votesack
from votesack.plugin import Floats, Ints, Members

# Above any score of a rule that keeps to the budget.
_TOO_DEAR = 1e3


def limit_for(mean_budget: float) -> float:
    """With room for the rounding of sums."""
    return mean_budget * (1 + 1e-9)


def too_dear(pool: votesack.Pool, members: Members) -> float:
    """Their score. It is finite, and falls with the cost, so that any selector finds its way back."""
    cheapest = float(pool.mean_cost[list(members)].min())
    return _TOO_DEAR + cheapest / (cheapest + 1)


def of_the_affordable(errors: Floats, pool: votesack.Pool, members: Ints, limit: float) -> Floats:
    """Lone errors, by which a member that is too dear is never the best."""
    return np.where(pool.mean_cost[members] <= limit, errors, 1e300)


def too_low(policy: str) -> votesack.VotesackError:
    return votesack.VotesackError(
        f"mean_budget: it is too low for any {policy} of the members that are required"
    )
