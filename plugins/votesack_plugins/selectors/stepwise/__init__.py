"""Forward selection with exchanges. It asks for few scores, so it suits objectives that fit a model.

Each step guesses the error of every move, and scores only those that look best. A scorer that offers
`Screening` makes the guesses; with any other, they are exact scores.
"""

from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from votesack import plugin
from votesack_plugins.selectors.stepwise._exchanging import exchanged
from votesack_plugins.selectors.stepwise._growing import grow
from votesack_plugins.selectors.stepwise._pruning import prune
from votesack_plugins.selectors.stepwise._steps import Steps

# Where so many members all fit the budget, dropping a few takes far fewer steps than adding most.
# Fewer are quick to add, and more would make the first fit too slow.
_PRUNED_SIZES = range(7, 65)


class Stepwise(plugin.Selector):
    """Adds members by gain and by gain for their cost, or drops them from all; then exchanges members."""

    kind: Literal["stepwise"] = "stepwise"
    width: Annotated[int, Field(ge=1)] = 2
    """How many of the candidates that look best are scored at each step."""

    survives_fork: ClassVar[bool] = True

    def run(self, search: plugin.Search) -> plugin.Stop:
        search.consider(search.best_single.members)
        steps = Steps(search, self.width)
        everyone = search.budget.affordable
        all_fit = search.budget.fits(everyone)
        if all_fit and steps.screening and len(everyone) in _PRUNED_SIZES:
            prune(steps)
            grow(steps, steps.best_members(), per_price=False)
        else:
            grow(steps, [], per_price=False)
        if not all_fit and np.ptp(steps.price[everyone]) > 0:
            grow(steps, [], per_price=True)
        if not all_fit and len(alone := steps.best_members()) == 1:
            # It may leave no room for others, who together would do better.
            grow(steps, [], per_price=True, barred=alone)
        while exchanged(steps):
            grow(steps, steps.best_members(), per_price=True)
        return plugin.Stop("stalled")
