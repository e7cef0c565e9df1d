"""Exact search that skips the branches which cannot hold the optimum."""

from collections.abc import Iterator
from typing import Literal

import votesack
from votesack_plugins.selectors._proof import follow
from votesack_plugins.selectors.exhaustive import walk


class BranchAndBound(votesack.Selector):
    """Proves the optimum, for objectives that offer a p(n,k) table, a bound or their own exact search."""

    kind: Literal["branch-and-bound"] = "branch-and-bound"

    def declines(self, search: votesack.Search) -> str | None:
        if any(map(search.scorer.offered, (votesack.Counting, votesack.Proving, votesack.Bounding))):
            return None
        return "the objective offers no p(n,k) table and no bound; try 'auto' or 'exhaustive'"

    def run(self, search: votesack.Search) -> votesack.Stop:
        search.consider(search.best_single.members)
        return follow(search, proof_for(search) or walk(search))


def proof_for(search: votesack.Search) -> Iterator[float] | None:
    """The quickest exact search that the scorer supports. The best single member must be considered first."""
    scorer = search.scorer
    if proving := scorer.offered(votesack.Proving):
        return proving.prove(search)
    if counting := scorer.offered(votesack.Counting):
        from votesack_plugins.selectors.branch_and_bound._sizes import prove

        return prove(search, counting)
    return walk(search, bounding) if (bounding := scorer.offered(votesack.Bounding)) else None
