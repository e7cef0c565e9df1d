"""The constraint interface: which subsets are allowed, beyond what the budget says."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from votesack.data.budget import Budget
from votesack.data.pool import Pool
from votesack.data.types import Floats
from votesack.errors import VotesackError, quoted
from votesack.plugin.registry import Component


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


def constrained(
    budget: Budget, pool: Pool, constraints: Sequence[Constraint], max_members: int | None
) -> Budget:
    """The budget with the constraints' bars, caps and required members; or an error that says which clash."""
    bound_to = [(_as_given(constraint), constraint.bind(pool)) for constraint in constraints]
    required = {int(member): name for name, restriction in bound_to for member in restriction.required}
    caps = {
        f"{name}, for {part}": cap for name, restriction in bound_to for part, cap in restriction.caps.items()
    }
    barred = np.zeros(len(pool))
    for name, restriction in bound_to:
        barred[list(restriction.barred)] = 1
        for member in required.keys() & set(restriction.barred):
            raise VotesackError(f"{required[member]} clashes with {name}, over {quoted(pool.names[member])}")
    for name, (amounts, _) in caps.items():
        if np.shape(amounts) != (len(pool),) or not (np.asarray(amounts) >= 0).all():
            raise VotesackError(f"{name} needs an amount of 0 or more for each member")

    members = pool.with_earlier_samples(required)
    # A cap is about members, so their further samples count for nothing.
    by_member = [(amounts * ~pool.is_repeat, ceiling) for amounts, ceiling in caps.values()]
    for amounts, ceiling in [*by_member, *([(barred, 0)] if barred.any() else [])]:
        budget = budget.capped(amounts, ceiling)
    titles = [
        *(f"the budget of {limit:g} for {quoted(column)}" for column, limit in budget.limits.items()),
        *caps,
    ]
    passed = [title for title, room in zip(titles, budget.room(members), strict=False) if room < 0]
    if max_members and budget.size_of(members) > max_members:
        passed.append(f"`max_members={max_members}`")
    if members and passed:
        raise VotesackError(f"{' and '.join(dict.fromkeys(required.values()))} clashes with {passed[0]}")
    if not budget.affordable.size:
        names = " and ".join(
            name for name, restriction in bound_to if len(restriction.barred) or restriction.caps
        )
        raise VotesackError(f"no affordable member is left by {names}")
    return budget.requiring(members) if members else budget


def _as_given(constraint: Constraint) -> str:
    """Two kinds are options of their own."""
    if constraint.kind in ("include", "exclude"):
        return f"`{constraint.kind}`"
    return f"{constraint} in `constraints`"
