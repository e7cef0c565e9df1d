"""A metric's value on some examples, and how far that may lie from its value on all."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from votesack._data.types import Floats, Ints
from votesack._interfaces.metric import Metric, Outcomes
from votesack._plugin.config import Record

_Z = 1.959964
_MOST_BLOCKS = 200


class Interval(Record):
    """A figure on new examples. `low` and `high` are the 95% interval of `value`."""

    accuracy: float
    low: float
    high: float
    value: float = Field(default_factory=lambda fields: fields["accuracy"])
    """In the chosen metric, which by default is the accuracy."""


@dataclass(frozen=True, eq=False)
class Judged:
    """An ensemble's outcomes on some examples, under a metric. `spent` and `deferred` are by example."""

    outcomes: Outcomes
    metric: Metric
    spent: Floats
    deferred: NDArray[np.bool_]

    @staticmethod
    def joined(parts: Sequence["Judged"]) -> "Judged":
        spent, deferred = (
            np.concatenate([getattr(part, name) for part in parts]) for name in ("spent", "deferred")
        )
        return Judged(Outcomes._joined([part.outcomes for part in parts]), parts[0].metric, spent, deferred)

    @cached_property
    def value(self) -> float:
        return self.metric.value(self.outcomes)

    @property
    def accuracy(self) -> float:
        """Only the metric knows when a point is right."""
        outcomes = self.outcomes
        return self.value if outcomes.are_points else outcomes.mean(outcomes.decisions == outcomes.truth)

    def answered(self) -> "Judged | None":
        """Without the deferred examples; None if that leaves none."""
        if not self.deferred.any():
            return self
        kept, outcomes = ~self.deferred, self.outcomes
        arrays: dict[str, Any] = {
            name: part[kept] for name, part in vars(outcomes).items() if isinstance(part, np.ndarray)
        }
        return (
            Judged(replace(outcomes, **arrays), self.metric, self.spent[kept], self.deferred[kept])
            if kept.any()
            else None
        )

    def interval(self, inflation: float = 1.0) -> Interval:
        """Wilson's for a share, and otherwise the normal one. `inflation` multiplies the variance."""
        value, variance = self.value, float(self._influences @ self._influences)
        if self.metric.is_share:
            informative = variance > 1e-20 and 0 < value < 1
            effective = (
                min(len(self.spent), value * (1 - value) / variance) if informative else self._independent
            )
            pull = self._quantile**2 * inflation / effective
            centre = (value + pull / 2) / (1 + pull)
            radius = math.sqrt(pull * value * (1 - value) + pull**2 / 4) / (1 + pull)
            low, high = max(0, centre - radius), min(1, centre + radius)
        else:
            low, high = (value + sign * self._quantile * math.sqrt(variance * inflation) for sign in (-1, 1))
        return Interval(accuracy=self.accuracy, value=value, low=min(value, low), high=max(value, high))

    def lead_over(self, other: "Judged", inflation: float = 1.0) -> tuple[float, float]:
        """The paired gain and its margin.

        One imagined disagreement keeps that above 0 where none was seen.
        """
        differences = self._influences - other._influences
        margin = self._quantile * math.sqrt(
            (differences @ differences + 1 / self._independent**2) * inflation
        )
        return (self.value - other.value) * (1 if self.metric.higher_is_better else -1), margin

    def mean_cost(self, inflation: float = 1.0) -> tuple[float, float]:
        """With its margin."""
        parts = self._of_mean(self.spent)
        return self.outcomes.mean(self.spent), self._quantile * math.sqrt(parts @ parts * inflation)

    @cached_property
    def _units(self) -> Ints:
        groups = self.outcomes.groups
        return np.arange(len(self.spent)) if groups is None else np.unique(groups, return_inverse=True)[1]

    @cached_property
    def _independent(self) -> float:
        """Kish's count of the independent examples or groups."""
        totals = np.bincount(self._units, self.outcomes.weights)
        return float(totals.sum() ** 2 / (totals @ totals))

    @cached_property
    def _quantile(self) -> float:
        """Student's, where a few groups may be all that the variance rests on."""
        if self.outcomes.groups is None:
            return _Z
        from scipy.special import stdtrit

        return float(stdtrit(max(1.0, self._independent - 1), 0.975))

    @cached_property
    def _influences(self) -> Floats:
        """What each independent part adds to the value's deviation. The squares sum to the variance."""
        outcomes, metric = self.outcomes, self.metric
        if (credits := metric.credits(outcomes)) is not None:
            return self._of_mean(credits)
        blocks = self._units % _MOST_BLOCKS
        kept = (outcomes.weights * (blocks != block) for block in np.unique(blocks))
        without = np.array(
            [
                metric.value(replace(outcomes, weights=weights)) if weights.any() else self.value
                for weights in kept
            ]
        )
        return np.asarray((without.mean() - without) * math.sqrt(1 - 1 / len(without)))

    def _of_mean(self, values: Floats) -> Floats:
        weights = self.outcomes.weights
        return np.asarray(
            np.bincount(self._units, weights * (values - self.outcomes.mean(values))) / weights.sum()
        )
