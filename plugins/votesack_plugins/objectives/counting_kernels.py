"""The Poisson-binomial sum, in O(n²) and from sums of positive terms only."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.kernels import Incumbent, incumbent, kernel, may_win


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


# MERGED Scores every affordable ensemble of independent members, in compiled slices.

_WORK_IN_SLICE = 1_000_000
_LEVEL, _NEXT, _VISITED = range(3)


class _Walk(NamedTuple):
    wrong: Floats
    costs: Floats
    """Members × columns. The last column breaks ties, and has no ceiling."""
    ceilings: Floats
    misses: Floats
    """By size and by the number right."""
    cursor: Ints
    places: Ints
    spent: Floats
    counts: Floats
    """counts[level, k] is the chance that exactly k of the first `level` chosen members are right."""


def walk_all(search: plugin.Search, model: plugin.Counting) -> Iterator[float]:
    budget, members, deepest = search.budget, search.budget.affordable, search.budget.max_size
    misses, counts = np.zeros((2, deepest + 1, deepest + 1))
    counts[0, 0] = 1
    for size in range(1, deepest + 1):
        misses[size, : size + 1] = model.miss(size)
        plugin.checkpoint()
    costs = np.column_stack([budget.costs[members], search.pool.cost[members]])
    cursor, places = np.zeros(3, dtype=np.intp), np.zeros(deepest, dtype=np.intp)
    spent = np.zeros((deepest + 1, costs.shape[1]))
    walk = _Walk(
        model.scenarios(1)[1][0, members],
        costs,
        np.append(budget.ceilings, math.inf),
        misses,
        cursor,
        places,
        spent,
        counts,
    )
    while cursor[_LEVEL] >= 0:
        yield -math.inf
        size = _advance(walk, incumbent(search), _WORK_IN_SLICE)
        search.evaluations += int(cursor[_VISITED])
        if size:
            search.consider(members[places[:size]])
    yield math.inf


@kernel
def _advance(walk: _Walk, best: Incumbent, work: int) -> int:
    """Walk on, depth first. Return the size of an ensemble in `places` that may win, or else 0."""
    level, place, found = walk.cursor[_LEVEL], walk.cursor[_NEXT], 0
    walk.cursor[_VISITED] = 0
    while work > 0 and not found and level >= 0:
        work -= level + 1
        if place == len(walk.wrong) or level == len(walk.places):
            level -= 1
            place = walk.places[level] + 1
            continue
        fits = True
        for column in range(len(walk.ceilings)):
            walk.spent[level + 1, column] = walk.spent[level, column] + walk.costs[place, column]
            fits &= walk.spent[level + 1, column] <= walk.ceilings[column]
        if fits:
            walk.places[level], fails, error, carried = place, walk.wrong[place], 0.0, 0.0
            for k in range(level + 2):
                walk.counts[level + 1, k] = fails * walk.counts[level, k] + carried
                carried = (1 - fails) * walk.counts[level, k]
                error += walk.counts[level + 1, k] * walk.misses[level + 1, k]
            level += 1
            walk.cursor[_VISITED] += 1
            found = level if may_win(error, walk.spent[level, -1], level, best) else 0
        place += 1
    walk.cursor[_LEVEL], walk.cursor[_NEXT] = level, place
    return found
