"""The metric interface: how good are these decisions?"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from votesack._data.types import Floats
from votesack._plugin.component import Component


@dataclass(frozen=True, eq=False)
class Outcomes:
    """An ensemble's decisions beside the truth, a row for each example.

    Attributes:
        truth: Positions in `labels`; or rows × 2 points.
        decisions: Likewise, with −1 or NaN where there is none.
        weights: What each example counts for.
    """

    truth: NDArray[Any]
    decisions: NDArray[Any]
    labels: Sequence[str]
    weights: Floats

    @property
    def are_points(self) -> bool:
        return self.truth.ndim == 2

    def mean(self, values: NDArray[Any]) -> float:
        """The weighted mean of a value for each example."""
        return float(np.average(values, weights=self.weights))

    @staticmethod
    def _joined(parts: Sequence["Outcomes"]) -> "Outcomes":
        """For parts of one pool, which share its labels."""
        truth, decisions, weights = (
            np.concatenate([getattr(part, name) for part in parts])
            for name in ("truth", "decisions", "weights")
        )
        return Outcomes(truth, decisions, max((part.labels for part in parts), key=len), weights)


class Metric(Component):
    """Judges decisions against the truth."""

    role: ClassVar[str] = "metric"

    higher_is_better: ClassVar[bool] = True
    is_share: ClassVar[bool] = True
    """Whether its values lie from 0 to 1. They are then shown as percentages."""

    @abstractmethod
    def value(self, outcomes: Outcomes) -> float:
        """The metric over all the examples. It must honour their weights, some of which may be 0."""

    def credits(self, outcomes: Outcomes) -> Floats | None:
        """A number for each example, if the value is their weighted mean. It makes intervals quicker."""
        return None
