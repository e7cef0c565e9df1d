"""The best ensemble across budgets, and the cheapest that reaches an accuracy."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Unpack

import numpy as np
from pydantic import Field

from votesack._api.options import Options, taking_options
from votesack._api.result import Result
from votesack._api.selection import Selection
from votesack._api.settings import Settings, settings_for
from votesack._data.budget import Budget
from votesack._data.pool import Pool
from votesack._evaluate.estimate import Estimate
from votesack._formats.members import read_pool
from votesack._formats.tables.table import TableSource
from votesack._plugin.config import Config, as_user_error
from votesack._plugin.errors import VotesackError
from votesack._search.clock import Clock, running_clock
from votesack._search.search import Progress, tied
from votesack._search.solve import Solution

# Far enough below a cost that the allowance for rounding does not reach it.
_JUST_BELOW = 1 - 1e-8
# Without proofs, budgets closer than this tell only of the search's luck.
_FINEST_UNPROVED = 1.1
_MOST_STEPS_TO_TARGET = 100


class _Request(Config):
    target: Annotated[float, Field(gt=0, le=1)] | None
    steps: Annotated[int, Field(ge=2, le=1000)] | None


@dataclass
class _Probe:
    budget: float
    settings: Settings
    solution: Solution
    accuracy: float | None
    error: float
    estimate: Estimate | None = None

    @property
    def cost(self) -> float:
        return self.solution.best.cost

    @property
    def credible_accuracy(self) -> float:
        return self.estimate.accuracy if self.estimate else self.accuracy or 0.0


@taking_options
def frontier(
    members: TableSource | Pool,
    budget: float | Mapping[str, float] | None = None,
    *,
    votes: TableSource | None = None,
    truth: TableSource | None = None,
    target: float | None = None,
    steps: int | None = None,
    progress: Callable[[Progress], None] | None = None,
    **options: Unpack[Options],
) -> list[Result]:
    """The best ensembles by rising cost, each better than the one before. Other arguments are `select`'s.

    Args:
        budget: The highest cost to look at. Limits on other columns hold for every ensemble.
        target: Return only the cheapest ensemble that reaches this accuracy; by its estimate, if it has one.
        steps: The most budgets to try: by default 40, or 10 with estimates. Each new one goes into the
            widest gap, so a short frontier is found whole. With votes, as many more may go to the costs
            of single members that beat it.

    >>> pool = {"name": list("abc"), "accuracy": [0.8, 0.8, 0.8]}
    >>> [(result.cost, round(result.accuracy, 3)) for result in frontier(pool)]
    [(1.0, 0.8), (3.0, 0.896)]
    """
    with as_user_error():
        request = _Request.model_validate({"target": target, "steps": steps})
    settings = settings_for(members, votes, budget=budget, **options)
    pool = read_pool(members, votes, truth)
    with running_clock() as clock:
        sweep = _Sweep(Selection(pool, settings, clock, progress), settings, clock)
        probes = sweep.whole(request.steps) if request.target is None else [sweep.cheapest(request.target)]
        return [sweep.selection.result(probe.settings, probe.solution, probe.estimate) for probe in probes]


class _Sweep:
    def __init__(self, selection: Selection, settings: Settings, clock: Clock) -> None:
        self.selection, self._settings, self._clock = selection, settings, clock
        pool = selection.scorer.pool
        costs = pool.costs("cost")[Budget(pool, settings.limits).affordable]
        self._lowest = float(costs.min())
        self._highest = min(math.fsum(costs), settings.limits.get("cost", math.inf))
        # Stands in for a budget of 0 on the logarithmic scale.
        self._floor = float(costs[costs > 0].min(initial=self._highest or 1)) / 2
        self._probes: list[_Probe] = []

    def whole(self, steps: int | None) -> list[_Probe]:
        validating = self.selection.validation is not None
        steps = steps or (10 if validating else 40)
        deadline = self._settings.time_limit * (0.35 if validating else 1)
        for budget in (self._lowest, self._highest):
            self._probe(budget, self._share(deadline, 4))
        while len(self._probes) < steps and self._may_go_on(deadline):
            gaps = [gap for pair in pairwise(self._probes) if (gap := self._gap(*pair))]
            if not gaps:
                break
            self._probe(max(gaps)[1], self._share(deadline, (steps - len(self._probes)) / 3))

        self._probe_singles(deadline, most=steps)

        kept: list[_Probe] = []
        for probe in sorted(
            self._probes, key=lambda probe: (probe.cost, probe.error, not probe.solution.stop.optimal)
        ):
            if not kept or (probe.error < kept[-1].error and not tied(probe.error, kept[-1].error)):
                kept.append(probe)
        # Dearer ensembles take longer to find, so what the cheap ones leave over goes to them.
        for place, probe in enumerate(kept):
            share = self._share(self._settings.time_limit, (len(kept) - place + 1) / 2)
            probe.estimate = self.selection.estimate(probe.settings, share)
        return kept

    def cheapest(self, target: float) -> _Probe:
        def reaches(budget: float, parts: float) -> bool:
            deadline = self._share(self._settings.time_limit, parts)
            probe = self._probe(budget, self._share(deadline, 3 if self.selection.validation else 1))
            if probe.accuracy is None:
                raise VotesackError("target: this objective has no accuracy to reach")
            probe.estimate = self.selection.estimate(probe.settings, deadline)
            return probe.credible_accuracy >= target * (1 - 1e-12)

        # From the bottom up: small budgets are quick, and the largest may be far more than is needed.
        budget, below = self._lowest, None
        # Estimates need not rise with the budget, so the steps must not pass over a member that is enough.
        enough = [cost for cost, accuracy in self._singles() if accuracy >= target * (1 - 1e-12)]
        while not reaches(budget, 4):
            below = self._probes[-1]
            if budget >= self._highest:
                best = max(self._probes, key=lambda probe: probe.credible_accuracy)
                raise VotesackError(
                    f"target: no ensemble was found that reaches {target:.2%}; the best has "
                    f"{best.credible_accuracy:.2%}, at cost {best.cost:.6g}"
                )
            in_time = self._may_go_on(self._settings.time_limit)
            step = 4 * max(budget, self._floor) if in_time else math.inf
            budget = min(step, self._highest, *(cost for cost in enough if cost > budget))
        above = self._probes[-1]
        while (
            below and len(self._probes) < _MOST_STEPS_TO_TARGET and self._may_go_on(self._settings.time_limit)
        ):
            if not (gap := self._gap(below, above)):
                break
            reached = reaches(gap[1], 3)
            probe = next(other for other in self._probes if other.budget == gap[1])
            below, above = (below, probe) if reached else (probe, above)
        return above

    def _probe_singles(self, deadline: float, most: int) -> None:
        """Try the cost of each single member that beats everything found at that cost."""
        for cost, accuracy in self._singles():
            found = max((other.accuracy or 0 for other in self._probes if other.cost <= cost), default=0)
            if most and accuracy > found + 1e-12 and not self._clock.interrupted:
                most -= 1
                self._probe(cost, self._share(deadline, 3))

    def _singles(self) -> list[tuple[float, float]]:
        """Affordable members' costs and accuracies, cheapest first, where ensembles are scored on votes."""
        scorer = self.selection.scorer
        if scorer.basis != "measured" or scorer.pool.votes is None:
            return []
        pool, members = scorer.pool, Budget(scorer.pool, self._settings.limits).affordable
        members = members[np.lexsort((-pool.accuracy[members], pool.cost[members]))]
        return list(zip(pool.cost[members].tolist(), pool.accuracy[members].tolist(), strict=True))

    def _gap(self, lower: _Probe, upper: _Probe) -> tuple[float, float] | None:
        """The ratio of the budgets between two probes that may hide a better ensemble, and the one to try."""
        low, high = max(lower.budget, self._floor), upper.cost * _JUST_BELOW
        proved = upper.solution.stop.optimal and not self.selection.scorer.surrogate
        if high <= low * (1 if proved else _FINEST_UNPROVED):
            return None
        # Where a try has found nothing new, or little is left, one just below the next ensemble settles it.
        barren = (
            lower.budget > lower.cost * 1.3 and sum(other.cost == lower.cost for other in self._probes) > 1
        )
        middle = float(np.sqrt(low) * np.sqrt(high))
        return high / low, high if proved and (barren or high < low * 1.3) else middle

    def _probe(self, budget: float, deadline: float) -> _Probe:
        others = {column: limit for column, limit in self._settings.limits.items() if column != "cost"}
        settings = self._settings.model_copy(
            update={"budget": {"cost": budget, **others} if others else budget}
        )
        solution, scorer = self.selection.solve(settings, deadline), self.selection.scorer
        accuracy = scorer.accuracy(solution.best.members)
        error = 1 - accuracy if scorer.surrogate and accuracy is not None else solution.best.error
        probe = _Probe(budget, settings, solution, accuracy, error)
        self._probes = sorted([*self._probes, probe], key=lambda probe: probe.budget)
        return probe

    def _share(self, deadline: float, parts: float) -> float:
        """The deadline for one of `parts` equal shares of the time that is left."""
        now = self._clock.seconds
        return now + (deadline - now) / max(1, parts)

    def _may_go_on(self, deadline: float) -> bool:
        return self._clock.seconds < deadline and not self._clock.interrupted
