"""Built-in selectors, and the default one, which chooses among the others."""

from typing import ClassVar, Literal

from votesack import plugin
from votesack_plugins.selectors.baselines import All, Random, TopK
from votesack_plugins.selectors.exact import (
    BranchAndBound,
    Exhaustive,
    advance,
    few_subsets,
    follow,
    is_quick,
    proof_for,
    walk,
)
from votesack_plugins.selectors.greedy import Greedy
from votesack_plugins.selectors.local_search import LocalSearch
from votesack_plugins.selectors.stepwise import Stepwise
from votesack_plugins.selectors.stochastic import Stochastic

_MOST_ENUMERATED = 70_000
_MOST_ENUMERATED_WHEN_EXPENSIVE = 64


class Auto(plugin.Selector):
    """Proves the optimum where it can, searches locally where it cannot, and keeps the best single member."""

    kind: Literal["auto"] = "auto"

    survives_fork: ClassVar[bool] = True

    def run(self, search: plugin.Search) -> plugin.Stop:
        search.consider(search.best_single.members)
        searching = search.scorer.offered(plugin.Searching)
        if searching or search.scorer.offered(plugin.Screening):
            if search.scorer.worth_enumerating and few_subsets(
                search.budget, _MOST_ENUMERATED_WHEN_EXPENSIVE
            ):
                return follow(search, walk(search))
            if not searching:
                return Stepwise().run(search)
            searching.explore(search)
            return plugin.Stop("stalled")
        if search.scorer.offered(plugin.Enumerating) and is_quick(search):
            return follow(search, walk(search))
        proof = proof_for(search) or (walk(search) if few_subsets(search.budget, _MOST_ENUMERATED) else None)
        if proof is None:
            return LocalSearch().run(search)
        # Most proofs take milliseconds. A longer one gets a strong incumbent, which prunes it or stands in.
        if stop := advance(search, proof, min(0.25, search.seconds_left / 10)):
            return stop
        advance(search, LocalSearch().steps(search), search.seconds_left * 0.4)
        return follow(search, proof)


__all__ = ["Auto", "BranchAndBound", "Exhaustive", "Greedy", "LocalSearch", "Stepwise", "Stochastic"]

COMPONENTS: list[type] = [Auto, BranchAndBound, Exhaustive, Greedy, LocalSearch, Stepwise, Stochastic]
COMPONENTS += [TopK, All, Random]
