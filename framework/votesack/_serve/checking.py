"""A saved ensemble on new examples. Nothing is fitted."""

from dataclasses import replace

import numpy as np

from votesack._data.labels import ABSTAIN
from votesack._data.pool import Pool
from votesack._interfaces.intervals import Interval
from votesack._interfaces.metric import Metric
from votesack._plugin.config import Record
from votesack._serve.drift import Drift, drifts, observed
from votesack._serve.evaluate import evaluate
from votesack._serve.parts import Baseline
from votesack._serve.service import Service


class Evaluation(Record):
    """How an ensemble did on new examples. Without truths, the figures that need them are None."""

    examples: int
    checked: int
    """Those of the examples that have a truth."""
    accuracy: float | None
    """With a promise, over the examples answered; otherwise over all, with no decision as a wrong one."""
    metric: str
    value: float | None
    low: float | None
    high: float | None
    """The 95% interval of `value`, which by default is the accuracy."""
    coverage: float
    """The share of the examples that got a label."""
    mean_cost: float
    drift: list[Drift]
    """What has moved beyond noise. On unchanged data it is empty at least 95% of the time."""
    notes: list[str]


def check(service: Service, baseline: Baseline | None, pool: Pool, metric: Metric) -> Evaluation:
    truth = pool.votes.truth if pool.votes else np.zeros(pool.examples)
    known = np.flatnonzero(truth >= 0)
    served = service.run(service.from_pool(pool)[0](metered=True))
    decided = ~np.isnan(served.values[:, 0]) if service.takes_points else served.values >= 0
    judged = evaluate(service, pool.take(known), metric).answered() if known.size else None
    interval = judged.interval() if judged else None
    notes, drift = list(pool._notes), []
    if baseline and pool.votes:
        comparable = interval if service.least_confidence is None else None
        drift = drifts(baseline, observed(service, pool, metric, comparable), metric)
    else:
        notes.append("The ensemble keeps no record of what was expected, so drift is not checked.")
    return Evaluation(
        examples=pool.examples,
        checked=len(known),
        **(interval.model_dump() if interval else dict.fromkeys(Interval.model_fields)),
        metric=metric.kind,
        coverage=float(np.average(decided, weights=pool.weights)),
        mean_cost=float(np.average(served.batch.spent, weights=pool.weights)),
        drift=drift,
        notes=notes,
    )


def without_stand_in(pool: Pool) -> Pool:
    """With the real truths, and −1 where they are not known."""
    if not (pool._reading.stand_in and pool.votes):
        return pool
    known = np.full(pool.examples, ABSTAIN) if pool._sampling.known is None else pool._sampling.known
    return replace(pool, votes=replace(pool.votes, truth=known))
