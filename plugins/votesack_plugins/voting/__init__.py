"""Votes: what members' answers say about the truth, for any subset. Cascades learn from it too.

    P(truth = k | answers) = softmax over k of ( w₀ · bias[k] + Σ_m w_m · evidence_m[k] )

A member's evidence is the log likelihood of its answer, learned from that member alone. With all weights at 1
this is naive Bayes. The weights are then fitted for the subset, which undoes the double counting of members
whose errors are correlated.

The values of k are called slots. With closed labels they are the labels. With open labels they are the
answers that were given on the example, and "none of these".

    member_models   each member alone: its accuracy, confusions and calibrated confidence
    vote_models     the formula above, on closed or open labels, and the fit of its weights
    learned         those models on one pool, with what its inputs predict
    scorer          the error of a subset, for the objective `weighted`
    tally           the served side: the rule `soft`, and the sums that every learned rule shares
    average         the plain mean of probabilities, which learns nothing
"""

from typing import ClassVar, Literal

import votesack
from votesack import plugin
from votesack_plugins.voting.average import Average, AverageRule
from votesack_plugins.voting.tally import Soft


class Weighted(plugin.Objective):
    """A vote with learned, regularised weights: per member, and per label where the data support it.

    With a `mean_budget`, it hands over to the learner `cascade`. docs/reference/weighted.md has the method.
    """

    kind: Literal["weighted"] = "weighted"
    per_label: bool = True
    """Whether a member's weight may depend on the label. Without it, each member has one weight."""

    needs: ClassVar[tuple[str, ...]] = ("votes",)
    honours: ClassVar[tuple[str, ...]] = ("metric", "weights", "quorum", "groups", "inputs", "require")
    survives_fork: ClassVar[bool] = True

    def bind(self, pool: votesack.Pool) -> plugin.Scorer:
        return self.bind_for(pool, plugin.Goal())

    def bind_for(self, pool: votesack.Pool, goal: plugin.Goal) -> plugin.Scorer:
        from votesack_plugins.voting.learned import LearnedVotes
        from votesack_plugins.voting.scorer import WeightedScorer

        return WeightedScorer(pool, goal, LearnedVotes(self.decline, pool, goal, per_label=self.per_label))

    def under_mean_budget(self) -> plugin.Learner:
        return plugin.Learner.of({"kind": "cascade", "per_label": self.per_label})


# The rules `vote` and `disc` are defined in the core, since interfaces default to them.
COMPONENTS: list[type] = [plugin.Vote, plugin.Disc, Soft, AverageRule, Weighted, Average]
