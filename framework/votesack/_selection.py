"""One pool and one objective, searched under one or many budgets, with the answers made into results."""

import math
from collections.abc import Callable
from typing import Any

from votesack._clock import INTERRUPTED, Clock
from votesack._estimate import FEWEST_EXAMPLES, CrossValidation
from votesack._objective import Scorer, bound
from votesack._pool import Pool
from votesack._result import Estimate, Result, Single, Surrogate
from votesack._search import Progress
from votesack._serving.building import scored_ensemble, with_early_exit
from votesack._settings import Settings
from votesack._solve import Solution, Solver
from votesack._types import Members


class Selection:
    def __init__(
        self, pool: Pool, settings: Settings, clock: Clock, progress: Callable[[Progress], None] | None
    ) -> None:
        self.scorer = bound(settings.objective, pool)
        self._solver, self._clock, self._progress = Solver(self.scorer), clock, progress
        recorded = pool.votes is not None or "points" in settings.objective.needs
        if settings.estimate:
            pool.require([] if recorded else ["votes"], "an estimate")
        wanted = settings.estimate or (
            settings.estimate is None and recorded and settings.objective.estimate_by_default
        )
        can = wanted and pool.examples >= FEWEST_EXAMPLES and self.scorer.accuracy([0]) is not None
        self.validation = CrossValidation(pool, settings) if can else None

    def solve(self, settings: Settings, deadline: float) -> Solution:
        return self._solver.solve(settings, self._clock, deadline, self._progress)

    def estimate(self, settings: Settings, deadline: float) -> Estimate | None:
        if self.validation is None or self._clock.interrupted:
            return None
        return self.validation.estimate(settings, self._clock, deadline, self._progress)

    def result(self, settings: Settings, solution: Solution, estimate: Estimate | None) -> Result:
        seconds, scorer = self._clock.seconds, self.scorer
        fields = score_fields(scorer, solution.best.members)
        proved, floor, surrogate = solution.stop.optimal, solution.bound, None
        if scorer.surrogate:
            surrogate = Surrogate(name=scorer.surrogate, value=solution.best.error, optimal=proved)
            proved, floor = False, None
        settings = settings.model_copy(update={"estimate": self.validation is not None})
        return Result(
            **fields,
            costs=solution.budget.totals(solution.best.members),
            status="optimal" if proved else "feasible",
            error_bound=fields["error"] if proved else None if floor is None else min(floor, fields["error"]),
            best_single=self._single(solution.best_single.members[0]),
            estimate=estimate,
            surrogate=surrogate,
            evaluations=solution.evaluations,
            seconds=seconds,
            stop_reason=INTERRUPTED if self._clock.interrupted and not proved else solution.stop.reason,
            config=settings.model_dump(mode="json"),
        )

    def _single(self, member: int) -> Single:
        pool, scorer = self.scorer.pool, self.scorer
        if scorer.surrogate and pool.has_accuracy:
            # The member as it is, without what the objective would learn on top of it.
            accuracy, error = float(pool.accuracy[member]), float(1 - pool.accuracy[member])
            return Single(name=pool.names[member], cost=pool.cost[member], accuracy=accuracy, error=error)
        return Single(name=pool.names[member], cost=pool.cost[member], **_quality(scorer, [member]))


def score_fields(scorer: Scorer, members: Members) -> dict[str, Any]:
    pool = scorer.pool
    ensemble, expected_cost = with_early_exit(scored_ensemble(scorer, members), pool)
    return {
        "members": ensemble.members,
        "cost": math.fsum(ensemble.costs),
        "expected_cost": expected_cost,
        "basis": scorer.basis,
        **_quality(scorer, members),
        "details": scorer.details,
        "notes": [note for note in (scorer.note, *pool.notes) if note],
        "ensemble": ensemble,
    }


def _quality(scorer: Scorer, members: Members) -> dict[str, Any]:
    accuracy = scorer.accuracy(members)
    by_accuracy = scorer.surrogate and accuracy is not None
    return {"accuracy": accuracy, "error": 1 - (accuracy or 0) if by_accuracy else scorer.error(members)}
