"""The one way in which an ensemble is judged: by running the rule that it serves."""

from dataclasses import replace

import numpy as np

from votesack._data.labels import LabelCodes
from votesack._data.pool import Pool
from votesack._interfaces.intervals import Judged
from votesack._interfaces.metric import Metric, Outcomes
from votesack._serve.service import Service


def evaluate(service: Service, examples: Pool, metric: Metric, *, metered: bool = False) -> Judged:
    """Costs and confidences need `metered`, which is slower. Deferred examples are decided all the same."""
    new_batch, truth = service.from_pool(examples)
    served = service.run(new_batch(metered=metered))
    decisions = served.proposed
    labels = served.batch.labels
    classes = list(range(len(service.labels)))
    if examples.votes and labels is not examples.votes.labels:
        # Back to the pool's codes, so that the outcomes of different rules can be joined.
        coder = LabelCodes(examples.votes.labels, loose=service.loose)
        theirs = coder.codes_of(labels)
        # The rule may spell a truth its own way, as with True for true.
        theirs[truth] = examples.votes.truth
        truth = theirs[truth]
        decisions = theirs[decisions]
        classes = theirs[classes].tolist()
        labels = coder.labels
    outcomes = Outcomes(
        truth,
        decisions,
        labels,
        np.ones(len(truth)) if examples.weights is None else examples.weights,
        groups=examples.groups,
    )
    if metric.needs_probabilities:
        outcomes = replace(outcomes, probabilities=service.probabilities(new_batch), classes=classes)
    confidence = np.where(served.batch.untested, np.nan, served.confidence) if metered else None
    return Judged(outcomes, metric, served.batch.spent, served.deferred, confidence)
