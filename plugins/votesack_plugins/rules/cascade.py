"""The rule `cascade`: ask a cheap member first, and others only when in doubt."""

from collections.abc import Callable
from typing import Any, Literal, Self

from pydantic import Field, model_serializer, model_validator

from votesack import plugin
from votesack_plugins.rules._batch_accumulators import stopping_score
from votesack_plugins.rules._chain import ChainPolicy, Step, chain_in_words, check_chain
from votesack_plugins.rules._graph import Graph
from votesack_plugins.rules._graph_policy import GraphPolicy

# `Step` and `stopping_score` are public under this module's name.
__all__ = ["Cascade", "Step", "stopping_score"]


class Cascade(plugin.Rule):
    """By the answers so far, it chooses the next member or stops. It never stops on a missing answer."""

    kind: Literal["cascade"] = "cascade"
    chain: list[Step] = Field(default=[])
    """In place of a graph: one order of asking, with a threshold at each step."""
    graph: Graph | None = None
    """For each set of members that may have been asked: their vote, and whom to ask next."""

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        if bool(self.chain) == (self.graph is not None):
            raise ValueError("a cascade has either a chain or a graph")
        if self.chain:
            check_chain(self.chain)
        elif self.graph and (self.graph.picks or self.graph.has_prices):
            raise ValueError("this graph needs a forecast, which the rules `informed` and `router` have")
        elif self.graph:
            self.graph.check_traits(0)
        return self

    @model_serializer(mode="wrap")
    def _without_the_other_form(self, dump: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        unused = "graph" if self.chain else "chain"
        return {name: value for name, value in dump(self).items() if name != unused}

    def bind(self, panel: plugin.Panel) -> plugin.Policy:
        if self.graph:
            return GraphPolicy(self.graph, panel)
        if {step.ask for step in self.chain} != set(panel.order):
            raise ValueError("the ensemble and its steps must cover the same members")
        return ChainPolicy(self.chain, panel)

    def steps(self) -> list[str]:
        return self.graph.in_words() if self.graph else chain_in_words(self.chain)
