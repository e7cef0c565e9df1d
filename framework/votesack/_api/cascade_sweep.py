"""A frontier of cascades. One fit serves all their budgets, so it is always traced whole, in fine steps."""

import math
from contextlib import suppress
from itertools import pairwise, takewhile
from typing import Any

from votesack._api.matching import Matcher
from votesack._api.result import Result
from votesack._api.sweep import MAYBE_CHEAPER, Probe, Sweep
from votesack._api.targets import Target
from votesack._data.types import Floats
from votesack._plugin.errors import VotesackError

# Enough for a smooth curve. Some budgets find nothing new, so more are tried.
_POINTS, _STEPS = 21, 40
# Closer budgets than this are not worth telling apart.
_FINEST = 1.03
# The steps in which the lowest budget is raised, where it is too low.
_ROOM = 1.3


class CascadeSweep(Sweep):
    def _member_costs(self) -> Floats:
        return self._selection.scorer.pool.mean_cost

    def _limit(self) -> float:
        return float(self._settings.mean_budget)

    def _cheapest(self) -> float:
        return float(self._costs[self._affordable].min())

    def whole(self) -> list[Result]:
        kept, unfinished = self._traced()
        results = self._results(kept, unfinished=unfinished)
        if matcher := self._matcher(kept):
            pairs = zip(results, matcher.matches(), strict=True)
            return [result.model_copy(update={"matches": match}) for result, match in pairs]
        return results

    def cheapest(self, target: Target) -> Result:
        """One of the points that `whole` gives; or else the member that is the target."""
        kept, unfinished = self._traced()
        matcher = self._matcher(kept)

        def is_reached(place: int) -> bool:
            probe, looks = kept[place], matcher.looks(target.member) if matcher else 1
            return target.is_reached(
                list(probe.solution.best.members), probe.credible_value, probe.validated, looks
            )

        places = list(reversed(range(len(kept))))
        if target.fallback and target.member is not None:
            places = matcher.cheaper_than(target.member) if matcher else []
        # Tests go in the matcher's fixed sequence.
        reaching = list((takewhile if target.is_tested else filter)(is_reached, places))
        probe = kept[reaching[-1]] if reaching else self._fallback(target)
        result = self._result(probe, [MAYBE_CHEAPER] * unfinished)
        if reaching and matcher:
            result = result.model_copy(update={"matches": matcher.matches()[reaching[-1]]})
        return target.described(result, probe.validated)

    def _fallback(self, target: Target) -> Probe:
        if target.fallback is None or target.fallback[1] > self._highest:
            raise VotesackError(self._unreached(target))
        options, cost = target.fallback
        probe = self._probe(cost, self._settings.time_limit, **options)
        self._validate([probe])
        return probe

    def _traced(self) -> tuple[list[Probe], bool]:
        """The frontier's points with their estimates, and whether time ran out."""
        steps = self._steps or _STEPS
        deadline = self._end_of_probing
        self._probe(self._highest, deadline)
        self._probe_cheapest(deadline)
        unfinished = False
        while len(self._probes) < steps and (self._steps or len(self._rising()) < _POINTS):
            if not (gaps := self._gaps()) or (unfinished := not self._may_go_on(deadline)):
                break
            self._probe(max(gaps)[1], deadline)
        self._probe_singles(deadline, most=steps)
        self._validate(self._rising())
        # Their true costs may put a few in another order.
        return [probe for probe in self._rising() if probe.ready], unfinished or any(
            probe.cut_short for probe in self._probes
        )

    def _probe_cheapest(self, deadline: float) -> None:
        """Missing answers go on to the required members, so those may need more than the cheapest costs."""
        if self._lowest >= self._highest:
            return
        with suppress(VotesackError):
            self._probe(self._lowest, deadline)
            return
        budget = max(self._lowest, self._floor) * _ROOM
        while budget < self._highest and not self._is_enough(budget, deadline):
            budget *= _ROOM
        if budget < self._highest:
            # One step further, so that each fold has room too.
            self._probe(min(budget * _ROOM, self._highest), deadline)

    def _is_enough(self, budget: float, deadline: float) -> bool:
        try:
            self._probed(budget, deadline, {})
        except VotesackError:
            return False
        return True

    def _validate(self, probes: list[Probe]) -> None:
        each = [probe.settings for probe in probes]
        with self._selection.helped(each):
            readied = [self._selection.readied(probe.solution) for probe in probes]
            estimates = self._selection.estimates(each, self._settings.time_limit)
        for probe, ready, validated in zip(probes, readied, estimates, strict=True):
            probe.ready = ready
            probe.cost = probe.cost if ready.mean_cost is None else ready.mean_cost
            probe.validated = validated and validated.covering(ready)

    def _matcher(self, probes: list[Probe]) -> Matcher | None:
        cascades = [(probe.cost, probe.validated) for probe in probes if probe.validated]
        return Matcher(self._selection.scorer, self._selection.judge, cascades) if cascades else None

    def _gaps(self) -> list[tuple[float, float]]:
        """Each with its width, and a budget in it. One is wide if both the cost and the value jump."""
        gaps = []
        for lower, upper in pairwise(self._probes):
            low, high = max(lower.budget, self._floor), upper.cost
            if high > low * _FINEST:
                width = math.sqrt(max(lower.error - upper.error, 0) + 1e-12) * math.log(high / low)
                gaps.append((width, math.sqrt(low) * math.sqrt(high)))
        return gaps

    def _probed(self, budget: float, deadline: float, options: dict[str, Any]) -> Probe:
        settings = self._settings.model_copy(update={"mean_budget": budget, **options})
        solution = self._selection.solve(settings, deadline)
        scorer, members = solution.scorer, solution.best.members
        value = scorer.value(members)
        error = solution.best.error if value is None else self._metric.loss(value)
        # Only the points that are kept get their true cost, since that takes a run on all the examples.
        most = min(budget, math.fsum(self._costs[list(members)]))
        return Probe(budget, settings, solution, most, value, error)
