"""One number for each member's merit and one for its price, whatever the objective and the budget."""

import numpy as np

import votesack
from votesack import Floats


def own_merit(search: votesack.Search) -> Floats:
    """Each affordable member's accuracy. In a pool without any, what it scores alone, from 0 upward."""
    candidates = search.budget.affordable
    if search.pool.has_accuracy:
        return search.pool.accuracy[candidates]
    errors = search.consider_each([], candidates)
    return np.asarray(max(1.0, errors.max()) - errors)


def budget_share(search: votesack.Search) -> Floats:
    """Each member's shares of the limits, summed. With no limit, its cost."""
    budget = search.budget
    limited = budget.ceilings > 0
    if not limited.any():
        return search.pool.cost
    with np.errstate(over="ignore"):
        return np.asarray((budget.costs[:, limited] / budget.ceilings[limited]).sum(axis=1))
