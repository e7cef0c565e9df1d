"""Looks for the members of a good cascade: from a few simple ones, by adding, dropping and exchanging."""

from collections.abc import Callable, Iterator

import numpy as np

from votesack import plugin

_SHORTLIST = 10
_TRIED_EXACTLY = 2


class Explorer:
    """`guess` and `price` are about whole sets, so they get the required members too."""

    def __init__(
        self,
        search: plugin.Search,
        mean_budget: float,
        guess: Callable[[list[int], float], float],
        price: Callable[[list[int]], float],
    ) -> None:
        self._search, self._mean_budget, self._guess, self._price = search, mean_budget, guess, price
        self._required = search.budget.required
        self._cost, accuracy = search.pool.mean_cost, search.pool.accuracy
        everyone = search.budget.affordable
        everyone = everyone[
            np.lexsort((search.pool.name_rank[everyone], self._cost[everyone], -accuracy[everyone]))
        ]
        # Those are worth a look that few others beat at no more cost.
        beaten = np.array(
            [
                np.count_nonzero(self._cost[everyone[:place]] <= self._cost[member])
                for place, member in enumerate(everyone[:3000])
            ]
        )
        far_out = np.abs(np.log((self._cost[everyone[:3000]] + 1e-300) / (mean_budget + 1e-300))).clip(0, 20)
        self._members: list[int] = everyone[
            np.sort(np.argsort(beaten + 0.3 * far_out, kind="stable")[:_SHORTLIST])
        ].tolist()

    def run(self) -> None:
        for start in self._simple():
            self._consider(start)
        visited = set()
        while (best := self._search.best) and best.members not in visited:
            visited.add(best.members)
            members = list(best.members)
            price = self._price([*self._required, *members])
            others = [member for member in self._members if member not in members]
            shorter = [[member for member in members if member != leaver] for leaver in members]
            self._try_best([[*members, other] for other in others], price)
            for rest in shorter:
                if self._search.best is best:
                    self._try_best([rest, *([*rest, other] for other in others)], price)

    def _simple(self) -> Iterator[list[int]]:
        """One member and then a better one; and, since one alone may never know that it is unsure, two."""
        cost, budget = self._cost, self._mean_budget
        firsts = [
            next((member for member in self._members if cost[member] <= share * budget), None)
            for share in (1, 0.5, 0.2)
        ]
        dearer = [member for member in self._members if cost[member] > budget]
        lasts = list(dict.fromkeys([*self._members[:1], *dearer[-1:], *self._members[1:2]]))
        for first in dict.fromkeys(member for member in firsts if member is not None):
            second = next(
                (
                    member
                    for member in self._members
                    if member != first and cost[[first, member]].sum() <= 0.8 * budget
                ),
                first,
            )
            for last in lasts:
                yield [first, last]
                yield [first, second, last]

    def _try_best(self, sets: list[list[int]], price: float) -> None:
        hopeful = [members for members in sets if self._may_work(members)]
        for members in sorted(hopeful, key=lambda members: self._guess([*self._required, *members], price))[
            :_TRIED_EXACTLY
        ]:
            self._search.consider(members)

    def _consider(self, members: list[int]) -> None:
        if self._may_work(members := list(dict.fromkeys(members))):
            self._search.consider(members)

    def _may_work(self, members: list[int]) -> bool:
        plugin.checkpoint()
        return (
            bool(members)
            and self._search.budget.fits(members)
            and self._cost[[*self._required, *members]].min() <= self._mean_budget
        )
