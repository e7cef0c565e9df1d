"""The share of right decisions."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

import votesack
from votesack import plugin
from votesack.plugin import Floats
from votesack_plugins.metrics._labels import totals


class Accuracy(plugin.Metric):
    """The share of the examples whose decision is right. No decision is a wrong one."""

    kind: Literal["accuracy"] = "accuracy"
    tolerance: Annotated[float, Field(ge=0)] | None = None
    """For points: how far from the truth a right decision may lie."""

    survives_fork: ClassVar[bool] = True

    def value(self, outcomes: plugin.Outcomes) -> float:
        return outcomes.mean(self.credits(outcomes))

    def credits(self, outcomes: plugin.Outcomes) -> plugin.Floats:
        if outcomes.are_points != (self.tolerance is not None):
            raise votesack.VotesackError("metric.tolerance: it is required for points, and only for them")
        if self.tolerance is None:
            return np.asarray(outcomes.decisions == outcomes.truth, dtype=float)
        return np.asarray(np.hypot(*(outcomes.decisions - outcomes.truth).T) <= self.tolerance, dtype=float)


class BalancedAccuracy(plugin.Metric):
    """The mean, over the true labels, of the share of their examples that is decided right."""

    kind: Literal["balanced_accuracy"] = "balanced_accuracy"

    survives_fork: ClassVar[bool] = True

    def value(self, outcomes: plugin.Outcomes) -> float:
        true, _, hits = totals(outcomes)
        return float(np.mean(hits[true > 0] / true[true > 0]))

    def gains(self, probabilities: Floats, weights: Floats, labels: Sequence[str]) -> Floats:
        """A label counts in inverse proportion to its share. One that is hardly ever true gets no boost."""
        counts = weights @ probabilities / weights.mean()
        return np.diag(counts.mean() * counts / (counts + 1) ** 2)
