"""The rules that go by an example's inputs: `informed` for labels, and `router` for answers served whole."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.cascades.graph import Graph, GraphPolicy, best_for_one, best_of
from votesack_plugins.forecasts.forecast import Forecast, Loadings
from votesack_plugins.voting.tally import Blend, ScoreTable, Soft, SoftPolicy, TallyPolicy


class Informed(plugin.Rule):
    """A member's vote counts for more where the inputs predict that it is right."""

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
            self.graph.check_components(self.forecast.components)
        for blend in self.blends.values():
            blend.own.check(1)
            if blend.own.reads_probabilities:
                raise ValueError("a blend has no weights on probabilities")
        return self

    def bind(self, panel: plugin.Panel) -> plugin.Policy:
        policy: plugin.Policy
        if self.graph:
            policy = GraphPolicy(self.graph, panel, self.forecast, self.blends)
        else:
            assert self.vote is not None
            policy = SoftPolicy(self.vote, panel, self.forecast, self.blends)
        # Its tables read the blended confidences, whether or not the members give any.
        policy.reads_details = self.reads_soft_outputs
        return policy

    def steps(self) -> list[str]:
        weighing = ["The inputs decide how much each vote counts."] if self.blends else []
        return [*(self.graph.in_words() if self.graph else ()), *weighing]


class RouterRule(plugin.Rule):
    """Asks the member with the best forecast for its price, and the next if that one gives no answer."""

    kind: Literal["router"] = "router"
    forecast: Forecast | None = None
    """Each member's skill and cost, from the inputs. Without it, the best on average is asked first."""
    price: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    """What a unit of cost is worth, in units of skill."""
    graph: Graph | None = None
    """In place of `price`, where confidences or agreement tell: whom to ask next, and whom to serve."""
    chances: bool = False
    """Whether a skill is the chance of a pass. If not, a decision has no confidence."""

    takes: ClassVar[Literal["labels", "points", "anything"]] = "anything"

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.graph:
            if self.forecast is None or not self.graph.picks:
                raise ValueError("a router's graph needs a forecast, and picks in place of votes")
            self.graph.check_components(self.forecast.components)
        return self

    def bind(self, panel: plugin.Panel) -> plugin.Policy:
        policy = GraphPolicy(self.graph, panel, self.forecast) if self.graph else _RankingPolicy(self, panel)
        policy.has_confidence = self.chances and self.forecast is not None
        return policy

    def steps(self) -> list[str]:
        if self.graph:
            return [
                *self.graph.in_words(),
                "Of the answers that it has, it serves the one predicted to be best.",
            ]
        if self.forecast and self.forecast.inputs:
            return ["The inputs decide who is asked. If that member gives no answer, the next best is asked."]
        if self.forecast and self.forecast.draws_lots:
            return ["A hash of each example's `prompt`, or else of its `id`, draws lots for who is asked."]
        return []


class _RankingPolicy(TallyPolicy):
    """Asks by falling merit, which is predicted skill − price · predicted cost, until one member answers.

    It is a graph that goes on only after a missing answer, but walked as one it took twice as long.
    """

    asks_in_groups = False

    def __init__(self, rule: RouterRule, panel: plugin.Panel) -> None:
        super().__init__(panel, (), dict.fromkeys(panel.order, ScoreTable(bare=[[0]])), rule.forecast, None)
        self._names = list(rule.forecast.members if rule.forecast else panel.priority)
        self._price = rule.price
        if rule.forecast:
            self._loadings = Loadings.of(rule.forecast.members.values())

    def orders(self) -> list[Sequence[str]]:
        return [self._names]

    def step(self, answers: Mapping[str, votesack.Answer]) -> plugin.Ask | plugin.Verdict:
        for name, answer in answers.items():
            if answer.label is not None:
                return self.verdict(name, self.predicted.skill(name).item() if self.predicted else 0)
        if len(answers) == len(self._names):
            return plugin.Verdict(None)
        merits = self._merits(1)
        for name in answers:
            merits[self._names.index(name)] = -np.inf
        return plugin.Ask([self._names[best_for_one(merits)]])

    def fill(self, verdicts: plugin.Verdicts, batch: plugin.Batch) -> None:
        def ask(rows: Ints, chosen: Ints) -> NDArray[np.bool_]:
            for place in np.flatnonzero(np.bincount(chosen)).tolist():
                name, asked = self._names[place], rows[chosen == place]
                verdicts.values[asked] = batch.ask(name, asked).values
                if self.predicted and verdicts.confidence is not None:
                    verdicts.confidence[asked] = self.predicted.skill(name)[asked]
            return np.asarray(verdicts.values[rows] >= 0)

        ask_in_turn(self._merits(batch.examples), ask)

    def _merits(self, examples: int) -> Floats:
        """Members × examples."""
        if self.predicted is None:
            return np.zeros((len(self._names), examples))
        return self.predicted.skill(self._loadings) - self._price * self.predicted.cost(self._loadings)


def ask_in_turn(merits: Floats, ask: Callable[[Ints, Ints], NDArray[np.bool_]]) -> None:
    """In each round, `ask` gets the open rows and each one's member, and says which of them answered."""
    rows = np.arange(merits.shape[1])
    for _ in range(len(merits)):
        chosen = best_of(merits)
        if not (still_open := np.flatnonzero(~ask(rows, chosen))).size:
            return
        rows, merits = rows[still_open], merits[:, still_open]
        merits[chosen[still_open], np.arange(len(rows))] = -np.inf
