"""The best ensemble across budgets, and the cheapest that reaches a target."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import pairwise, takewhile
from typing import Annotated, Any, Unpack, cast

import numpy as np
from pydantic import Field

from votesack.config import Config, as_user_error
from votesack.data.pool import Pool
from votesack.errors import DeclinedError, VotesackError, quoted
from votesack.io.pool import pool_and_settings
from votesack.io.table import TableSource, TruthSource
from votesack.options import Options, taking
from votesack.plugin.clock import Progress, running_clock
from votesack.plugin.metric import usual_metric
from votesack.plugin.selector import tied
from votesack.policy.judged import Judged
from votesack.policy.requirements import refuse_unmet
from votesack.selection.claims import Matcher, is_non_inferior, match_of
from votesack.selection.estimate import Validated
from votesack.selection.page import Curve, PageTarget
from votesack.selection.report import check_report, page_of
from votesack.selection.result import Frontier, Result
from votesack.selection.selection import Point, Selection
from votesack.selection.solution import NoChoiceError, Terms, lone_member
from votesack.settings import Settings, refuse_clashes, renaming

# The budgets to try. Estimates make each one expensive, unless one fit serves them all, as for cascades.
_STEPS, _STEPS_WITH_ESTIMATES = 40, 10
# Enough cascades for a smooth curve.
_CASCADES = 21
# The budgets that forks solve while the sweep is finding the real ones.
_GUESSES = 5
# Between the first budgets, which cover the whole range.
_COARSE_RATIO = 4
# Without proofs, closer hard budgets tell only of the search's luck. Closer mean budgets are hardly distinct.
_FINEST_HARD_RATIO, _FINEST_MEAN_RATIO = 1.1, 1.03
# Far enough below a cost that the allowance for rounding does not reach it.
_JUST_BELOW = 1 - 1e-8
# The steps in which the lowest budget is raised, while the learner has no choice within it.
_RAISE = 1.3
_MOST_STEPS_TO_TARGET = 100
# About how many budgets a search for a target tests: a few coarse steps, then four halvings.
_LOOKS = 8
# Of the time limit. The folds do the same work again, on two cores at best.
_SHARE_BEFORE_FOLDS = 0.35
_UNFINISHED = "The time limit cut the frontier short, so better ensembles may lie between or beyond these."
_MAYBE_CHEAPER = "The time limit cut the search short, so a cheaper ensemble may reach the target."


class _Request(Config):
    target: float | None
    steps: Annotated[int, Field(ge=2, le=1000)] | None


@taking(Options)
def frontier(
    members: TableSource | Pool | None = None,
    budget: float | Mapping[str, float] | None = None,
    *,
    votes: TableSource | None = None,
    truth: TruthSource | None = None,
    target: float | str | None = None,
    cascade: bool = False,
    steps: int | None = None,
    report: PageTarget | None = None,
    against: str | None = None,
    progress: Callable[[Progress], None] | None = None,
    **options: Unpack[Options],
) -> Frontier:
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
        report, against: As for `select`. The page is about the `target`'s ensemble. Without a target, it is
            about the cheapest that matches the member, or else the cheapest within noise of the best.

    >>> pool = {"name": list("abc"), "accuracy": [0.8, 0.8, 0.8]}
    >>> [(result.cost, round(result.accuracy, 3)) for result in frontier(pool)]
    [(1.0, 0.8), (3.0, 0.822)]
    """
    with as_user_error():
        request = _Request.model_validate(
            {"target": None if isinstance(target, str) else target, "steps": steps}
        )
    check_report(report, against)
    pool, settings = pool_and_settings(members, votes, truth, budget=budget, cascade=cascade, **options)
    metric = usual_metric(pool) if settings.goal.is_accuracy else settings.metric
    if request.target is not None and metric.is_share and not 0 < request.target <= 1:
        raise VotesackError(f"target: should be above 0 and at most 1, not {request.target:g}")
    refuse_clashes([*settings.given, "target"] if target is not None else [])
    spelling = {}
    if cascade and settings.mean_budget is None:
        settings = settings.model_copy(update={"mean_budget": math.inf})
        spelling = {"mean_budget": "cascade"}
    with running_clock(progress), renaming(spelling):
        selection = Selection(pool, settings)
        if report:
            selection.compare_with(against or (target if isinstance(target, str) else None))
        sweep = Sweep(selection, request.steps)
        if target is None:
            results = sweep.whole()
        elif isinstance(target, str):
            results = [sweep.cheapest(MemberTarget(selection, selection.pool.positions(target)[0]))]
        else:
            results = [sweep.cheapest(Target(selection, cast(float, request.target)))]
    if report and target is None:
        page_of(sweep.recommended(results), results, selection.recorded).write(report)
    elif report:
        page_of(results[0], curve_around(results[0], selection), selection.recorded).write(report)
    return Frontier(results)


def curve_of_imitations(pool: Pool | None) -> Curve | None:
    """For a pool whose truths are its reference's answers: the frontier of cascades, if there is one."""
    if pool is not None:
        with suppress(VotesackError):
            results = frontier(pool, cascade=True)
            caption = (
                f"How often cascades agree with {pool.reading.reference} at each mean cost, on "
                f"{pool.examples:,} examples that were put to several members. It leaves out the cost of "
                "learning and of keeping a promise."
            )
            # The page chose none of them, so none is marked.
            unmarked = {"cheapest_within_noise": False, "matches": None}
            return Curve([result.model_copy(update=unmarked) for result in results], pool, caption)
    return None


def curve_around(result: Result, selection: Selection) -> list[Result]:
    """The frontier under the selection's other options, to well past the result. Empty if there is none."""
    settings, pool = selection.settings, selection.recorded
    if result.is_cascade:
        wider: dict[str, Any] = {"mean_budget": math.inf}
    else:
        most = max(_COARSE_RATIO * result.cost, result.comparison.member.cost if result.comparison else 0)
        wider = {"budget": _with_limit(settings, pool.cost_column, most)}
    if not selection.clock.interrupted:
        # The plot only illustrates, so a failure at other budgets must not cost the result.
        with running_clock(None), suppress(VotesackError):
            return Sweep(Selection(pool, settings.model_copy(update=wider)), None).whole()
    return []


class Target:
    """A value of the metric that an ensemble is to reach.

    Attributes:
        fallback: Options that are sure to reach it, and their cost; None if there are none.
    """

    is_tested = False
    """Whether reaching it is a statistical test, which must allow for the number of tries."""
    member: int | None = None
    fallback: tuple[dict[str, Any], float] | None = None

    def __init__(self, selection: Selection, value: float) -> None:
        self.value = value
        self._selection = selection
        self._metric = selection.judge.metric
        self.allowed_loss = self._metric.loss(value) + 1e-12

    def __str__(self) -> str:
        return f"reaches {self._metric.formatted(self.value)}"

    def is_reached(self, point: Point, looks: float) -> bool:
        """`looks` is the number of tries that share the risk of a test."""
        return self._metric.loss(_credible_value(point)) <= self.allowed_loss

    def described(self, result: Result, validated: Validated | None) -> Result:
        """The result, with what may be said of its reaching the target."""
        if (estimate := result.estimate) is None:
            return self._untested(result)
        worst = max(estimate.low, estimate.high, key=self._metric.loss)
        if self._metric.loss(worst) <= self.allowed_loss:
            return result
        note = (
            f"The estimate {self}, but its interval goes to {self._metric.formatted(worst)}, so the target "
            "may be missed on new examples."
        )
        return _noted(result, note)

    def _untested(self, result: Result) -> Result:
        if result.basis != "measured":
            return result
        return _noted(result, "That it reaches the target on new examples was not tested against the truth.")


class MemberTarget(Target):
    """A member that an ensemble is to be as good as. Held-out examples, if there are any, must show it."""

    member: int

    def __init__(self, selection: Selection, member: int) -> None:
        if selection.settings.require:
            raise DeclinedError("`target` must be a value beside `require`, which a member need not meet")
        single = selection.single(member)
        if single.value is None:
            raise VotesackError("target: this objective has no accuracy to reach")
        super().__init__(selection, single.value)
        self.member = member
        self._single = single
        pool = selection.pool
        self.is_tested = selection.validation is not None and not pool.has_only_inferred_truths
        budget = selection.settings.budget_for(pool)
        may_stand_alone = (
            pool.quorum == 1 and member in budget.whole.affordable and set(budget.required) <= {member}
        )
        if self.is_tested and may_stand_alone:
            others = [name for name in pool.names if name != single.name]
            self.fallback = ({"exclude": others or None}, single.cost)

    def __str__(self) -> str:
        return f"can be shown to match {quoted(self._single.name)}" if self.is_tested else super().__str__()

    def is_reached(self, point: Point, looks: float) -> bool:
        if not self.is_tested:
            return super().is_reached(point, looks)
        validated = point.validated
        return list(point.solution.members) == [self.member] or bool(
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
        return self._selection.judge(lone_member(self._selection.fit, self.member), validated.held_out)


class Sweep:
    """Chooses the budgets that a frontier tries, and shares the time among them.

    It varies the mean budget if there is one, and otherwise the limit on the members' total cost.
    """

    def __init__(self, selection: Selection, steps: int | None) -> None:
        self._selection = selection
        self._steps = steps
        self._clock = selection.clock
        self._metric = selection.judge.metric
        self._points: dict[float, Point] = {}
        """By the budget that was tried, ascending."""
        self._frontier: list[Point] = []
        """Set by `_traced`."""
        self._is_unfinished = False
        settings, pool = selection.settings, selection.pool
        self._time_limit = float(settings.time_limit)
        self._is_mean = settings.mean_budget is not None
        self._costs = pool.mean_cost if self._is_mean else pool.costs(pool.cost_column)
        budget = settings.budget_for(pool)
        self._required = budget.required
        self._affordable = budget.whole.affordable
        costs = self._costs[self._affordable]
        limit = budget.mean if self._is_mean else settings.limits.get(pool.cost_column, math.inf)
        samples = [sample for member in self._affordable.tolist() for sample in pool.samples_of(member)]
        self._highest = min(math.fsum(self._costs[samples]), limit)
        # The least total is that of the required members, and of enough others for a quorum.
        others = np.sort(self._costs[budget.affordable])[: max(0, pool.quorum - len(self._required))]
        least = float(costs.min()) if self._is_mean else math.fsum([*self._costs[self._required], *others])
        self._lowest = min(least, self._highest)
        # Stands in for a budget of 0 on the logarithmic scale.
        self._floor = float(costs[costs > 0].min(initial=self._highest or 1)) / 2
        # A learner may need more: it may ask several members, or pass missing answers on to required ones.
        while not selection.search and self._lowest < self._highest and not self._has_choice(self._lowest):
            self._lowest = min(max(self._lowest, self._floor) * _RAISE, self._highest)

    def whole(self) -> list[Result]:
        points = self._traced()

        def within(budget: float) -> Point:
            return next((point for point in points[::-1] if self._cost(point) <= budget), points[0])

        note = _UNFINISHED if self._is_unfinished else None
        results = [
            self._selection.with_neighbours(self._result(point, note), point, within) for point in points
        ]
        if validated := [point.validated for point in points if point.validated]:
            best = min(validated, key=lambda one: self._metric.loss(one.estimate.value))
            enough = next(place for place, one in enumerate(validated) if one.is_within_noise_of(best))
            results[enough] = results[enough].model_copy(update={"cheapest_within_noise": True})
        if matcher := self._matcher:
            pairs = zip(results, matcher.matches(), strict=True)
            return [result.model_copy(update={"matches": match}) for result, match in pairs]
        return results

    def recommended(self, results: list[Result]) -> Result:
        """Of `whole`'s results, the cheapest that matches the rival, or else is within noise of the best."""
        selection = self._selection
        assert selection.rival is not None
        # Beside a requirement, or without an accuracy, no member is a target.
        with suppress(VotesackError):
            target = MemberTarget(selection, selection.rival)
            if (place := self._cheapest_reaching(target)) is not None:
                return results[place]
        return next((result for result in results if result.cheapest_within_noise), results[-1])

    def cheapest(self, target: Target) -> Result:
        """One fit serves all mean budgets, so their frontier is traced whole. Hard ones are bisected."""
        result = self._cheapest_traced(target) if self._is_mean else self._cheapest_bisected(target)
        if self._steps and not self._is_mean:
            result = _noted(result, "`steps` has no effect beside `target`, which chooses its own budgets.")
        overview = result.overview and result.overview.model_copy(update={"is_for_target": True})
        return result.model_copy(update={"overview": overview})

    def _traced(self) -> list[Point]:
        """The frontier's points with their estimates."""
        # A search among subsets starts from its earlier answers, so other budgets would change its result.
        budgets = [] if self._selection.search else self._ladder(_GUESSES)
        guesses = [Terms(self._settings_at(budget, None)) for budget in budgets]
        # The figures of a run may put a few in another order.
        self._frontier = self._rising(self._selection.validated(self._swept, guesses=guesses))
        return self._frontier

    def _swept(self) -> list[Point]:
        clock, has_estimates = self._clock, self._selection.validation is not None
        steps = self._steps or (_STEPS_WITH_ESTIMATES if has_estimates and not self._is_mean else _STEPS)
        deadline = self._time_limit * (_SHARE_BEFORE_FOLDS if has_estimates else 1)

        def share(parts: float) -> float:
            # A learner's work for one budget also serves the next, so it is never cut short to make room.
            return deadline if self._is_mean else clock.share(deadline, parts)

        def wants_more() -> bool:
            found = len(self._rising(self._points.values()))
            is_smooth = self._is_mean and not self._steps and found >= _CASCADES
            return len(self._points) < steps and bool(self._gaps()) and not is_smooth

        # Mean budgets start from the two ends alone, which leaves more tries for where the curve is steep.
        ladder = self._ladder(2 if self._is_mean else max(2, steps // 2))
        for place, budget in enumerate(ladder):
            if budget not in self._points:
                self._try(budget, share(len(ladder) - place + 1))
        while wants_more() and clock.is_before(deadline):
            self._try(max(self._gaps())[1], share((steps - len(self._points)) / 3))
        self._is_unfinished = wants_more()
        # No single member may beat all that was found at its cost.
        for cost, loss in self._singles():
            found = [self._loss(point) for point in self._points.values() if self._cost(point) <= cost]
            if steps and loss < min(found, default=math.inf) - 1e-12 and not clock.interrupted:
                steps -= 1
                self._try(cost, share(3))
        cut_short = [budget for budget, point in self._points.items() if _is_cut_short(point)]
        for place, budget in enumerate(cut_short):
            if clock.is_before(deadline):
                self._try(budget, share(len(cut_short) - place))
        self._is_unfinished |= any(map(_is_cut_short, self._points.values()))
        return self._rising(self._points.values())

    def _ladder(self, most: int) -> list[float]:
        """The whole range in even ratios, cheapest first, so that each search starts from the one before."""
        start = max(self._lowest, self._floor)
        end = max(self._highest, start)
        rungs = 1 + math.ceil((math.log(end) - math.log(start)) / math.log(_COARSE_RATIO))
        between = np.geomspace(start, end, min(most, rungs))[1:-1].tolist()
        return list(dict.fromkeys([self._lowest, *between, self._highest]))

    def _has_choice(self, budget: float) -> bool:
        """Whether the learner has one within this budget. If so, it is the sweep's first point."""
        try:
            self._try(budget, self._time_limit)
        except NoChoiceError:
            return False
        return True

    def _gaps(self) -> list[tuple[float, float]]:
        return [gap for lower, upper in pairwise(self._points) if (gap := self._gap(lower, upper))]

    def _gap(self, lower_budget: float, upper_budget: float) -> tuple[float, float] | None:
        """The width of the gap between two tried budgets, and a budget in it; None if it hides nothing."""
        lower, upper = self._points[lower_budget], self._points[upper_budget]
        low = max(lower_budget, self._floor)
        # A cascade changes with its budget, whatever it spends, unless that pays for all its members.
        high = min(upper_budget, math.fsum(self._costs[list(upper.solution.members)])) * _JUST_BELOW
        is_proved = upper.solution.stop.optimal and self._selection.is_exact
        finest = _FINEST_MEAN_RATIO if self._is_mean else _FINEST_HARD_RATIO
        if high <= low * (1 if is_proved else finest):
            return None
        # A gap is wide if both the cost and the value jump.
        width = math.sqrt(max(self._loss(lower) - self._loss(upper), 0) + 1e-12) * math.log(high / low)
        # Where a try has found nothing new, or little is left, one just below the next ensemble settles it.
        same_cost = sum(self._cost(point) == self._cost(lower) for point in self._points.values())
        is_barren = lower_budget > self._cost(lower) * 1.3 and same_cost > 1
        settles = is_proved and (is_barren or high < low * 1.3)
        return width, high if settles else math.sqrt(low) * math.sqrt(high)

    def _singles(self) -> list[tuple[float, float]]:
        """Affordable members' costs and losses, cheapest first, where ensembles are scored on votes."""
        fit, pool = self._selection.fit, self._selection.pool
        costs = self._costs[self._affordable]
        members = self._affordable[(costs >= self._lowest) & (costs <= self._highest)]
        if fit.basis != "measured" or pool.replies is None or self._required or pool.quorum > 1:
            return []
        if self._selection.settings.require:
            return []
        if pool.scores or fit.goal.is_accuracy:
            losses = [self._metric.loss(accuracy) for accuracy in pool.accuracy[members]]
        elif self._metric.needs_probabilities:
            return []
        else:
            losses = fit.lone_losses(members).tolist()
        return sorted(zip(self._costs[members].tolist(), losses, strict=True))

    def _rising(self, among: Iterable[Point]) -> list[Point]:
        """The points that are better than all cheaper ones."""
        points = list(among)
        # If none meets the quorum and the requirements, the result of the last one says so.
        deciding = list(filter(self._is_allowed, points)) or points[-1:]
        deciding.sort(
            key=lambda point: (self._cost(point), self._loss(point), not point.solution.stop.optimal)
        )
        kept: list[Point] = []
        for point in deciding:
            loss, least = self._loss(point), self._loss(kept[-1]) if kept else math.inf
            if not kept or (loss < least and not tied(loss, least)):
                kept.append(point)
        return kept

    def _cheapest_traced(self, target: Target) -> Result:
        """One of the points that `whole` gives; or else the member that is the target."""
        points = self._traced()
        note = _MAYBE_CHEAPER if self._is_unfinished else None
        if (place := self._cheapest_reaching(target)) is not None:
            point = points[place]
            match = self._matcher.matches()[place] if self._matcher else None
            result = self._result(point, note).model_copy(update={"matches": match})
            return target.described(result, point.validated)
        if target.fallback is None or target.fallback[1] > self._highest:
            raise VotesackError(self._unreached(target))
        options, cost = target.fallback
        point = self._try(cost, self._time_limit, options)
        self._selection.validated(lambda: [point], [point.terms])
        return target.described(self._result(point, note), point.validated)

    def _cheapest_reaching(self, target: Target) -> int | None:
        """Its place on the frontier. Tests go in the matcher's fixed sequence, the most expensive first."""
        points, matcher = self._frontier, self._matcher
        looks = matcher.looks(target.member) if matcher else 1
        places = list(reversed(range(len(points))))
        if target.fallback and target.member is not None:
            affordable = [place for place in places if self._cost(points[place]) <= target.fallback[1]]
            places = matcher.cheaper_than(target.member) if matcher else affordable
        sift = takewhile if target.is_tested else filter
        return min(sift(lambda place: target.is_reached(points[place], looks), places), default=None)

    def _cheapest_bisected(self, target: Target) -> Result:
        # Estimates need not rise with the budget, so the steps must not pass over a member that is enough.
        enough = [cost for cost, loss in self._singles() if loss <= target.allowed_loss]
        enough += [target.fallback[1]] if target.fallback else []
        # From the bottom up: small budgets are quick, and the largest may be far more than is needed.
        below, above = None, self._lowest
        while not self._reaches(target, above):
            if above >= self._highest:
                raise VotesackError(self._unreached(target))
            has_time = self._clock.is_before(self._time_limit)
            step = _COARSE_RATIO * max(above, self._floor) if has_time else math.inf
            below, above = above, min(step, self._highest, *(cost for cost in enough if cost > above))
        is_in_doubt = False
        while (
            below is not None
            and (gap := self._gap(below, above))
            and len(self._points) < _MOST_STEPS_TO_TARGET
        ):
            if is_in_doubt := not self._clock.is_before(self._time_limit):
                break
            below, above = (below, gap[1]) if self._reaches(target, gap[1]) else (gap[1], above)
        is_in_doubt |= any(_is_cut_short(point) for budget, point in self._points.items() if budget < above)
        point = self._points[above]
        return target.described(self._result(point, _MAYBE_CHEAPER if is_in_doubt else None), point.validated)

    def _reaches(self, target: Target, budget: float) -> bool:
        """Whether the best ensemble within this hard budget reaches the target."""
        selection = self._selection
        options = target.fallback[0] if target.fallback and budget >= target.fallback[1] else {}
        point = self._try(budget, self._clock.share(self._time_limit, 4), options)
        if not selection.search:
            selection.ready(point)
        if (value := point.solution.value) is None:
            raise VotesackError("target: this objective has no accuracy to reach")
        # An estimate is expensive, and is hardly above the same figure on the selecting rows.
        is_same_figure = selection.fit.basis == "measured" and selection.pool.sampling.known is None
        is_hopeless = is_same_figure and self._metric.loss(value) > target.allowed_loss + 0.01
        if selection.validation and not is_hopeless:
            found = selection.validation.estimates([point.terms], self._clock.share(self._time_limit, 1.5))
            point.validated = found[0] if found else None
            selection.test(point)
        return self._is_allowed(point) and target.is_reached(point, _LOOKS)

    def _unreached(self, target: Target) -> str:
        """Why no ensemble is returned."""
        points = list(self._points.values())
        allowed = list(filter(self._is_allowed, points)) or points[-1:]
        best = min(allowed, key=lambda point: self._metric.loss(_credible_value(point)))
        refuse_unmet(list(best.findings.values()))
        value, fit = _credible_value(best), self._selection.fit
        where = " on the examples used to select" if not best.validated and fit.basis == "measured" else ""
        stand_in = best.validated.estimate.stand_in if best.validated else fit.pool.reading.stand_in
        where = f" agreement with {stand_in}{where}" if stand_in else where
        found = f"{self._metric.formatted(value)}{where}, at cost {self._cost(best):.6g}"
        if any(map(_is_cut_short, self._points.values())):
            return (
                f"target: the time limit cut the search short before it found an ensemble that {target}, "
                f"which may still be possible; raise `time_limit`. The best so far has {found}"
            )
        looks_enough = self._metric.loss(value) <= target.allowed_loss
        hint = ", but the examples are too few to show that it is enough" if looks_enough else ""
        return f"target: no ensemble was found that {target}; the best has {found}{hint}"

    def _try(self, budget: float, deadline: float, options: Mapping[str, Any] | None = None) -> Point:
        try:
            point = self._selection.solved(self._settings_at(budget, options), deadline)
            self._selection.test(point)
        except NoChoiceError:
            # What fitted a lower budget fits this one too.
            if options or not (lower := [tried for tried in self._points if tried <= budget]):
                raise
            point = self._points[lower[-1]]
        self._points = dict(sorted({**self._points, budget: point}.items()))
        return point

    def _settings_at(self, budget: float, options: Mapping[str, Any] | None) -> Settings:
        settings = self._selection.settings
        limits = _with_limit(settings, self._selection.pool.cost_column, budget)
        hard = {"budget": budget if list(limits) == ["cost"] else limits}
        change = {"mean_budget": budget} if self._is_mean else hard
        return settings.model_copy(update={**change, **(options or {})})

    def _cost(self, point: Point) -> float:
        """The cost that the swept budget limits."""
        if not self._is_mean:
            return math.fsum(self._selection.pool.cost[list(point.solution.members)])
        return point.solution.mean_cost or 0.0

    def _loss(self, point: Point) -> float:
        solution = point.solution
        if solution.minimised is not None and (self._selection.is_exact or solution.value is None):
            return solution.minimised
        return self._metric.loss(solution.value or 0)

    def _is_allowed(self, point: Point) -> bool:
        return len(point.solution.members) >= self._selection.pool.quorum and point.meets_requirements

    @cached_property
    def _matcher(self) -> Matcher | None:
        """For the traced frontier. Making one runs each rival on the held-out examples."""
        cascades = [(self._cost(point), point.validated) for point in self._frontier if point.validated]
        return (
            Matcher(self._selection.fit, self._selection.judge, cascades)
            if cascades and self._is_mean and not self._selection.has_threshold
            else None
        )

    def _result(self, point: Point, note: str | None) -> Result:
        result = self._selection.result(point)
        return _noted(result, note) if note else result


def _with_limit(settings: Settings, column: str, limit: float) -> dict[str, float]:
    # The column comes first, since the first one stands in for a missing `cost`.
    return {column: limit} | settings.limits | {column: limit}


def _credible_value(point: Point) -> float:
    """The estimate's value if there is one, and else that on the given examples."""
    return point.validated.estimate.value if point.validated else point.solution.value or 0.0


def _is_cut_short(point: Point) -> bool:
    return point.solution.cut_short or bool(point.validated and point.validated.estimate.hurried)


def _noted(result: Result, note: str) -> Result:
    return result.model_copy(update={"notes": [*result.notes, note]})
