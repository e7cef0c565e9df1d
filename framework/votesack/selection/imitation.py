"""Learning to give a reference member's answers for less, as `label` and a learning gateway both do.

Each pool here has the reference's answers as its truths. Costs are counted in calls to the reference.
"""

import math
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from votesack import defaults
from votesack.data.pool import Pool
from votesack.io.pool import pool_and_settings
from votesack.io.suspects import has_one_truth
from votesack.plugin.clock import running_clock
from votesack.plugin.metric import Metric
from votesack.plugin.rule import Rule
from votesack.policy.ensemble import Ensemble
from votesack.policy.replay import Replay, ready_to_serve
from votesack.selection.selection import Selection
from votesack.selection.solution import NoChoiceError

HIGHEST_COST, HIGHEST_BILL = 0.7, 0.95
"""A member, or a whole plan, that costs more than this is not worth the trouble."""
ROWS_FOR_COSTS = 3
"""A first call may have had to load a model, so fewer rows than this rule nobody out."""
OPTIMISM, PRIOR_CATCHES = 1.4, 5
"""How many times as often a cascade differs on new rows as it predicts, and that prior's pseudo-count."""

# About what it costs to avoid one difference, by asking the reference.
_PRICE_OF_A_DIFFERENCE = 2
# A member's error rate is shrunk by half when it is measured on this many rows.
_ROWS_FOR_HALF_TRUST = 16
_ROWS_FOR_A_MEAN = 24
_BUDGETS = (0.01, 0.03, 0.06, 0.1, 0.15, 0.2, 0.27, 0.35, 0.45, 0.55, 0.7, 0.85)
# The same rows must give the same cascades, so the learner is never hurried.
_NO_TIME_LIMIT = 1e6


def ranked(pool: Pool, reference: str, members: Iterable[str]) -> dict[str, float | None]:
    """The costs of those that are cheap enough, the most promising first.

    One that has failed on every row comes last, without a cost, since that may be those rows' fault.
    """
    price = _usual_cost(pool, reference)
    highest = HIGHEST_COST if pool.examples >= ROWS_FOR_COSTS else math.inf
    trust = pool.examples / (pool.examples + _ROWS_FOR_HALF_TRUST)
    costs: dict[str, float | None] = {}
    bills = {}
    for name in members:
        if not _has(pool, name):
            costs[name], bills[name] = None, math.inf
        elif price and (cost := _usual_cost(pool, name) / price) <= highest:
            differences = trust * (1 - pool.accuracy[pool.positions(name)[0]])
            costs[name], bills[name] = cost, cost + _PRICE_OF_A_DIFFERENCE * differences
    return {name: costs[name] for name in sorted(bills, key=bills.__getitem__)}


def is_of_use(pool: Pool, name: str, promise: float) -> bool:
    """Whether the member keeps the promise alone, or agrees clearly more often than if it guessed."""
    if not _has(pool, name):
        return False
    assert pool.votes is not None
    (member,) = pool.positions(name)
    own, truths = (
        np.bincount(codes.astype(int) + 1, minlength=len(pool.votes.labels) + 1) / pool.examples
        for codes in (pool.votes.codes[member], pool.votes.truth)
    )
    chance = float(own @ truths)
    noise = 2 * math.sqrt(max(0, chance * (1 - chance)) / pool.examples)
    return bool(pool.accuracy[member] >= promise or pool.accuracy[member] > chance + noise)


def cascades(pool: Pool, reference: str, members: Iterable[str]) -> list[Replay]:
    """Cascades of these members, up to nearly the reference's cost. A pool with one label gives none."""
    if pool.votes is None or has_one_truth(pool.votes):
        return []
    price = mean_cost(pool, reference)
    wanted = {own for name in members if _has(pool, name) for own in pool.samples_of(pool.positions(name)[0])}
    others = [name for place, name in enumerate(pool.names) if place not in wanted]
    pool, settings = pool_and_settings(
        pool, None, None, mean_budget=price, exclude=others or None, estimate=False, time_limit=_NO_TIME_LIMIT
    )
    with running_clock(None) as clock:
        selection = Selection(pool, settings)
        points = []
        for budget in _BUDGETS:
            with suppress(NoChoiceError):
                within = settings.model_copy(update={"mean_budget": budget * price})
                points.append(selection.solved(within, _NO_TIME_LIMIT))
    if clock.interrupted:
        raise KeyboardInterrupt
    return [Replay(selection.ready(point).ensemble, pool) for point in points]


def on_its_own(pool: Pool, name: str) -> Replay:
    ensemble = Ensemble.of(pool, pool.positions(name), Rule.of(defaults.RULE))
    return Replay(ready_to_serve(ensemble, pool, Metric.of(defaults.METRIC)).ensemble, pool)


def difference_rate(replay: Replay) -> float:
    """How often it differs from the reference: as counted, or by its own doubt if that is more."""
    return max(1 - replay.accuracy, 1 - float(np.nan_to_num(replay.served.confidence).mean()))


def mean_cost(pool: Pool, name: str) -> float:
    return float(pool.mean_cost[pool.positions(name)[0]])


def _has(pool: Pool, name: str) -> bool:
    return name in pool.names or f"{name}#1" in pool.names


def _usual_cost(pool: Pool, name: str) -> float:
    """The mean cost of a call. Of only a few calls it is the median, which ignores a slow first one."""
    costs = pool.call_costs(pool.positions(name)[0])
    is_few = costs is not None and len(costs) < _ROWS_FOR_A_MEAN
    return float(np.median(costs)) if costs is not None and is_few else mean_cost(pool, name)
