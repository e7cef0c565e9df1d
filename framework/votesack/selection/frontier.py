"""The best ensemble across budgets, and the cheapest that reaches an accuracy."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import Annotated, Any, Unpack

import numpy as np
from pydantic import Field

from votesack.config import Config, as_user_error
from votesack.data.pool import Pool
from votesack.data.types import Floats
from votesack.errors import VotesackError, quoted
from votesack.io.pool import pool_and_settings
from votesack.io.tables.table import TableSource
from votesack.options import Options, taking
from votesack.plugin.metric import usual_metric
from votesack.plugin.selector import INTERRUPTED, TIME_LIMIT, Clock, Progress, running_clock, tied
from votesack.policy.intervals import Judged
from votesack.selection.ensembles import Ready, lone_member
from votesack.selection.estimate import Validated
from votesack.selection.matches import Matcher, is_non_inferior, match_of
from votesack.selection.result import Result
from votesack.selection.search import Solution
from votesack.selection.select import Selection
from votesack.settings import Settings, refuse_clashes, renaming

# MERGED What it takes for an ensemble to reach a frontier's target, and what may then be said of it.


class Target:
    """A value of the metric.

    Attributes:
        fallback: Options that are sure to reach it, and their cost; None if there are none.
    """

    is_tested = False
    """Whether reaching it is a statistical test, which must allow for the number of tries."""
    member: int | None = None
    fallback: tuple[dict[str, Any], float] | None = None

    def __init__(self, selection: Selection, value: float) -> None:
        self.value = value
        self._selection, self._metric = selection, selection.judge.metric
        self.allowed_loss = self._metric.loss(value) + 1e-12

    def __str__(self) -> str:
        return f"reaches {self._metric.formatted(self.value)}"

    def is_reached(self, members: list[int], value: float, validated: Validated | None, looks: float) -> bool:
        """`value` is the estimate's if there is one, and else the objective's own."""
        return self._metric.loss(value) <= self.allowed_loss

    def described(self, result: Result, validated: Validated | None) -> Result:
        if (estimate := result.estimate) is None:
            return self._untested(result)
        worst = max(estimate.low, estimate.high, key=self._metric.loss)
        if self._metric.loss(worst) <= self.allowed_loss:
            return result
        note = (
            f"The estimate {self}, but its interval goes to {self._metric.formatted(worst)}, so the target may "
            "be missed on new examples."
        )
        return _noted(result, note)

    def _untested(self, result: Result) -> Result:
        if result.basis != "measured":
            return result
        return _noted(result, "That it reaches the target on new examples was not tested against the truth.")


class MemberTarget(Target):
    """One member. With held-out examples to go by, the ensemble must be shown to match it."""

    member: int

    def __init__(self, selection: Selection, settings: Settings, member: int) -> None:
        single = selection.single(member)
        if single.value is None:
            raise VotesackError("target: this objective has no accuracy to reach")
        super().__init__(selection, single.value)
        self.member, self._single, pool = member, single, selection.scorer.pool
        self.is_tested = selection.validation is not None and not pool.has_only_inferred_truths
        budget, required = settings.problem.allowed(pool)
        may_stand_alone = pool.quorum == 1 and member in budget.affordable and set(required) <= {member}
        if self.is_tested and may_stand_alone:
            others = [name for name in pool.names if name != single.name]
            self.fallback = ({"exclude": others or None}, single.cost)

    def __str__(self) -> str:
        return f"can be shown to match {quoted(self._single.name)}" if self.is_tested else super().__str__()

    def is_reached(self, members: list[int], value: float, validated: Validated | None, looks: float) -> bool:
        if not self.is_tested:
            return super().is_reached(members, value, validated, looks)
        return members == [self.member] or bool(
            validated and is_non_inferior(validated, self._judged(validated), looks)
        )

    def described(self, result: Result, validated: Validated | None) -> Result:
        if not self.is_tested:
            return self._untested(result)
        name, price = self._single.name, self._single.cost
        if result.members == [name] or validated is None:
            note = (
                f"No cheaper ensemble could be shown to match {quoted(name)}, so that member is used alone. "
                "More examples would make the test sharper."
            )
            return _noted(result.model_copy(update={"matches": None}), note)
        cost = max(result.spending, validated.estimate.mean_cost or 0)
        match = match_of(name, self._judged(validated), validated.held_out, cost / price if price else 1)
        return result.model_copy(update={"matches": match})

    def _judged(self, validated: Validated) -> Judged:
        return self._selection.judge(lone_member(self._selection.scorer, self.member), validated.held_out)


def _noted(result: Result, note: str) -> Result:
    return result.model_copy(update={"notes": [*result.notes, note]})


# MERGED Which budgets a frontier tries, and how they share the time. `cascade_sweep` adapts it to mean budgets.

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
        self._column, self._metric = pool.cost_column, selection.judge.metric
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
        is_same_figure = scorer.basis == "measured" and scorer.pool.sampling.known is None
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
        stand_in = best.validated.estimate.stand_in if best.validated else pool.reading.stand_in
        where = f" agreement with {stand_in}{where}" if stand_in else where
        found = f"{self._metric.formatted(best.credible_value)}{where}, at cost {best.cost:.6g}"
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
            or scorer.pool.replies is None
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


# MERGED A frontier of cascades. One fit serves all their budgets, so it is always traced whole, in fine steps.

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


class _Request(Config):
    target: float | None
    steps: Annotated[int, Field(ge=2, le=1000)] | None


@taking(Options)
def frontier(
    members: TableSource | Pool | None = None,
    budget: float | Mapping[str, float] | None = None,
    *,
    votes: TableSource | None = None,
    truth: TableSource | None = None,
    target: float | str | None = None,
    cascade: bool = False,
    steps: int | None = None,
    progress: Callable[[Progress], None] | None = None,
    **options: Unpack[Options],
) -> list[Result]:
    """The best ensembles by rising cost, each better than the one before. Other arguments are `select`'s.

    Args:
        budget: The highest cost to look at. Limits on other columns hold for every ensemble.
        mean_budget: The highest mean cost to look at, which asks for cascades. `budget` then holds for each.
        cascade: Find cascades, with no need for a `mean_budget`.
        target: Return only the cheapest ensemble that reaches this value of the metric, by its estimate if
            it has one. For a member's name, it must pass the test of `Result.matches`, or is that member.
        steps: The most budgets to try: by default 40, or 10 for votes with estimates. They first cover the
            range coarsely, and then go into the widest gap, so a short frontier is found whole. With votes,
            as many more may go to the costs of single members that beat it.

    >>> pool = {"name": list("abc"), "accuracy": [0.8, 0.8, 0.8]}
    >>> [(result.cost, round(result.accuracy, 3)) for result in frontier(pool)]
    [(1.0, 0.8), (3.0, 0.822)]
    """
    with as_user_error():
        request = _Request.model_validate(
            {"target": None if isinstance(target, str) else target, "steps": steps}
        )
    pool, settings = pool_and_settings(members, votes, truth, budget=budget, cascade=cascade, **options)
    metric = usual_metric(pool) if settings.goal.is_accuracy else settings.metric
    if request.target is not None and metric.is_share and not 0 < request.target <= 1:
        raise VotesackError(f"target: should be above 0 and at most 1, not {request.target:g}")
    refuse_clashes([*settings.given, "target"] if target is not None else [])
    spelling = {}
    if cascade and settings.mean_budget is None:
        settings = settings.model_copy(update={"mean_budget": math.inf})
        spelling = {"mean_budget": "cascade"}
    with running_clock() as clock, renaming(spelling):
        selection = Selection(pool, settings, clock, progress)
        is_cascade = settings.mean_budget is not None
        sweep = (CascadeSweep if is_cascade else Sweep)(selection, settings, clock, request.steps)
        if isinstance(target, str):
            result = sweep.cheapest(MemberTarget(selection, settings, pool.positions(target)[0]))
        elif request.target is not None:
            result = sweep.cheapest(Target(selection, request.target))
        else:
            return sweep.whole()
    if request.steps and not is_cascade:
        result.notes.append("`steps` has no effect beside `target`, whose search chooses its own budgets.")
    return [result]
