"""The one way in which an ensemble is judged: by running the rule that it serves."""

from dataclasses import replace

import numpy as np

from votesack._data.labels import LabelCodes
from votesack._data.pool import Pool
from votesack._data.types import Floats, Ints
from votesack._interfaces.intervals import Judged
from votesack._interfaces.metric import Metric, Outcomes
from votesack._plugin.errors import VotesackError
from votesack._serve.service import Served, Service

# No decision has this code.
_NOT_PASSED = -2


def evaluate(service: Service, examples: Pool, metric: Metric, *, metered: bool = False) -> Judged:
    """Costs and confidences need `metered`, which is slower. Deferred examples are decided all the same."""
    new_batch, truth = service.from_pool(examples)
    refuse_other_metric(metric, is_scored=service.serves_whole)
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
    scores = served_scores(examples, served) if examples.scores else None
    outcomes = Outcomes(
        truth if scores is None else passes_as_truths(decisions, scores),
        decisions,
        labels,
        np.ones(len(truth)) if examples.weights is None else examples.weights,
        groups=examples.groups,
        scores=scores,
    )
    if metric.needs_probabilities:
        outcomes = replace(outcomes, probabilities=service.probabilities(new_batch), classes=classes)
    confidence = np.where(served.batch.untested, np.nan, served.confidence) if metered else None
    span = float(np.ptp(examples.scores.range)) if examples.scores else 0.0
    return Judged(outcomes, metric, served.batch.spent, served.deferred, confidence, score_span=span)


def refuse_other_metric(metric: Metric, *, is_scored: bool) -> None:
    if metric.needs_scores != is_scored:
        wanted, found = ("labels", "scores") if is_scored else ("scores", "labels")
        raise VotesackError(
            f"metric: {metric.kind!r} is about {wanted}, and these answers are judged by {found}"
        )


def served_scores(examples: Pool, served: Served) -> Floats:
    """By example. Where nobody answered, it is the lowest score of those blanks, or else of all."""
    assert examples.scores is not None
    values, decisions = examples.scores.values, served.proposed
    scores = values[decisions, np.arange(len(decisions))]
    if (unanswered := np.flatnonzero(decisions < 0)).size and not np.isnan(values).all():
        blanks = np.ix_(np.array(examples.positions(served.batch.policy.panel.order)), unanswered)
        is_blank = examples.scores.replies.codes[blanks] < 0
        given = np.fmin.reduce(np.where(is_blank, values[blanks], np.nan))
        scores[unanswered] = np.nan_to_num(given, nan=examples.scores.range[0])
    return np.asarray(scores)


def passes_as_truths(decisions: Ints, scores: Floats) -> Ints:
    """For all that counts right decisions, such as a calibration or a promise."""
    return np.where((scores == 1) & (decisions >= 0), decisions, _NOT_PASSED)
