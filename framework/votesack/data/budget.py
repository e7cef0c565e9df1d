"""Limits on cost columns and on size, bound to a pool."""

import copy
import math
from collections.abc import Mapping, Sequence

import numpy as np

from votesack.data.pool import Pool
from votesack.data.types import Floats, Ints, Members
from votesack.errors import VotesackError, quoted

FIT_TOLERANCE = 1e-9


class Budget:
    """Says which subsets of a pool are affordable.

    Attributes:
        limits: The limit on each column, as given.
        costs: A members × columns array, in the order of `limits`. Constraints add further columns.
        required: Members that join whatever a selector proposes. They are paid for already, and all else
            here is about the others.
        ceilings: The largest totals that fit, which are the limits plus an allowance for rounding.
        affordable: The members that fit on their own; never empty.
        max_size: No affordable ensemble is larger.
    """

    def __init__(self, pool: Pool, limits: Mapping[str, float], max_members: int | None = None) -> None:
        self.limits = dict(limits)
        self.required: list[int] = []
        self.costs: Floats = np.empty((len(pool), len(limits)))
        for place, column in enumerate(limits):
            self.costs[:, place] = pool.costs(column)
        self.ceilings: Floats = np.array(list(limits.values()), dtype=float) * (1 + FIT_TOLERANCE)
        self.affordable: Ints = np.flatnonzero((self.costs <= self.ceilings).all(axis=1))
        if not self.affordable.size:
            raise VotesackError(self._nothing_fits(pool))
        self.max_size: int = min(max_members or len(pool), self.seats([], self.affordable))

    def room(self, members: Members) -> Floats:
        """What is left in each column after paying for the members; negative where they are too dear."""
        room: Floats = self.ceilings - self.costs.take(np.asarray(members, dtype=np.intp), axis=0).sum(axis=0)
        return room

    def fits(self, members: Members) -> bool:
        return len(members) <= self.max_size and bool((self.room(members) >= 0).all())

    def additions(self, members: Members, among: Ints | None = None) -> Ints:
        """Those of `among` (by default, all other members) that can each join within the budget."""
        if among is None:
            outside = np.ones(len(self.costs), dtype=bool)
            outside[np.asarray(members, dtype=np.intp)] = False
            among = np.flatnonzero(outside)
        if len(members) >= self.max_size:
            return among[:0]
        joining: Ints = among[(self.costs[among] <= self.room(members)).all(axis=1)]
        return joining

    def seats(self, members: Members, candidates: Ints) -> int:
        """At most this many of the candidates can join together, going by their costs."""
        cheapest_first = np.sort(self.costs[candidates], axis=0).cumsum(axis=0)
        return int((cheapest_first <= self.room(members)).all(axis=1).sum())

    def totals(self, members: Members) -> dict[str, float]:
        chosen = self.costs[np.asarray(members, dtype=np.intp)]
        return {column: math.fsum(chosen[:, place]) for place, column in enumerate(self.limits)}

    def narrowed(
        self, amounts: Sequence[Floats], ceilings: Sequence[float], required: Sequence[int] = ()
    ) -> "Budget":
        """With further columns, and with these members paid for. It may leave nobody affordable."""
        narrow = copy.copy(self)
        narrow.costs = np.column_stack([self.costs, *amounts])
        narrow.ceilings = np.append(self.ceilings, np.multiply(ceilings, 1 + FIT_TOLERANCE))
        narrow.ceilings, narrow.required = narrow.room(required), [*self.required, *required]
        narrow.affordable = np.flatnonzero((narrow.costs <= narrow.ceilings).all(axis=1))
        narrow.max_size = min(self.max_size - len(required), narrow.seats([], narrow.affordable))
        return narrow

    def _nothing_fits(self, pool: Pool) -> str:
        cheapest = self.costs.argmin(axis=0)
        facts = (
            f"the cheapest in {quoted(column)} is {quoted(pool.names[member])} at "
            f"{self.costs[member, place]:.10g}, and the limit is {limit:.10g}"
            for place, ((column, limit), member) in enumerate(zip(self.limits.items(), cheapest, strict=True))
        )
        return f"budget: no member is affordable; {'; '.join(facts)}"
