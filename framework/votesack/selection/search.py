"""The papers' learner: an objective scores subsets of the pool, and a selector searches them."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from votesack.data.budget import Budget
from votesack.data.types import Floats, Ints, Members
from votesack.errors import DeclinedError, VotesackError, quoted
from votesack.plugin.clock import current_clock, time_limited
from votesack.plugin.learner import Fit, Goal
from votesack.plugin.objective import BatchScoring, Bounding, Counting, Scorer, Screening
from votesack.plugin.rule import Rule
from votesack.plugin.selector import Candidate, Enumerating, Proving, Search, Searching, Selector, Stop
from votesack.selection.solution import Figures, Solution

_SECONDS_FOR_BOUND = 0.5


class SubsetSearch(Fit):
    """Runs the selector under each budget, and decides what may be claimed about its answer.

    Each search starts from the answers for earlier budgets.
    """

    def __init__(self, scorer: Scorer, goal: Goal, selector: Selector) -> None:
        super().__init__(scorer.pool, goal)
        self.scorer = scorer
        self.note = scorer.note
        self.basis = scorer.basis
        self.details = scorer.details
        self._selector = selector
        self._earlier: dict[tuple[int, ...], None] = {}

    def lone_rule(self, member: int) -> Rule:
        return self.scorer.lone_rule(member)

    def lone_losses(self, members: Ints) -> Floats:
        losses = self.scorer.lone_errors(members)
        return np.array([self.scorer.error([member]) for member in members]) if losses is None else losses

    def policy(self, budget: Budget) -> Solution:
        scorer, required, quorum = self.scorer, budget.required, self.pool.quorum
        if len(required) > (scorer.max_size or len(required)):
            raise VotesackError(
                f"constraints: they require {len(required)} members, and the objective can score "
                f"{scorer.max_size}"
            )
        seats = budget.whole.max_size
        rest = budget.with_at_most(scorer.max_size)
        whole = search = Search(scorer, budget.whole.with_at_most(scorer.max_size), self.goal.seed)
        stop = Stop("proved", optimal=True)
        if required:
            whole.start_from(required)
        if rest.max_size:
            search = Search(Beside(scorer, required), rest, self.goal.seed) if required else whole
            stop, found = self._run(search)
            if self._selector.is_baseline:
                whole.best = None
            else:
                self._earlier[found.members] = None
            if required or self._selector.is_baseline:
                whole.start_from([*required, *found.members], found.error)
        best = whole.best or whole.best_single
        # The best of all sizes mostly has a quorum. Only if not is the search repeated, among those that do.
        if len(best.members) < quorum <= len(required) + rest.max_size:
            evaluations = search.evaluations
            search = self._search_for_quorum(best, rest)
            stop, found = self._run(search)
            best = whole.best = whole.start_from([*required, *found.members])
            search.evaluations += evaluations
        bound = search.bound
        if whole.budget.max_size < seats:
            # Larger affordable ensembles were never open to the selector, so its claims do not cover them.
            stop, bound = Stop("size-limit" if stop.optimal else stop.reason), None
        single = whole.best_single
        may_stand_alone = quorum == 1 and set(required) <= set(single.members)
        is_contested = scorer.surrogate and may_stand_alone and best.members != single.members
        if (
            is_contested
            and not self._selector.is_baseline
            and scorer.prefers_single(best.members, single.members)
        ):
            best = single
        if stop.optimal and search.best and best.members == (whole.best or single).members:
            bound = best.error
        else:
            stop = Stop(stop.reason)
            bound = self._own_bound(whole.budget, seats) if bound is None else bound
        figures = self.figures(best.members)
        return Solution(
            best.members,
            scorer.rule(best.members),
            figures.value,
            remarks=partial(scorer.remarks, best.members),
            single=single.members[0],
            stop=stop,
            figures=figures,
            minimised=best.error,
            bound=None if bound is None else min(bound, best.error),
            evaluations=search.evaluations,
            rivals=[rival for rival in whole.trail if len(rival.members) >= quorum],
        )

    def figures(self, members: Members) -> Figures:
        """As the objective computes them."""
        scorer = self.scorer
        accuracy = scorer.accuracy(members)
        error = 1 - accuracy if scorer.surrogate and accuracy is not None else scorer.error(members)
        if scorer.pool.scores and scorer.metric and accuracy is not None:
            error = scorer.metric.loss(accuracy)
        return Figures(accuracy, error, scorer.value(members))

    def _run(self, search: Search) -> tuple[Stop, Candidate]:
        selector = self._selector
        if reason := selector.declines(search):
            raise DeclinedError(f"the selector {selector.kind!r} declines: {reason}")
        for members in filter(search.budget.fits, self._earlier):
            search.start_from(members)
        clock = current_clock()
        clock.ended_by = None
        with time_limited(search.progress):
            stop = selector.run(search)
        if clock.ended_by:
            stop = Stop(clock.ended_by)
        elif not isinstance(stop, Stop):
            raise VotesackError(
                f"the selector {selector.kind!r} must return a plugin.Stop, not {quoted(stop)}"
            )
        return stop, search.best or search.best_single

    def _search_for_quorum(self, best: Candidate, rest: Budget) -> Search:
        """A search that penalises too few members. It starts with enough, since time may be up."""
        quorum = self.pool.quorum
        size = quorum - len(rest.required)
        chosen = [member for member in best.members if member not in rest.required]
        start = _filled_up(rest, chosen, size) or _filled_up(rest, [], size)
        # Whatever the scale of the errors, no ensemble without a quorum can then beat the start.
        penalty = 1 + (abs(self.scorer.error([*rest.required, *start]) - best.error) if start else 0)
        search = Search(Beside(self.scorer, rest.required, quorum, penalty), rest, self.goal.seed)
        if start:
            search.start_from(start)
        return search

    def _own_bound(self, budget: Budget, seats: int) -> float | None:
        """The objective's bound, if it can score that size, and quickly: time may be up already."""
        if (bounding := self.scorer.offered(Bounding)) is None:
            return None
        if seats <= budget.max_size:
            clock = current_clock()
            clock.deadline = clock.seconds + _SECONDS_FOR_BOUND
            with time_limited():
                return bounding.bound([], budget.affordable, seats)
        return 0.0 if self.scorer.offered(Counting) else None


def _filled_up(budget: Budget, members: Sequence[int], size: int) -> list[int] | None:
    """These members, and those that take least of the budget, up to `size`. None if that does not fit."""
    members = list(members)
    shares = (budget.costs / np.where(budget.ceilings > 0, budget.ceilings, np.inf)).sum(axis=1)
    while len(members) < size:
        if not (joiners := budget.additions(members)).size:
            return None
        members.append(int(joiners[shares[joiners].argmin()]))
    return members


class Beside(Scorer):
    """Scores the members that may join the required ones, so that selectors need know of no such thing.

    error(S) = inner.error(required + S) + penalty · (the members that are missing from the quorum)
    """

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
