"""Constraints that name members."""

from typing import Annotated, Literal

from pydantic import Field

import votesack

_Names = Annotated[list[str], Field(min_length=1)]


class Include(votesack.Constraint):
    """These members must be chosen."""

    kind: Literal["include"] = "include"
    members: _Names

    def bind(self, pool: votesack.Pool) -> votesack.Restriction:
        return votesack.Restriction(required=pool.positions(self.members))


class Exclude(votesack.Constraint):
    """These members must not be chosen."""

    kind: Literal["exclude"] = "exclude"
    members: _Names

    def bind(self, pool: votesack.Pool) -> votesack.Restriction:
        return votesack.Restriction(barred=pool.positions(self.members))
