"""Built-in selectors."""

from votesack_plugins.selectors.baselines import All, Random, TopK
from votesack_plugins.selectors.exact import Auto, BranchAndBound, Exhaustive
from votesack_plugins.selectors.greedy import Greedy
from votesack_plugins.selectors.local_search import LocalSearch
from votesack_plugins.selectors.stepwise import Stepwise
from votesack_plugins.selectors.stochastic import Stochastic

__all__ = ["Auto", "BranchAndBound", "Exhaustive", "Greedy", "LocalSearch", "Stepwise", "Stochastic"]

COMPONENTS: list[type] = [Auto, BranchAndBound, Exhaustive, Greedy, LocalSearch, Stepwise, Stochastic]
COMPONENTS += [TopK, All, Random]
