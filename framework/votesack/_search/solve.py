"""Runs one selector on one problem, and decides what may be claimed about its answer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from votesack._data.budget import Budget
from votesack._interfaces.capabilities import Bounding, Counting
from votesack._interfaces.objective import Scorer
from votesack._plugin.errors import DeclinedError, VotesackError, quoted
from votesack._search.clock import INTERRUPTED, TIME_LIMIT, Clock, SearchEnded, watched_by
from votesack._search.search import Candidate, Progress, Search
from votesack._search.selector import Selector, Stop

_SECONDS_FOR_BOUND = 0.5


@dataclass(frozen=True)
class Problem:
    """What is allowed, and how to look for the best of it."""

    limits: Mapping[str, float]
    max_members: int | None
    selector: Selector
    seed: int


@dataclass(frozen=True)
class Solution:
    budget: Budget
    best: Candidate
    best_single: Candidate
    stop: Stop
    bound: float | None
    evaluations: int


class Solver:
    """Solves one scorer's problem under any number of budgets. Each search starts from earlier answers."""

    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer
        self._earlier: list[Candidate] = []

    def solve(
        self, problem: Problem, clock: Clock, deadline: float, progress: Callable[[Progress], None] | None
    ) -> Solution:
        scorer = self.scorer
        budget = Budget(scorer.pool, problem.limits, problem.max_members)
        seats = budget.max_size
        budget.max_size = min(seats, scorer.max_size or seats)
        search = Search(scorer, budget, problem.seed, clock, deadline, progress)
        if reason := problem.selector.declines(search):
            raise DeclinedError(f"the selector {problem.selector.kind!r} declines: {reason}")
        for candidate in self._earlier:
            if budget.fits(candidate.members):
                search._keep(candidate)

        stop = _run(problem.selector, search, clock)
        best, bound = search.best or search.best_single, search.bound
        self._earlier.append(best)
        if budget.max_size < seats:
            # Larger affordable ensembles were never open to the selector, so its claims do not cover them.
            stop, bound = Stop("size-limit" if stop.optimal else stop.reason), None
        single = search.best_single.members
        if scorer.surrogate and best.members != single and scorer.prefers_single(best.members, single):
            best = search.best_single
        if stop.optimal and best is search.best:
            bound = best.error
        else:
            stop = Stop(stop.reason)
            bound = _own_bound(scorer, budget, seats, clock) if bound is None else bound
        bound = None if bound is None else min(bound, best.error)
        return Solution(budget, best, search.best_single, stop, bound, search.evaluations)


def _own_bound(scorer: Scorer, budget: Budget, seats: int, clock: Clock) -> float | None:
    """The objective's bound, if it comes quickly: the time limit may be over already."""
    deadline = clock.seconds + _SECONDS_FOR_BOUND

    def watch() -> None:
        if clock.seconds > deadline:
            raise SearchEnded(TIME_LIMIT)

    try:
        with watched_by(watch):
            bounding = scorer.offered(Bounding)
            return bounding.bound([], budget.affordable, seats) if bounding else None
    except SearchEnded:
        return 0.0 if scorer.offered(Counting) else None


def _run(selector: Selector, search: Search, clock: Clock) -> Stop:
    try:
        with watched_by(search._watch):
            stop = selector.run(search)
    except SearchEnded as ended:
        return Stop(ended.reason)
    except KeyboardInterrupt:
        clock.interrupted = True
        return Stop(INTERRUPTED)
    if not isinstance(stop, Stop):
        raise VotesackError(f"the selector {selector.kind!r} must return a votesack.Stop, not {quoted(stop)}")
    return stop
