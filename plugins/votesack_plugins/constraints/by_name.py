"""Constraints that name members."""

from typing import Annotated, Literal

from pydantic import Field

import votesack
from votesack import plugin

_Names = Annotated[list[str], Field(min_length=1)]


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
