"""Which members to fit: a beam search on the drafts, for a whole band of budgets at once."""

import math
from collections.abc import Callable, Iterable
from itertools import combinations, islice

import numpy as np

from votesack import plugin
from votesack.plugin import Floats
from votesack_plugins.forecasts._routers import Routers
from votesack_plugins.objectives.cascade._examples import Examples
from votesack_plugins.objectives.cascade._planner import FEW_MEMBERS

# Five or six members span about this ratio of budgets. Most pools fit in one band.
_WIDEST_BAND = 250
_BUDGETS_IN_BAND = 6
# A cascade has little use for more than it costs to ask so many of the best members.
_BEST_MEMBERS = 4
_CANDIDATES = 8
# Members that are poor on average, but the best for some inputs, join those.
_SPECIALISTS = 4
# A member is measured against the best that costs at most this many times as much.
_SIMILAR_COST = 1.5
# In log odds: about what real members gain for each factor of e in cost.
_LAG_FOR_COST = 0.3
# Members this far outside the band are hardly ever worth asking in it.
_OUT_OF_REACH = 10
# In standard errors of the reward: what a fourth member must gain for a fifth to be tried. Each further
# try is twice the work, and needs three times the gain.
_LEAST_GAIN, _STEEPER = 0.25, 3
# A set of n members takes 2ⁿ stages, so the search narrows as it grows. The two best pairs try every
# candidate. After that only the best set grows, and by its size, it tries so many of the most promising.
_PAIRS_THAT_GROW = 2
_JOINERS_BY_SIZE = {3: 4, 4: 2, 5: 2}


def band_for(examples: Examples, budget: plugin.Budget, mean_budget: float) -> tuple[float, ...]:
    """Budgets in even ratios, that stand for the part of the frontier in which this one lies."""
    members = np.append(budget.affordable, budget.required).astype(np.intp)
    costs = examples.pool.mean_cost[members[np.argsort(-examples.skill[members], kind="stable")]]
    cheapest, *others = np.unique(costs)
    # Below a small part of the second price, a budget buys nothing more.
    low = max(cheapest, min(others, default=0) / _OUT_OF_REACH)
    high = max(costs[:_BEST_MEMBERS].sum(), low)
    if not low:
        return (0.0,)
    edges = np.geomspace(low, high, 1 + max(1, math.ceil(math.log(high / low, _WIDEST_BAND))))
    band = int(np.searchsorted(edges[1:-1], mean_budget))
    return tuple(np.geomspace(edges[band], edges[band + 1], _BUDGETS_IN_BAND + 1)[1:].tolist())


def candidates_for(examples: Examples, budget: plugin.Budget, band: tuple[float, ...]) -> list[int]:
    """The best member within each of the budgets, those that lag least, and those that a router uses most."""
    pool, members = examples.pool, budget.affordable
    members = members[
        np.lexsort((pool.name_rank[members], -examples.skill[members], pool.mean_cost[members]))
    ]
    costs, accuracy = pool.mean_cost[members], examples.skill[members]
    ends = np.searchsorted(costs, [band[0] / _SIMILAR_COST**2, *band], "right")
    leaders = [accuracy[: max(end, 1)].argmax() for end in ends]
    lags = _lags(costs, accuracy)
    is_far = (costs < band[0] / _OUT_OF_REACH) | (costs > band[-1] * _OUT_OF_REACH)
    places = dict.fromkeys([*leaders, *np.lexsort((lags, is_far))[:_CANDIDATES]])
    candidates: list[int] = members[list(places)[:_CANDIDATES]].tolist()
    if examples.foreseen and examples.is_informed:
        routers = Routers(pool, examples.foreseen, examples.counts)
        specialists = [
            member for member in routers.most_used(members)[:_CANDIDATES] if member not in candidates
        ]
        candidates += specialists[:_SPECIALISTS]
    return candidates


def _lags(costs: Floats, accuracy: Floats) -> Floats:
    """In log odds, for members by rising cost: behind the best of about their cost, and for overcharging."""
    skill = np.log((accuracy + 1e-3) / (1 - accuracy + 1e-3))
    best_so_far = np.maximum.accumulate(skill)
    behind = best_so_far[np.searchsorted(costs, _SIMILAR_COST * costs, "right") - 1] - skill
    fair_costs = costs[np.searchsorted(best_so_far, skill)]
    overpriced = np.log(np.maximum(costs, 1e-300) / np.maximum(fair_costs, 1e-300))
    return np.asarray(behind + _LAG_FOR_COST * np.minimum(overpriced, math.log(_OUT_OF_REACH)))


class Beam:
    """`guess` gives the rewards of some members, beside the required ones, at each budget of the band."""

    def __init__(
        self, budget: plugin.Budget, guess: Callable[[frozenset[int]], Floats], noise: float
    ) -> None:
        self._budget = budget
        self._guess = guess
        self._noise = noise
        self._scores: dict[frozenset[int], float] = {}
        self._alone: Floats = np.empty(0)

    def ranked(self, candidates: list[int]) -> list[frozenset[int]]:
        """All the sets that it tried, by their mean reward over the band."""
        if len(candidates) + len(self._budget.required) <= FEW_MEMBERS and self._budget.fits(candidates):
            return [frozenset(candidates)]
        # Where a set does worse than a single member, that member would be served.
        self._alone = np.max([self._guess(frozenset([member])) for member in candidates], axis=0)
        self._best_first(combinations(candidates, 1))
        level, joiners = self._best_first(combinations(candidates, 2)), candidates
        while children := self._children(level, joiners):
            best_before = max(self._scores.values())
            level = self._best_first(children)
            # Gains fall with each member, but only after the first few: one bare answer hardly shows doubt.
            beyond = len(level[0]) + len(self._budget.required) - FEW_MEMBERS
            if (
                beyond >= 0
                and self._scores[level[0]] - best_before < _LEAST_GAIN * _STEEPER**beyond * self._noise
            ):
                break
            joiners = list(dict.fromkeys(member for own in level for member in sorted(own)))
        return sorted(self._scores, key=lambda own: -self._scores[own])

    def _children(self, level: list[frozenset[int]], joiners: list[int]) -> list[frozenset[int]]:
        """The best sets that can still grow, each with the most promising members that may join it."""
        if not level:
            return []
        size = len(level[0]) + len(self._budget.required)
        families = (
            [
                parent | {member}
                for member in joiners
                if member not in parent and self._budget.fits([*parent, member])
            ]
            for parent in level
        )
        growing = islice(filter(None, families), _PAIRS_THAT_GROW if size == 2 else 1)
        return [child for family in growing for child in family[: _JOINERS_BY_SIZE.get(size)]]

    def _best_first(self, sets: Iterable[Iterable[int]]) -> list[frozenset[int]]:
        """Those that are allowed."""
        allowed = [own for own in dict.fromkeys(map(frozenset, sets)) if self._budget.fits(list(own))]
        for own in allowed:
            rewards = np.maximum(self._guess(own), self._alone)
            self._scores[own] = float(rewards[np.isfinite(self._alone)].sum() / len(rewards))
        return sorted(allowed, key=lambda own: -self._scores[own])


def pruned(members: frozenset[int], size: int, score: Callable[[frozenset[int]], float]) -> frozenset[int]:
    """Down to this size, while the score rises. Members go singly, as two may stand in for each other."""
    while len(members) > size:
        smaller = max((members - {member} for member in sorted(members)), key=score)
        if score(smaller) < score(members):
            break
        members = smaller
    return members
