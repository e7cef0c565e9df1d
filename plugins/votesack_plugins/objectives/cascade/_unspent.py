"""Says why a cascade leaves much of its budget, by finding out what more money would buy."""

import math
from collections.abc import Collection

import numpy as np

from votesack_plugins.objectives.cascade._planner import Planner
from votesack_plugins.objectives.cascade._plans import Plan

_MOSTLY_SPENT = 0.85
# Between the larger budgets that are tried.
_STEP = 1.1
# In standard errors of the reward: a smaller gain is not worth telling.
_LEAST_GAIN = 0.5


def unspent_note(
    planner: Planner, chosen: Plan, budget: float, rivals: Collection[frozenset[int]]
) -> str | None:
    """`rivals` are sets of members that are allowed."""
    spent, _ = chosen.bill_moments
    if not spent < _MOSTLY_SPENT * budget < math.inf:
        return None
    if chosen.cost >= _MOSTLY_SPENT * budget:
        reason = "The rest is kept in hand: its calls happened to be cheap here, and new ones may not be."
    elif cost := min(
        filter(None, (_cost_of_better(planner, chosen, own, budget) for own in rivals)), default=None
    ):
        reason = (
            f"The next better one that was found costs {cost:.4g}. Spending comes in steps, since "
            "examples with the same answers take the same path, and a missing answer is always passed on."
        )
    else:
        reason = "More calls, to the members that it may use, gained nothing beyond noise on these examples."
    return f"It spends {spent / budget:.0%} of the `mean_budget`. {reason}"


def _cost_of_better(planner: Planner, chosen: Plan, members: frozenset[int], budget: float) -> float | None:
    """By bisection, for the cheapest plan among these members that is clearly better. None if none is."""

    def better_within(limit: float) -> Plan | None:
        planned = planner.plan(members, limit * (1 + 1e-9), optional=members)
        return (
            planned.plan
            if planned and planned.plan.reward > chosen.reward + _LEAST_GAIN * planner.noise
            else None
        )

    too_low = budget
    if (cheapest := better_within(math.inf)) is None:
        return None
    while cheapest.cost > too_low * _STEP:
        middle = float(np.sqrt(too_low) * np.sqrt(cheapest.cost))
        if found := better_within(middle):
            cheapest = found
        else:
            too_low = middle
    return cheapest.cost if cheapest.cost > budget else None
