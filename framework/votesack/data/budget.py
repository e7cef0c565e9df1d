"""Limits on cost columns, on the mean cost and on size, bound to a pool."""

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
        affordable: The members that fit on their own, by their first samples; never empty.
        max_size: No affordable ensemble has more members. Their further samples do not count.
        mean: The most that an example may cost on average; infinite if that is not limited.
    """

    def __init__(self, pool: Pool, limits: Mapping[str, float], max_members: int | None = None) -> None:
        self.limits = dict(limits)
        self.mean = math.inf
        self._is_repeat = pool.is_repeat
        self.required: list[int] = []
        self._whole: Budget | None = None
        self.costs: Floats = np.empty((len(pool), len(limits)))
        for place, column in enumerate(limits):
            self.costs[:, place] = pool.costs(column)
        self.ceilings: Floats = np.array(list(limits.values()), dtype=float) * (1 + FIT_TOLERANCE)
        self._count_affordable(max_members or len(pool))
        if not self.affordable.size:
            raise VotesackError(self._nothing_fits(pool))

    @property
    def mean_ceiling(self) -> float:
        """`mean`, plus an allowance for rounding."""
        return self.mean * (1 + FIT_TOLERANCE)

    @property
    def whole(self) -> "Budget":
        """The same limits on all the members, with nobody required."""
        return self._whole.with_mean(self.mean) if self._whole else self

    def allows(self, members: Members) -> bool:
        """Whether these are a whole ensemble: they hold the required members, and the others fit."""
        others = [member for member in members if member not in self.required]
        is_in_order = all(member - 1 in members for member in others if self._is_repeat[member])
        return 0 < len(members) == len(others) + len(self.required) and is_in_order and self.fits(others)

    def size_of(self, members: Members) -> int:
        """How many members these are, however many samples they have."""
        return len(members) - int(np.count_nonzero(self._is_repeat[list(members)]))

    def room(self, members: Members) -> Floats:
        """What is left in each column after paying for the members; negative where they are too expensive."""
        room: Floats = self.ceilings - self.costs.take(np.asarray(members, dtype=np.intp), axis=0).sum(axis=0)
        return room

    def fits(self, members: Members) -> bool:
        is_few = len(members) <= self.max_size or self.size_of(members) <= self.max_size
        return is_few and bool((self.room(members) >= 0).all())

    def additions(self, members: Members, among: Ints | None = None) -> Ints:
        """Those of `among` (by default, all other members) that can each join within the budget."""
        if among is None:
            among = np.delete(np.arange(len(self.costs)), np.asarray(members, dtype=np.intp))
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

    def with_mean(self, mean: float) -> "Budget":
        return self._with(mean=mean)

    def for_learner(self) -> "Budget":
        """A copy whose `mean` has the allowance for rounding, so that a plain `<=` is the right test."""
        return copy.deepcopy(self).with_mean(self.mean_ceiling)

    def with_at_most(self, members: int | None) -> "Budget":
        """With a further limit on the size, which counts the required members too."""
        others = (members or len(self.costs)) - self.size_of(self.required)
        return self._with(max_size=min(self.max_size, others))

    def capped(self, amounts: Floats, ceiling: float) -> "Budget":
        """With a further column. It may leave nobody affordable."""
        ceilings = np.append(self.ceilings, ceiling * (1 + FIT_TOLERANCE))
        changed = self._with(costs=np.column_stack([self.costs, amounts]), ceilings=ceilings)
        changed._count_affordable(self.max_size)
        return changed

    def requiring(self, members: Sequence[int]) -> "Budget":
        """What is left for others beside these. A column of its own keeps them from being bought twice."""
        seats = self.max_size - self.size_of(members)
        left = self._with(ceilings=self.room(members), max_size=seats, required=list(members), _whole=self)
        return left.capped(np.isin(np.arange(len(self.costs)), members).astype(float), 0)

    def _with(self, **changes: object) -> "Budget":
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def _count_affordable(self, most: int) -> None:
        self.affordable: Ints = np.flatnonzero((self.costs <= self.ceilings).all(axis=1) & ~self._is_repeat)
        self.max_size: int = min(most, self.seats([], self.affordable))

    def _nothing_fits(self, pool: Pool) -> str:
        cheapest = self.costs.argmin(axis=0)
        facts = (
            f"the cheapest in {quoted(column)} is {quoted(pool.names[member])} at "
            f"{self.costs[member, place]:.10g}, and the limit is {limit:.10g}"
            for place, ((column, limit), member) in enumerate(zip(self.limits.items(), cheapest, strict=True))
        )
        return f"budget: no member is affordable; {'; '.join(facts)}"
