"""Turns chosen members into an ensemble: its order of asking, its mean cost and its calibration."""

import math

import numpy as np

from votesack._data.examples import Votes
from votesack._data.pool import Pool
from votesack._data.types import Members
from votesack._interfaces.intervals import Interval
from votesack._interfaces.metric import Metric
from votesack._interfaces.objective import Scorer
from votesack._interfaces.rule import Rule
from votesack._serve.calibration import Calibration, fit_calibration
from votesack._serve.checking import without_stand_in
from votesack._serve.drift import observed
from votesack._serve.ensemble import Ensemble

_WORK_PER_ROW_WANTED = 4_000
_ROWS_TO_CHOOSE_AN_ORDER = 1_000
_ROWS_TO_CALIBRATE = 10_000


def scored_ensemble(scorer: Scorer, members: Members, rule: Rule | None = None) -> Ensemble:
    """The ensemble that serves the rule which `scorer` scored."""
    pool = scorer.pool
    errors = None if pool.has_accuracy and not pool.points else [scorer.error([member]) for member in members]
    return Ensemble.of(pool, members, rule or scorer.rule(members), errors)


def lone_member(scorer: Scorer, member: int) -> Ensemble:
    return scored_ensemble(scorer, [member], scorer.lone_rule(member))._with(quorum=None)


def ready_to_serve(
    ensemble: Ensemble, pool: Pool, metric: Metric, estimate: Interval | None
) -> tuple[Ensemble, float | None]:
    """With its cheapest order of asking, its calibration and its baseline; and a decision's mean cost."""
    policy, size = ensemble._service.policy, len(ensemble.members)
    if ensemble._service.takes_points or pool.votes is None:
        accuracy = dict(zip(pool.names, pool.accuracy, strict=True)) if pool.has_accuracy else None
        return ensemble, ensemble.costs[0] if size == 1 else policy.predicted_cost(accuracy)

    trials = [ensemble._with(order=list(order)) for order in dict.fromkeys(map(tuple, policy.orders()))]
    few = _sample(
        pool, _most_rows(ensemble, _ROWS_TO_CHOOSE_AN_ORDER if len(trials) > 1 else _ROWS_TO_CALIBRATE)
    )
    rehearsal = min((_Rehearsal(trial, few) for trial in trials), key=lambda trial: trial.mean_cost)
    ensemble, many = rehearsal.ensemble, _sample(pool, _most_rows(ensemble, _ROWS_TO_CALIBRATE))
    if many.examples > few.examples:
        rehearsal = _Rehearsal(ensemble, many)
    # Where the order is not open to choice, a budget may limit the mean cost, so it must be exact.
    is_exact_enough = len(trials) > 1 or size > 20 or rehearsal.examples is pool
    mean_cost = (rehearsal if is_exact_enough else _Rehearsal(ensemble, pool)).mean_cost
    checked = without_stand_in(rehearsal.examples)
    expected = observed(ensemble._service, checked, metric, estimate, rehearsal.served)
    return ensemble._with(calibration=rehearsal.calibration(pool.votes), expected=expected), mean_cost


def with_baseline(ensemble: Ensemble, pool: Pool, metric: Metric) -> Ensemble:
    sample = _sample(without_stand_in(pool), _most_rows(ensemble, _ROWS_TO_CALIBRATE))
    return ensemble._with(expected=observed(ensemble._service, sample, metric))


class _Rehearsal:
    """The ensemble at work on recorded examples, with a count of whom it asks."""

    def __init__(self, ensemble: Ensemble, examples: Pool) -> None:
        self.ensemble, self.examples = ensemble, examples
        new_batch, self._truth = ensemble._service.from_pool(examples)
        self.served = ensemble._service.run(new_batch(metered=True))

    @property
    def mean_cost(self) -> float:
        mean = float(np.average(self.served.batch.spent, weights=self.examples.weights))
        total = math.fsum(self.ensemble.costs)
        return total if math.isclose(mean, total, rel_tol=1e-12) else mean

    def calibration(self, all_votes: Votes) -> Calibration:
        batch, closed, weights = self.served.batch, all_votes.closed_labels(), self.examples.weights
        labels = self.ensemble.labels or (
            [] if closed is None else [all_votes.labels[code] for code in closed]
        )
        return fit_calibration(
            self.served.verdicts,
            batch,
            self._truth,
            np.ones(len(self._truth)) if weights is None else weights,
            self.ensemble.members,
            {batch.coder[label]: label for label in labels},
        )


def _most_rows(ensemble: Ensemble, wanted: int) -> int:
    """Early exit takes time in the square of the size."""
    return min(wanted, max(200, _WORK_PER_ROW_WANTED * wanted // len(ensemble.members) ** 2))


def _sample(pool: Pool, most: int) -> Pool:
    step = -(-pool.examples // most)
    return pool if step == 1 else pool.take(np.arange(0, pool.examples, step))
