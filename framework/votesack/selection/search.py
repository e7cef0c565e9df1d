"""Runs one selector on one problem, and decides what may be claimed about its answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from votesack.data.budget import FIT_TOLERANCE, Budget
from votesack.data.pool import Pool
from votesack.data.types import Floats, Ints, Members
from votesack.errors import DeclinedError, VotesackError, quoted
from votesack.plugin.constraint import beside, filled_up
from votesack.plugin.objective import BatchScoring, Bounding, Counting, Scorer, Screening
from votesack.plugin.selector import (
    INTERRUPTED,
    TIME_LIMIT,
    Candidate,
    Clock,
    Enumerating,
    Progress,
    Proving,
    Search,
    SearchEnded,
    Searching,
    Selector,
    Stop,
    watched_by,
)
from votesack.settings import Problem

# MERGED A scorer for the members that may join some required ones, and that must be enough for a quorum.
#
# Selectors then need no notion of either.


class Beside(Scorer):
    """error(S) = inner.error(required + S) + penalty · (the members that are missing from the quorum)."""

    def __init__(self, inner: Scorer, required: Sequence[int], quorum: int = 1, penalty: float = 0.0) -> None:
        super().__init__(inner.pool)
        self.surrogate = inner.surrogate
        self.worth_enumerating = inner.worth_enumerating
        self._inner = inner
        self._required = list(required)
        self._quorum = quorum
        self._penalty = penalty

    def offered(self, capability: Any) -> Any:
        inner = self._inner.offered(capability)
        if capability in (Proving, Searching, Enumerating):
            # These score by themselves, so they would not see the penalty.
            return inner if self._inner.honours_required and self._quorum == 1 else None
        if capability is Counting and inner and self._required and len(inner.scenarios(1)[0]) > 1:
            # With a shared difficulty, the required members' votes would need a table for each scenario.
            return None
        return self if inner and capability in (BatchScoring, Screening, Bounding, Counting) else None

    def error(self, members: Members) -> float:
        return self._inner.error(self._joined(members)) + self._penalty * self._missing(len(members))

    def accuracy(self, members: Members) -> float | None:
        return self._inner.accuracy(self._joined(members))

    def lone_errors(self, members: Ints) -> Floats | None:
        return self._inner.lone_errors(members)

    def errors_with(self, base: Members, candidates: Ints) -> Floats:
        errors = cast(BatchScoring, self._inner).errors_with(self._joined(base), candidates)
        return errors + self._penalty * self._missing(len(base) + 1)

    def guesses_with(self, base: Members, candidates: Ints) -> Floats:
        guesses = cast(Screening, self._inner).guesses_with(self._joined(base), candidates)
        return guesses + self._penalty * self._missing(len(base) + 1)

    def bound(self, chosen: Members, candidates: Ints, seats: int) -> float:
        return cast(Bounding, self._inner).bound(self._joined(chosen), candidates, seats)

    def miss(self, size: int) -> Floats:
        """Averaged over how many of the required members are right. Too few members never decide."""
        if self._missing(size):
            return np.ones(size + 1)
        miss = cast(Counting, self._inner).miss(size + len(self._required))
        for wrong in self.scenarios(size)[1][0, self._required]:
            miss = wrong * miss[:-1] + (1 - wrong) * miss[1:]
        return np.minimum.accumulate(miss)

    def scenarios(self, size: int) -> tuple[Floats, Floats]:
        return cast(Counting, self._inner).scenarios(size + len(self._required))

    def _missing(self, size: int) -> int:
        return max(0, self._quorum - len(self._required) - size)

    def _joined(self, members: Members) -> list[int]:
        return [*self._required, *map(int, members)]


_SECONDS_FOR_BOUND = 0.5


@dataclass(frozen=True)
class Solution:
    scorer: Scorer
    budget: Budget
    best: Candidate
    best_single: Candidate
    stop: Stop
    bound: float | None
    evaluations: int
    trail: Sequence[Candidate] = ()


class Solver:
    """Solves one scorer's problem under any number of budgets.

    Each search starts from earlier answers; but not under a mean budget, where each would need a new score.
    """

    def __init__(self, scorer: Scorer) -> None:
        self.scorer = scorer
        self._earlier: dict[tuple[int, ...], None] = {}

    def solve(
        self, problem: Problem, clock: Clock, deadline: float, progress: Callable[[Progress], None] | None
    ) -> Solution:
        scorer = self.scorer if problem.mean_budget is None else self.scorer.under(problem.mean_budget)
        budget, required = problem.allowed(scorer.pool)
        seats = budget.max_size
        budget.max_size = min(seats, scorer.max_size or seats)
        if len(required) > budget.max_size:
            raise VotesackError(
                f"constraints: they require {len(required)} members, and the objective can score "
                f"{budget.max_size}"
            )
        if problem.mean_budget is not None:
            _require_one_within(problem.mean_budget, scorer.pool, budget)
        new_search = partial(Search, seed=problem.seed, clock=clock, deadline=deadline, progress=progress)
        whole = search = new_search(scorer, budget)
        rest = beside(budget, required) if required else budget
        stop = Stop("proved", optimal=True)
        if required:
            whole._keep(whole._candidate(required, whole._error(required)))
        if rest.max_size:
            search = new_search(Beside(scorer, required), rest) if required else whole
            stop = self._run(problem.selector, search, clock)
            found = search.best or search.best_single
            if problem.mean_budget is None:
                self._earlier[found.members] = None
            if required:
                whole._keep(whole._candidate([*required, *found.members], found.error))
        best = whole.best or whole.best_single

        # The best of all sizes mostly has a quorum. Only if not is the search repeated, among those that do.
        quorum = scorer.pool.quorum
        if len(best.members) < quorum <= len(required) + rest.max_size:
            evaluations = search.evaluations
            search = _search_for_quorum(new_search, whole, best, rest)
            stop = self._run(problem.selector, search, clock)
            found = search.best or search.best_single
            members = [*required, *found.members]
            best = whole.best = whole._candidate(members, whole._error(members))
            search.evaluations += evaluations

        single, bound = whole.best_single, search.bound
        if budget.max_size < seats:
            # Larger affordable ensembles were never open to the selector, so its claims do not cover them.
            stop, bound = Stop("size-limit" if stop.optimal else stop.reason), None
        may_stand_alone = quorum == 1 and set(required) <= set(single.members)
        is_contested = scorer.surrogate and may_stand_alone and best.members != single.members
        if is_contested and scorer.prefers_single(best.members, single.members):
            best = single
        if stop.optimal and search.best and best is whole.best:
            bound = best.error
        else:
            stop = Stop(stop.reason)
            bound = _own_bound(scorer, budget, seats, clock) if bound is None else bound
        bound = None if bound is None else min(bound, best.error)
        trail = [rival for rival in whole._trail if len(rival.members) >= quorum]
        return Solution(scorer, budget, best, single, stop, bound, search.evaluations, trail)

    def _run(self, selector: Selector, search: Search, clock: Clock) -> Stop:
        if reason := selector.declines(search):
            raise DeclinedError(f"the selector {selector.kind!r} declines: {reason}")
        for members in self._earlier:
            if search.budget.fits(members):
                search._keep(search._candidate(members, search._error(members)))
        try:
            with watched_by(search._watch):
                stop = selector.run(search)
        except SearchEnded as ended:
            return Stop(ended.reason)
        except KeyboardInterrupt:
            clock.interrupted = True
            return Stop(INTERRUPTED)
        if not isinstance(stop, Stop):
            raise VotesackError(
                f"the selector {selector.kind!r} must return a plugin.Stop, not {quoted(stop)}"
            )
        return stop


def _search_for_quorum(
    new_search: Callable[[Scorer, Budget], Search], whole: Search, best: Candidate, rest: Budget
) -> Search:
    """A search in `rest` that penalises too few members. It starts with enough, since time may be up."""
    quorum = whole.pool.quorum
    size = quorum - len(rest.required)
    chosen = [member for member in best.members if member not in rest.required]
    start = filled_up(rest, chosen, size) or filled_up(rest, [], size)
    # Whatever the scale of the errors, no ensemble without a quorum can then beat the start.
    penalty = 1 + (abs(whole._error([*rest.required, *start]) - best.error) if start else 0)
    search = new_search(Beside(whole.scorer, rest.required, quorum, penalty), rest)
    if start:
        search._keep(search._candidate(start, search._error(start)))
    return search


def _require_one_within(mean_budget: float, pool: Pool, budget: Budget) -> None:
    cheapest = budget.affordable[pool.mean_cost[budget.affordable].argmin()]
    if pool.mean_cost[cheapest] > mean_budget * (1 + FIT_TOLERANCE):
        raise VotesackError(
            f"mean_budget: {mean_budget:.10g} is less than the cheapest member costs: "
            f"{quoted(pool.names[cheapest])} at {pool.mean_cost[cheapest]:.10g}"
        )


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
