"""What a scorer may offer beyond single scores. Selectors ask with `isinstance` to take a faster path."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from votesack._types import Floats, Ints, Members

if TYPE_CHECKING:
    from votesack._search import Search


@runtime_checkable
class BatchScoring(Protocol):
    def errors_with(self, base: Members, candidates: Ints) -> Floats:
        """The error of `base` plus one candidate, for each candidate. `base` may be empty."""


@runtime_checkable
class Screening(Protocol):
    """Offered by a scorer whose scores are dear, so that a selector should ask for few."""

    def guesses_with(self, base: Members, candidates: Ints) -> Floats:
        """Roughly the error of `base` plus one candidate, for each candidate. `base` may be empty."""


@runtime_checkable
class Bounding(Protocol):
    def bound(self, chosen: Members, candidates: Ints, seats: int) -> float:
        """No ensemble of `chosen` plus one to `seats` of the candidates has a lower error than this."""


@runtime_checkable
class Counting(Protocol):
    """The error depends only on how many members are right, and they err independently in each scenario."""

    def miss(self, size: int) -> Floats:
        """The chance of a wrong decision when k = 0..size members are right; non-increasing."""

    def scenarios(self, size: int) -> tuple[Floats, Floats]:
        """Each scenario's weight, and a scenarios × members array of the chances of a wrong vote.

        In every scenario, a member with a higher `pool.accuracy` is no more likely to be wrong.
        """


@runtime_checkable
class Proving(Protocol):
    def prove(self, search: "Search") -> Iterator[float]:
        """Run the scorer's own exact search in short slices, showing `search` each ensemble that may win.

        After each slice, yield a lower bound on the errors not yet ruled out: infinity once none is left.
        """
