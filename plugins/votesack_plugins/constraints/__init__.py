"""Built-in constraints."""

from collections import Counter
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

import votesack
from votesack import plugin

_Names = Annotated[list[str], Field(min_length=1)]


class AtMost(plugin.Constraint):
    """No more than `count` members share a value of the column, such as a vendor. Blanks share nothing."""

    kind: Literal["at-most"] = "at-most"
    column: str
    count: Annotated[int, Field(ge=1)]

    def bind(self, pool: votesack.Pool) -> plugin.Restriction:
        values = np.array([text.casefold() for text in pool.texts(self.column)])
        sizes = Counter(values.tolist())
        crowded = [value for value, size in sizes.items() if value and size > self.count]
        if len(crowded) * len(pool) > 50_000_000:
            raise votesack.VotesackError(f"constraints: {self} has too many values for so many members")
        return plugin.Restriction(
            caps={repr(value): ((values == value).astype(float), self.count) for value in crowded}
        )


class Each(plugin.Constraint):
    """No member has more than `limit` in the column, such as a latency."""

    kind: Literal["each"] = "each"
    column: str
    limit: float

    def bind(self, pool: votesack.Pool) -> plugin.Restriction:
        return plugin.Restriction(barred=np.flatnonzero(pool.column(self.column) > self.limit).tolist())


class Include(plugin.Constraint):
    """These members must be chosen."""

    kind: Literal["include"] = "include"
    members: _Names

    def bind(self, pool: votesack.Pool) -> plugin.Restriction:
        return plugin.Restriction(required=pool.positions(self.members))


class Exclude(plugin.Constraint):
    """These members must not be chosen."""

    kind: Literal["exclude"] = "exclude"
    members: _Names

    def bind(self, pool: votesack.Pool) -> plugin.Restriction:
        return plugin.Restriction(barred=pool.positions(self.members))


__all__ = ["AtMost", "Each", "Exclude", "Include"]

COMPONENTS: list[type] = [Include, Exclude, AtMost, Each]
