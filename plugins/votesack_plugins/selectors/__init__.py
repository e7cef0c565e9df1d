"""Built-in selectors."""

from votesack_plugins.selectors.auto import Auto
from votesack_plugins.selectors.branch_and_bound import BranchAndBound
from votesack_plugins.selectors.exhaustive import Exhaustive
from votesack_plugins.selectors.greedy import Greedy

__all__ = ["Auto", "BranchAndBound", "Exhaustive", "Greedy"]

COMPONENTS: list[type] = [Auto, BranchAndBound, Exhaustive, Greedy]
