"""The selectors that prove an optimum, and the default one, which does so where it can.

A proof is an iterator. It searches in slices, and after each it yields a lower bound on the errors that it
has not ruled out: −∞ if it knows none, and ∞ once nothing is left.
"""

import math
from collections.abc import Iterator
from typing import ClassVar, Literal

from votesack import plugin
from votesack.plugin import Ints
from votesack_plugins.selectors.local_search import LocalSearch
from votesack_plugins.selectors.stepwise import Stepwise
from votesack_plugins.shortcuts import is_small

_PAUSED = plugin.Stop("paused")
# The most ensembles to score one by one: where nothing else would prove the optimum; where a kernel could,
# but would first have to load; and where each score takes a fit.
_MOST_WALKED = 70_000
_MOST_WALKED_QUICKLY = 1500
_MOST_WALKED_IF_SLOW = 64

_Branch = tuple[list[int], Ints]
"""An ensemble, and the members that can each join it."""


class Auto(plugin.Selector):
    """Proves the optimum where it can, searches locally where it cannot, and keeps the best single member."""

    kind: Literal["auto"] = "auto"

    survives_fork: ClassVar[bool] = True

    def run(self, search: plugin.Search) -> plugin.Stop:
        search.consider(search.best_single.members)
        searching = search.scorer.offered(plugin.Searching)
        if searching or search.scorer.offered(plugin.Screening):
            if search.scorer.worth_enumerating and few_subsets(search.budget, _MOST_WALKED_IF_SLOW):
                return follow(search, walk(search))
            if not searching:
                return Stepwise().run(search)
            searching.explore(search)
            return plugin.Stop("stalled")
        if search.scorer.offered(plugin.Enumerating) and is_quick(search):
            return follow(search, walk(search))
        proof = proof_for(search) or (walk(search) if few_subsets(search.budget, _MOST_WALKED) else None)
        if proof is None:
            return LocalSearch().run(search)
        # Most proofs take milliseconds. A longer one gets a strong incumbent, which prunes it or stands in.
        if (stop := follow(search, proof, min(0.25, search.seconds_left / 10))) is not _PAUSED:
            return stop
        follow(search, LocalSearch().steps(search), search.seconds_left * 0.4)
        return follow(search, proof)


class Exhaustive(plugin.Selector):
    """Scores every affordable ensemble. It proves any objective's optimum, for small pools."""

    kind: Literal["exhaustive"] = "exhaustive"

    def run(self, search: plugin.Search) -> plugin.Stop:
        enumerating = None if is_quick(search) else search.scorer.offered(plugin.Enumerating)
        return follow(search, (enumerating and enumerating.score_all(search)) or walk(search))


class BranchAndBound(plugin.Selector):
    """Proves the optimum, for objectives that offer a p(n,k) table, a bound or their own exact search."""

    kind: Literal["branch-and-bound"] = "branch-and-bound"

    def declines(self, search: plugin.Search) -> str | None:
        if any(map(search.scorer.offered, (plugin.Counting, plugin.Proving, plugin.Bounding))):
            return None
        return "the objective offers no p(n,k) table and no bound; try 'auto' or 'exhaustive'"

    def run(self, search: plugin.Search) -> plugin.Stop:
        search.consider(search.best_single.members)
        return follow(search, proof_for(search) or walk(search))


def proof_for(search: plugin.Search) -> Iterator[float] | None:
    """The quickest exact search that the scorer supports. The best single member must be considered first."""
    scorer = search.scorer
    if proving := scorer.offered(plugin.Proving):
        return proving.prove(search)
    if counting := scorer.offered(plugin.Counting):
        from votesack_plugins.selectors.branch_and_bound import prove

        return prove(search, counting)
    return walk(search, bounding) if (bounding := scorer.offered(plugin.Bounding)) else None


def follow(search: plugin.Search, proof: Iterator[float], seconds: float = math.inf) -> plugin.Stop:
    """Run the proof to its end; or for about `seconds`, and return `_PAUSED`. It can then be resumed."""
    pause_at = search.seconds_left - seconds
    for unexplored in proof:
        if unexplored == math.inf:
            return plugin.Stop("proved", optimal=True)
        if unexplored > -math.inf:
            search.bound = unexplored if search.bound is None else max(search.bound, unexplored)
        plugin.checkpoint()
        if search.seconds_left < pause_at:
            return _PAUSED
    return plugin.Stop("unprovable")


def is_quick(search: plugin.Search) -> bool:
    """Whether a plain walk is done before a kernel would even have loaded."""
    return is_small(search.pool) and few_subsets(search.budget, _MOST_WALKED_QUICKLY)


def walk(search: plugin.Search, bounding: plugin.Bounding | None = None) -> Iterator[float]:
    """The proof for any scorer: score the subsets depth first, all of a subset's extensions in one batch."""
    budget = search.budget
    floor = bounding.bound([], budget.affordable, budget.max_size) if bounding else -math.inf
    search.consider_each([], budget.affordable)
    yield floor
    stack: list[_Branch] = [([], budget.affordable)]
    for members, joiners in _children(budget, stack):
        yield floor
        if bounding and search.best:
            seats = min(budget.seats(members, joiners), budget.max_size - len(members))
            cheapest = search.pool.cost[members].sum() + search.pool.cost[joiners].min()
            # Names that sort first, so that a branch survives whenever a name could decide.
            names = ("",) * (len(members) + 1)
            hope = plugin.Candidate((), names, bounding.bound(members, joiners, seats), cheapest)
            if not hope.beats(search.best):
                continue
        search.consider_each(members, joiners)
        stack.append((members, joiners))
    yield math.inf


def few_subsets(budget: plugin.Budget, most: int) -> bool:
    """Whether at most `most` ensembles are affordable."""
    count = len(budget.affordable)
    stack: list[_Branch] = [([], budget.affordable)]
    children = _children(budget, stack)
    while count <= most and (child := next(children, None)):
        count += len(child[1])
        stack.append(child)
    return count <= most


def _children(budget: plugin.Budget, stack: list[_Branch]) -> Iterator[_Branch]:
    """The branches just below those on the stack, depth first. The caller pushes the ones to go into."""
    while stack:
        plugin.checkpoint()
        base, candidates = stack.pop()
        if len(candidates) > 1 and len(base) + 2 <= budget.max_size:
            stack.append((base, candidates[1:]))
            members = [*base, int(candidates[0])]
            if (joiners := budget.additions(members, candidates[1:])).size:
                yield members, joiners
