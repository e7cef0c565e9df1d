"""Turns chosen members into an ensemble, with the order of asking that costs least."""

import math

import numpy as np

from votesack._data.pool import Pool
from votesack._data.types import Members
from votesack._interfaces.objective import Scorer
from votesack._serve.batches import recorded_in
from votesack._serve.ensemble import Ensemble
from votesack._serve.vote import Vote

_WORK_PER_ORDER = 4_000_000


def scored_ensemble(scorer: Scorer, members: Members) -> Ensemble:
    """The ensemble that serves the rule which `scorer` scored."""
    pool = scorer.pool
    errors = None if pool.has_accuracy and not pool.points else [scorer.error([member]) for member in members]
    return Ensemble.of(pool, members, scorer.rule(members), errors)


def lone_member(scorer: Scorer, member: int) -> Ensemble:
    """The member as it is, without what the objective would learn on top of it."""
    if scorer.pool.votes is None:
        return scored_ensemble(scorer, [member])
    return Ensemble.of(scorer.pool, [member], Vote())


def with_early_exit(ensemble: Ensemble, pool: Pool) -> tuple[Ensemble, float | None]:
    """The ensemble with its cheapest order of asking, and the mean cost of a decision in that order."""
    policy, size, points = ensemble._policy, len(ensemble.members), ensemble._takes_points
    if size == 1:
        return ensemble, ensemble.costs[0]
    if points or pool.votes is None:
        accuracy = dict(zip(pool.names, pool.accuracy, strict=True)) if pool.has_accuracy else None
        return ensemble, policy.predicted_cost(accuracy)

    step = -(-pool.examples // max(50, _WORK_PER_ORDER // (size * (size + len(policy.labels)))))
    sample = pool if step == 1 else pool.take(np.arange(0, pool.examples, step))

    def mean_cost(trial: Ensemble) -> float:
        batch, _ = recorded_in(sample, trial._policy, points=False, metered=True)
        trial._policy.run(batch)
        return min(float(batch.spent.mean()), math.fsum(trial.costs))

    orders = dict.fromkeys(map(tuple, policy.orders()))
    trials = [ensemble.model_copy(update={"order": list(order)}) for order in orders]
    costs = list(map(mean_cost, trials))
    return trials[int(np.argmin(costs))], min(costs)
