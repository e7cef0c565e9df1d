"""The share of right decisions."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

import votesack


class Accuracy(votesack.Metric):
    """The share of the examples whose decision is right. No decision is a wrong one."""

    kind: Literal["accuracy"] = "accuracy"
    tolerance: Annotated[float, Field(ge=0)] | None = None
    """For points: how far from the truth a right decision may lie."""

    def value(self, outcomes: votesack.Outcomes) -> float:
        return outcomes.mean(self.credits(outcomes))

    def credits(self, outcomes: votesack.Outcomes) -> votesack.Floats:
        if outcomes.are_points != (self.tolerance is not None):
            raise votesack.VotesackError("metric.tolerance: it is required for points, and only for them")
        if self.tolerance is None:
            return np.asarray(outcomes.decisions == outcomes.truth, dtype=float)
        return np.asarray(np.hypot(*(outcomes.decisions - outcomes.truth).T) <= self.tolerance, dtype=float)
