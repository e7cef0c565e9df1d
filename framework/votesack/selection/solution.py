"""One budget's answer from a fitted learner: the core's checks on it, and how it is judged on examples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from votesack.data.budget import FIT_TOLERANCE, Budget
from votesack.data.pool import Pool
from votesack.data.types import Floats, Members
from votesack.errors import VotesackError, listed, quoted
from votesack.plugin.clock import INTERRUPTED, TIME_LIMIT, current_clock
from votesack.plugin.learner import Fit, Learned, checked_positions
from votesack.plugin.metric import Outcomes, usual_metric
from votesack.plugin.objective import Objective, Scorer, bound
from votesack.plugin.rule import Rule
from votesack.plugin.selector import Candidate, Stop
from votesack.policy.ensemble import Ensemble
from votesack.policy.judged import GivenCredits, Judged, evaluate
from votesack.settings import Settings

# A learner that overspends gets the mean lowered in proportion, and further by each of these shares in turn.
_MARGINS = (0.001, 0.01, 0.05, 0.15, 0.5, 0.9)


class NoChoiceError(VotesackError):
    """The learner has no choice within one budget. It may have one within a higher budget."""


class Figures(NamedTuple):
    """How good an ensemble is. `Score` has fields of the same names."""

    accuracy: float | None
    error: float
    value: float | None


@dataclass(frozen=True, kw_only=True)
class Solution(Learned):
    """A learner's choice, with the best single member to compare it with, and what a search proved.

    Attributes:
        figures: An objective's own. Without them, they are counted by running the rule.
        minimised: What a search minimised; and `bound`, what no affordable ensemble gets below.
        rivals: Other ensembles that a search scored, where scores are expensive and so few.
    """

    single: int
    stop: Stop
    figures: Figures | None = None
    minimised: float | None = None
    bound: float | None = None
    evaluations: int = 0
    rivals: Sequence[Candidate] = ()

    @property
    def cut_short(self) -> bool:
        return self.stop.reason in (TIME_LIMIT, INTERRUPTED)

    def unproved(self) -> "Solution":
        """Without what its search proved, since a requirement has changed the problem that it solved."""
        stop = self.stop if self.cut_short else Stop("required")
        return replace(self, stop=stop, minimised=None, bound=None)


class Judge:
    """Runs ensembles on recorded examples, under the metric of a fit or of an objective's scorer."""

    is_trusting = True
    """Whether a mean cost that the learner states is believed. That ends once one has hidden overspending."""

    with_probabilities = False
    """Whether outcomes have the probabilities, even if the metric needs none."""

    def __init__(self, method: object, fit: Fit | Scorer) -> None:
        knows_points = isinstance(method, Objective) and "points" in method.needs
        self._objective = (
            method if isinstance(method, Objective) and knows_points and not fit.metric else None
        )
        self._knows_points = knows_points or fit.metric is not None
        # For an objective on points that names no metric, only that objective knows when a point is right.
        self.metric = GivenCredits() if self._objective else fit.metric or usual_metric(fit.pool)

    def can_judge(self, ensemble: Ensemble, examples: Pool) -> bool:
        if ensemble.rule.takes == "points":
            return examples.points is not None and self._knows_points
        return self._objective is not None or examples.replies is not None

    def __call__(self, ensemble: Ensemble, examples: Pool, *, metered: bool = False) -> Judged:
        if self._objective is None:
            options = {"metered": metered, "with_probabilities": self.with_probabilities}
            return evaluate(ensemble.service.quiet, examples, self.metric, **options)
        assert examples.points is not None
        members = examples.positions(ensemble.members)
        rows = np.arange(examples.examples)[:, np.newaxis]
        credits = np.array([bound(self._objective, examples.take(row)).accuracy(members) for row in rows])
        outcomes = Outcomes(examples.points.truth, credits, (), np.ones(len(rows)))
        spent = np.full(len(rows), sum(ensemble.costs))
        return Judged(outcomes, self.metric, spent, np.zeros(len(rows), dtype=bool))

    def figures(self, ensemble: Ensemble, examples: Pool) -> Figures:
        judged = self(ensemble, examples)
        usual = usual_metric(examples)
        accuracy = usual.value(judged.outcomes)
        return Figures(accuracy, usual.loss(accuracy), judged.value)


@dataclass(frozen=True, eq=False)
class Terms:
    """What one choice is made under: the user's settings, and whatever was tightened to keep it in time.

    Attributes:
        caps: Each has an amount for every member, and the most that those may total.
        mean: A lower mean budget.
        slow: 1 for each member that is too slow alone, and so is no single member to compare with.
    """

    settings: Settings
    caps: tuple[tuple[Floats, float], ...] = ()
    mean: float = math.inf
    at_once: bool = False
    slow: Floats | None = None

    @property
    def are_tightened(self) -> bool:
        return bool(self.caps) or self.mean < math.inf

    def capped(self, amounts: Floats, most: float) -> "Terms":
        return replace(self, caps=(*self.caps, (amounts, most)))

    def budget_for(self, pool: Pool) -> Budget:
        given = self.settings.budget_for(pool)
        if not self.are_tightened:
            return given
        budget = given.whole.with_mean(min(given.mean, self.mean))
        for amounts, most in self.caps:
            budget = budget.capped(amounts, most)
        if not (budget.affordable.size and budget.fits(given.required)):
            raise NoChoiceError("require: no member is quick enough")
        return budget.requiring(given.required) if given.required else budget

    def solved(self, fit: Fit, judge: Judge, deadline: float, budget: Budget | None = None) -> Solution:
        """The learner's choice. `budget` takes the place of its own."""
        solution = solve(fit, judge, budget or self.budget_for(fit.pool), deadline)
        if self.slow is not None:
            quick = self.settings.budget_for(fit.pool).whole.capped(self.slow, 0).for_learner()
            if (fit.pool.mean_cost[quick.affordable] <= quick.mean).any():
                solution = replace(solution, single=fit.best_single(quick))
        return solution.unproved() if self.are_tightened else solution

    def ensemble(self, fit: Fit, solution: Solution) -> Ensemble:
        ensemble = ensemble_of(fit, solution.members, solution.rule)
        require = self.settings.require
        return ensemble.replaced(require=require, at_once=self.at_once) if require else ensemble


def ensemble_of(fit: Fit, members: Members, rule: Rule) -> Ensemble:
    pool = fit.pool
    by_accuracy = pool.has_accuracy and not pool.points
    return Ensemble.of(
        pool, members, rule, None if by_accuracy else fit.lone_losses(np.array(members)).tolist()
    )


def lone_member(fit: Fit, member: int) -> Ensemble:
    return ensemble_of(fit, [member], fit.lone_rule(member)).replaced(quorum=None)


def solve(fit: Fit, judge: Judge, budget: Budget, deadline: float) -> Solution:
    """The learner's choice, held to the budget."""
    clock = current_clock()
    clock.deadline = deadline
    clock.ended_by = None
    _refuse_impossible(fit, budget)
    budget = budget.with_at_most(fit.max_size)
    solution = _solution(fit, judge, budget)
    if solution is None:
        members = "the members that are required" if budget.required else "these members"
        raise NoChoiceError(
            f"mean_budget: {budget.mean:.6g} is too low for any cascade or router of {members}"
            if budget.mean < math.inf
            else f"the learner found no ensemble of {members} that keeps to the limits"
        )
    first_cost, lowered = solution.mean_cost, budget
    margins = iter(_MARGINS)
    while solution and solution.mean_cost and is_over(budget, solution.mean_cost):
        if (margin := next(margins, None)) is None:
            break
        lowered = budget.with_mean(lowered.mean * budget.mean / solution.mean_cost * (1 - margin))
        solution = _solution(fit, judge, lowered)
    if solution is None or is_over(budget, solution.mean_cost):
        raise VotesackError(
            f"mean_budget: the learner's choice costs {first_cost:.4g} on the given examples, which is over "
            f"{budget.mean:.4g}, and asking it for less did not help"
        )
    if lowered is budget:
        return solution
    return replace(solution, single=fit.best_single(budget.whole.for_learner()))


def is_over(budget: Budget, mean_cost: float | None) -> bool:
    """A learner may spend up to the ceiling, and its sum may be rounded otherwise than ours."""
    return (mean_cost or 0) > budget.mean_ceiling * (1 + FIT_TOLERANCE)


def _refuse_impossible(fit: Fit, budget: Budget) -> None:
    if (required := budget.size_of(budget.required)) > (fit.max_size or math.inf):
        raise VotesackError(
            f"constraints: they require {required} members, and the learner can combine {fit.max_size}"
        )
    if budget.mean < math.inf:
        members, costs = budget.whole.affordable, fit.pool.mean_cost
        cheapest = members[costs[members].argmin()]
        if costs[cheapest] > budget.mean_ceiling:
            raise NoChoiceError(
                f"mean_budget: {budget.mean:.10g} is less than the cheapest member costs: "
                f"{quoted(fit.pool.names[cheapest])} at {costs[cheapest]:.10g}"
            )


def _solution(fit: Fit, judge: Judge, budget: Budget) -> Solution | None:
    learned = fit.policy(budget.for_learner())
    if learned is None or isinstance(learned, Solution):
        # A search among subsets keeps to the budget by construction.
        return learned
    if not isinstance(learned, Learned):
        raise VotesackError(f"a learner's `policy` must return a plugin.Learned, not {quoted(learned)}")
    if not callable(learned.remarks):
        raise VotesackError("a learner's `remarks` must be a function that returns the notes")
    members = sorted(checked_positions(learned.members, fit.pool, "a learner"))
    if not budget.allows(members):
        names = listed(fit.pool.names[member] for member in members) or "no member"
        raise VotesackError(f"a learner proposed {names}, which the budget or the constraints do not allow")
    value, mean_cost = learned.value, learned.mean_cost
    if value is None or mean_cost is None or is_over(budget, mean_cost) or not judge.is_trusting:
        judged = judge(ensemble_of(fit, members, learned.rule), fit.pool, metered=True)
        value, mean_cost = judged.value, judged.outcomes.mean(judged.spent)
    stop = Stop(current_clock().ended_by or "learned")
    single = fit.best_single(budget.whole.for_learner())
    return Solution(members, learned.rule, value, mean_cost, learned.remarks, single=single, stop=stop)
