"""The rule `informed`: a vote or a cascade on labels that also goes by the example's inputs."""

from typing import Literal, Self

from pydantic import Field, model_validator

from votesack import plugin
from votesack_plugins.rules._forecast import Forecast
from votesack_plugins.rules._graph import Graph
from votesack_plugins.rules._graph_policy import GraphPolicy
from votesack_plugins.rules._with_forecast import Blend, WithForecast
from votesack_plugins.rules.soft import Soft


class Informed(plugin.Rule):
    """A member's vote counts for more where the inputs foretell that it is right."""

    kind: Literal["informed"] = "informed"
    forecast: Forecast
    """Each member's skill and cost, from the inputs."""
    blends: dict[str, Blend] = Field(default={})
    """By member: how the forecast becomes the confidence of its answer."""
    reads_soft_outputs: bool = False
    """Whether the members' own confidences or probabilities are used too."""
    vote: Soft | None = None
    graph: Graph | None = None
    """In place of a vote: a cascade, in which the forecast also says who is asked, and when to stop."""

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if (self.vote is None) == (self.graph is None) or (self.graph and self.graph.picks):
            raise ValueError("it has either a vote, or a graph of votes")
        if self.graph:
            self.graph.check_traits(self.forecast.traits)
        for blend in self.blends.values():
            blend.own.check(1)
            if blend.own.reads_probabilities:
                raise ValueError("a blend has no weights on probabilities")
        return self

    def bind(self, panel: plugin.Panel) -> plugin.Policy:
        if self.graph:
            inner: plugin.Policy = GraphPolicy(self.graph, panel)
        else:
            assert self.vote is not None
            inner = self.vote.bind(panel)
        return WithForecast(inner, self.forecast, self.blends, reads_details=self.reads_soft_outputs)

    def steps(self) -> list[str]:
        weighing = ["The inputs decide how much each vote counts."] if self.blends else []
        return [*(self.graph.in_words() if self.graph else ()), *weighing]
