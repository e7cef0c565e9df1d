"""Whether an ensemble is as good as one member: a test of non-inferiority on paired held-out examples."""

import math

import numpy as np

from votesack._api.result import Match
from votesack._evaluate.estimate import Validated
from votesack._evaluate.judge import Judge
from votesack._interfaces.intervals import Judged
from votesack._interfaces.objective import Scorer
from votesack._serve.building import lone_member

MARGIN = 0.01
"""How much worse a match may be: one point, or this part of the member's value if that is no share."""
# The chance of a false match, shared among all the members and budgets that one call looks at.
_RISK = 0.05
# Each costs a pass over the held-out rows, and nobody wants to match the weaker ones.
_MOST_RIVALS = 30
# A smaller saving is not worth a claim.
_DEAREST_SHARE = 0.95


def best_match(scorer: Scorer, judge: Judge, validated: Validated, cost: float, looks: int) -> Match | None:
    """The best member that a cascade of this mean cost matches for less, among `looks` such questions."""
    pool, estimate = scorer.pool, validated.estimate
    if estimate.mean_cost is None or estimate.mean_cost_high is None or pool._has_only_inferred_truths:
        return None
    cost = max(cost, estimate.mean_cost)
    candidates = np.argsort(-pool.accuracy, kind="stable")[:_MOST_RIVALS]
    rivals: dict[int, Judged] = {}
    least_loss = math.inf
    for member in candidates[np.argsort(pool.mean_cost[candidates], kind="stable")].tolist():
        judged = judge(lone_member(scorer, member), validated.held_out)
        price, loss = pool.mean_cost[member], judge.metric.loss(judged.value)
        # Matching a member is no news if a cheaper one is as good.
        if loss < least_loss and cost < _DEAREST_SHARE * price and estimate.mean_cost_high < price:
            rivals[member] = judged
        least_loss = min(least_loss, loss)
    for member, judged in reversed(rivals.items()):
        if is_non_inferior(validated, judged, looks * len(rivals)):
            return match_of(pool.names[member], judged, cost / pool.mean_cost[member])
    return None


def is_non_inferior(validated: Validated, rival: Judged, looks: int) -> bool:
    # A margin on both sides leaves half of its risk on each.
    lead, noise = validated.judged.lead_over(rival, validated.inflation, risk=2 * _RISK / looks)
    return lead - noise >= -_margin(rival)


def match_of(name: str, rival: Judged, cost_share: float) -> Match:
    return Match(name=name, value=rival.value, cost_share=cost_share, margin=_margin(rival))


def _margin(rival: Judged) -> float:
    return MARGIN if rival.metric.is_share else MARGIN * abs(rival.value)
