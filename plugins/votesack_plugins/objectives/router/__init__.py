"""Learns from a judge's scores whom to ask, and whose answer to serve. docs/scores.md has the method.

_scorer     judges a rule by the scores that it serves
_rankings   without confidences, an answer tells nothing: the best router for each set of members
"""

from typing import ClassVar, Literal

import votesack
from votesack import plugin


class Router(plugin.Objective):
    """Serves one member's answer, chosen by the inputs. With confidences, it may ask a second member."""

    kind: Literal["router"] = "router"

    needs: ClassVar[tuple[str, ...]] = ("scores",)
    honours: ClassVar[tuple[str, ...]] = ("metric", "mean_budget", "weights", "groups", "inputs")
    survives_fork: ClassVar[bool] = True

    def bind(self, pool: votesack.Pool) -> plugin.Scorer:
        return self.bind_for(pool, plugin.Goal())

    def bind_for(self, pool: votesack.Pool, goal: plugin.Goal) -> plugin.Scorer:
        from votesack_plugins.objectives.router._scorer import RouterScorer

        return RouterScorer(pool, goal)
