"""The learners `cascade` and `router`. Their numerical code loads only when one is fitted.

A cascade's state is the set of members asked so far. In each state their vote gives a decision, and a
stopping score that says how sure it is. `voting/learned.py` fits the votes, `voting/tally.py` counts them.

To follow a cascade from its maths to its serving, read in this order:

    examples    what it learns from: the reward for stopping in each state, and each call's cost
    induction   the best plan for a few members at one price of money, and the price that meets a budget
    planner     who is asked first, whether to branch, and the plan written as a graph
    search      which members to plan for
    samples     how a member that may be asked again takes part
    graph       the served rule `cascade`

    router      the same for a pool of scores, where one member's answer is served
    rules       the served rules that read inputs: `informed` and `router`
"""

from functools import partial
from typing import ClassVar, Literal

import votesack
from votesack import plugin
from votesack_plugins.cascades.graph import CascadeRule
from votesack_plugins.cascades.rules import Informed, RouterRule
from votesack_plugins.cascades.samples import SampledFit


class Cascade(plugin.Learner):
    """Asks one member after another, each chosen by the answers so far, within a mean cost."""

    kind: Literal["cascade"] = "cascade"
    branching: bool = True
    """Whether the next member may depend on the answers. Without it, they are asked in one order."""

    per_label: bool = True
    """Whether a member's weight may depend on the label."""

    honours: ClassVar[tuple[str, ...]] = ("metric", "weights", "groups", "inputs", "samples", "require")
    survives_fork: ClassVar[bool] = True

    def fit(self, pool: votesack.Pool, goal: plugin.Goal) -> plugin.Fit:
        from votesack_plugins.cascades.search import CascadeFit
        from votesack_plugins.voting.learned import LearnedVotes

        def fit(examples: votesack.Pool) -> plugin.Fit:
            votes = LearnedVotes(self.decline, examples, goal, per_label=self.per_label)
            return CascadeFit(examples, goal, votes, branching=self.branching)

        return SampledFit(pool, goal, fit) if pool.first_sample else fit(pool)


class Router(plugin.Learner):
    """Serves one member's answer, chosen by the inputs. If confidences or agreement tell, it may ask more."""

    kind: Literal["router"] = "router"

    needs: ClassVar[tuple[str, ...]] = ("scores",)
    honours: ClassVar[tuple[str, ...]] = ("metric", "weights", "groups", "inputs", "samples")
    survives_fork: ClassVar[bool] = True

    def fit(self, pool: votesack.Pool, goal: plugin.Goal) -> plugin.Fit:
        from votesack_plugins.cascades.router import RouterFit

        fit = partial(RouterFit, goal=goal)
        return SampledFit(pool, goal, fit) if pool.first_sample else fit(pool)


COMPONENTS: list[type] = [CascadeRule, Informed, RouterRule, Cascade, Router]
