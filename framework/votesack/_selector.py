"""The selector interface."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from votesack._component import Component
from votesack._search import Search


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
