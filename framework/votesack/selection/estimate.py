"""The metric on new examples, from cross-validating the whole selection."""

import math
import multiprocessing
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import takewhile
from multiprocessing.connection import Connection
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from votesack import defaults
from votesack.data.budget import FIT_TOLERANCE
from votesack.data.pool import Pool
from votesack.data.sampling import has_too_few_periods, members_trend, periods_of
from votesack.data.types import Floats, Ints
from votesack.plugin.metric import Metric, Outcomes, usual_metric
from votesack.plugin.objective import Objective, Scorer, bound
from votesack.plugin.selector import TIME_LIMIT, Clock, Progress
from votesack.policy.ensemble import Ensemble
from votesack.policy.evaluate import evaluate
from votesack.policy.intervals import Interval, Judged
from votesack.selection.ensembles import Ready, lone_member, scored_ensemble
from votesack.selection.search import Solution, Solver
from votesack.settings import Problem

# MERGED Splits of the examples that keep groups whole, and that test on the future where there is a time.


def folds_in(pool: Pool, folds: int, seed: int) -> list[tuple[Ints, Ints]]:
    """The rows to select on and to test on. Empty if the examples cannot be split at all."""
    sampling, rows = pool.sampling, np.arange(pool.examples)
    if sampling.time is not None:
        # The latest fold comes first: it is most like the future, and may be the only one that is run.
        starts = np.unique(np.quantile(sampling.time, np.arange(1, folds + 1) / (folds + 1), method="higher"))
        periods = np.searchsorted(starts, sampling.time, side="right")
        splits = [
            _apart(pool, rows[periods < period], rows[periods == period])
            for period in range(len(starts), 0, -1)
        ]
    else:
        order, units = _shuffled(pool, seed)
        parts = np.array_split(order, min(folds, len(order)))
        splits = [
            (rows[~np.isin(units, part)], part if sampling.groups is None else rows[np.isin(units, part)])
            for part in parts
        ]
    return [(seen, new) for seen, new in splits if seen.size and new.size]


def halves(pool: Pool, held_out: float, seed: int) -> tuple[Ints, Ints]:
    """One split, with about this share of the examples held out: the latest, if there is a time."""
    sampling, rows = pool.sampling, np.arange(pool.examples)
    if sampling.time is not None:
        start = np.sort(sampling.time)[min(int(pool.examples * (1 - held_out) + 1e-9), pool.examples - 1)]
        return _apart(pool, rows[sampling.time < start], rows[sampling.time >= start])
    order, units = _shuffled(pool, seed)
    seen, new = np.split(order, [int(len(order) * (1 - held_out) + 1e-9)])
    return (seen, new) if sampling.groups is None else (rows[np.isin(units, seen)], rows[np.isin(units, new)])


def _shuffled(pool: Pool, seed: int) -> tuple[Ints, Ints]:
    """The independent units in random order, and each example's unit."""
    units = (
        np.arange(pool.examples) if pool.groups is None else np.unique(pool.groups, return_inverse=True)[1]
    )
    return np.random.default_rng(seed).permutation(int(units.max()) + 1), units


def _apart(pool: Pool, seen: Ints, new: Ints) -> tuple[Ints, Ints]:
    """A group that reaches into the tested period is not selected on."""
    return seen if pool.groups is None else seen[~np.isin(pool.groups[seen], pool.groups[new])], new


# MERGED Work on another core, in a forked copy of this process.
#
# Threads would gain nothing, since a search is made of small numpy calls that wait for each other's lock. A
# fresh process would take longer to import its libraries than most searches take.

_Result = TypeVar("_Result")
_SECONDS_BETWEEN_LOOKS = 0.05


def spare_cores() -> int:
    """None count where a fork is unsafe, as beside other threads, or where this is itself a worker."""
    if sys.platform != "linux" or threading.active_count() > 1 or multiprocessing.parent_process():
        return 0
    return len(os.sched_getaffinity(0)) - 1


@cache
def end_with(parent: int) -> None:
    """End this process once its parent is gone. It would run on for minutes, with nobody to report to."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class Helper(Generic[_Result]):
    """It only ever saves time: if it fails in any way there is no result, and the caller does the work."""

    def __init__(self, work: Callable[[], _Result]) -> None:
        self._results, sender = multiprocessing.Pipe(duplex=False)
        self._process = multiprocessing.get_context("fork").Process(
            target=self._serve, args=(work, sender, os.getpid()), daemon=True
        )
        with sender, suppress(OSError), warnings.catch_warnings():
            # Python warns of the idle threads of native libraries too, which the work does not use.
            warnings.simplefilter("ignore", DeprecationWarning)
            self._process.start()

    def _serve(self, work: Callable[[], _Result], sender: Connection, caller: int) -> None:
        end_with(caller)
        with suppress(BaseException):
            sender.send(work())

    def result(self, worth_waiting: Callable[[], bool]) -> _Result | None:
        with suppress(Exception):
            while not self._results.poll(_SECONDS_BETWEEN_LOOKS):
                if not worth_waiting():
                    return None
            found: _Result = self._results.recv()
            return found
        return None

    def close(self) -> None:
        if self._process.pid is not None:
            self._process.kill()
            self._process.join()
        self._results.close()


# MERGED How an objective's choices are judged on recorded examples.


class _OwnVerdict(Metric):
    """For an objective on points that names no metric: only it knows when a point is right.

    Its outcomes hold, in place of each decision, the objective's accuracy on that example.
    """

    kind: str = defaults.METRIC

    def value(self, outcomes: Outcomes) -> float:
        return outcomes.mean(self.credits(outcomes))

    def credits(self, outcomes: Outcomes) -> Floats:
        return outcomes.decisions


class Judge:
    def __init__(self, objective: Objective, scorer: Scorer) -> None:
        self._objective = objective
        self._by_objective = scorer.metric is None and "points" in objective.needs
        self.metric = _OwnVerdict() if self._by_objective else scorer.metric or usual_metric(scorer.pool)
        self._knows_points = self._by_objective or scorer.metric is not None

    def can_judge(self, ensemble: Ensemble, examples: Pool) -> bool:
        if ensemble.rule.takes == "points":
            return examples.points is not None and self._knows_points
        return self._by_objective or examples.replies is not None

    def __call__(self, ensemble: Ensemble, examples: Pool, *, metered: bool = False) -> Judged:
        if not self._by_objective:
            return evaluate(ensemble.service.quiet, examples, self.metric, metered=metered)
        assert examples.points is not None
        members, rows = examples.positions(ensemble.members), np.arange(examples.examples)[:, np.newaxis]
        credits = np.array([bound(self._objective, examples.take(row)).accuracy(members) for row in rows])
        outcomes = Outcomes(examples.points.truth, credits, (), np.ones(len(rows)))
        return Judged(
            outcomes, self.metric, np.full(len(rows), sum(ensemble.costs)), np.zeros(len(rows), dtype=bool)
        )


# More held-out examples than this would narrow the interval by less than a further fold is worth.
_ENOUGH_EXAMPLES = 20_000
_MOST_HELPERS, _WORTH_HELP = 2, 500
# A helper keeps to the time limit by itself, and then needs a moment to finish its fold.
_SECONDS_OF_GRACE = 5.0


class Estimate(Interval):
    """From cross-validating the whole selection: each fold chooses its own members and weights."""

    best_single: Interval
    """The same for choosing the best affordable single member."""
    gain: float
    gain_margin: float
    """The ensemble's lead over the single member lies within gain ± this, at 95%."""
    within_noise: bool
    folds: int
    examples: int
    """The held-out examples that it rests on."""
    hurried: bool
    """Whether the time limit cut a fold's search, or the number of folds, short."""
    metric: str = defaults.METRIC
    """The kind of metric that `value`, its interval and the gain are in."""
    stand_in: str | None = None
    """What took the truth's place, if no truth was known. The figures are then agreement with that."""
    mean_cost: float | None = None
    mean_cost_low: float | None = None
    mean_cost_high: float | None = None
    """For a cascade: the mean cost on the held-out examples, and a 95% interval for the served one."""


@dataclass(frozen=True)
class Validated:
    """An estimate, with the held-out outcomes that it rests on."""

    estimate: Estimate
    judged: Judged
    held_out: Pool
    """Those examples, in the same order."""
    rows: Ints
    """Their positions in the pool."""
    inflation: float

    def covering(self, ready: Ready) -> "Validated":
        """With a cost interval, if it has one, that also holds the final cascade on the same examples.

        Cascades of about the same accuracy differ widely in cost, so the folds' need not cost what it does.
        """
        estimate, judged = self.estimate, self.judged
        if estimate.mean_cost_low is None or estimate.mean_cost_high is None or ready.rehearsal is None:
            return self
        spent = ready.rehearsal.served.batch.spent[self.rows]
        timeless = judged.timeless and replace(judged.timeless, spent=spent)
        cost, margin = replace(judged, spent=spent, timeless=timeless).mean_cost(self.inflation)
        ends = {
            "mean_cost_low": max(0, min(estimate.mean_cost_low, cost - margin)),
            "mean_cost_high": max(estimate.mean_cost_high, cost + margin),
        }
        return replace(self, estimate=estimate.model_copy(update=ends))

    def is_within_noise_of(self, other: "Validated") -> bool:
        if self.held_out.examples != other.held_out.examples:
            return other.estimate.low <= self.estimate.value <= other.estimate.high
        gain, margin = self.judged.lead_over(other.judged, self.inflation)
        return gain >= -margin


class _Fold(NamedTuple):
    ours: Judged
    single: Judged
    cut_short: bool


class CrossValidation:
    """The folds of one pool. Their solvers last, so several budgets share their work."""

    def __init__(
        self, pool: Pool, bind: Callable[[Pool], Scorer], judge: Judge, folds: int, seed: int
    ) -> None:
        self._pool, self._bind, self._judge = pool, bind, judge
        self._splits = folds_in(pool, folds, seed)
        if (verified := pool.sampling.verified) is not None:
            # Only real truths test a choice.
            self._splits = [(seen, new[verified[new]]) for seen, new in self._splits if verified[new].any()]
        self._asked_for = max(2, min(folds, pool.examples))
        self.folds = (
            min(len(self._splits), math.ceil(_ENOUGH_EXAMPLES / len(self._splits[0][1])))
            if self._splits
            else 0
        )
        self._solvers: dict[int, Solver] = {}
        self._helpers: list[tuple[list[int], Helper[list[list[_Fold]]]]] = []

    @contextmanager
    def helped(self, problems: Sequence[Problem], clock: Clock, deadline: float) -> Iterator[None]:
        """Spare cores start on the first folds of these problems, while this one searches for the answer.

        Folds share no state, so it changes no result.
        """
        helpers = min(spare_cores(), _MOST_HELPERS, self.folds) if self._pool.examples >= _WORTH_HELP else 0
        # One more place stands for the caller's own search.
        *parts, _ = np.array_split(range(self.folds + 1), helpers + 1)
        # A library's idle threads spin, and would take the very cores that the helpers are on.
        with threadpool_limits(1, "blas") if helpers else nullcontext():
            try:
                for folds in (part.tolist() for part in parts):
                    work = partial(self._run, folds, problems, clock, deadline, None)
                    self._helpers.append((folds, Helper(work)))
                yield
            finally:
                while self._helpers:
                    self._helpers.pop()[1].close()

    def estimates(
        self,
        problems: Sequence[Problem],
        clock: Clock,
        deadline: float,
        progress: Callable[[Progress], None] | None,
    ) -> list[Validated] | None:
        """One for each problem; None if interrupted. Once time is up, it makes do with fewer folds."""
        run = partial(self._run, problems=problems, clock=clock, deadline=deadline, progress=progress)
        own = range(sum(len(folds) for folds, _ in self._helpers), self.folds)
        found = dict(zip(own, run(own), strict=False))
        for folds, helper in self._helpers:
            theirs = helper.result(
                lambda: not clock.interrupted and clock.seconds < deadline + _SECONDS_OF_GRACE
            )
            found.update(zip(folds, theirs or run(folds), strict=False))
        if clock.interrupted:
            return None
        done = [found[fold] for fold in takewhile(found.__contains__, range(self.folds))]
        rows = np.concatenate([new for _, new in self._splits[: len(done)]])
        held_out = self._pool.take(rows).verified()
        by_problem = zip(problems, zip(*done, strict=True), strict=True)
        return [self._validated(problem, folds, held_out, rows) for problem, folds in by_problem]

    def _validated(self, problem: Problem, done: Sequence[_Fold], held_out: Pool, rows: Ints) -> Validated:
        ours, singles, cut_short = zip(*done, strict=True)
        hurried = any(cut_short) or len(done) < self.folds
        ensemble, single = Judged.joined(ours), Judged.joined(singles)
        if (time := held_out.sampling.time) is not None and not has_too_few_periods(held_out):
            periods = periods_of(time, held_out.groups)
            ensemble = ensemble.by_period(periods, is_trending=bool(members_trend(self._pool)))
            single = single.by_period(periods, is_trending=ensemble.is_trending)
        # Folds share most of their training rows, so they vary more than independent ones would. This is
        # Nadeau and Bengio's correction for that.
        inflation = 1 + len(ours) / (self._asked_for - 1)
        gain, gain_margin = ensemble.lead_over(single, inflation)
        cost, margin = ensemble.mean_cost(inflation)
        costs = {"mean_cost": cost, "mean_cost_low": max(0, cost - margin), "mean_cost_high": cost + margin}
        estimate = Estimate(
            **({} if problem.mean_budget is None else costs),
            **ensemble.interval(inflation).model_dump(),
            best_single=single.interval(inflation),
            gain=gain,
            gain_margin=gain_margin,
            within_noise=abs(gain) <= gain_margin,
            folds=len(ours),
            examples=len(ensemble.spent),
            hurried=hurried,
            metric=ensemble.metric.kind,
            stand_in=self._pool.reading.stand_in if self._pool.sampling.known is None else None,
        )
        return Validated(estimate, ensemble, held_out, rows, inflation)

    def _run(
        self,
        folds: Sequence[int],
        problems: Sequence[Problem],
        clock: Clock,
        deadline: float,
        progress: Callable[[Progress], None] | None,
    ) -> list[list[_Fold]]:
        """By fold and by problem: as many of these folds as time allows, but the very first in any case."""
        done: list[list[_Fold]] = []
        for fold in folds:
            if clock.interrupted or (fold and clock.seconds >= deadline):
                break
            solver = self._solver(fold)
            # A fold may run over its share, since stopping it loses more than going without the last folds.
            end = clock.seconds + (deadline - clock.seconds) * min(1, 2 / (len(folds) - len(done)))
            attainable = (_attainable(problem, self._pool, solver.scorer.pool) for problem in problems)
            solutions = [solver.solve(problem, clock, end, progress) for problem in attainable]
            are_cascades = problems[0].mean_budget is not None
            done.append(self._judged(fold, solutions, metered=are_cascades))
            if are_cascades:
                # All their budgets come at once, and their fits are large.
                del self._solvers[fold], solver, solutions
        return done

    def _judged(self, fold: int, solutions: Sequence[Solution], *, metered: bool) -> list[_Fold]:
        held_out = self._pool.take(self._splits[fold][1]).verified()
        alone = cache(lambda member: self._judge(lone_member(self._solver(fold).scorer, member), held_out))
        return [
            _Fold(
                self._judge(scored_ensemble(own.scorer, own.best.members), held_out, metered=metered),
                alone(own.best_single.members[0]),
                own.stop.reason == TIME_LIMIT,
            )
            for own in solutions
        ]

    def _solver(self, fold: int) -> Solver:
        if fold not in self._solvers:
            self._solvers[fold] = Solver(self._bind(self._pool.take(self._splits[fold][0])))
        return self._solvers[fold]


def _attainable(problem: Problem, pool: Pool, fold: Pool) -> Problem:
    """Where calls have their own costs, the best member that fits may be a little dearer in a fold."""
    if problem.mean_budget is None:
        return problem
    allowed = problem.allowed(fold)[0].affordable
    fitting = allowed[pool.mean_cost[allowed] <= problem.mean_budget * (1 + FIT_TOLERANCE)]
    if not fitting.size:
        # The search on all the examples refuses this.
        return problem
    best = fitting[pool.accuracy[fitting].argmax()]
    return replace(problem, mean_budget=max(problem.mean_budget, float(fold.mean_cost[best])))
