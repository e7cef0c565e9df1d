"""Which budgets a frontier tries, and how they share the time."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from votesack._api.result import Result
from votesack._api.selection import Selection
from votesack._api.settings import Settings
from votesack._data.budget import Budget
from votesack._evaluate.estimate import Estimate
from votesack._plugin.errors import VotesackError
from votesack._search.clock import INTERRUPTED, TIME_LIMIT, Clock
from votesack._search.search import tied
from votesack._search.solve import Solution

# Far enough below a cost that the allowance for rounding does not reach it.
_JUST_BELOW = 1 - 1e-8
# Without proofs, budgets closer than this tell only of the search's luck.
_FINEST_UNPROVED = 1.1
_MOST_STEPS_TO_TARGET = 100
_COARSE_RATIO = 4

_UNFINISHED = "The time limit cut the frontier short, so better ensembles may lie between or beyond these."
_MAYBE_CHEAPER = "The time limit cut the search short, so a cheaper ensemble may reach the target."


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

    @property
    def cut_short(self) -> bool:
        return self.solution.stop.reason in (TIME_LIMIT, INTERRUPTED) or bool(
            self.estimate and self.estimate.hurried
        )


class Sweep:
    def __init__(self, selection: Selection, settings: Settings, clock: Clock) -> None:
        self._selection, self._settings, self._clock = selection, settings, clock
        pool = selection.scorer.pool
        self._column = pool._cost_column
        costs = pool.costs(self._column)[Budget(pool, settings.limits).affordable]
        self._lowest = float(costs.min())
        self._highest = min(math.fsum(costs), settings.limits.get(self._column, math.inf))
        # Stands in for a budget of 0 on the logarithmic scale.
        self._floor = float(costs[costs > 0].min(initial=self._highest or 1)) / 2
        self._probes: list[_Probe] = []

    def whole(self, steps: int | None) -> list[Result]:
        validating = self._selection.validation is not None
        steps = steps or (10 if validating else 40)
        deadline = self._settings.time_limit * (0.35 if validating else 1)
        ladder = self._ladder(max(2, steps // 2))
        for place, budget in enumerate(ladder):
            self._probe(budget, self._share(deadline, len(ladder) - place + 1))
        while len(self._probes) < steps and (gaps := self._gaps()) and self._may_go_on(deadline):
            self._probe(max(gaps)[1], self._share(deadline, (steps - len(self._probes)) / 3))
        unfinished = len(self._probes) < steps and bool(self._gaps())
        self._probe_singles(deadline, most=steps)
        for left, probe in reversed(
            list(enumerate([probe for probe in self._probes if probe.cut_short][::-1], 1))
        ):
            if self._may_go_on(deadline):
                self._probe(probe.budget, self._share(deadline, left))
        unfinished |= any(probe.cut_short for probe in self._probes)

        kept: list[_Probe] = []
        for probe in sorted(
            self._probes, key=lambda probe: (probe.cost, probe.error, not probe.solution.stop.optimal)
        ):
            if not kept or (probe.error < kept[-1].error and not tied(probe.error, kept[-1].error)):
                kept.append(probe)
        # Dearer ensembles take longer to find, so what the cheap ones leave over goes to them.
        for place, probe in enumerate(kept):
            share = self._share(self._settings.time_limit, (len(kept) - place + 1) / 2)
            probe.estimate = self._selection.estimate(probe.settings, share)
        return [self._result(probe, [_UNFINISHED] * unfinished) for probe in kept]

    def cheapest(self, target: float) -> Result:
        limit = self._settings.time_limit

        def reaches(budget: float) -> tuple[_Probe, bool]:
            probe = self._probe(budget, self._share(limit, 4))
            if probe.accuracy is None:
                raise VotesackError("target: this objective has no accuracy to reach")
            # An estimate is dear, and is hardly above a figure that was measured on the selecting rows.
            if self._selection.scorer.basis != "measured" or probe.accuracy >= target - 0.01:
                probe.estimate = self._selection.estimate(probe.settings, self._share(limit, 1.5))
            return probe, probe.credible_accuracy >= target * (1 - 1e-12)

        # From the bottom up: small budgets are quick, and the largest may be far more than is needed.
        budget, below = self._lowest, None
        # Estimates need not rise with the budget, so the steps must not pass over a member that is enough.
        enough = [cost for cost, accuracy in self._singles() if accuracy >= target * (1 - 1e-12)]
        while not (tried := reaches(budget))[1]:
            below = tried[0]
            if budget >= self._highest:
                raise VotesackError(self._unreached(target))
            step = _COARSE_RATIO * max(budget, self._floor) if self._may_go_on(limit) else math.inf
            budget = min(step, self._highest, *(cost for cost in enough if cost > budget))
        above = tried[0]
        while below and (gap := self._gap(below, above)) and len(self._probes) < _MOST_STEPS_TO_TARGET:
            if not self._may_go_on(limit):
                return self._result(above, [_MAYBE_CHEAPER])
            probe, reached = reaches(gap[1])
            below, above = (below, probe) if reached else (probe, above)
        doubtful = any(probe.cut_short for probe in self._probes if probe.budget < above.budget)
        return self._result(above, [_MAYBE_CHEAPER] * doubtful)

    def _unreached(self, target: float) -> str:
        best = max(self._probes, key=lambda probe: probe.credible_accuracy)
        where = " on the examples used to select" * (
            not best.estimate and self._selection.scorer.basis == "measured"
        )
        found = f"{best.credible_accuracy:.2%}{where}, at cost {best.cost:.6g}"
        if any(probe.cut_short for probe in self._probes):
            return (
                f"target: the time limit cut the search short before it reached {target:.2%}, which "
                f"may still be "
                f"possible; raise time_limit. The best so far has {found}"
            )
        return f"target: no ensemble was found that reaches {target:.2%}; the best has {found}"

    def _result(self, probe: _Probe, notes: list[str]) -> Result:
        result = self._selection.result(probe.settings, probe.solution, probe.estimate)
        return result.model_copy(update={"notes": [*result.notes, *notes]})

    def _ladder(self, most: int) -> list[float]:
        """The whole range in even ratios, cheapest first, so that each search starts from the one before."""
        start = max(self._lowest, self._floor)
        rungs = 1 + math.ceil(
            (math.log(max(self._highest, start)) - math.log(start)) / math.log(_COARSE_RATIO)
        )
        between = np.geomspace(start, max(self._highest, start), min(most, rungs))[1:-1].tolist()
        return list(dict.fromkeys([self._lowest, *between, self._highest]))

    def _probe_singles(self, deadline: float, most: int) -> None:
        """Try the cost of each single member that beats everything found at that cost."""
        for cost, accuracy in self._singles():
            found = max((probe.accuracy or 0 for probe in self._probes if probe.cost <= cost), default=0)
            if most and accuracy > found + 1e-12 and not self._clock.interrupted:
                most -= 1
                self._probe(cost, self._share(deadline, 3))

    def _singles(self) -> list[tuple[float, float]]:
        """Affordable members' costs and accuracies, cheapest first, where ensembles are scored on votes."""
        scorer = self._selection.scorer
        if scorer.basis != "measured" or scorer.pool.votes is None:
            return []
        pool, members = scorer.pool, Budget(scorer.pool, self._settings.limits).affordable
        members = members[np.lexsort((-pool.accuracy[members], pool.cost[members]))]
        return list(zip(pool.cost[members].tolist(), pool.accuracy[members].tolist(), strict=True))

    def _gaps(self) -> list[tuple[float, float]]:
        return [gap for pair in pairwise(self._probes) if (gap := self._gap(*pair))]

    def _gap(self, lower: _Probe, upper: _Probe) -> tuple[float, float] | None:
        """The ratio of the budgets between two probes that may hide a better ensemble, and the one to try."""
        low, high = max(lower.budget, self._floor), upper.cost * _JUST_BELOW
        proved = upper.solution.stop.optimal and not self._selection.scorer.surrogate
        if high <= low * (1 if proved else _FINEST_UNPROVED):
            return None
        # Where a try has found nothing new, or little is left, one just below the next ensemble settles it.
        barren = (
            lower.budget > lower.cost * 1.3 and sum(probe.cost == lower.cost for probe in self._probes) > 1
        )
        middle = float(np.sqrt(low) * np.sqrt(high))
        return high / low, high if proved and (barren or high < low * 1.3) else middle

    def _probe(self, budget: float, deadline: float) -> _Probe:
        limits = {self._column: budget, **self._settings.limits} | {self._column: budget}
        settings = self._settings.model_copy(
            update={"budget": budget if list(limits) == ["cost"] else limits}
        )
        solution, scorer = self._selection.solve(settings, deadline), self._selection.scorer
        accuracy = scorer.accuracy(solution.best.members)
        error = 1 - accuracy if scorer.surrogate and accuracy is not None else solution.best.error
        probe = _Probe(budget, settings, solution, accuracy, error)
        others = (other for other in self._probes if other.budget != budget)
        self._probes = sorted([*others, probe], key=lambda probe: probe.budget)
        return probe

    def _share(self, deadline: float, parts: float) -> float:
        """The deadline for one of `parts` equal shares of the time that is left."""
        now = self._clock.seconds
        return now + (deadline - now) / max(1, parts)

    def _may_go_on(self, deadline: float) -> bool:
        return self._clock.seconds < deadline and not self._clock.interrupted
