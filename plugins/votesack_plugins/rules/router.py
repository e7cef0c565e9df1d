"""The rule `router`: serve one member's answer, whole. It is for answers that cannot be compared."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

import votesack
from votesack import plugin
from votesack_plugins.rules._forecast import Forecast
from votesack_plugins.rules._graph import Graph
from votesack_plugins.rules._graph_policy import GraphPolicy
from votesack_plugins.rules._ranking import RankingPolicy
from votesack_plugins.rules._with_forecast import WithForecast


class Router(plugin.Rule):
    """Asks the member that is foretold to be best for its price, and the next if that one gives no answer."""

    kind: Literal["router"] = "router"
    forecast: Forecast | None = None
    """Each member's skill and cost, from the inputs. Without it, the best on average is asked first."""
    price: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    """What a unit of cost is worth, in units of skill."""
    graph: Graph | None = None
    """In place of `price`, where members give confidences: whom to ask next, and whose answer to keep."""
    chances: bool = False
    """Whether a skill is the chance of a pass. If not, a decision has no confidence."""

    takes: ClassVar[Literal["labels", "points", "anything"]] = "anything"

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.graph:
            if self.forecast is None or not self.graph.picks:
                raise ValueError("a router's graph needs a forecast, and picks in place of votes")
            self.graph.check_traits(self.forecast.traits)
        return self

    def bind(self, panel: plugin.Panel) -> plugin.Policy:
        if self.forecast is None:
            return RankingPolicy(panel, panel.priority, self.price)
        inner = (
            GraphPolicy(self.graph, panel)
            if self.graph
            else RankingPolicy(panel, list(self.forecast.members), self.price)
        )
        return _Routing(inner, self.forecast, chances=self.chances)

    def steps(self) -> list[str]:
        if self.graph:
            return [
                *self.graph.in_words(),
                "Of the answers that it has, it serves the one foretold to be best.",
            ]
        if self.forecast and self.forecast.inputs:
            return ["The inputs decide who is asked. If that member gives no answer, the next best is asked."]
        return []


class _Routing(WithForecast):
    def __init__(self, inner: plugin.Policy, forecast: Forecast, *, chances: bool) -> None:
        super().__init__(inner, forecast, {}, reads_details=inner.reads_details)
        self._chances = chances

    def step(self, answers: Mapping[str, votesack.Answer]) -> plugin.Ask | plugin.Verdict:
        step = super().step(answers)
        if isinstance(step, plugin.Ask) or step.confidence is None:
            return step
        return plugin.Verdict(step.label, min(max(step.confidence, 0), 1) if self._chances else None)

    def run(self, batch: plugin.Batch) -> plugin.Verdicts:
        verdicts = super().run(batch)
        skill = verdicts.confidence if self._chances else None
        return replace(verdicts, confidence=None if skill is None else skill.clip(0, 1))
