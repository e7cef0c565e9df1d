"""A weighted vote that is learned to hold up on new examples. docs/weighted.md has the method."""

from typing import ClassVar, Literal

import votesack
from votesack import plugin
from votesack_plugins.cascades.learners import Cascade


class Weighted(plugin.Objective):
    """A vote with learned, regularised weights: per member, and per label where the data support it.

    With a `mean_budget`, it hands over to the objective `cascade`.
    """

    kind: Literal["weighted"] = "weighted"
    per_label: bool = True
    """Whether a member's weight may depend on the label. Without it, each member has one weight."""

    needs: ClassVar[tuple[str, ...]] = ("votes",)
    honours: ClassVar[tuple[str, ...]] = ("metric", "mean_budget", "weights", "quorum", "groups", "inputs")
    survives_fork: ClassVar[bool] = True

    def bind(self, pool: votesack.Pool) -> plugin.Scorer:
        return self.bind_for(pool, plugin.Goal())

    def bind_for(self, pool: votesack.Pool, goal: plugin.Goal) -> plugin.Scorer:
        from votesack_plugins.voting.learned import lessons_from
        from votesack_plugins.voting.scorer import WeightedScorer

        if goal.cascade:
            return Cascade(per_label=self.per_label).bind_for(pool, goal)
        return WeightedScorer(pool, goal, lessons_from(self, pool, goal, per_label=self.per_label))
