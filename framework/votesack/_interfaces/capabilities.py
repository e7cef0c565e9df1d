"""What a scorer may offer beyond single scores. It declares them in `Scorer.capabilities`."""

from typing import Protocol, runtime_checkable

from votesack._data.types import Floats, Ints, Members


@runtime_checkable
class BatchScoring(Protocol):
    """Lets every selector score an ensemble's neighbours in one call."""

    def errors_with(self, base: Members, candidates: Ints) -> Floats:
        """The error of `base` plus one candidate, for each candidate. `base` may be empty."""


@runtime_checkable
class Screening(Protocol):
    """Offered by a scorer whose scores are dear, so that a selector should ask for few."""

    def guesses_with(self, base: Members, candidates: Ints) -> Floats:
        """Roughly the error of `base` plus one candidate, for each candidate. `base` may be empty."""


@runtime_checkable
class Bounding(Protocol):
    """Allows branch and bound, and gives every result an `error_bound`."""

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
