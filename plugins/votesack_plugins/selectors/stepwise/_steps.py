"""What all the steps of one search share."""

from operator import le, sub

import numpy as np

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.selectors._members import Shortlist, budget_share

MOST_CANDIDATES = 240
"""Each one costs a pass over the examples at every step, and a larger pool's best are nearly always in."""
LARGE = 24
"""Past this size one member makes little difference, and moving one at a time would take all the time."""
# A free member counts as this part of the dearest one's price, so that gains can be divided by it.
_NEXT_TO_NOTHING = 1e-9


class Steps:
    def __init__(self, search: plugin.Search, width: int) -> None:
        self.search = search
        self.width = width
        self.screening = search.scorer.offered(plugin.Screening)
        shortlist = Shortlist(search, MOST_CANDIDATES).draw()
        share = budget_share(search)
        self.candidates = shortlist[np.lexsort((search.pool.name_rank[shortlist], share[shortlist]))]
        """Cheapest first, so that of two with the same guess, the cheaper is tried."""
        self.price: Floats = np.maximum(share, _NEXT_TO_NOTHING * (share[self.candidates].max() or 1))
        """By member: its share of the budget, or without one its cost. Always above 0."""

    def best_members(self) -> list[int]:
        assert self.search.best is not None
        return list(self.search.best.members)

    def outsiders(self, members: list[int]) -> Ints:
        inside = set(members)
        return self.candidates[[candidate not in inside for candidate in self.candidates.tolist()]]

    def guesses_with(self, members: list[int], joiners: Ints) -> Floats:
        """The error with each one of the joiners."""
        if self.screening:
            return self.screening.guesses_with(members, joiners)
        return self.search.consider_each(members, joiners)

    def guesses_without(self, members: list[int]) -> Floats:
        """The error without each one of the members, of which there are two or more."""
        # Guesses are for a base plus one, so the rest is split into its first member and the others.
        return np.array(
            [self.guesses_with(rest[1:], np.array(rest[:1]))[0] for rest in without_each(members)]
        )

    def filled(self, members: list[int], joiners: list[int]) -> list[int]:
        """The members, and then each joiner in turn that still fits."""
        budget = self.search.budget
        members = list(members)
        room = budget.room(members).tolist()
        for joiner, costs in zip(joiners, budget.costs[joiners].tolist(), strict=True):
            if len(members) < budget.max_size and all(map(le, costs, room)):
                members.append(joiner)
                room = list(map(sub, room, costs))
        return members


def without_each(members: list[int]) -> list[list[int]]:
    return [members[:place] + members[place + 1 :] for place in range(len(members))]
