"""The price of mistakes."""

from collections.abc import Iterator, Sequence
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from votesack import plugin
from votesack.plugin import Floats
from votesack_plugins.metrics._labels import Label, place_of, require

_Price = Annotated[float, Field(ge=-1e12, le=1e12)]


class CostMatrix(plugin.Metric):
    """The mean price of the decisions. No decision costs as much as the worst one for that truth."""

    kind: Literal["cost_matrix"] = "cost_matrix"
    costs: dict[Label, dict[Label, _Price]]
    """costs[truth][decision]."""
    mistake: _Price = 1.0
    """The price of a wrong decision that is not listed. A right one that is not listed is free."""

    higher_is_better: ClassVar[bool] = False
    is_share: ClassVar[bool] = False
    survives_fork: ClassVar[bool] = True

    def value(self, outcomes: plugin.Outcomes) -> float:
        return outcomes.mean(self.credits(outcomes))

    def credits(self, outcomes: plugin.Outcomes) -> Floats:
        truth, decisions = outcomes.truth, outcomes.decisions
        prices = np.where(decisions == truth, 0, self.mistake)
        for true, decided, price in self._listed(outcomes.labels):
            prices[(truth == true) & (decisions == decided)] = price
        for true, _, price in self._listed(outcomes.labels):
            silent = (truth == true) & (decisions < 0)
            prices[silent] = np.maximum(prices[silent], price)
        return prices

    def gains(self, probabilities: Floats, weights: Floats, labels: Sequence[str]) -> Floats:
        prices = self.mistake * (1 - np.eye(len(labels)))
        for true, decided, price in self._listed(labels):
            prices[true, decided] = price
        return np.asarray(-prices)

    def check_labels(self, labels: Sequence[str]) -> None:
        for truth, by_decision in self.costs.items():
            for label in (truth, *by_decision):
                require(label, labels, "costs")

    def _listed(self, labels: Sequence[str]) -> Iterator[tuple[int, int, float]]:
        for truth, by_decision in self.costs.items():
            for decision, price in by_decision.items():
                true, decided = place_of(truth, labels), place_of(decision, labels)
                if true is not None and decided is not None:
                    yield true, decided, price
