"""A scorer for the members that may join some required ones, and that must be enough for a quorum.

Selectors then need no notion of either.
"""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from votesack._data.types import Floats, Ints, Members
from votesack._interfaces.capabilities import BatchScoring, Bounding, Counting, Screening
from votesack._interfaces.objective import Scorer
from votesack._search.selector import Enumerating, Proving, Searching


class Beside(Scorer):
    """error(S) = inner.error(required + S) + penalty · (the members that are missing from the quorum)."""

    def __init__(self, inner: Scorer, required: Sequence[int], quorum: int = 1, penalty: float = 0.0) -> None:
        super().__init__(inner.pool)
        self.surrogate = inner.surrogate
        self.worth_enumerating = inner.worth_enumerating
        self._inner = inner
        self._required = list(required)
        self._quorum = quorum
        self._penalty = penalty

    def offered(self, capability: Any) -> Any:
        inner = self._inner.offered(capability)
        if capability in (Proving, Searching, Enumerating):
            # These score by themselves, so they would not see the penalty.
            return inner if self._inner.honours_required and self._quorum == 1 else None
        if capability is Counting and inner and self._required and len(inner.scenarios(1)[0]) > 1:
            # With a shared difficulty, the required members' votes would need a table for each scenario.
            return None
        return self if inner and capability in (BatchScoring, Screening, Bounding, Counting) else None

    def error(self, members: Members) -> float:
        return self._inner.error(self._joined(members)) + self._penalty * self._missing(len(members))

    def accuracy(self, members: Members) -> float | None:
        return self._inner.accuracy(self._joined(members))

    def lone_errors(self, members: Ints) -> Floats | None:
        return self._inner.lone_errors(members)

    def errors_with(self, base: Members, candidates: Ints) -> Floats:
        errors = cast(BatchScoring, self._inner).errors_with(self._joined(base), candidates)
        return errors + self._penalty * self._missing(len(base) + 1)

    def guesses_with(self, base: Members, candidates: Ints) -> Floats:
        guesses = cast(Screening, self._inner).guesses_with(self._joined(base), candidates)
        return guesses + self._penalty * self._missing(len(base) + 1)

    def bound(self, chosen: Members, candidates: Ints, seats: int) -> float:
        return cast(Bounding, self._inner).bound(self._joined(chosen), candidates, seats)

    def miss(self, size: int) -> Floats:
        """Averaged over how many of the required members are right. Too few members never decide."""
        if self._missing(size):
            return np.ones(size + 1)
        miss = cast(Counting, self._inner).miss(size + len(self._required))
        for wrong in self.scenarios(size)[1][0, self._required]:
            miss = wrong * miss[:-1] + (1 - wrong) * miss[1:]
        return np.minimum.accumulate(miss)

    def scenarios(self, size: int) -> tuple[Floats, Floats]:
        return cast(Counting, self._inner).scenarios(size + len(self._required))

    def _missing(self, size: int) -> int:
        return max(0, self._quorum - len(self._required) - size)

    def _joined(self, members: Members) -> list[int]:
        return [*self._required, *map(int, members)]
