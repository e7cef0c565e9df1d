"""How an objective's choices are judged on recorded examples."""

import numpy as np

from votesack._data.pool import Pool
from votesack._data.types import Floats
from votesack._interfaces.intervals import Judged
from votesack._interfaces.metric import Metric, Outcomes, usual_metric
from votesack._interfaces.objective import Objective, Scorer, bound
from votesack._plugin import defaults
from votesack._serve.ensemble import Ensemble
from votesack._serve.evaluate import evaluate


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
        return self._by_objective or examples._replies is not None

    def __call__(self, ensemble: Ensemble, examples: Pool, *, metered: bool = False) -> Judged:
        if not self._by_objective:
            return evaluate(ensemble._service.quiet, examples, self.metric, metered=metered)
        assert examples.points is not None
        members, rows = examples.positions(ensemble.members), np.arange(examples.examples)[:, np.newaxis]
        credits = np.array([bound(self._objective, examples.take(row)).accuracy(members) for row in rows])
        outcomes = Outcomes(examples.points.truth, credits, (), np.ones(len(rows)))
        return Judged(
            outcomes, self.metric, np.full(len(rows), sum(ensemble.costs)), np.zeros(len(rows), dtype=bool)
        )
