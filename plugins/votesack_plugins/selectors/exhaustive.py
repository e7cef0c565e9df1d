"""Tries every affordable subset."""

import math
from collections.abc import Iterator
from typing import Literal

from votesack import plugin
from votesack.plugin import Ints
from votesack_plugins.shortcuts import is_small

# MERGED Drives a proof: an iterator that searches in slices and yields a bound on what it has not ruled out.


def advance(search: plugin.Search, proof: Iterator[float], seconds: float = math.inf) -> plugin.Stop | None:
    """Run the proof until it ends, or for about `seconds`, after which it can be resumed."""
    pause_at = search.seconds_left - seconds
    for unexplored in proof:
        if unexplored == math.inf:
            return plugin.Stop("proved", optimal=True)
        if unexplored > -math.inf:
            search.bound = unexplored if search.bound is None else max(search.bound, unexplored)
        plugin.checkpoint()
        if search.seconds_left < pause_at:
            return None
    return plugin.Stop("unprovable")


def follow(search: plugin.Search, proof: Iterator[float]) -> plugin.Stop:
    stop = advance(search, proof)
    assert stop is not None
    return stop


_MOST_WALKED = 1500


class Exhaustive(plugin.Selector):
    """Scores every affordable ensemble. It proves any objective's optimum, for small pools."""

    kind: Literal["exhaustive"] = "exhaustive"

    def run(self, search: plugin.Search) -> plugin.Stop:
        enumerating = None if is_quick(search) else search.scorer.offered(plugin.Enumerating)
        return follow(search, (enumerating and enumerating.score_all(search)) or walk(search))


def is_quick(search: plugin.Search) -> bool:
    """Whether a plain walk is done before a kernel would even have loaded."""
    return is_small(search.pool) and few_subsets(search.budget, _MOST_WALKED)


def walk(search: plugin.Search, bounding: plugin.Bounding | None = None) -> Iterator[float]:
    """Score the subsets depth first, all of a subset's extensions in one batch, as a proof in slices."""
    budget = search.budget
    floor = bounding.bound([], budget.affordable, budget.max_size) if bounding else -math.inf
    search.consider_each([], budget.affordable)
    branches: list[tuple[list[int], Ints]] = [([], budget.affordable)]
    while branches:
        yield floor
        base, candidates = branches.pop()
        if len(candidates) < 2 or len(base) + 2 > budget.max_size:
            continue
        branches.append((base, candidates[1:]))
        members = [*base, int(candidates[0])]
        joiners = budget.additions(members, candidates[1:])
        if not joiners.size:
            continue
        if bounding and search.best:
            seats = min(budget.seats(members, joiners), budget.max_size - len(members))
            cheapest = search.pool.cost[members].sum() + search.pool.cost[joiners].min()
            # Names that sort first, so that a branch survives whenever a name could decide.
            names = ("",) * (len(members) + 1)
            hope = plugin.Candidate((), names, bounding.bound(members, joiners, seats), cheapest)
            if not hope.beats(search.best):
                continue
        search.consider_each(members, joiners)
        branches.append((members, joiners))
    yield math.inf


def few_subsets(budget: plugin.Budget, most: int) -> bool:
    """Whether at most `most` ensembles are affordable."""
    branches: list[tuple[list[int], Ints]] = [([], budget.affordable)]
    while branches:
        plugin.checkpoint()
        base, candidates = branches.pop()
        most -= len(candidates)
        if most < 0:
            return False
        if len(base) + 1 < budget.max_size:
            for place, member in enumerate(candidates[:-1]):
                members = [*base, int(member)]
                if (joiners := budget.additions(members, candidates[place + 1 :])).size:
                    branches.append((members, joiners))
    return True
