"""The constraint interface: which subsets are allowed, beyond what the budget says."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from votesack._data.pool import Pool
from votesack._data.types import Floats
from votesack._plugin.component import Component
from votesack._plugin.errors import quoted


@dataclass(frozen=True)
class Restriction:
    """What a constraint means for one pool. It is linear, so that every selector and proof can honour it.

    Attributes:
        required: Positions of members that must be chosen.
        barred: Positions of members that must not be.
        caps: By a name for messages: an amount, 0 or more, for each member, and the most they may total.
    """

    required: Sequence[int] = ()
    barred: Sequence[int] = ()
    caps: Mapping[str, tuple[Floats, float]] = field(default_factory=dict)


class Constraint(Component):
    """Rules out some ensembles."""

    role: ClassVar[str] = "constraint"

    @abstractmethod
    def bind(self, pool: Pool) -> Restriction: ...

    def __str__(self) -> str:
        options = ", ".join(f"{name}={quoted(value)}" for name, value in self if name != "kind")
        return f"{self.kind}({options})"
