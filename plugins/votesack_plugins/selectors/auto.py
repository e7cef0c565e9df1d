"""The default selector."""

from typing import Literal

import votesack
from votesack_plugins.selectors._proof import follow
from votesack_plugins.selectors.branch_and_bound import proof_for
from votesack_plugins.selectors.exhaustive import walk
from votesack_plugins.selectors.greedy import Greedy


class Auto(votesack.Selector):
    """Uses the strongest method that applies, and never returns less than the best single member."""

    kind: Literal["auto"] = "auto"

    def run(self, search: votesack.Search) -> votesack.Stop:
        search.consider(search.best_single.members)
        if not isinstance(search.scorer, votesack.Counting):
            Greedy(order="gain").run(search)
        return follow(search, proof_for(search) or walk(search))
