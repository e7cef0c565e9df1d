"""A selection: one learner fitted to one pool, and the steps from a budget to its result."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from votesack import defaults
from votesack.data.budget import Budget
from votesack.data.limits import Limit
from votesack.data.pool import Pool, members_trend
from votesack.data.truth import NOT_TYPICAL, REMEDY
from votesack.data.types import Floats
from votesack.errors import VotesackError, quoted
from votesack.io.suspects import has_one_truth
from votesack.options import DATA_OPTIONS
from votesack.plugin.clock import INTERRUPTED, current_clock
from votesack.plugin.featurizer import Featurizer
from votesack.plugin.learner import Fit, Goal, Learner, cached_method
from votesack.plugin.metric import Metric
from votesack.plugin.objective import Objective
from votesack.plugin.selector import Stop
from votesack.policy.ensemble import Ensemble
from votesack.policy.judged import refuse_other_metric
from votesack.policy.latency import Latency, timing
from votesack.policy.replay import (
    Ready,
    Replay,
    ready_to_serve,
    with_baseline,
    with_budgets,
    with_estimate,
    with_forms,
)
from votesack.policy.requirements import Finding, refuse_unmet
from votesack.selection import notes
from votesack.selection.claims import HELD_OUT_FOR_PROMISE, Matcher, promise_note, promised
from votesack.selection.deadlines import LatencyRequirements
from votesack.selection.estimate import CrossValidation, Estimate, Validated, halves
from votesack.selection.figures import (
    MemberComparison,
    Overview,
    Single,
    Surrogate,
    routes_in,
    served_in,
    usage_in,
)
from votesack.selection.result import Result, Score
from votesack.selection.search import SubsetSearch
from votesack.selection.solution import (
    Figures,
    Judge,
    NoChoiceError,
    Solution,
    Terms,
    ensemble_of,
    is_over,
    lone_member,
    solve,
)
from votesack.selection.threshold import (
    MetricRequirements,
    TiltedLogLoss,
    moves_threshold,
)
from votesack.settings import Settings, refuse_clashes, spelt

_ABOUT_LABELS = ("labels", "match", "quorum", "promise")
# The neighbours' budgets, as multiples of the ensemble's. The first is raised to the cheapest member's cost.
_NEIGHBOURS = (0, 0.25, 0.5, 0.75, 1.4, 2, 4)
_CLEARLY_CHEAPER = 0.98
# The most accurate members, among which the best by another metric is looked for.
_MOST_RIVALS = 30
_ROWS_FOR_USAGE = 10_000


def fitted(settings: Settings, goal: Goal, pool: Pool) -> Fit:
    """The learner, fitted to the pool. An objective is a learner together with the selector."""
    method = settings.method
    method.check(pool, goal)
    if isinstance(method, Objective):
        return SubsetSearch(method.bind_for(pool, goal), goal, settings.selector)
    assert isinstance(method, Learner)
    if not isinstance(fit := method.fit(pool, goal), Fit):
        raise VotesackError(f"the learner {method.kind!r} must return a plugin.Fit, not {quoted(fit)}")
    return fit


@dataclass
class Point:
    """One budget on its way to a result: solved, then made ready to serve, and validated."""

    terms: Terms
    solution: Solution
    ready: Ready | None = None
    validated: Validated | None = None
    findings: dict[str, Finding] = field(default_factory=dict)
    """By requirement: what has been found so far."""
    gains: Floats | None = None

    @property
    def settings(self) -> Settings:
        return self.terms.settings

    @property
    def meets_requirements(self) -> bool:
        return all(found.status == "met" for found in self.findings.values())

    def note(self, findings: Iterable[Finding]) -> None:
        self.findings |= {found.requirement: found for found in findings}


class Selection:
    """One pool and one learner, asked about one or many budgets.

    Attributes:
        search: The fit, if it is an objective's search among subsets.
        validation: None if there is to be no estimate.
        recorded: The whole pool. `pool` lacks the examples that are held out to test a promise.
        rival: The member that each result is compared with, for a report.
    """

    def __init__(self, pool: Pool, settings: Settings, *, is_split: bool = False) -> None:
        """`is_split` says that the caller has held examples out, by `groups` and `time`."""
        refuse_clashes(settings.given_for(pool))
        self.settings = settings
        self.clock = current_clock()
        if pool.first_sample and "samples" not in settings.method.honours:
            note = f"{settings.method.kind!r} asks no member again, so only the first samples are used."
            pool = pool.first_samples().noted(note)
        pool = self.recorded = pool.priced_for(settings.budget)
        self._for_promise: Pool | None = None
        if settings.promise:
            pool, self._for_promise = _split_for_promise(pool, settings)
        settings.metric.check_labels(pool.votes.labels if pool.votes else ())
        if not settings.goal.is_accuracy:
            refuse_other_metric(settings.metric, is_scored=pool.scores is not None)
        self.pool = pool
        if settings.require and not (pool.replies or pool.points):
            raise VotesackError(
                "require: it is tested on recorded answers, so it needs votes or scores, from members that "
                "were all asked about the same examples"
            )
        self._learn_with_requirements()
        self._refuse_unfit_pool()
        self._notes: list[str] = []
        self._on_neighbours = ""
        self.rival: int | None = None
        self.validation = self._cross_validation()
        if self.validation is None:
            is_split = is_split or bool(settings.promise)
            self._notes += notes.on_missing_estimate(pool, settings, is_split=is_split)
        if not self.search and settings.selector.kind != defaults.SELECTOR:
            self._notes.append(
                f"{settings.method.kind!r} finds its own members, so `selector` has no effect."
            )

    def _learn_with_requirements(self) -> None:
        pool, settings, goal = self.pool, self.settings, self.settings.goal
        if moves_threshold(pool, settings):
            # Good probabilities suit any threshold.
            goal = replace(goal, metric=Metric.of(defaults.METRIC_FOR_PROBABILITIES), has_threshold=True)
        self._learn(goal)
        if goal.has_threshold and goal.cascade and self._on_metrics:
            # A cascade should ask on where the threshold is in doubt. The best member tells where that is.
            pilot = self.fit.best_single(settings.budget_for(pool).whole.with_mean(math.inf).for_learner())
            self._learn(replace(goal, metric=TiltedLogLoss.near(self._on_metrics.single(pilot))))
        self._on_latency = LatencyRequirements.of(self.fit, self.judge, settings, is_vote=bool(self.search))

    def _learn(self, goal: Goal) -> None:
        self._fitted = partial(fitted, self.settings, goal)
        self.fit = self._fitted(self.pool)
        self.search = self.fit if isinstance(self.fit, SubsetSearch) else None
        self.judge = Judge(self.settings.method, self.search.scorer if self.search else self.fit)
        self._on_metrics = MetricRequirements.of(self.fit, self.judge, self.settings)

    @property
    def has_threshold(self) -> bool:
        """Whether a threshold is moved to meet a requirement, so that members as they are do not compare."""
        return self.fit.goal.has_threshold

    @property
    def is_exact(self) -> bool:
        """Whether the search minimises the very error that is reported, with no rule fitted to examples."""
        return self.search is not None and not self.search.scorer.surrogate

    def _refuse_unfit_pool(self) -> None:
        votes = self.recorded.votes
        if votes and not self.is_exact and has_one_truth(votes):
            raise VotesackError(
                f"{self.pool.source}: every truth is {quoted(votes.labels[votes.truth[0]])}, so a rule would "
                "learn to give that whatever the members say. If the cells are marks for right and wrong, "
                "give the members' answers instead, or only their accuracies"
            )
        # Only the bound scorer can tell, since a provider may bring a rule on points.
        options = [option for option in self.settings.given_for(self.pool) if option in _ABOUT_LABELS]
        if options and self.search and self.is_exact and self.search.scorer.rule([0]).takes == "points":
            raise self.settings.method.decline(
                f"its answers are points, so it cannot honour {spelt(options)}"
            )

    def _cross_validation(self) -> CrossValidation | None:
        settings, pool, method = self.settings, self.pool, self.settings.method
        has_examples = pool.replies is not None or "points" in method.needs
        if settings.estimate and not has_examples:
            pool.require(["votes"], "`estimate`")
        by_default = has_examples and method.estimate_by_default
        if not (self._on_metrics or (by_default if settings.estimate is None else settings.estimate)):
            return None
        if self._on_metrics and settings.estimate is False:
            self._notes.append("`estimate=False` has no effect, since its folds test the requirement.")
        if self._on_metrics and pool.has_only_inferred_truths:
            raise VotesackError("require: it needs known truths, and all of these come from `infer_truth`")
        if reason := self._why_untestable():
            if self._on_metrics:
                raise VotesackError(f"require: it cannot be tested, since {reason}")
            if settings.estimate:
                self._notes.append(f"`estimate` was asked for, but there is none: {reason}.")
            return None
        rule = self.search.scorer.rule([0]) if self.search else self.fit.lone_rule(0)
        if not self.judge.can_judge(ensemble_of(self.fit, [0], rule), pool):
            raise method.decline(
                "its rule cannot be tried on these votes, since one is about points and the other about "
                "labels; give accuracies in place of the votes, or `estimate=False`"
            )
        validation = CrossValidation(pool, self._fitted, self.judge, settings)
        if not validation.folds:
            which = "" if pool.sampling.known is None else " so that some with a truth are held out"
            raise VotesackError(
                f"estimate: `groups` or `time` leave no way to split the examples{which}; turn it off"
            )
        return validation

    def _why_untestable(self) -> str | None:
        if self.pool.examples < 2:
            return "one example cannot be split"
        if self.pool.sampling.has_unusable_truths:
            return "the known truths are not typical"
        if self.search and self.search.scorer.accuracy([0]) is None:
            return "the objective has no accuracy"
        return None

    def compare_with(self, name: str | None) -> None:
        """Set the `rival`: the named member, or else the reference, or else the best by the metric."""
        pool = self.pool
        if name := name or pool.reading.reference:
            self.rival = pool.positions(name)[0]
            return
        members = np.flatnonzero(~pool.is_repeat)
        if pool.has_accuracy:
            members = members[np.argsort(-pool.accuracy[members], kind="stable")[:_MOST_RIVALS]]

        def rank(member: int) -> tuple[float, float]:
            single = self._unmoved(member)
            return single.error if single.value is None else self.judge.metric.loss(single.value), single.cost

        self.rival = min(members.tolist(), key=rank)

    def chosen(self, *, with_neighbours: bool = False) -> Result:
        """The result for the settings' own budget."""
        settings = self.settings
        # The answer comes first. Only a search that may never end leaves part of its time to the estimate.
        deadline = settings.time_limit * (0.5 if self.is_exact and self.validation else 1)

        def solved() -> list[Point]:
            refuse_unmet(list((point := self.solved(settings, deadline)).findings.values()), settings.require)
            return [point]

        # For a latency, the folds must wait to hear what was tightened.
        known = None if self._on_latency else [Terms(settings)]
        spare = (lambda: self._neighbours(settings, self._solved_within)) if with_neighbours else None
        (point,) = self.validated(solved, known, spare=spare, with_input_gain=not self.has_threshold)
        result = self.result(point)
        # A search that was cut short says so, and cannot tell what else there is.
        tips = [] if point.solution.cut_short else list(point.solution.remarks())
        if self.search and result.estimate and not settings.require:
            scorer = self.search.scorer
            tips += notes.on_cheaper_rival(scorer, self.fit, self.judge, point.solution, result.estimate)
        match = gain = None
        validated = None if self.has_threshold else point.validated
        if validated and settings.mean_budget is not None:
            (match,) = Matcher(self.fit, self.judge, [(result.spending, validated)]).matches()
        if validated and result.ensemble.inputs and not (gain := validated.input_gain):
            tips.append("There was no time left to measure what the inputs gained.")
        if with_neighbours:
            result = self.with_neighbours(result, point, self._solved_within)
            tips += filter(None, [self._on_neighbours])
        return result.model_copy(
            update={"notes": [*result.notes, *tips], "matches": match, "input_gain": gain}
        )

    def _neighbours(self, settings: Settings, within: Callable[[float], Point | None]) -> list[Point] | None:
        """The points around a mean budget, by rising cost. `within` finds the one for a budget.

        A promise or a requirement has none, since it was tested on its own ensemble alone.
        """
        budget = settings.mean_budget
        if budget is None or budget == math.inf or settings.promise or settings.require:
            return None
        lowest = float(self.pool.mean_cost[settings.budget_for(self.pool).whole.affordable].min())
        budgets = dict.fromkeys(max(lowest, budget * factor) for factor in _NEIGHBOURS)
        return sorted(filter(None, map(within, budgets)), key=lambda point: self.ready(point).mean_cost or 0)

    def with_neighbours(self, result: Result, own: Point, within: Callable[[float], Point | None]) -> Result:
        """The result with those neighbours that are clearly cheaper than it, or better."""
        if (points := self._neighbours(own.settings, within)) is None:
            return result
        budget = own.settings.mean_budget

        def loss(point: Point) -> float:
            return self.judge.metric.loss(point.solution.value or 0)

        neighbours: list[Ensemble] = []
        least_loss = math.inf
        for point in points:
            cost = self.ready(point).mean_cost or 0
            is_cheaper = cost < (self.ready(own).mean_cost or 0) * _CLEARLY_CHEAPER
            if loss(point) < least_loss and (is_cheaper or (cost > budget and loss(point) < loss(own))):
                least_loss = loss(point)
                ensemble = self.ready(point).ensemble
                hard_budget = own.settings.hard_budget(self.pool)
                neighbours.append(with_budgets(ensemble, hard_budget, point.settings.mean_budget))
        ensemble = result.ensemble.replaced(neighbours=neighbours)
        return result.model_copy(update={"ensemble": ensemble, "seconds": self.clock.seconds})

    @cached_method()
    def _solved_within(self, mean_budget: float) -> Point | None:
        settings = self.settings.model_copy(update={"mean_budget": mean_budget})
        if self.clock.interrupted:
            return None
        try:
            self.ready(point := self.solved(settings, settings.time_limit))
        except NoChoiceError:
            return None
        except Exception as error:
            # The user did not ask for this budget, so a learner's failure at it must not cost the result.
            self._on_neighbours = f"The learner failed at a neighbour's budget: {quoted(str(error))}."
            return None
        if point.solution.cut_short:
            self._on_neighbours = (
                "The time limit cut short the search for neighbours, which hold the budget in serving."
            )
        return point

    def scored(self, members: list[int]) -> Score:
        """The figures of these very members, under the rule that is fitted for them."""
        if len(members) < self.pool.quorum:
            raise VotesackError(
                f"quorum: it is {self.pool.quorum}, which is more than the members that are named"
            )
        method, budget = self.settings.method, Budget(self.pool, {})
        if most := (self.search.scorer if self.search else self.fit).max_size:
            Limit(most, "members in an ensemble").check(
                budget.size_of(members), f"the {method.role} {method.kind!r}"
            )
        if self.search:
            rule, figures = self.search.scorer.rule(members), self.search.figures(members)
            solution = Solution(members, rule, single=members[0], stop=Stop("given"), figures=figures)
        else:
            only_these = budget.requiring(members).capped(np.ones(len(self.pool)), 0)
            solution = solve(self.fit, self.judge, only_these, math.inf)
        fields = self._score_fields(Point(Terms(self.settings), solution))
        fields["notes"] += self._notes
        if self.pool.replies and self.fit.basis == "measured":
            fields["notes"].append(
                "The rule was fitted anew to these examples. To check a saved ensemble as it is, "
                "use `evaluate`."
            )
        options = {"objective", "metric", *DATA_OPTIONS}
        return Score(**fields, config=self.settings.model_dump(mode="json", include=options))

    def solved(self, settings: Settings, deadline: float) -> Point:
        if self._on_latency is None:
            return Point(terms := Terms(settings), terms.solved(self.fit, self.judge, deadline))
        terms, solution, findings = self._on_latency.best(settings, deadline)
        (point := Point(terms, solution)).note(findings)
        return point

    def test(self, point: Point) -> None:
        """Hold it against the requirements on metrics: on the given examples, and on any held-out ones."""
        if self._on_metrics is None:
            return
        validated = point.validated
        ours = self._on_metrics.tested(point.terms.ensemble(self.fit, point.solution), validated)
        point.note(ours.findings)
        if ours.gains is None:
            return
        point.gains, point.ready = ours.gains, None
        point.solution = replace(point.solution.unproved(), figures=None, value=ours.given.value)
        if validated:
            single = self._on_metrics.single(point.solution.single)
            point.validated = validated.redecided(
                ours.applied(validated.judged), single.applied(validated.single)
            )

    def validated(
        self,
        solved: Callable[[], list[Point]],
        known: Sequence[Terms] | None = None,
        *,
        guesses: Sequence[Terms] = (),
        spare: Callable[[], object] | None = None,
        with_input_gain: bool = False,
    ) -> list[Point]:
        """The points that `solved` gives, ready and with estimates. Spare cores start on those at once.

        Args:
            known: The points' terms, if they are known in advance. Otherwise `guesses` may come near them.
            spare: Work that is due anyway, and that is best done while forks run the folds.
        """
        validation, deadline = self.validation, self.settings.time_limit
        if validation is None:
            return self._all_ready(solved())
        with_input_gain &= bool(self.pool.inputs)
        start = partial(validation.started, may_fork=self._may_fork, without_inputs=with_input_gain)
        with start(known, deadline, guesses=guesses) as tasks:
            points = solved()
            tasks.announce(each := known or [point.terms for point in points])
            self._all_ready(points)
            if spare and tasks.forks:
                spare()
            finish = partial(validation.finished, each=each, deadline=deadline)
            with_input_gain = with_input_gain and bool(self.ready(points[0]).ensemble.inputs)
            estimates = finish(tasks, without_inputs=with_input_gain)
        if not self.judge.is_trusting:
            # Folds that believed the learner's costs have tested ensembles that are over the budget.
            with start(each, deadline) as tasks:
                estimates = finish(tasks, without_inputs=with_input_gain)
        for point, validated in zip(points, estimates, strict=False):
            point.validated = validated
            self.test(point)
            point.validated = point.validated.covering(self.ready(point))
        return points

    def _all_ready(self, points: list[Point]) -> list[Point]:
        # A threshold comes from the folds, and its ensemble is made ready then.
        for point in () if self.has_threshold else points:
            self.ready(point)
        return points

    @property
    def _may_fork(self) -> bool:
        settings, inputs = self.settings, self.pool.inputs
        featurizers = map(Featurizer.of, inputs.featurizers.values() if inputs else ())
        parts = (settings.method, settings.selector, settings.metric, *featurizers)
        return all(part.survives_fork for part in parts)

    def ready(self, point: Point) -> Ready:
        """The point's ensemble as it is served. This run replaces the figures that a learner has stated."""
        if point.ready is None:
            ready = self._made_ready(point)
            if is_over(point.terms.budget_for(self.pool), ready.mean_cost):
                self.judge.is_trusting = False
                again = self.solved(point.settings, self.settings.time_limit)
                point.terms, point.solution, point.findings = again.terms, again.solution, again.findings
                self.test(point)
                ready = self._made_ready(point)
            figures = point.solution.figures or self._counted(ready)
            point.solution = replace(
                point.solution, figures=figures, value=figures.value, mean_cost=ready.mean_cost
            )
            point.ready = ready
        return point.ready

    def _made_ready(self, point: Point) -> Ready:
        if len(point.solution.members) < self.pool.quorum:
            raise _no_quorum(self.settings, self.pool)
        ensemble = point.terms.ensemble(self.fit, point.solution)
        if point.gains is not None:
            ensemble = ensemble.replaced(gains=point.gains.tolist())
        return ready_to_serve(ensemble, self.pool, self.judge.metric, is_cascade=self._chooses_whom_to_ask)

    @property
    def _chooses_whom_to_ask(self) -> bool:
        return not self.search or self.pool.scores is not None

    def result(self, point: Point) -> Result:
        seconds = self.clock.seconds
        refuse_unmet(list(point.findings.values()))
        if self._on_metrics and not point.validated:
            raise VotesackError("require: the search was interrupted before that could be tested")
        fields = self._score_fields(point)
        settings, solution, ready = point.settings, point.solution, self.ready(point)
        estimate = point.validated.estimate if point.validated else None
        hard_budget = settings.hard_budget(self.pool)
        fields["ensemble"] = with_budgets(fields["ensemble"], hard_budget, settings.mean_budget)
        if math.isfinite(self.settings.hard_budget(self.pool)):
            # A promise was chosen on only some of the examples.
            replay = None if self._for_promise else ready.replay
            fields["notes"] += notes.on_hard_budget(ready.ensemble, replay, self.recorded, hard_budget)
        if self._for_promise is not None:
            ensemble, note = self._with_promise(fields["ensemble"], self._for_promise, settings.promise)
            fields |= {"ensemble": ensemble, "promise": ensemble.promise}
            fields["notes"].append(note)
        fields["notes"] += self._notes
        fields["notes"] += notes.on_time(point.validated, self._for_promise)
        fields["notes"] += notes.on_time_limit(solution, estimate, is_interrupted=self.clock.interrupted)
        surrogate = None
        if self.search and (name := self.search.scorer.surrogate) and solution.minimised is not None:
            surrogate = Surrogate(name=name, value=solution.minimised, optimal=solution.stop.optimal)
        is_proved = self.is_exact and solution.stop.optimal
        bound = min(solution.bound, fields["error"]) if self.is_exact and solution.bound is not None else None
        filled_in = {"estimate": self.validation is not None, **self.pool.reading.given}
        replay = ready.replay if self._chooses_whom_to_ask else None
        return Result(
            **fields,
            costs=settings.budget_for(self.pool).totals(solution.members),
            status="optimal" if is_proved else "feasible",
            error_bound=fields["error"] if is_proved else bound,
            best_single=self.single(solution.single),
            usage=usage_in(replay) if replay else None,
            routes=routes_in(replay) if replay else None,
            estimate=estimate,
            requirements=[point.findings[text] for text in settings.require or ()],
            surrogate=surrogate,
            evaluations=solution.evaluations,
            seconds=seconds,
            stop_reason=INTERRUPTED if self.clock.interrupted and not is_proved else solution.stop.reason,
            config=settings.model_copy(update=filled_in).model_dump(mode="json"),
            comparison=None if self.rival is None else self._compared(point, fields["ensemble"], self.rival),
        )

    def _compared(self, point: Point, ensemble: Ensemble, member: int) -> MemberComparison:
        pool = self.pool
        alone = lone_member(self.fit, member)
        is_the_same = ensemble.members == alone.members
        figures: dict[str, Any] = {}
        if validated := point.validated:
            theirs = self.judge(alone, validated.held_out)
            theirs = theirs.over_time(
                validated.held_out.sampling.time, is_trending=validated.single.is_trending
            )
            figures["interval"] = theirs.interval(validated.inflation)
            figures["gain"], figures["gain_margin"] = validated.judged.lead_over(theirs, validated.inflation)
        if pool.replies and not ensemble.service.takes_points:
            replay = Replay(ensemble, self.recorded.sample(_ROWS_FOR_USAGE))
            figures |= {"usage": usage_in(replay), "served": served_in(replay)}
            if is_the_same:
                is_the_same = replay.served.labels() == Replay(alone, replay.examples).served.labels()
        single = self._unmoved(member).model_copy(update={"cost": float(self.recorded.mean_cost[member])})
        reference = pool.reading.reference
        is_reference = bool(reference and pool.positions(reference)[0] == member)
        return MemberComparison(member=single, is_reference=is_reference, is_the_same=is_the_same, **figures)

    def _score_fields(self, point: Point) -> dict[str, Any]:
        """The fields that a `Score` and a `Result` share."""
        ready = self.ready(point)
        ensemble = ready.ensemble
        estimate = point.validated.estimate if point.validated else None
        figures = point.solution.figures
        assert figures is not None
        return {
            "members": ensemble.members,
            "cost": math.fsum(ensemble.costs),
            "expected_cost": ready.mean_cost,
            "basis": self.fit.basis,
            **figures._asdict(),
            "metric": self.judge.metric.kind,
            "stand_in": self.pool.reading.stand_in,
            **timing(Latency.of(ensemble.service, self.pool)),
            "overview": Overview.of(self.pool, point.solution.members, point.solution.single),
            "details": self.fit.details,
            "notes": list(self._notes_on(point, figures, estimate)),
            "ensemble": with_estimate(ensemble, estimate) if estimate and not estimate.stand_in else ensemble,
        }

    def _counted(self, ready: Ready) -> Figures:
        if ready.replay and Goal(self.judge.metric).is_accuracy:
            accuracy = ready.replay.accuracy
            return Figures(accuracy, 1 - accuracy, accuracy)
        return self.judge.figures(ready.ensemble, self.pool)

    def _notes_on(self, point: Point, figures: Figures, estimate: Estimate | None) -> Iterator[str]:
        pool, ready = self.pool, self.ready(point)
        yield from notes.on_stand_in(pool, estimate, figures.accuracy, ready.mean_cost)
        if self.fit.note:
            yield self.fit.note
        if self.search:
            scorer = self.search.scorer
            yield from notes.on_mismatch(
                scorer, self.judge, ready, figures.value, is_estimated=bool(estimate)
            )
        if self.judge.metric.caveat and not self._on_metrics:
            yield self.judge.metric.caveat
        if point.gains is not None and ready.replay and not np.ptp(ready.replay.served.proposed):
            yield "To meet the requirements, it gave every example the same label, which takes no member."
        yield from notes.on_latency(ready.ensemble, pool)
        yield from notes.on_details(ready.ensemble, pool)
        yield from notes.on_overridden_prices(pool)
        if self.fit.basis == "predicted":
            yield from notes.on_predicted_quorum(pool, point.solution.members)
        elif Goal(self.judge.metric).is_accuracy:
            yield from notes.on_constant_answer(pool, point.settings, figures)
        yield from pool.notes

    def _with_promise(self, ensemble: Ensemble, held_out: Pool, accuracy: float) -> tuple[Ensemble, str]:
        """The ensemble with its promise tested on the held-out examples, and a note on the outcome."""
        whole = self.recorded.whole
        ensemble = with_forms(ensemble, whole or self.recorded)
        is_declining = members_trend(self.recorded) < 0
        promise = promised(ensemble, held_out.verified(), accuracy, is_declining=is_declining)
        ensemble = ensemble.replaced(promise=promise)
        # What is expected of it now includes its deferrals, and is best taken from unseen examples.
        ensemble = with_baseline(ensemble, whole or held_out, self.judge.metric)
        return ensemble, promise_note(promise, held_out, is_declining=is_declining)

    @cached_method()
    def _unmoved(self, member: int) -> Single:
        """One member as it answers today, even where `single` moves its threshold to meet a requirement."""
        single = self.single(member)
        if not (self.has_threshold and self._on_metrics):
            return single
        alone = lone_member(self.fit, member)
        meets = single.meets_requirements and self._on_metrics.are_met_by(alone)
        figures = self.judge.figures(alone, self.pool)
        return single.model_copy(update={**figures._asdict(), "meets_requirements": meets})

    @cached_method()
    def single(self, member: int) -> Single:
        """One member alone, for comparison."""
        pool = self.pool
        tested = self._on_metrics and self._on_metrics.single(member)
        if tested and self.has_threshold:
            figures = Figures(tested.given.accuracy, 1 - tested.given.accuracy, tested.given.value)
        elif self.search and (self.is_exact or not (pool.replies or pool.has_accuracy)):
            figures = self.search.figures([member])
        elif pool.replies:
            figures = self.judge.figures(lone_member(self.fit, member), pool)
        else:
            figures = Figures(pool.accuracy[member], 1 - pool.accuracy[member], pool.accuracy[member])
        is_slow = self._on_latency and self._on_latency.is_slow[member]
        falls_short = tested and any(found.status != "met" for found in tested.findings)
        return Single(
            name=pool.names[member],
            cost=(pool.cost if self.settings.mean_budget is None else pool.mean_cost)[member],
            meets_requirements=not (is_slow or falls_short),
            **figures._asdict(),
        )

    def single_ensemble(self, member: int) -> Ensemble:
        """The ensemble whose figures `single` gives."""
        alone = lone_member(self.fit, member)
        gains = self._on_metrics.single(member).gains if self._on_metrics else None
        return alone if gains is None else alone.replaced(gains=gains.tolist())


def _split_for_promise(pool: Pool, settings: Settings) -> tuple[Pool, Pool]:
    """The examples to select on, and those that test the promise."""
    if pool.scores and not pool.scores.are_marks:
        raise VotesackError("promise: it needs scores that are pass or fail, as 1 and 0 or true and false")
    pool.require(["scores" if pool.scores else "votes"], "`promise`")
    if pool.has_only_inferred_truths:
        raise VotesackError("promise: it needs known truths, and all of these come from `infer_truth`")
    if pool.sampling.has_unusable_truths:
        raise VotesackError(f"promise: it cannot be tested. {NOT_TYPICAL}. {REMEDY}")
    seen, new = halves(pool, HELD_OUT_FOR_PROMISE, settings.seed)
    if not seen.size or not (held_out := pool.take(new)).verified().examples:
        raise VotesackError("promise: the examples are too few to promise anything")
    return pool.take(seen), held_out


def _no_quorum(settings: Settings, pool: Pool) -> VotesackError:
    limits = [name for name in settings.given if name in ("budget", "max_members", "exclude", "constraints")]
    reason = f"no ensemble of so many members was found that keeps to {spelt(limits or ['objective'])}"
    if len(pool) < pool.quorum:
        reason = f"the pool has only {len(pool)} members"
    return VotesackError(f"quorum: it is {pool.quorum}, but {reason}")
