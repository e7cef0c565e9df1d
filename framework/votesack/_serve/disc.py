"""The rule `disc`, for point detectors."""

import math
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from votesack._data import limits
from votesack._data.answer import Answer
from votesack._data.discs import largest_groups
from votesack._data.types import Floats
from votesack._interfaces.rule import Ask, Batch, Panel, Policy, Rule, Verdict, Verdicts


class Disc(Rule):
    """The mean of the largest group of points in one disc. A tie goes to the most accurate member's group."""

    kind: Literal["disc"] = "disc"
    diameter: Annotated[float, Field(ge=1e-50, le=1e50)]

    takes: ClassVar[Literal["labels", "points"]] = "points"

    def bind(self, panel: Panel) -> Policy:
        return _DiscPolicy(panel, self.diameter)


class _DiscPolicy(Policy):
    """The mean of a group depends on every vote, so everyone is asked."""

    def __init__(self, panel: Panel, diameter: float) -> None:
        super().__init__(panel)
        self._diameter = diameter

    def step(self, answers: Mapping[str, Answer]) -> Ask | Verdict:
        if not answers:
            return Ask(self.panel.order)
        xy = np.array([[answers[name].label or (np.nan, np.nan)] for name in self.panel.priority])
        x, y = self._centres(xy)[0].tolist()
        return Verdict(None if math.isnan(x) else (x, y))

    def run(self, batch: Batch) -> Verdicts:
        points = {name: batch.ask(name, np.arange(batch.examples)).values for name in self.panel.order}
        return Verdicts(self._centres(np.array([points[name] for name in self.panel.priority])))

    def predicted_cost(self, accuracy: Mapping[str, float] | None) -> float:
        return math.fsum(self.panel.costs.values())

    def _centres(self, xy: Floats) -> Floats:
        """For points in the order of `priority`. NaN where nobody voted."""
        limits.DISC_SIZE.check(len(xy), "the ensemble")
        rows, _, means = largest_groups(xy, self._diameter)
        voted, first = np.unique(rows, return_index=True)
        centres = np.full((xy.shape[1], 2), np.nan)
        centres[voted] = means[first]
        return centres
