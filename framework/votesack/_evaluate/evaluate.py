"""The one way in which an ensemble is judged: by running the rule that it serves."""

from dataclasses import dataclass

import numpy as np

from votesack._data.labels import ABSTAIN, LabelCodes
from votesack._data.pool import Pool
from votesack._interfaces.metric import Metric, Outcomes
from votesack._serve.batches import recorded_in
from votesack._serve.ensemble import Ensemble


@dataclass(frozen=True, eq=False)
class Judged:
    """An ensemble's outcomes on some examples, under a metric."""

    outcomes: Outcomes
    metric: Metric

    @property
    def value(self) -> float:
        return self.metric.value(self.outcomes)

    @property
    def accuracy(self) -> float:
        """Only the metric knows when a point is right."""
        outcomes = self.outcomes
        return self.value if outcomes.are_points else outcomes.mean(outcomes.decisions == outcomes.truth)


def evaluate(ensemble: Ensemble, examples: Pool, metric: Metric) -> Judged:
    batch, truth = recorded_in(examples, ensemble._policy, points=ensemble._takes_points, metered=False)
    decisions, labels = ensemble._policy.run(batch).values, batch.labels
    if examples.votes and labels is not examples.votes.labels:
        # Back to the pool's codes, so that the outcomes of different rules can be joined.
        coder = LabelCodes(examples.votes.labels)
        theirs = np.array([*map(coder.__getitem__, labels), ABSTAIN])
        truth, decisions, labels = examples.votes.truth, theirs[decisions], coder.labels
    return Judged(Outcomes(truth, decisions, labels, np.ones(examples.examples)), metric)


def can_run(ensemble: Ensemble, examples: Pool) -> bool:
    """Whether the recorded answers are of the kind that the rule takes."""
    return (examples.points if ensemble._takes_points else examples.votes) is not None
