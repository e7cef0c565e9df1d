"""The Poisson-binomial sum, in O(n²) and from sums of positive terms only."""

from votesack.plugin import Floats, Ints
from votesack_plugins._jit import kernel


@kernel
def errors_with(
    miss: Floats, weights: Floats, wrong: Floats, base: Ints, candidates: Ints, tail: Floats, errors: Floats
) -> float:
    """Add to `errors` that of `base` plus each candidate, and return the least.

    Invariant: tail[k] is the chance of a wrong decision if k of the members not yet folded in are right.
    """
    for scenario in range(len(weights)):
        for k in range(len(miss)):
            tail[k] = miss[k]
        for folded in range(len(base)):
            fails = wrong[scenario, base[folded]]
            for k in range(len(miss) - 1 - folded):
                tail[k] = fails * tail[k] + (1 - fails) * tail[k + 1]
        for place in range(len(candidates)):
            fails = wrong[scenario, candidates[place]]
            errors[place] += weights[scenario] * (fails * tail[0] + (1 - fails) * tail[1])
    least = 1.0
    for place in range(len(errors)):
        errors[place] = min(errors[place], 1.0)
        least = min(least, errors[place])
    return least
