"""The selector interface."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Protocol, runtime_checkable

from votesack._plugin.component import Component
from votesack._search.search import Search


@dataclass(frozen=True)
class Stop:
    """Why a selector finished. Set `optimal` only with a proof that nothing affordable is better."""

    reason: str
    optimal: bool = False


class Selector(Component):
    """Looks for the least wrong ensemble within the budget."""

    role: ClassVar[str] = "selector"

    def declines(self, search: Search) -> str | None:
        """The reason why it cannot take this problem, or None if it can."""
        return None

    @abstractmethod
    def run(self, search: Search) -> Stop:
        """Show ensembles to `search`, which keeps the best and ends the run when time is up."""


@runtime_checkable
class Proving(Protocol):
    """A scorer's capability: an exact search of its own."""

    def prove(self, search: Search) -> Iterator[float]:
        """Run it in short slices, showing `search` each ensemble that may win.

        After each slice, yield a lower bound on the errors not yet ruled out: infinity once none is left.
        """


@runtime_checkable
class Searching(Protocol):
    """A scorer's capability: a search of its own that proves nothing, but knows where to look."""

    def explore(self, search: Search) -> None:
        """Show `search` the promising ensembles, the most promising first."""


@runtime_checkable
class Enumerating(Protocol):
    """A scorer's capability: a quick walk over every affordable ensemble."""

    def score_all(self, search: Search) -> Iterator[float] | None:
        """As `Proving.prove`, but it skips no ensemble. None if it cannot do that for this problem."""
