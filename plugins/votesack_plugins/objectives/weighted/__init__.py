"""A weighted vote that is learned to hold up on new examples. docs/weighted.md has the method."""

from typing import ClassVar, Literal

import votesack
from votesack import plugin


class Weighted(plugin.Objective):
    """A vote with learned, regularised weights: per member, and per label where the data support it."""

    kind: Literal["weighted"] = "weighted"
    per_label: bool = True
    """Whether a member's weight may depend on the label. Without it, each member has one weight."""

    needs: ClassVar[tuple[str, ...]] = ("votes",)
    honours: ClassVar[tuple[str, ...]] = ("metric", "mean_budget", "weights", "quorum", "groups")
    survives_fork: ClassVar[bool] = True

    def bind(self, pool: votesack.Pool) -> plugin.Scorer:
        return self.bind_for(pool, plugin.Goal())

    def bind_for(self, pool: votesack.Pool, goal: plugin.Goal) -> plugin.Scorer:
        from votesack_plugins.evidence._model import model_for
        from votesack_plugins.objectives.weighted._chains import CascadeScorer
        from votesack_plugins.objectives.weighted._scorer import WeightedScorer

        if goal.cascade and pool.quorum > 1:
            raise self.decline("a cascade may stop at one answer, so `mean_budget` does not go with `quorum`")
        model = model_for(pool, goal, per_label=self.per_label)
        if not model.labels and not goal.is_accuracy:
            raise self.decline(f'`metric="{goal.metric.kind}"` needs a closed set of 2 to 256 labels')
        return (CascadeScorer if goal.cascade else WeightedScorer)(pool, goal, model)
