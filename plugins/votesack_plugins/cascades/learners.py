"""A cascade that is learned by backward induction. docs/cascades.md has the method.

_examples     the rows that it learns from, and their costs; `_voted_examples` and `_scored_examples` add
              each member's evidence, and what a decision earns
_stages       how they stand once some set of members has answered, and the regression on that
_induction    the gain of each further question, in each state and at every price on cost
_plans        one price's policy at work, and the threshold that makes it meet a budget
_knapsack     the exact plan, where answers fall into a few large groups
_planner      the first member, the subset, and a chain or branches
_shortlist    which members to plan for
_graphs       a plan as a rule that can be saved and served
_unspent      why much of the budget is left
_search       all this for any set of members, and the search among the sets
_scorer       that as a scorer, for votes
"""

from typing import ClassVar, Literal

import votesack
from votesack import plugin


class Cascade(plugin.Objective):
    """Asks one member after another, each chosen by the answers so far, within a mean cost."""

    kind: Literal["cascade"] = "cascade"
    branching: bool = True
    """Whether the next member may depend on the answers. Without it, they are asked in one order."""
    per_label: bool = True
    """Whether a member's weight may depend on the label."""

    needs: ClassVar[tuple[str, ...]] = ("votes",)
    honours: ClassVar[tuple[str, ...]] = ("metric", "mean_budget", "weights", "groups", "inputs")
    survives_fork: ClassVar[bool] = True

    def bind(self, pool: votesack.Pool) -> plugin.Scorer:
        return self.bind_for(pool, plugin.Goal())

    def bind_for(self, pool: votesack.Pool, goal: plugin.Goal) -> plugin.Scorer:
        from votesack_plugins.cascades.search import CascadeScorer
        from votesack_plugins.voting.learned import lessons_from

        if pool.quorum > 1:
            raise self.decline("a cascade may stop at one answer, so `mean_budget` does not go with `quorum`")
        lessons = lessons_from(self, pool, goal, per_label=self.per_label)
        return CascadeScorer(pool, goal, lessons, branching=self.branching)


# MERGED Learns from a judge's scores whom to ask, and whose answer to serve. docs/scores.md has the method.
#
# _scorer     judges a rule by the scores that it serves
# _rankings   without confidences, an answer tells nothing: the best router for each set of members


class Router(plugin.Objective):
    """Serves one member's answer, chosen by the inputs. With confidences, it may ask a second member."""

    kind: Literal["router"] = "router"

    needs: ClassVar[tuple[str, ...]] = ("scores",)
    honours: ClassVar[tuple[str, ...]] = ("metric", "mean_budget", "weights", "groups", "inputs")
    survives_fork: ClassVar[bool] = True

    def bind(self, pool: votesack.Pool) -> plugin.Scorer:
        return self.bind_for(pool, plugin.Goal())

    def bind_for(self, pool: votesack.Pool, goal: plugin.Goal) -> plugin.Scorer:
        from votesack_plugins.cascades.router import RouterScorer

        return RouterScorer(pool, goal)
