"""Exact search that skips the branches which cannot hold the optimum."""

from collections.abc import Iterator
from typing import Literal

from votesack import plugin
from votesack_plugins.selectors.exhaustive import follow, walk


class BranchAndBound(plugin.Selector):
    """Proves the optimum, for objectives that offer a p(n,k) table, a bound or their own exact search."""

    kind: Literal["branch-and-bound"] = "branch-and-bound"

    def declines(self, search: plugin.Search) -> str | None:
        if any(map(search.scorer.offered, (plugin.Counting, plugin.Proving, plugin.Bounding))):
            return None
        return "the objective offers no p(n,k) table and no bound; try 'auto' or 'exhaustive'"

    def run(self, search: plugin.Search) -> plugin.Stop:
        search.consider(search.best_single.members)
        return follow(search, proof_for(search) or walk(search))


def proof_for(search: plugin.Search) -> Iterator[float] | None:
    """The quickest exact search that the scorer supports. The best single member must be considered first."""
    scorer = search.scorer
    if proving := scorer.offered(plugin.Proving):
        return proving.prove(search)
    if counting := scorer.offered(plugin.Counting):
        from votesack_plugins.selectors.branch_and_bound.sizes import prove

        return prove(search, counting)
    return walk(search, bounding) if (bounding := scorer.offered(plugin.Bounding)) else None
