"""Iterated local search: descend to a local optimum, kick the best ensemble, and descend again."""

import math
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from votesack import plugin
from votesack_plugins.selectors.local_search._moves import Moves
from votesack_plugins.selectors.local_search._starts import starts


class LocalSearch(plugin.Selector):
    """An anytime search for any objective, with add, drop, swap and two-for-one moves, and restarts."""

    kind: Literal["local-search"] = "local-search"
    patience: Annotated[int, Field(ge=0)] = 60
    """Stop after this many restarts in a row without a better ensemble."""

    def run(self, search: plugin.Search) -> plugin.Stop:
        for _ in self.steps(search):
            pass
        return plugin.Stop("stalled")

    def steps(self, search: plugin.Search) -> Iterator[float]:
        """The search, pausing after each move. What it yields is its bound on the error: none."""
        search.consider(search.best_single.members)
        moves = Moves(search)

        def descend(members: list[int] | None) -> Iterator[float]:
            while members:
                yield -math.inf
                members = moves.improved(members)

        for start in starts(search):
            yield from descend(start)
        stale = 0
        while stale < self.patience:
            before = search.best
            assert before is not None
            yield from descend(moves.kicked(list(before.members)))
            stale = stale + 1 if search.best is before else 0
