"""The metric on new examples, from cross-validating the whole selection.

Folds keep groups whole, and test on the future where there is a time. Spare cores run some of them in forks.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from votesack import defaults
from votesack.data.budget import Budget
from votesack.data.pool import Pool, members_trend
from votesack.data.types import Ints, Members
from votesack.errors import VotesackError
from votesack.forks import SharedTasks, spare_cores
from votesack.plugin.clock import TIME_LIMIT, current_clock
from votesack.plugin.learner import Fit
from votesack.policy.judged import Interval, Judged
from votesack.policy.replay import Ready
from votesack.selection.figures import InputGain
from votesack.selection.solution import Judge, NoChoiceError, Solution, Terms, lone_member
from votesack.settings import Settings

# More held-out examples than this would narrow the interval by less than a further fold is worth.
_ENOUGH_EXAMPLES = 20_000
# The multiples of the mean budget that a fold tries in turn, until it has a choice.
_ROOM_IN_A_FOLD = (1, 1.01, 1.03, 1.1, 1.3)
_MOST_FORKS = 2
_EXAMPLES_WORTH_A_FORK = 500
# A fork keeps to the time limit by itself, and then needs a moment to finish its fold.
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
    single: Judged
    held_out: Pool
    """The held-out examples, in the order of `judged`."""
    rows: Ints
    """Their positions in the pool."""
    inflation: float
    """What multiplies every variance, since the folds are not independent."""
    members: frozenset[int]
    """Those that any fold chose."""
    input_gain: InputGain | None = None

    def redecided(self, ours: Judged, single: Judged) -> "Validated":
        """A copy for other decisions on the same examples, as at another threshold."""
        estimate = self.estimate.model_copy(update=_compared(ours, single, self.inflation))
        return replace(self, estimate=estimate, judged=ours, single=single)

    def covering(self, ready: Ready) -> "Validated":
        """A copy whose cost interval, if it has one, also holds the final cascade on the same examples.

        Cascades of about the same accuracy differ widely in cost, so the folds' need not cost what it does.
        """
        estimate, judged = self.estimate, self.judged
        if estimate.mean_cost_low is None or estimate.mean_cost_high is None or ready.replay is None:
            return self
        spent = ready.replay.served.batch.spent[self.rows]
        timeless = judged.timeless and replace(judged.timeless, spent=spent)
        cost, margin = replace(judged, spent=spent, timeless=timeless).mean_cost(self.inflation)
        ends = {
            "mean_cost_low": max(0, min(estimate.mean_cost_low, cost - margin)),
            "mean_cost_high": max(estimate.mean_cost_high, cost + margin),
        }
        return replace(self, estimate=estimate.model_copy(update=ends))

    def beside(self, plain: "Validated") -> "Validated":
        """A copy with its gain over the same selection without the inputs."""
        gain, margin = self.judged.lead_over(plain.judged, self.inflation)
        without, cost = plain.judged.interval(self.inflation), plain.estimate.mean_cost
        found = InputGain(without=without, mean_cost_without=cost, gain=gain, gain_margin=margin)
        return replace(self, input_gain=found)

    def is_within_noise_of(self, other: "Validated") -> bool:
        """`other` was validated on the same examples."""
        gain, margin = self.judged.lead_over(other.judged, self.inflation)
        return gain >= -margin


def _compared(ours: Judged, single: Judged, inflation: float) -> dict[str, Any]:
    """The fields of an `Estimate` that are about the metric."""
    gain, margin = ours.lead_over(single, inflation)
    return {
        **ours.interval(inflation).model_dump(),
        "best_single": single.interval(inflation),
        "gain": gain,
        "gain_margin": margin,
        "within_noise": abs(gain) <= margin,
    }


class _Fold(NamedTuple):
    """One fold's held-out outcomes for one budget: of the ensemble, and of the best single member."""

    ours: Judged
    single: Judged
    cut_short: bool
    members: Members


class CrossValidation:
    """The folds of one pool. Each is fitted once for all the budgets that are asked about together."""

    def __init__(self, pool: Pool, fit: Callable[[Pool], Fit], judge: Judge, settings: Settings) -> None:
        self._pool = pool
        self._fit = fit
        self._judge = judge
        self._splits = folds_in(pool, settings.folds, settings.seed)
        if (verified := pool.sampling.verified) is not None:
            # Only real truths test a choice.
            self._splits = [(seen, new[verified[new]]) for seen, new in self._splits if verified[new].any()]
        self._asked_for = max(2, min(settings.folds, pool.examples))
        enough = math.ceil(_ENOUGH_EXAMPLES / len(self._splits[0][1])) if self._splits else 0
        self.folds = min(len(self._splits), enough)
        self._kept: dict[int, Fit] = {}

    def estimates(self, each: Sequence[Terms], deadline: float) -> list[Validated]:
        """`finished`, all in this process, which keeps the folds' fits for the next call."""
        with self.started(each, deadline, keeps_fits=True) as tasks:
            return self.finished(tasks, each, deadline)

    def started(
        self,
        each: Sequence[Terms] | None,
        deadline: float,
        *,
        guesses: Sequence[Terms] = (),
        may_fork: bool = False,
        keeps_fits: bool = False,
        without_inputs: bool = False,
    ) -> SharedTasks[list[_Fold]]:
        """Let spare cores start on the folds. Folds share no state, so that changes no result.

        Args:
            each: None if the terms will be announced later. Until then, forks fit their folds and solve the
                `guesses`, which does most of a learner's work for other budgets too.
            without_inputs: Whether the same folds follow once more, on the pool without its inputs.
        """
        clock = current_clock()
        is_worth_it = may_fork and self._pool.examples >= _EXAMPLES_WORTH_A_FORK
        forks = min(spare_cores(), _MOST_FORKS, self.folds) if is_worth_it else 0

        def prepare(task: int) -> None:
            fit = self._kept[task] = self._fitted(task)
            for terms in guesses:
                with suppress(VotesackError):
                    self._solved(fit, terms, deadline)

        def run(task: int, each: Sequence[Terms]) -> list[_Fold]:
            """Nothing once time is up, but the very first fold in any case."""
            if clock.interrupted or (task and clock.seconds >= deadline):
                return []
            # A fold may run over its share, since stopping it loses more than going without the last folds.
            end = clock.share(deadline, (self.folds - task % self.folds) / (forks + 1) / 2)
            fit = self._fitted(task)
            if keeps_fits:
                self._kept[task] = fit
            return self._outcomes(fit, task % self.folds, each, end)

        return SharedTasks(self.folds * (2 if without_inputs else 1), forks, run, prepare, each)

    def finished(
        self,
        tasks: SharedTasks[list[_Fold]],
        each: Sequence[Terms],
        deadline: float,
        *,
        without_inputs: bool = False,
    ) -> list[Validated]:
        """One for each of the terms; none if interrupted. Once time is up, fewer folds must do."""
        clock = current_clock()
        wanted = self.folds * (2 if without_inputs else 1)
        found = tasks.results(wanted, lambda: clock.is_before(deadline + _SECONDS_OF_GRACE))
        if clock.interrupted:
            return []
        done = list(takewhile(bool, found[: self.folds]))
        rows = np.concatenate([new for _, new in self._splits[: len(done)]])
        held_out = self._pool.take(rows).verified()
        by_terms = zip(each, zip(*done, strict=True), strict=True)
        ours = [self._validated(terms.settings, folds, held_out, rows) for terms, folds in by_terms]
        plain = [fold[0] for fold in found[self.folds :] if fold and not fold[0].cut_short]
        if len(plain) == len(done) == self.folds:
            return [ours[0].beside(self._validated(each[0].settings, plain, held_out, rows))]
        return ours

    def _validated(self, settings: Settings, done: Sequence[_Fold], held_out: Pool, rows: Ints) -> Validated:
        ours, singles, cut_short, members = zip(*done, strict=True)
        hurried = any(cut_short) or len(done) < self.folds
        ensemble, single = Judged.joined(ours), Judged.joined(singles)
        ensemble = ensemble.over_time(held_out.sampling.time, is_trending=bool(members_trend(self._pool)))
        single = single.over_time(held_out.sampling.time, is_trending=ensemble.is_trending)
        # Folds share most of their training rows, so they vary more than independent ones would. This is
        # Nadeau and Bengio's correction for that.
        inflation = 1 + len(ours) / (self._asked_for - 1)
        cost, margin = ensemble.mean_cost(inflation)
        costs = {"mean_cost": cost, "mean_cost_low": max(0, cost - margin), "mean_cost_high": cost + margin}
        figures = _compared(ensemble, single, inflation)
        figures.update({} if settings.mean_budget is None else costs)
        estimate = Estimate(
            **figures,
            folds=len(ours),
            examples=len(ensemble.spent),
            hurried=hurried,
            metric=ensemble.metric.kind,
            stand_in=self._pool.reading.stand_in if self._pool.sampling.known is None else None,
        )
        return Validated(estimate, ensemble, single, held_out, rows, inflation, frozenset().union(*members))

    def _fitted(self, task: int) -> Fit:
        """The tasks after the last fold are the same folds without the inputs."""
        pool = self._pool if task < self.folds else replace(self._pool, inputs=None)
        return self._kept.get(task) or self._fit(pool.take(self._splits[task % self.folds][0]))

    def _outcomes(self, fit: Fit, fold: int, each: Sequence[Terms], deadline: float) -> list[_Fold]:
        _, new = self._splits[fold]
        held_out = self._pool.take(new).verified()
        alone = cache(lambda member: self._judge(lone_member(fit, member), held_out))
        outcomes = []
        for terms in each:
            solution = self._solved(fit, terms, deadline)
            is_metered = terms.settings.mean_budget is not None
            ours = self._judge(terms.ensemble(fit, solution), held_out, metered=is_metered)
            outcomes.append(
                _Fold(ours, alone(solution.single), solution.stop.reason == TIME_LIMIT, solution.members)
            )
        return outcomes

    def _solved(self, fit: Fit, terms: Terms, deadline: float) -> Solution:
        """A fold's choice. Its cheapest may cost a little more than on all the examples, and so gets room."""
        budget = self._budget_in(fit.pool, terms)
        for room in _ROOM_IN_A_FOLD if budget.mean < math.inf else [1]:
            with suppress(NoChoiceError):
                return terms.solved(fit, self._judge, deadline, budget.with_mean(budget.mean * room))
        raise VotesackError("estimate: in one fold, the learner has no choice near the budget; turn it off")

    def _budget_in(self, fold: Pool, terms: Terms) -> Budget:
        """Where calls have their own costs, the best member that fits may cost a little more in a fold."""
        budget = terms.budget_for(fold)
        if terms.settings.mean_budget is None:
            return budget
        allowed = budget.whole.affordable
        fitting = allowed[self._pool.mean_cost[allowed] <= budget.mean_ceiling]
        if not fitting.size:
            # The search on all the examples refuses this.
            return budget
        best = fitting[self._pool.accuracy[fitting].argmax()]
        return budget.with_mean(max(budget.mean, float(fold.mean_cost[best])))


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
