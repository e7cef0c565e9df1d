"""The rule `cascade`: ask a cheap member first, and others only when in doubt."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_serializer, model_validator

import votesack
from votesack import plugin
from votesack_plugins.cascades.graph import Graph
from votesack_plugins.cascades.policy import (
    ChainPolicy,
    GraphPolicy,
    RankingPolicy,
    Step,
    chain_in_words,
    check_chain,
)
from votesack_plugins.forecasts.forecast import Blend, Forecast, WithForecast
from votesack_plugins.voting.soft import Soft
from votesack_plugins.voting.tally import stopping_score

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


# MERGED The rule `informed`: a vote or a cascade on labels that also goes by the example's inputs.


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


# MERGED The rule `router`: serve one member's answer, whole. It is for answers that cannot be compared.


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
