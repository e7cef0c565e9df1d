"""Which budgets a frontier tries, and how they share the time. `cascade_sweep` adapts it to mean budgets."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from votesack._api.result import Result
from votesack._api.selection import Selection
from votesack._api.settings import Settings
from votesack._api.targets import Target
from votesack._data.types import Floats
from votesack._evaluate.estimate import Validated
from votesack._plugin.errors import VotesackError
from votesack._search.clock import INTERRUPTED, TIME_LIMIT, Clock
from votesack._search.search import tied
from votesack._search.solve import Solution
from votesack._serve.building import Ready

# Far enough below a cost that the allowance for rounding does not reach it.
_JUST_BELOW = 1 - 1e-8
# Without proofs, budgets closer than this tell only of the search's luck.
_FINEST_UNPROVED = 1.1
_MOST_STEPS_TO_TARGET = 100
_COARSE_RATIO = 4
# About how many budgets a search for a target tests: a few coarse steps, then four halvings.
_LOOKS = 8
# Of the time limit. The folds do the same work again, on two cores at best.
_SHARE_BEFORE_FOLDS = 0.35

_UNFINISHED = "The time limit cut the frontier short, so better ensembles may lie between or beyond these."
MAYBE_CHEAPER = "The time limit cut the search short, so a cheaper ensemble may reach the target."


@dataclass
class Probe:
    budget: float
    settings: Settings
    solution: Solution
    cost: float
    value: float | None
    error: float
    validated: Validated | None = None
    ready: Ready | None = None

    @property
    def credible_value(self) -> float:
        return self.validated.estimate.value if self.validated else self.value or 0.0

    @property
    def can_decide(self) -> bool:
        return len(self.solution.best.members) >= self.solution.scorer.pool.quorum

    @property
    def cut_short(self) -> bool:
        return self.solution.stop.reason in (TIME_LIMIT, INTERRUPTED) or bool(
            self.validated and self.validated.estimate.hurried
        )


class Sweep:
    def __init__(self, selection: Selection, settings: Settings, clock: Clock, steps: int | None) -> None:
        self._steps = steps
        self._selection, self._settings, self._clock = selection, settings, clock
        pool = selection.scorer.pool
        self._column, self._metric = pool._cost_column, selection.judge.metric
        self._costs = self._member_costs()
        budget, self._required = settings.problem.allowed(pool)
        self._affordable = budget.affordable
        costs = self._costs[self._affordable]
        self._highest = min(math.fsum(costs), self._limit())
        self._lowest = min(self._cheapest(), self._highest)
        # Stands in for a budget of 0 on the logarithmic scale.
        self._floor = float(costs[costs > 0].min(initial=self._highest or 1)) / 2
        self._probes: list[Probe] = []

    def _member_costs(self) -> Floats:
        return self._selection.scorer.pool.costs(self._column)

    def _limit(self) -> float:
        return self._settings.limits.get(self._column, math.inf)

    def _cheapest(self) -> float:
        """The cost of the required members, and of enough others for a quorum."""
        others = np.sort(self._costs[np.setdiff1d(self._affordable, self._required)])
        missing = max(0, self._selection.scorer.pool.quorum - len(self._required))
        return math.fsum([*self._costs[self._required], *others[:missing]])

    def whole(self) -> list[Result]:
        validating = self._selection.validation is not None
        steps = self._steps or (10 if validating else 40)
        deadline = self._end_of_probing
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

        kept = self._rising()
        # Dearer ensembles take longer to find, so what the cheap ones leave over goes to them.
        for place, probe in enumerate(kept):
            share = self._share(self._settings.time_limit, (len(kept) - place + 1) / 2)
            (probe.validated,) = self._selection.estimates([probe.settings], share)
        return self._results(kept, unfinished=unfinished)

    @property
    def _end_of_probing(self) -> float:
        return float(self._settings.time_limit) * (_SHARE_BEFORE_FOLDS if self._selection.validation else 1)

    def _rising(self) -> list[Probe]:
        """The probes that are better than all cheaper ones."""
        kept: list[Probe] = []
        # If none has enough members for the quorum, the result of the last one says so.
        deciding = [probe for probe in self._probes if probe.can_decide] or self._probes[-1:]
        for probe in sorted(
            deciding, key=lambda probe: (probe.cost, probe.error, not probe.solution.stop.optimal)
        ):
            if not kept or (probe.error < kept[-1].error and not tied(probe.error, kept[-1].error)):
                kept.append(probe)
        return kept

    def _results(self, kept: list[Probe], *, unfinished: bool) -> list[Result]:
        results = [self._result(probe, [_UNFINISHED] * unfinished) for probe in kept]
        if validated := {place: probe.validated for place, probe in enumerate(kept) if probe.validated}:
            best = min(validated.values(), key=lambda own: self._metric.loss(own.estimate.value))
            enough = next(place for place, own in validated.items() if own.is_within_noise_of(best))
            results[enough] = results[enough].model_copy(update={"cheapest_within_noise": True})
        return results

    def cheapest(self, target: Target) -> Result:
        limit = self._settings.time_limit
        # From the bottom up: small budgets are quick, and the largest may be far more than is needed.
        budget, below = self._lowest, None
        # Estimates need not rise with the budget, so the steps must not pass over a member that is enough.
        enough = [cost for cost, error in self._singles() if error <= target.allowed_loss]
        enough += [target.fallback[1]] if target.fallback else []
        while not (tried := self._try(target, budget))[1]:
            below = tried[0]
            if budget >= self._highest:
                raise VotesackError(self._unreached(target))
            step = _COARSE_RATIO * max(budget, self._floor) if self._may_go_on(limit) else math.inf
            budget = min(step, self._highest, *(cost for cost in enough if cost > budget))
        above = tried[0]
        while below and (gap := self._gap(below, above)) and len(self._probes) < _MOST_STEPS_TO_TARGET:
            if not self._may_go_on(limit):
                return target.described(self._result(above, [MAYBE_CHEAPER]), above.validated)
            probe, reached = self._try(target, gap[1])
            below, above = (below, probe) if reached else (probe, above)
        doubtful = any(probe.cut_short for probe in self._probes if probe.budget < above.budget)
        return target.described(self._result(above, [MAYBE_CHEAPER] * doubtful), above.validated)

    def _try(self, target: Target, budget: float) -> tuple[Probe, bool]:
        """The best ensemble within this budget, and whether it reaches the target."""
        limit, scorer = self._settings.time_limit, self._selection.scorer
        options = target.fallback[0] if target.fallback and budget >= target.fallback[1] else {}
        probe = self._probe(budget, self._share(limit, 4), **options)
        if probe.value is None:
            raise VotesackError("target: this objective has no accuracy to reach")
        # An estimate is dear, and is hardly above the same figure on the selecting rows.
        is_same_figure = scorer.basis == "measured" and scorer.pool._sampling.known is None
        if not is_same_figure or self._metric.loss(probe.value) <= target.allowed_loss + 0.01:
            (probe.validated,) = self._selection.estimates([probe.settings], self._share(limit, 1.5))
        members = list(probe.solution.best.members)
        return probe, probe.can_decide and target.is_reached(
            members, probe.credible_value, probe.validated, _LOOKS
        )

    def _unreached(self, target: Target) -> str:
        best = min(self._probes, key=lambda probe: self._metric.loss(probe.credible_value))
        where = " on the examples used to select" * (
            not best.validated and self._selection.scorer.basis == "measured"
        )
        pool = self._selection.scorer.pool
        stand_in = best.validated.estimate.stand_in if best.validated else pool._reading.stand_in
        where = f" agreement with {stand_in}{where}" if stand_in else where
        found = f"{self._metric._shown(best.credible_value)}{where}, at cost {best.cost:.6g}"
        if any(probe.cut_short for probe in self._probes):
            return (
                f"target: the time limit cut the search short before it found an ensemble that {target}, "
                f"which may still be possible; raise `time_limit`. The best so far has {found}"
            )
        looks_enough = self._metric.loss(best.credible_value) <= target.allowed_loss
        hint = ", but the examples are too few to show that it is enough" if looks_enough else ""
        return f"target: no ensemble was found that {target}; the best has {found}{hint}"

    def _result(self, probe: Probe, notes: list[str]) -> Result:
        ready = probe.ready or self._selection.readied(probe.solution)
        result = self._selection.result(probe.settings, probe.solution, ready, probe.validated)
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
        for cost, error in self._singles():
            found = min((probe.error for probe in self._probes if probe.cost <= cost), default=math.inf)
            if most and error < found - 1e-12 and not self._clock.interrupted:
                most -= 1
                self._probe(cost, self._share(deadline, 3))

    def _singles(self) -> list[tuple[float, float]]:
        """Affordable members' costs and losses, cheapest first, where ensembles are scored on votes."""
        scorer, members = (
            self._selection.scorer,
            self._affordable[self._costs[self._affordable] <= self._highest],
        )
        if (
            scorer.basis != "measured"
            or scorer.pool._replies is None
            or self._required
            or scorer.pool.quorum > 1
        ):
            return []
        if scorer.pool.scores or self._settings.goal.is_accuracy:
            losses: Floats | None = np.array(
                [self._metric.loss(own) for own in scorer.pool.accuracy[members]]
            )
        else:
            losses = scorer.lone_errors(members)
        return (
            [] if losses is None else sorted(zip(self._costs[members].tolist(), losses.tolist(), strict=True))
        )

    def _gaps(self) -> list[tuple[float, float]]:
        return [gap for pair in pairwise(self._probes) if (gap := self._gap(*pair))]

    def _gap(self, lower: Probe, upper: Probe) -> tuple[float, float] | None:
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

    def _probe(self, budget: float, deadline: float, **options: Any) -> Probe:
        probe = self._probed(budget, deadline, options)
        others = (other for other in self._probes if other.budget != budget)
        self._probes = sorted([*others, probe], key=lambda probe: probe.budget)
        return probe

    def _probed(self, budget: float, deadline: float, options: dict[str, Any]) -> Probe:
        limits = {self._column: budget, **self._settings.limits} | {self._column: budget}
        change = {"budget": budget if list(limits) == ["cost"] else limits}
        settings = self._settings.model_copy(update=change | options)
        solution = self._selection.solve(settings, deadline)
        value = solution.scorer.value(solution.best.members)
        is_served = solution.scorer.surrogate and value is not None
        error = self._metric.loss(value or 0) if is_served else solution.best.error
        return Probe(budget, settings, solution, solution.best.cost, value, error)

    def _share(self, deadline: float, parts: float) -> float:
        """The deadline for one of `parts` equal shares of the time that is left."""
        now = self._clock.seconds
        return now + (deadline - now) / max(1, parts)

    def _may_go_on(self, deadline: float) -> bool:
        return self._clock.seconds < deadline and not self._clock.interrupted
