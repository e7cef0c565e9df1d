"""A metric's value on some examples, and how far that may lie from its value on all."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from votesack._data.periods import trend
from votesack._data.types import Floats, Ints
from votesack._interfaces.metric import Metric, Outcomes
from votesack._plugin.config import Record

_RISK = 0.05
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
    in_periods: bool = False
    """Whether the outcomes' groups are periods of time."""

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
        value, variance, quantile = (
            self.value,
            float(self._influences @ self._influences),
            self._quantile(_RISK),
        )
        if self.metric.is_share:
            # A pseudo-count of one typical group, for the mistakes that heavy groups have not shown yet.
            typical = self._typical_unit
            effective = min(len(self.spent), (value * (1 - value) + typical) / (variance + typical**2))
            pull = quantile**2 * inflation / effective
            centre = (value + pull / 2) / (1 + pull)
            radius = math.sqrt(pull * value * (1 - value) + pull**2 / 4) / (1 + pull)
        else:
            centre, radius = value, quantile * math.sqrt(variance * inflation)
        low = min(value, centre - radius) + min(0, self.trend)
        high = max(value, centre + radius) + max(0, self.trend)
        if self.metric.is_share:
            low, high = max(0, low), min(1, high)
        return Interval(accuracy=self.accuracy, value=value, low=low, high=high)

    def lead_over(self, other: "Judged", inflation: float = 1.0, risk: float = _RISK) -> tuple[float, float]:
        """The paired gain, and the margin that holds it but for this risk.

        One imagined disagreement keeps that above 0 where none was seen.
        """
        differences = self._influences - other._influences
        variance = differences @ differences + self._typical_unit**2
        margin = self._quantile(risk) * math.sqrt(variance * inflation) + abs(self._trend_of(differences))
        return (self.value - other.value) * (1 if self.metric.higher_is_better else -1), margin

    def mean_cost(self, inflation: float = 1.0) -> tuple[float, float]:
        """With its margin."""
        parts = self._of_mean(self.spent)
        margin = self._quantile(_RISK) * math.sqrt(parts @ parts * inflation) + abs(self._trend_of(parts))
        return self.outcomes.mean(self.spent), margin

    def by_period(self, periods: Ints) -> "Judged":
        """With these periods, numbered in time order, as the independent units."""
        return replace(self, outcomes=replace(self.outcomes, groups=periods), in_periods=True)

    @cached_property
    def trend(self) -> float:
        """How far the value is heading with time, if the units are periods."""
        return self._trend_of(self._influences)

    def _trend_of(self, influences: Floats) -> float:
        return trend(influences) if self.in_periods else 0.0

    @property
    def _typical_unit(self) -> float:
        """The share of all that goes right or wrong at once. A group may, but a period is many examples."""
        return 1 / (len(self.spent) if self.in_periods else self._independent)

    @cached_property
    def _units(self) -> Ints:
        groups = self.outcomes.groups
        return np.arange(len(self.spent)) if groups is None else np.unique(groups, return_inverse=True)[1]

    @cached_property
    def _independent(self) -> float:
        """Kish's count of the independent examples or groups."""
        totals = np.bincount(self._units, self.outcomes.weights)
        return float(totals.sum() ** 2 / (totals @ totals))

    def _quantile(self, risk: float) -> float:
        """Two-sided. Student's, where a few groups may be all that the variance rests on."""
        if self.outcomes.groups is None:
            return NormalDist().inv_cdf(1 - risk / 2)
        from scipy.special import stdtrit

        return float(stdtrit(max(1.0, self._independent - 1), 1 - risk / 2))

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
