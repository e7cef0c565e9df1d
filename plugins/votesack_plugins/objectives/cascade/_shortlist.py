"""Which sets of members are worth a plan: a beam search on the drafts, among a few candidates."""

from collections.abc import Callable, Iterable
from itertools import combinations

import numpy as np

from votesack import plugin
from votesack_plugins.objectives.cascade._stages import T

_CANDIDATES = T.get("cand", 8)
# A difference in cost under this part of the budget makes no member worth a look.
_NEGLIGIBLE = 0.1
# How many places a member falls for each factor of e between its cost and the budget.
_FAR_OUT = 0.3
# A set of n members takes 2ⁿ stages. So by the size reached: the sets that grow, and the members that they try.
_PARENTS, _JOINERS = {2: T.get("par", 2)}, {3: T.get("j3", 4), 4: 2, 5: 2}


def candidates_for(search: plugin.Search, mean_budget: float) -> list[int]:
    """The best member within the budget, and those that few others beat at about the same cost."""
    pool = search.pool
    members = search.budget.affordable
    members = members[np.lexsort((pool.name_rank[members], pool.mean_cost[members], -pool.accuracy[members]))]
    costs = pool.mean_cost[members]
    scale = min(mean_budget, costs[:_CANDIDATES].sum())
    # Peel off the front of accuracy against cost, layer by layer.
    layers = np.zeros(len(members))
    for layer in range(_CANDIDATES):
        cheapest_so_far = np.minimum.accumulate(np.where(layers == layer, costs, np.inf))
        is_beaten = np.append(np.inf, cheapest_so_far[:-1]) <= costs + _NEGLIGIBLE * scale
        layers += (layers == layer) & is_beaten
    far_out = np.abs(np.log(np.maximum(costs, 1e-300) / max(scale, 1e-300))).clip(0, 5)
    ranked = members[np.argsort(layers + _FAR_OUT * far_out, kind="stable")]
    return list(dict.fromkeys([*members[costs <= mean_budget][:1].tolist(), *ranked[:_CANDIDATES].tolist()]))


class Beam:
    """`guess` is the score of some members beside the required ones; the higher, the better."""

    def __init__(self, budget: plugin.Budget, candidates: list[int], guess: Callable[[Iterable[int]], float]) -> None:
        self._budget = budget
        self._candidates = candidates
        self._guess = guess
        self._scores: dict[frozenset[int], float] = {}

    def ranked(self) -> list[tuple[frozenset[int], float]]:
        """All the sets that it tried, with their scores, best first."""
        self._best_of(combinations(self._candidates, 1))
        level = self._best_of(combinations(self._candidates, 2))
        joiners = self._candidates
        while parents := self._parents(level, joiners):
            best = max(self._scores.values())
            size = len(parents[0]) + len(self._budget.required)
            level = self._best_of(
                parent | {member}
                for parent in parents
                for member in [member for member in joiners if self._may_join(parent, member)][: _JOINERS.get(size)]
            )
            self._best_of(combinations(level[0], len(level[0]) - 1))
            # One bare answer hardly knows when it is wrong, so a pair may gain nothing where three do.
            if size > 2 and self._scores[level[0]] <= best:
                break
            joiners = list(dict.fromkeys(member for own in level for member in sorted(own - level[0])))
        return sorted(self._scores.items(), key=lambda item: -item[1])

    def _parents(self, level: list[frozenset[int]], joiners: list[int]) -> list[frozenset[int]]:
        growing = (own for own in level if any(self._may_join(own, member) for member in joiners))
        return [own for _, own in zip(range(_PARENTS.get(len(level[0]), 1) if level else 0), growing, strict=False)]

    def _may_join(self, members: frozenset[int], member: int) -> bool:
        return member not in members and self._budget.fits([*members, member])

    def _best_of(self, sets: Iterable[Iterable[int]]) -> list[frozenset[int]]:
        """Those that are allowed, best first."""
        allowed = [own for own in dict.fromkeys(map(frozenset, sets)) if self._budget.fits(list(own))]
        for own in allowed:
            if own not in self._scores:
                self._scores[own] = self._guess(own)
        return sorted(allowed, key=lambda own: -self._scores[own])
