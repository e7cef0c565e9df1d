"""A scorer for the members that may join some required ones. Selectors then need no notion of requirement."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from votesack._data.types import Floats, Ints, Members
from votesack._interfaces.capabilities import BatchScoring, Bounding, Counting, Screening
from votesack._interfaces.objective import Scorer
from votesack._search.selector import Enumerating, Proving, Searching


class Beside(Scorer):
    def __init__(self, inner: Scorer, required: Sequence[int]) -> None:
        super().__init__(inner.pool)
        self._inner, self._required = inner, list(required)
        self.surrogate = inner.surrogate

    def offered(self, capability: Any) -> Any:
        if capability is Counting:
            # With a shared difficulty, the required members' votes would need a table for each scenario.
            counting = self._inner.offered(Counting)
            return self if counting and len(counting.scenarios(1)[0]) == 1 else None
        if capability in (Proving, Searching, Enumerating):
            return self._inner.offered(capability) if self._inner.honours_required else None
        return (
            self
            if capability in (BatchScoring, Screening, Bounding) and self._inner.offered(capability)
            else None
        )

    def error(self, members: Members) -> float:
        return self._inner.error(self._joined(members))

    def accuracy(self, members: Members) -> float | None:
        return self._inner.accuracy(self._joined(members))

    def lone_errors(self, members: Ints) -> Floats | None:
        return self._inner.lone_errors(members)

    def errors_with(self, base: Members, candidates: Ints) -> Floats:
        return cast(BatchScoring, self._inner).errors_with(self._joined(base), candidates)

    def guesses_with(self, base: Members, candidates: Ints) -> Floats:
        return cast(Screening, self._inner).guesses_with(self._joined(base), candidates)

    def bound(self, chosen: Members, candidates: Ints, seats: int) -> float:
        return cast(Bounding, self._inner).bound(self._joined(chosen), candidates, seats)

    def miss(self, size: int) -> Floats:
        """Averaged over how many of the required members are right."""
        miss = cast(Counting, self._inner).miss(size + len(self._required))
        for wrong in self.scenarios(size)[1][0, self._required]:
            miss = wrong * miss[:-1] + (1 - wrong) * miss[1:]
        return np.minimum.accumulate(miss)

    def scenarios(self, size: int) -> tuple[Floats, Floats]:
        return cast(Counting, self._inner).scenarios(size + len(self._required))

    def _joined(self, members: Members) -> list[int]:
        return [*self._required, *map(int, members)]
