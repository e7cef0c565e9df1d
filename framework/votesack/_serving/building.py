"""Turns chosen members into an ensemble, with the order of asking that costs least."""

import math

import numpy as np

from votesack._objective import Scorer
from votesack._pool import Pool
from votesack._serving.ensemble import Ensemble
from votesack._serving.rules import Vote
from votesack._types import Members

_WORK_PER_ORDER = 4_000_000


def scored_ensemble(scorer: Scorer, members: Members) -> Ensemble:
    """The ensemble that serves the rule which `scorer` scored."""
    pool = scorer.pool
    errors = None if pool.has_accuracy and not pool.points else [scorer.error([it]) for it in members]
    return Ensemble.of(pool, members, scorer.rule(members), errors)


def with_early_exit(ensemble: Ensemble, pool: Pool) -> tuple[Ensemble, float | None]:
    """The ensemble with its cheapest order of asking, and the mean cost of a decision in that order."""
    rule, size = ensemble.rule, len(ensemble.members)
    if size == 1 or not isinstance(rule, Vote):
        return ensemble, math.fsum(ensemble.costs)
    if pool.votes is None:
        return ensemble, _modelled_cost(ensemble, pool) if pool.has_accuracy and not rule.weights else None

    step = -(-pool.examples // max(50, _WORK_PER_ORDER // (size * (size + len(rule.labels)))))
    answers = dict(zip(ensemble.order, ensemble._recoded(pool)[0][:, ::step], strict=True))
    examples = len(range(0, pool.examples, step))
    cost_of = dict(zip(ensemble.members, ensemble.costs, strict=True))

    def order_by(power: float) -> tuple[str, ...]:
        """By cost, to this power, for each unit of say in the vote."""
        say = {name: abs(rule.weights[name]) + 1e-9 if rule.weights else 1 for name in ensemble.members}
        return tuple(sorted(ensemble.priority, key=lambda name: cost_of[name] ** power / say[name]))

    orders = dict.fromkeys(map(order_by, (1, 0.5, 0.25, 0) if size <= 100 else (1,)))
    trials = [ensemble.model_copy(update={"order": list(order)}) for order in orders]
    costs = [it._ask_in_turn(lambda name, rows: answers[name][rows], examples)[1] / examples for it in trials]
    return trials[int(np.argmin(costs))], min(costs)


def _modelled_cost(ensemble: Ensemble, pool: Pool) -> float:
    """For independent members and two labels, where asking ends once the lead passes those left."""
    undecided, spent = np.ones(1), 0.0
    for asked, name in enumerate(ensemble.order, start=1):
        (member,) = pool.positions(name)
        spent += pool.cost[member] * undecided.sum()
        undecided = np.convolve(undecided, [1 - pool.accuracy[member], pool.accuracy[member]])
        undecided[np.abs(2 * np.arange(asked + 1) - asked) > len(ensemble.order) - asked] = 0
    return float(spent)
