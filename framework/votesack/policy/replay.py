"""An ensemble replayed on the recorded examples, which makes it ready to serve."""

import math
from typing import Any, NamedTuple

import numpy as np

from votesack.data.pool import Pool
from votesack.plugin.metric import Metric
from votesack.policy.calibration import Calibration, fit_calibration
from votesack.policy.drift import baseline_of
from votesack.policy.ensemble import Ensemble, recorded_setups
from votesack.policy.evaluate import without_stand_in, without_truths
from votesack.policy.forms import recorded_forms
from votesack.policy.judged import Interval, passes_as_truths, served_scores

_WORK_PER_ROW_WANTED = 4_000
_ROWS_TO_CHOOSE_AN_ORDER = 1_000
_ROWS_TO_CALIBRATE = 10_000
# A cascade is run on all its examples anyway, so up to here that one run also calibrates it.
_ROWS_FOR_A_CASCADE = 20_000


class Ready(NamedTuple):
    """An ensemble that is ready to serve, with the mean cost of a decision."""

    ensemble: Ensemble
    mean_cost: float | None
    replay: "Replay | None" = None
    """On all the pool's examples, if it was run on them."""


def ready_to_serve(ensemble: Ensemble, pool: Pool, metric: Metric, *, is_cascade: bool = False) -> Ready:
    """Replay it on the pool, to give it its cheapest order of asking, its calibration, forms and baseline."""
    if ensemble.service.takes_points or pool.replies is None:
        return Ready(with_forms(ensemble, pool) if pool.sparse else ensemble, _predicted_cost(ensemble, pool))

    unordered, ensemble = ensemble, in_cheapest_order(ensemble, pool)
    many = pool.sample(_most_rows(ensemble, _ROWS_FOR_A_CASCADE if is_cascade else _ROWS_TO_CALIBRATE))
    replay = Replay(ensemble, many)
    whole = replay if many is pool else None
    # Where the order is not open to choice, a budget may limit the mean cost, so it must be exact.
    if whole is None and (is_cascade or (len(_orders(unordered)) == 1 and len(ensemble.members) <= 20)):
        whole = Replay(ensemble, pool)
    ensemble = with_forms(ensemble.replaced(calibration=replay.calibration(pool)), pool.whole or pool)
    if pool.whole:
        ensemble = with_baseline(ensemble, pool.whole, metric)
    else:
        expected = baseline_of(ensemble.service, _with_typical_truths(many), metric, replay.served)
        ensemble = ensemble.replaced(expected=expected)
    return Ready(ensemble, (whole or replay).mean_cost, whole)


def in_cheapest_order(ensemble: Ensemble, pool: Pool) -> Ensemble:
    """The ensemble with the order of asking that costs least on the pool's examples."""
    orders = _orders(ensemble)
    if len(orders) > 1:
        costs = _mean_costs(ensemble, orders, pool.sample(_most_rows(ensemble, _ROWS_TO_CHOOSE_AN_ORDER)))
        orders = [orders[costs.index(min(costs))]]
    return ensemble if list(orders[0]) == ensemble.order else ensemble.replaced(order=list(orders[0]))


def _mean_costs(ensemble: Ensemble, orders: list[tuple[str, ...]], pool: Pool) -> list[float]:
    policy = ensemble.service.policy
    batch = ensemble.service.from_pool(pool)[0](metered=False)
    if ensemble.quorum or (counts := policy.asked_in(orders, batch)) is None:
        return [Replay(ensemble.replaced(order=list(order)), pool).mean_cost for order in orders]
    bills = {name: batch.bills(name, answers) for name, answers in batch.recorded.items()}
    spent = [
        sum(bills[name] * (place < asked) for place, name in enumerate(order))
        for order, asked in zip(orders, counts, strict=True)
    ]
    return [_mean_cost(ensemble, own, pool) for own in spent]


def _mean_cost(ensemble: Ensemble, spent: Any, pool: Pool) -> float:
    """Exactly the members' total, where only rounding tells it from that."""
    mean, total = float(np.average(spent, weights=pool.weights)), math.fsum(ensemble.costs)
    return total if math.isclose(mean, total, rel_tol=1e-12) else mean


def _orders(ensemble: Ensemble) -> list[tuple[str, ...]]:
    orders = list(dict.fromkeys(map(tuple, ensemble.service.policy.orders())))
    return orders[:1] if ensemble.at_once else orders


def with_estimate(ensemble: Ensemble, estimate: Interval) -> Ensemble:
    """The ensemble with its estimate among what is expected, for `evaluate` to compare with."""
    if ensemble.expected is None:
        return ensemble
    figures = [estimate.value, estimate.low, estimate.high]
    return ensemble.replaced(expected=ensemble.expected.model_copy(update={"estimate": figures}))


def with_budgets(ensemble: Ensemble, hard: float, mean: float | None) -> Ensemble:
    """The ensemble with the limits on cost that it was chosen under."""
    budget = hard if mean is None else min(hard, mean)
    if not math.isfinite(budget):
        return ensemble
    return ensemble.replaced(budget=budget, hard_budget=hard if budget < hard < math.inf else None)


def with_forms(ensemble: Ensemble, pool: Pool) -> Ensemble:
    """The ensemble with what its members' answers were like, and how they were called."""
    forms = recorded_forms(pool, ensemble.members, reads_details=ensemble.service.policy.reads_details)
    return ensemble.replaced(forms=forms, recorded_with=recorded_setups(pool, ensemble.members))


def with_baseline(ensemble: Ensemble, pool: Pool, metric: Metric) -> Ensemble:
    sample = _with_typical_truths(pool.sample(_most_rows(ensemble, _ROWS_TO_CALIBRATE)))
    return ensemble.replaced(expected=baseline_of(ensemble.service, sample, metric))


def _with_typical_truths(pool: Pool) -> Pool:
    """The pool with its real truths; none if rows were checked for their doubt, and so are not typical."""
    return without_stand_in(pool) if pool.sampling.verification is None else without_truths(pool)


def _predicted_cost(ensemble: Ensemble, pool: Pool) -> float | None:
    """The mean cost without votes: members up to the quorum always, and the rest as the rule predicts."""
    if len(ensemble.members) == 1:
        return ensemble.costs[0]
    always = set(ensemble.order[: ensemble.quorum or 0])
    costs = [0.0 if name in always else cost for name, cost in ensemble.service.policy.panel.costs.items()]
    accuracy = dict(zip(pool.names, pool.accuracy, strict=True)) if pool.has_accuracy else None
    rest = ensemble.replaced(costs=costs).service.policy.predicted_cost(accuracy)
    return None if rest is None else rest + (math.fsum(ensemble.costs) - math.fsum(costs))


class Replay:
    """The ensemble at work on recorded examples, with a count of whom it asks."""

    def __init__(self, ensemble: Ensemble, examples: Pool) -> None:
        self.ensemble = ensemble
        self.examples = examples
        new_batch, self._truth = ensemble.service.from_pool(examples)
        self.served = ensemble.service.run(new_batch(metered=True))

    @property
    def mean_cost(self) -> float:
        return _mean_cost(self.ensemble, self.served.batch.spent, self.examples)

    @property
    def accuracy(self) -> float:
        return float(np.average(self.served.proposed == self._truth, weights=self.examples.weights))

    def calibration(self, whole: Pool) -> Calibration | None:
        """Fitted to this run. `whole` has all the examples. Among scores, only a pass has a chance."""
        batch, truth, labels = self.served.batch, self._truth, self.ensemble.labels
        weights = np.ones(len(truth)) if self.examples.weights is None else self.examples.weights
        if whole.scores:
            scores = served_scores(self.examples, self.served)
            truth = passes_as_truths(self.served.proposed, scores)
            weights = weights * ~np.isnan(scores)
            if not (whole.scores.are_marks and weights.any()):
                return None
        elif whole.votes and not labels and (closed := whole.votes.closed_labels()) is not None:
            labels = [whole.votes.labels[code] for code in closed]
        by_code = {batch.coder[label]: label for label in labels}
        return fit_calibration(
            self.served.verdicts, batch.heard, truth, weights, self.ensemble.members, by_code
        )


def _most_rows(ensemble: Ensemble, wanted: int) -> int:
    """Fewer rows for a large ensemble, since early exit takes time in the square of the size."""
    return min(wanted, max(200, _WORK_PER_ROW_WANTED * wanted // len(ensemble.members) ** 2))
