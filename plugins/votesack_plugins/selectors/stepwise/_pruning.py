"""Backward elimination: start from everyone, and drop those who are not missed."""

import numpy as np

from votesack.plugin import Floats
from votesack_plugins.selectors.stepwise._steps import Steps

# Members may stand in for each other, so at most this share of them leaves at once.
_MOST_LEAVING = 1 / 3
# Harms that agree to this many decimals of the error are equal, since guesses have their rounding.
_DECIMALS = 5
# Growing passes through cheap ensembles, and the result points one out if it does about as well. To make up
# for those, the members that are worth most are scored at these shares of the price.
_CHEAPER_SHARES = (0.25, 0.5)


def prune(steps: Steps) -> None:
    members = steps.candidates.tolist()
    error = steps.search.consider(members)
    while len(members) > 2:
        # By member: how much the error would rise without it.
        harms = steps.guesses_without(members) - error
        # Of two that stand in for each other, the dearer leaves first.
        order = np.lexsort((-steps.price[members], (harms / (abs(error) or 1)).round(_DECIMALS)))
        least_missed = [members[place] for place in order]
        leavers = min(int(np.count_nonzero(harms < 0)), int(_MOST_LEAVING * len(members)))
        while leavers and (smaller_error := steps.search.consider(least_missed[leavers:])) >= error:
            leavers //= 2
        if not leavers:
            _consider_cheaper_parts(steps, members, harms)
            return
        members = sorted(least_missed[leavers:])
        error = smaller_error


def _consider_cheaper_parts(steps: Steps, members: list[int], harms: Floats) -> None:
    by_worth = [members[place] for place in np.argsort(-harms / steps.price[members], kind="stable")]
    spent = np.cumsum(steps.price[by_worth])
    for share in _CHEAPER_SHARES:
        if size := np.count_nonzero(spent <= share * spent[-1]):
            steps.search.consider(by_worth[:size])
