"""The main job: choose an ensemble, or score a given one."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Unpack

import numpy as np

from votesack import defaults
from votesack.data.limits import Limit
from votesack.data.pool import Pool
from votesack.data.sampling import NOT_TYPICAL, REMEDY, has_too_few_periods, members_trend
from votesack.errors import VotesackError, listed
from votesack.io.pool import pool_and_settings
from votesack.io.tables.table import TableSource
from votesack.options import DATA_OPTIONS, DataOptions, MetricSpec, ObjectiveSpec, Options, taking
from votesack.plugin.featurizer import Featurizer
from votesack.plugin.objective import Scorer, bound
from votesack.plugin.selector import INTERRUPTED, TIME_LIMIT, Clock, Progress, running_clock
from votesack.policy.ensemble import Ensemble
from votesack.policy.evaluate import refuse_other_metric
from votesack.selection.ensembles import (
    Ready,
    lone_member,
    scored_ensemble,
    with_baseline,
    with_budgets,
    with_forms,
)
from votesack.selection.estimate import CrossValidation, Estimate, Judge, Validated, halves
from votesack.selection.matches import Matcher
from votesack.selection.promise import HELD_OUT_FOR_PROMISE, promise_note, promised
from votesack.selection.result import InputGain, Result, Score, Single, Surrogate, routes_in, usage_in
from votesack.selection.scores import over_the_budget, quality, readied, refuse_one_truth, score_fields
from votesack.selection.search import Solution, Solver
from votesack.settings import (
    Settings,
    given_for,
    notes_without_estimate,
    refuse_clashes,
    refuse_labels_for_points,
    spelt,
)

# MERGED What a choice is worth beside a much cheaper ensemble.


def cheaper_note(solution: Solution, judge: Judge, estimate: Estimate) -> Iterator[str]:
    """The examples that chose the ensemble favour it, so a rival within noise on them is a fair tip."""
    scorer, best, pool = solution.scorer, solution.best, solution.scorer.pool
    if estimate.mean_cost is not None or not scorer.surrogate or not solution.trail or not best.cost:
        return
    ours = judge(scored_ensemble(scorer, best.members), pool)
    for share in (0.25, 0.5):
        if not (cheap := [rival for rival in solution.trail if rival.cost <= share * best.cost]):
            continue
        rival = min(cheap, key=lambda rival: rival.error)
        lead, margin = ours.lead_over(judge(scored_ensemble(scorer, rival.members), pool))
        if lead <= max(margin, estimate.gain_margin if estimate.within_noise else 0):
            gap = f"{100 * abs(lead):.2f} points" if judge.metric.is_share else f"{abs(lead):.3g}"
            yield (
                f"A much cheaper choice is within noise: {listed(rival.names, 5)}, at cost {rival.cost:.6g}, "
                f"is {gap} {'behind' if lead >= 0 else 'ahead'} on the given examples."
            )
            return


# MERGED What the inputs are worth: the same selection without them, on the same folds.


def validation_without_inputs(pool: Pool, settings: Settings, judge: Judge) -> CrossValidation:
    bind = partial(bound, settings.objective, goal=settings.goal)
    return CrossValidation(replace(pool, inputs=None), bind, judge, settings.folds, settings.seed)


def gain_over(without: Validated, ours: Validated) -> InputGain | None:
    """None if the time limit left the two with different folds, or hurried the one without inputs."""
    if without.estimate.hurried or not np.array_equal(without.rows, ours.rows):
        return None
    gain, margin = ours.judged.lead_over(without.judged, ours.inflation)
    return InputGain(
        without=without.judged.interval(ours.inflation),
        mean_cost_without=without.estimate.mean_cost,
        gain=gain,
        gain_margin=margin,
    )


# MERGED One pool and one objective, searched under one or many budgets, with the answers made into results.


def _cut_short(solution: Solution, estimate: Estimate | None, interrupted: bool) -> Iterator[str]:
    if not solution.stop.optimal and (interrupted or solution.stop.reason == TIME_LIMIT):
        cause = "An interrupt" if interrupted else "The time limit"
        yield f"{cause} cut the search short, so a better ensemble may exist."
    if estimate and estimate.hurried:
        yield "The time limit cut the estimate short, so it may be too poor."


def _split_for_promise(pool: Pool, settings: Settings) -> tuple[Pool, Pool]:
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


def _time_notes(validated: Validated | None, for_promise: Pool | None) -> Iterator[str]:
    tested = [validated.held_out] if validated else []
    tested += [for_promise] if for_promise else []
    if any(map(has_too_few_periods, tested)):
        yield (
            "The held-out examples have too few distinct times to show how figures vary with time, so "
            "intervals and promises do not allow for that. Give a finer `time`."
        )
    if validated and validated.judged.is_trending:
        yield (
            "The figures have been moving with time, so each interval also holds where its line leads next. "
            "Select again before long."
        )


def checked_scorer(pool: Pool, settings: Settings, recorded: Pool) -> Scorer:
    """The objective bound to `pool`, which is all or part of `recorded`, if the options allow it."""
    settings.metric.check_labels(pool.votes.labels if pool.votes else ())
    if not settings.goal.is_accuracy:
        refuse_other_metric(settings.metric, is_scored=pool.scores is not None)
    scorer = bound(settings.objective, pool, settings.goal)
    refuse_labels_for_points(scorer, settings)
    refuse_one_truth(scorer, recorded)
    return scorer


def _why_untestable(scorer: Scorer) -> str | None:
    if scorer.pool.examples < 2:
        return "one example cannot be split"
    if scorer.pool.sampling.has_unusable_truths:
        return "the known truths are not typical"
    return "the objective has no accuracy" if scorer.accuracy([0]) is None else None


class Selection:
    def __init__(
        self,
        pool: Pool,
        settings: Settings,
        clock: Clock,
        progress: Callable[[Progress], None] | None,
        *,
        is_split: bool = False,
    ) -> None:
        """`is_split` says that the caller has held examples out, by `groups` and `time`."""
        refuse_clashes(given_for(pool, settings))
        self._settings = settings
        self._clock = clock
        self._progress = progress
        self._notes: list[str] = []
        pool = self._recorded = pool.priced_for(settings.budget)
        self._for_promise: Pool | None = None
        if settings.promise:
            pool, self._for_promise = _split_for_promise(pool, settings)
        self.scorer = checked_scorer(pool, settings, self._recorded)
        self.judge = Judge(settings.objective, self.scorer)
        self._solver = Solver(self.scorer)
        self._singles: dict[int, Single] = {}
        self.validation = self._cross_validation()
        if self.validation is None:
            self._notes += notes_without_estimate(pool, settings, is_split=is_split or bool(settings.promise))

    def _cross_validation(self) -> CrossValidation | None:
        settings, pool, objective = self._settings, self.scorer.pool, self._settings.objective
        has_examples = pool.replies is not None or "points" in objective.needs
        if settings.estimate and not has_examples:
            pool.require(["votes"], "`estimate`")
        by_default = has_examples and objective.estimate_by_default
        if not (by_default if settings.estimate is None else settings.estimate):
            return None
        if reason := _why_untestable(self.scorer):
            if settings.estimate:
                self._notes.append(f"`estimate` was asked for, but there is none: {reason}.")
            return None
        if not self.judge.can_judge(scored_ensemble(self.scorer, [0]), pool):
            raise objective.decline(
                "its rule cannot be tried on these votes, since one is about points and the other about "
                "labels; give accuracies in place of the votes, or `estimate=False`"
            )
        bind = partial(bound, objective, goal=settings.goal)
        validation = CrossValidation(pool, bind, self.judge, settings.folds, settings.seed)
        if not validation.folds:
            which = "" if pool.sampling.known is None else " so that some with a truth are held out"
            raise VotesackError(
                f"estimate: `groups` or `time` leave no way to split the examples{which}; turn it off"
            )
        return validation

    def chosen(self) -> Result:
        settings = self._settings
        # The answer comes first. Only a search that cannot end leaves part of its time to the estimate.
        ends_soon = self.scorer.surrogate or not self.validation
        with self.helped([settings]):
            solution = self.solve(settings, settings.time_limit * (1 if ends_soon else 0.5))
            ready = self.readied(solution)
            (validated,) = self.estimates([settings], settings.time_limit)
        validated = validated and validated.covering(ready)
        result = self.result(settings, solution, ready, validated)
        # A search that was cut short says so, and cannot tell what else there is.
        is_complete = solution.stop.reason not in (TIME_LIMIT, INTERRUPTED)
        tips = [*solution.scorer.remarks(solution.best.members)] if is_complete else []
        tips += cheaper_note(solution, self.judge, result.estimate) if result.estimate else []
        match = None
        if validated and result.is_cascade:
            (match,) = Matcher(self.scorer, self.judge, [(result.spending, validated)]).matches()
        gain = self._input_gain(validated) if validated and result.ensemble.inputs else None
        if validated and result.ensemble.inputs and not gain:
            tips.append("There was no time left to measure what the inputs gained.")
        return result.model_copy(
            update={"notes": [*result.notes, *tips], "matches": match, "input_gain": gain}
        )

    def _input_gain(self, validated: Validated) -> InputGain | None:
        settings = self._settings
        if self._clock.seconds >= settings.time_limit:
            return None
        plain = validation_without_inputs(self.scorer.pool, settings, self.judge)
        with self._helping(plain, [settings]):
            found = plain.estimates([settings.problem], self._clock, settings.time_limit, self._progress)
        return gain_over(found[0], validated) if found else None

    def helped(self, each: Sequence[Settings]) -> AbstractContextManager[None]:
        """Within it, spare cores work on the estimates for these very settings."""
        return self._helping(self.validation, each)

    def _helping(
        self, validation: CrossValidation | None, each: Sequence[Settings]
    ) -> AbstractContextManager[None]:
        settings = self._settings
        inputs = self.scorer.pool.inputs
        featurizers = map(Featurizer.of, inputs.featurizers.values() if inputs else ())
        parts = (settings.objective, settings.selector, settings.metric, *featurizers)
        if validation is None or not all(part.survives_fork for part in parts):
            return nullcontext()
        return validation.helped([own.problem for own in each], self._clock, settings.time_limit)

    def solve(self, settings: Settings, deadline: float) -> Solution:
        return self._solver.solve(settings.problem, self._clock, deadline, self._progress)

    def estimates(self, each: Sequence[Settings], deadline: float) -> Sequence[Validated | None]:
        if self.validation is None or self._clock.interrupted:
            return [None] * len(each)
        problems = [settings.problem for settings in each]
        return self.validation.estimates(problems, self._clock, deadline, self._progress) or [None] * len(
            each
        )

    def readied(self, solution: Solution) -> Ready:
        scorer, members = solution.scorer, solution.best.members
        if len(members) < scorer.pool.quorum:
            raise _no_quorum(self._settings, scorer.pool)
        return readied(scorer, self.judge, members, is_cascade=self._chooses_whom_to_ask)

    @property
    def _chooses_whom_to_ask(self) -> bool:
        return self._settings.mean_budget is not None or self.scorer.pool.scores is not None

    def result(
        self, settings: Settings, solution: Solution, ready: Ready, validated: Validated | None
    ) -> Result:
        seconds = self._clock.seconds
        scorer = solution.scorer
        estimate = validated.estimate if validated else None
        fields = score_fields(scorer, self.judge, settings, solution.best.members, ready, estimate)
        fields["ensemble"] = with_budgets(
            fields["ensemble"], settings.hard_budget(scorer.pool), settings.mean_budget
        )
        if math.isfinite(self._settings.hard_budget(scorer.pool)):
            # A promise was chosen on only some of the examples.
            replay = None if self._for_promise else ready.rehearsal
            fields["notes"] += over_the_budget(
                ready.ensemble, replay, self._recorded, settings.hard_budget(scorer.pool)
            )
        if self._for_promise is not None:
            ensemble, note = self._with_promise(fields["ensemble"], self._for_promise, settings.promise)
            fields |= {"ensemble": ensemble, "promise": ensemble.promise}
            fields["notes"].append(note)
        fields["notes"] += self._notes
        fields["notes"] += _time_notes(validated, self._for_promise)
        fields["notes"] += _cut_short(solution, estimate, self._clock.interrupted)
        proved, floor, surrogate = solution.stop.optimal, solution.bound, None
        if scorer.surrogate:
            surrogate = Surrogate(name=scorer.surrogate, value=solution.best.error, optimal=proved)
            proved, floor = False, None
        settings = settings.model_copy(
            update={"estimate": self.validation is not None, **scorer.pool.reading.given}
        )
        rehearsal = ready.rehearsal if self._chooses_whom_to_ask else None
        return Result(
            **fields,
            costs=solution.budget.totals(solution.best.members),
            status="optimal" if proved else "feasible",
            error_bound=fields["error"] if proved else None if floor is None else min(floor, fields["error"]),
            best_single=self.single(solution.best_single.members[0]),
            usage=usage_in(rehearsal) if rehearsal else None,
            routes=routes_in(rehearsal) if rehearsal else None,
            estimate=estimate,
            surrogate=surrogate,
            evaluations=solution.evaluations,
            seconds=seconds,
            stop_reason=INTERRUPTED if self._clock.interrupted and not proved else solution.stop.reason,
            config=settings.model_dump(mode="json"),
        )

    def _with_promise(self, ensemble: Ensemble, held_out: Pool, accuracy: float) -> tuple[Ensemble, str]:
        """And the note that goes with it."""
        whole = self._recorded.whole
        ensemble = with_forms(ensemble, whole or self._recorded)
        is_declining = members_trend(self._recorded) < 0
        promise = promised(ensemble, held_out.verified(), accuracy, is_declining=is_declining)
        ensemble = ensemble.replaced(promise=promise)
        # What is expected of it now includes its deferrals, and is best taken from unseen examples.
        ensemble = with_baseline(ensemble, whole or held_out, self.judge.metric)
        return ensemble, promise_note(promise, held_out, is_declining=is_declining)

    def single(self, member: int) -> Single:
        if member not in self._singles:
            self._singles[member] = self._single(member)
        return self._singles[member]

    def _single(self, member: int) -> Single:
        pool, scorer = self.scorer.pool, self.scorer
        if scorer.surrogate and pool.replies:
            judged = self.judge(lone_member(scorer, member), pool)
            error = judged.metric.loss(judged.value) if pool.scores else 1 - judged.accuracy
            figures = {"accuracy": judged.accuracy, "error": error, "value": judged.value}
        elif scorer.surrogate and pool.has_accuracy:
            figures = {"accuracy": pool.accuracy[member], "error": 1 - pool.accuracy[member]}
        else:
            figures = quality(scorer, [member])
        costs = pool.cost if self._settings.mean_budget is None else pool.mean_cost
        return Single(name=pool.names[member], cost=costs[member], **figures)


@taking(Options)
def select(
    members: TableSource | Pool | None = None,
    budget: float | Mapping[str, float] | None = None,
    *,
    votes: TableSource | None = None,
    truth: TableSource | None = None,
    progress: Callable[[Progress], None] | None = None,
    **options: Unpack[Options],
) -> Result:
    """Find the most accurate ensemble within a budget.

    Args:
        members: A table with `name`, `cost` and `accuracy`: a path, a data frame or a mapping of columns.
            With votes it may be left out.
        votes: A table with `truth` and each member's answers, or with their scores; or in long form.
        truth: A table with `task` and `truth`, for votes in long form.
        {options}
        progress: Called a few times a second during a long search.

    >>> pool = {"name": list("abcd"), "cost": [1, 1, 1, 3], "accuracy": [0.8, 0.8, 0.8, 0.85]}
    >>> select(pool, budget=3).members
    ['d']
    >>> result = select(pool, budget=3, objective="binary")  # If they erred independently.
    >>> result.members, round(result.accuracy, 3), result.status
    (['a', 'b', 'c'], 0.896, 'optimal')
    """
    pool, settings = pool_and_settings(members, votes, truth, budget=budget, **options)
    with running_clock() as clock:
        return Selection(pool, settings, clock, progress).chosen()


@taking(DataOptions)
def score(
    members: TableSource | Pool,
    names: Iterable[str],
    *,
    votes: TableSource | None = None,
    truth: TableSource | None = None,
    objective: "ObjectiveSpec | None" = None,
    metric: "MetricSpec" = defaults.METRIC,
    **options: Unpack[DataOptions],
) -> Score:
    """Fit a rule for the named members on these tables, and score it on them. Arguments are as for `select`.

    To check a saved ensemble on new examples, without fitting anything, use `Ensemble.evaluate`.

    >>> pool = {"name": list("abc"), "accuracy": [0.8, 0.8, 0.8]}
    >>> round(score(pool, ["a", "b", "c"], objective="binary").error, 3)
    0.104
    """
    pool, settings = pool_and_settings(members, votes, truth, objective=objective, metric=metric, **options)
    chosen = pool.positions(names)
    scorer = checked_scorer(pool, settings, pool)
    if len(chosen) < pool.quorum:
        raise VotesackError(f"quorum: it is {pool.quorum}, which is more than the members that are named")
    if scorer.max_size:
        Limit(scorer.max_size, "members in an ensemble").check(
            len(chosen), f"the objective {settings.objective.kind!r}"
        )
    judge = Judge(settings.objective, scorer)
    fields = score_fields(scorer, judge, settings, chosen, readied(scorer, judge, chosen))
    fields["notes"] += notes_without_estimate(pool, settings)
    if pool.replies and scorer.basis == "measured":
        fields["notes"].append(
            "The rule was fitted anew to these examples. To check a saved ensemble as it is, use `evaluate`."
        )
    return Score(
        **fields, config=settings.model_dump(mode="json", include={"objective", "metric", *DATA_OPTIONS})
    )
