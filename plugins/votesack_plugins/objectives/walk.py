"""The compiled depth-first walk over affordable subsets, and the kernels for independent members.

An objective supplies a judge, which scores each subset from what it kept of its parent. `_judge` here is
the simple case, and `bit_planes.py` has one that cuts branches.
"""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import call
from typing import Any, NamedTuple

import numpy as np

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.kernels import Incumbent, incumbent, inlined_kernel, kernel, may_win

_WORK_IN_SLICE = 500_000
# A tree that is searched in threads has a fixed number of shares, so the number of cores changes no result.
SHARES = 4
_LEVEL, _NEXT, _VISITED = range(3)


class Walk(NamedTuple):
    """One share of the tree of subsets, and where its walk stands."""

    members: Ints
    """In the order of the search. A member's index here is its place."""
    costs: Floats
    """Places × columns. The last column breaks ties, and has no ceiling."""
    ceilings: Floats
    cheapest_from: Floats
    """The least of `costs` from each place on."""
    required: int
    """So many members come first, are always chosen, and count for neither cost nor size."""
    share: int
    dealt_at: int
    """The level whose branches are dealt out among the shares; −1 if there is only one share."""
    cursor: Ints
    """The level and the place to try next, and the subsets visited in the last slice."""
    places: Ints
    chosen: Ints
    """By level: the place that was taken, and its member."""
    spent: Floats
    """Sizes × columns: the cost of the first so many chosen members."""


def walk_subsets(
    search: plugin.Search, members: Ints, kernels: Sequence[Callable[[Walk, Incumbent], int]], floor: float
) -> Iterator[float]:
    """A proof in slices. `members` start with the required ones, and no error is below `floor`.

    There is one kernel, or one for each of the `SHARES`. Each calls `walk_on` with a state of its own.
    The kernel names its judge, since numba cannot cache one that is passed in from Python.
    """
    budget = search.budget
    required = len(budget.required)
    deepest = budget.max_size + required
    costs = np.column_stack([budget.costs[members], search.pool.cost[members]])
    walks = [
        Walk(
            members=members,
            costs=costs,
            ceilings=np.append(budget.ceilings, math.inf),
            cheapest_from=np.minimum.accumulate(costs[::-1])[::-1].copy(),
            required=required,
            share=share,
            dealt_at=min(required + 2, deepest - 1) if len(kernels) > 1 else -1,
            cursor=np.array([required, required, 0], dtype=np.intp),
            places=np.arange(deepest, dtype=np.intp),
            chosen=members[:deepest].copy(),
            spent=np.zeros((deepest + 1, costs.shape[1])),
        )
        for share in range(len(kernels))
    ]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with ThreadPoolExecutor(min(SHARES, cores)) as threads:
        for turn in itertools.count():
            if not (walks := [walk for walk in walks if walk.cursor[_LEVEL] >= required]):
                break
            yield floor
            slices = [partial(kernels[walk.share], walk, incumbent(search)) for walk in walks]
            # The first turn stays in this thread, which can stop the clock while the kernel compiles.
            sizes = list(threads.map(call, slices) if turn and len(walks) > 1 else map(call, slices))
            for walk, size in zip(walks, sizes, strict=True):
                search.evaluations += int(walk.cursor[_VISITED])
                if size:
                    search.consider(walk.chosen[required:size])
    yield math.inf


@inlined_kernel
def walk_on(judge: Callable[..., tuple[bool, bool, int]], state: Any, walk: Walk, best: Incumbent) -> int:
    """Walk for one slice. Return the size of `walk.chosen` as soon as that may win, and otherwise 0.

    `judge(state, walk, size, best)` gets each affordable subset, as the first `size` of `walk.chosen`. It
    returns whether that may beat the incumbent, whether its supersets may, and the work that this took.
    """
    level, place = walk.cursor[_LEVEL], walk.cursor[_NEXT]
    work = _WORK_IN_SLICE
    found = visited = 0
    while work > 0 and not found:
        work -= 1
        if place == len(walk.members):
            level -= 1
            if level < walk.required:
                break
            place = walk.places[level] + 1
            continue
        fits = True
        if level == walk.dealt_at:
            fits = (place + (walk.places[level - 1] if level else 0)) % SHARES == walk.share
        for column in range(len(walk.ceilings)):
            walk.spent[level + 1, column] = walk.spent[level, column] + walk.costs[place, column]
            fits &= walk.spent[level + 1, column] <= walk.ceilings[column]
        if fits:
            visited += 1
            walk.places[level], walk.chosen[level] = place, walk.members[place]
            wins, promising, effort = judge(state, walk, level + 1, best)
            work -= effort
            found = level + 1 if wins else 0
            level += promising
        place += 1
    walk.cursor[_LEVEL], walk.cursor[_NEXT], walk.cursor[_VISITED] = level, place, visited
    return found


def score_all(search: plugin.Search, model: plugin.Counting) -> Iterator[float]:
    """Score every affordable ensemble of independent members."""
    deepest = search.budget.max_size
    misses, counts = np.zeros((2, deepest + 1, deepest + 1))  # Sizes × the number right.
    counts[0, 0] = 1
    for size in range(1, deepest + 1):
        misses[size, : size + 1] = model.miss(size)
        plugin.checkpoint()
    advance = partial(_advance, (model.scenarios(1)[1][0], misses, counts))
    yield from walk_subsets(search, search.budget.affordable, [advance], -math.inf)


@kernel
def _advance(state: tuple[Floats, ...], walk: Walk, best: Incumbent) -> int:
    return walk_on(_judge, state, walk, best)


@inlined_kernel
def _judge(state: tuple[Floats, ...], walk: Walk, size: int, best: Incumbent) -> tuple[bool, bool, int]:
    """Invariant: counts[size, k] is the chance that exactly k of the first `size` members are right."""
    wrong, misses, counts = state
    fails = wrong[walk.chosen[size - 1]]
    error = carried = 0.0
    for k in range(size + 1):
        counts[size, k] = fails * counts[size - 1, k] + carried
        carried = (1 - fails) * counts[size - 1, k]
        error += counts[size, k] * misses[size, k]
    return may_win(error, walk.spent[size, -1], size, best), size < len(walk.chosen), size


@kernel
def errors_with(
    miss: Floats, weights: Floats, wrong: Floats, base: Ints, candidates: Ints, tail: Floats, errors: Floats
) -> float:
    """Add to `errors` that of `base` plus each candidate, and return the least.

    This is the Poisson-binomial sum, in O(n²) and from positive terms only.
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
