"""Turns chosen members into an ensemble: its order of asking, its mean cost and its calibration."""

import math

import numpy as np

from votesack._data.pool import Pool
from votesack._data.types import Members
from votesack._interfaces.intervals import Interval
from votesack._interfaces.metric import Metric
from votesack._interfaces.objective import Scorer
from votesack._interfaces.rule import Rule
from votesack._serve.calibration import fit_calibration
from votesack._serve.checking import without_stand_in
from votesack._serve.drift import observed
from votesack._serve.ensemble import Ensemble

_WORK_PER_ORDER = 4_000_000
_ROWS_TO_CHOOSE_AN_ORDER = 2_000
_ROWS_TO_CALIBRATE = 10_000


def scored_ensemble(scorer: Scorer, members: Members, rule: Rule | None = None) -> Ensemble:
    """The ensemble that serves the rule which `scorer` scored."""
    pool = scorer.pool
    errors = None if pool.has_accuracy and not pool.points else [scorer.error([member]) for member in members]
    return Ensemble.of(pool, members, rule or scorer.rule(members), errors)


def lone_member(scorer: Scorer, member: int) -> Ensemble:
    return scored_ensemble(scorer, [member], scorer.lone_rule(member))._with(quorum=None)


def with_early_exit(ensemble: Ensemble, pool: Pool) -> tuple[Ensemble, float | None]:
    """The ensemble with its cheapest order of asking, and the mean cost of a decision in that order."""
    policy, size = ensemble._service.policy, len(ensemble.members)
    if ensemble._service.takes_points or pool.votes is None:
        accuracy = dict(zip(pool.names, pool.accuracy, strict=True)) if pool.has_accuracy else None
        return ensemble, ensemble.costs[0] if size == 1 else policy.predicted_cost(accuracy)

    def mean_cost(trial: Ensemble, examples: Pool) -> float:
        spent = trial._service.run(trial._service.from_pool(examples)[0](metered=True)).batch.spent
        mean, total = float(np.average(spent, weights=examples.weights)), math.fsum(trial.costs)
        return total if math.isclose(mean, total, rel_tol=1e-12) else mean

    trials = [ensemble._with(order=list(order)) for order in dict.fromkeys(map(tuple, policy.orders()))]
    sample = _sample(pool, max(50, _WORK_PER_ORDER // (size * (size + len(policy.labels)))))
    if len(trials) > 1:
        few = _sample(sample, _ROWS_TO_CHOOSE_AN_ORDER)
        trials = [min(trials, key=lambda trial: mean_cost(trial, few))]
    elif size <= 20:
        # Where the order is not open to choice, a budget may limit the mean cost, so it must be exact.
        sample = pool
    return trials[0], mean_cost(trials[0], sample)


def calibrated(ensemble: Ensemble, pool: Pool) -> Ensemble:
    service = ensemble._service
    if pool.votes is None or service.takes_points:
        return ensemble
    closed = pool.votes.closed_labels()
    labels = service.labels or ([] if closed is None else [pool.votes.labels[code] for code in closed])
    sample = _sample(pool, _most_rows(ensemble))
    new_batch, truth = service.from_pool(sample)
    served = service.run(new_batch(metered=True))
    weights = np.ones(len(truth)) if sample.weights is None else sample.weights
    classes = {served.batch.coder[label]: label for label in labels}
    return ensemble._with(
        calibration=fit_calibration(served.verdicts, served.batch, truth, weights, ensemble.members, classes)
    )


def with_baseline(ensemble: Ensemble, pool: Pool, metric: Metric, estimate: Interval | None) -> Ensemble:
    if pool.votes is None or ensemble.rule.takes == "points":
        return ensemble
    sample = _sample(without_stand_in(pool), _most_rows(ensemble))
    return ensemble._with(expected=observed(ensemble._service, sample, metric, estimate))


def _most_rows(ensemble: Ensemble) -> int:
    """Early exit takes time in the square of the size."""
    return min(_ROWS_TO_CALIBRATE, max(200, 10 * _WORK_PER_ORDER // len(ensemble.members) ** 2))


def _sample(pool: Pool, most: int) -> Pool:
    step = -(-pool.examples // most)
    return pool if step == 1 else pool.take(np.arange(0, pool.examples, step))
