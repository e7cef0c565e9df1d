"""Meets requirements on latency, with any learner: it tightens the budget until the choice is in time.

Each choice is replayed on the recorded seconds. If the first is too slow, even with all its members asked at
once, then each of these limits is tightened in turn, by bisection, and the best choice that is in time wins:

- the members' total lateness, for asking them at once. The chance that one is late is at most the sum;
- the slowest member that may be chosen;
- the mean budget, so that a cascade passes fewer examples on.

No truth plays a part in a latency, so it needs no held-out examples.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from votesack.data.types import Floats
from votesack.errors import VotesackError, listed
from votesack.plugin.clock import current_clock
from votesack.plugin.learner import Fit
from votesack.plugin.requirement import Requirement
from votesack.policy.ensemble import recorded_setups
from votesack.policy.latency import Latency
from votesack.policy.replay import in_cheapest_order
from votesack.policy.requirements import Finding, on_latency
from votesack.selection.solution import Judge, NoChoiceError, Solution, Terms, is_over
from votesack.settings import Settings

_TRIES = 3
# A lateness of 1 is a lone member's at the limit. The first try leaves room for the interval. Members that
# are late on the same examples may total more, but hardly so much.
_FIRST_LATENESS, _MOST_LATENESS = 0.8, 4.0
_JUST_BELOW = 0.999


class Timed(NamedTuple):
    """A choice, the terms that it was made under, and how long it takes."""

    terms: Terms
    solution: Solution
    findings: list[Finding]

    @property
    def shortfall(self) -> float:
        return sum(found.shortfall for found in self.findings)


class _Limit(NamedTuple):
    """One way to tighten the terms, which must be between `low` and `high` to be of any use."""

    terms_at: Callable[[float], Terms]
    used_by: Callable[[Solution], float]
    low: float
    high: float
    first: float


class LatencyRequirements:
    """Finds a fit's best choice that is in time."""

    def __init__(self, fit: Fit, judge: Judge, settings: Settings, *, is_vote: bool) -> None:
        self._fit = fit
        self._judge = judge
        self._is_vote = is_vote
        self._pool = pool = fit.pool
        self._requirements = [own for own in map(Requirement.of, settings.require) if own.is_latency]
        allowed = settings.budget_for(pool).whole.affordable.tolist()
        samples = [sample for member in allowed for sample in pool.samples_of(member)]
        if lacking := [pool.names[member] for member in samples if pool.call_seconds(member) is None]:
            remedy = "" if len(lacking) == len(samples) else ". Add those, or `exclude` the members"
            raise VotesackError(
                f"require: '{self._requirements[0]}' needs the time of each call, in columns `NAME_seconds` "
                f"as `record` writes them, and there are none for {listed(lacking, 5)}{remedy}"
            )
        setups = recorded_setups(pool, [pool.names[member] for member in samples]) or {}
        self._may_ask_at_once = not any(setup.goes_by_time for setup in setups.values())

        # By member, asked alone: its figure over the limit, how late it is, and how far from being met.
        self._slowness, self._lateness, self._shortfalls = np.zeros((3, len(pool)))
        for member in samples:
            alone = Latency.alone(pool, member)
            self._slowness[member] = max(alone.value(own.quantile) / own.limit for own in self._requirements)
            self._lateness[member] = max(_lateness(own, alone) for own in self._requirements)
            self._shortfalls[member] = sum(on_latency(own, alone).shortfall for own in self._requirements)
        self.is_slow = (self._shortfalls > 0).astype(float)

    @classmethod
    def of(cls, fit: Fit, judge: Judge, settings: Settings, *, is_vote: bool) -> "LatencyRequirements | None":
        has_any = any(Requirement.of(text).is_latency for text in settings.require or ())
        return cls(fit, judge, settings, is_vote=is_vote) if has_any else None

    def best(self, settings: Settings, deadline: float) -> Timed:
        """The best choice that is in time, or else the nearest."""
        terms = Terms(settings, slow=self.is_slow)
        first = self._timed(terms, terms.solved(self._fit, self._judge, deadline))
        tried = [first]
        if first.shortfall and self._may_ask_at_once:
            with suppress(NoChoiceError):
                tried.append(self._timed(replace(terms, at_once=True), first.solution))
        if not tried[-1].shortfall:
            return tried[-1]
        for limit in self._limits(terms, first.solution):
            tried += self._bisected(limit, deadline)
        tried += self._fewest(terms, deadline)
        best = min(tried, key=self._rank)
        if best.terms.at_once and not best.shortfall:
            # Asking only as needed costs less, if it is in time too.
            thrifty = self._timed(replace(best.terms, at_once=False), best.solution)
            return best if thrifty.shortfall else thrifty
        return best

    def _limits(self, terms: Terms, first: Solution) -> Iterator[_Limit]:
        pool, mean_budget = self._pool, terms.settings.mean_budget
        allowed = terms.budget_for(pool).whole.affordable

        def on_total(start: Terms, amounts: Floats, high: float) -> _Limit:
            def total(solution: Solution) -> float:
                return float(amounts[list(solution.members)].sum())

            high = min(high, total(first)) if self._is_vote else high
            low = float(amounts[allowed].min())
            return _Limit(lambda most: start.capped(amounts, most), total, low, high, _FIRST_LATENESS)

        def slowest(solution: Solution) -> float:
            return float(self._slowness[list(solution.members)].max())

        def without_slower(most: float) -> Terms:
            return terms.capped((self._slowness > most).astype(float), 0)

        if self._may_ask_at_once and not pool.scores:
            together = replace(terms.capped(self.is_slow, 0), at_once=True)
            paid_for = together if mean_budget is None else together.capped(pool.mean_cost, mean_budget)
            yield on_total(paid_for, self._lateness, _MOST_LATENESS)
        else:
            yield on_total(terms, self._slowness, _MOST_LATENESS)
        if not self._is_vote:
            yield _Limit(without_slower, slowest, self._slowness[allowed].min(), slowest(first), 1)
        if mean_budget is not None and first.mean_cost:
            cheapest = float(pool.mean_cost[allowed].min())
            yield _Limit(
                lambda most: replace(terms, mean=most),
                lambda solution: solution.mean_cost or 0,
                cheapest,
                first.mean_cost,
                (cheapest + first.mean_cost) / 2,
            )

    def _bisected(self, limit: _Limit, deadline: float) -> Iterator[Timed]:
        low, high = limit.low, limit.high
        most = min(limit.first, high * _JUST_BELOW)
        for _ in range(_TRIES):
            if not (low <= most < high and current_clock().is_before(deadline)):
                return
            try:
                terms = limit.terms_at(most)
                yield (timed := self._timed(terms, terms.solved(self._fit, self._judge, deadline)))
            except NoChoiceError:
                low = most
            else:
                low, high = (
                    (low, min(most, limit.used_by(timed.solution))) if timed.shortfall else (most, high)
                )
            most = (low + high) / 2

    def _fewest(self, terms: Terms, deadline: float) -> Iterator[Timed]:
        """No more members than the settings call for: the best that are in time, or else the nearest."""
        given = terms.budget_for(self._pool)
        size = max(self._pool.quorum, len(given.required))
        free = np.setdiff1d(given.whole.affordable, given.required)
        shortfalls = np.sort(self._shortfalls[free[self._pool.mean_cost[free] <= given.mean_ceiling]])
        are_out = self._shortfalls > shortfalls[: size - len(given.required)].max(initial=0)
        are_out[given.required] = False
        few = terms.capped(are_out.astype(float), 0).capped(np.ones(len(self._pool)), size)
        with suppress(NoChoiceError):
            yield self._timed(few, solution := few.solved(self._fit, self._judge, deadline))
            if size > 1 and self._may_ask_at_once:
                yield self._timed(replace(few, at_once=True), solution)

    def _timed(self, terms: Terms, solution: Solution) -> Timed:
        pool = self._pool
        if len(solution.members) < pool.quorum:
            raise NoChoiceError(f"quorum: no ensemble of {pool.quorum} members was found")
        if terms.at_once and is_over(terms.budget_for(pool), pool.mean_cost[list(solution.members)].sum()):
            raise NoChoiceError("mean_budget: it does not pay for asking these members at once")
        ensemble = terms.ensemble(self._fit, solution)
        ensemble = ensemble.replaced(recorded_with=recorded_setups(pool, ensemble.members))
        latency = Latency.of(in_cheapest_order(ensemble, pool).service, pool)
        assert latency is not None
        return Timed(terms, solution, [on_latency(own, latency) for own in self._requirements])

    def _rank(self, timed: Timed) -> tuple[float, ...]:
        """Those that are in time go by the metric. Those that cannot be bounded go by their seconds."""
        if timed.shortfall:
            return timed.shortfall, sum(found.value for found in timed.findings)
        solution = timed.solution
        return 0, solution.minimised or 0 if solution.value is None else self._fit.metric.loss(solution.value)


def _lateness(requirement: Requirement, alone: Latency) -> float:
    """An amount that roughly adds up over members that are asked at once, and is 1 at the limit."""
    if requirement.quantile is None:
        # The slowest of several is near the norm of their times.
        return (alone.value(None) / requirement.limit) ** 2
    return alone.share_over(requirement.limit) / (1 - requirement.quantile)
