"""A metric's value on some examples, and how far that may lie from its value on all.

    variance = Σ_u influence[u]²

A unit u is an example, a group or a period. Its influence is its share of the deviation from the mean, or for
a metric that is no mean, the jackknife's. A share gets Wilson's interval at the number of independent
examples that would have this variance. Any other value gets the normal interval.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from votesack.config import Record
from votesack.data.sampling import FORECAST_INFLATION, forecast_shift, has_trend
from votesack.data.types import Floats, Ints
from votesack.plugin.metric import Metric, Outcomes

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
    confidence: Floats | None = None
    """By example, from one metered run: NaN where there is no decision, or none that a promise may cover."""
    timeless: "Judged | None" = None
    """If the outcomes' groups are periods of time: the same by example or group. No interval is narrower."""
    is_trending: bool = False
    """Whether each interval must also hold a forecast."""
    score_span: float = 0.0
    """In a scored pool, the width of the scores' range."""

    @staticmethod
    def joined(parts: Sequence["Judged"]) -> "Judged":
        spent, deferred = (
            np.concatenate([getattr(part, name) for part in parts]) for name in ("spent", "deferred")
        )
        outcomes, span = (
            Outcomes.joined([part.outcomes for part in parts]),
            max(part.score_span for part in parts),
        )
        return Judged(outcomes, parts[0].metric, spent, deferred, score_span=span)

    @cached_property
    def value(self) -> float:
        return self.metric.value(self.outcomes)

    @property
    def accuracy(self) -> float:
        """Only the metric knows when a point is right. For scores, it is their mean."""
        outcomes = self.outcomes
        if outcomes.are_points or outcomes.scores is not None:
            return self.value
        return outcomes.mean(outcomes.decisions == outcomes.truth)

    def answered(self) -> "Judged | None":
        """Without the deferred examples; None if that leaves none."""
        if not self.deferred.any():
            return self
        return None if self.deferred.all() else self.among(~self.deferred)

    def among(self, kept: NDArray[np.bool_]) -> "Judged":
        """On some of the examples."""
        arrays: dict[str, Any] = {
            name: part[kept] for name, part in vars(self.outcomes).items() if isinstance(part, np.ndarray)
        }
        return replace(
            self,
            outcomes=replace(self.outcomes, **arrays),
            spent=self.spent[kept],
            deferred=self.deferred[kept],
            confidence=None,
            timeless=self.timeless and self.timeless.among(kept),
        )

    def interval(self, inflation: float = 1.0) -> Interval:
        """At 95%. `inflation` multiplies the variance."""
        ends = self._ends(self.value, inflation)
        if self.is_trending:
            ends += self._ends(self.value + forecast_shift(self._influences), FORECAST_INFLATION)
        if self.timeless:
            ends += self.timeless._ends(self.value, inflation)
        return Interval(accuracy=self.accuracy, value=self.value, low=min(ends), high=max(ends))

    def _ends(self, value: float, inflation: float) -> list[float]:
        """Wilson's for a share, and otherwise the normal ones."""
        variance, quantile = float(self._influences @ self._influences), self._quantile(_RISK)
        if not self.metric.is_share:
            radius = quantile * math.sqrt((variance + self._unjudged_variance) * inflation)
            return [value - radius, value + radius]
        # A pseudo-count of one typical group, for the mistakes that heavy groups have not shown yet.
        typical = self._typical_unit
        effective = min(len(self.spent), (self.value * (1 - self.value) + typical) / (variance + typical**2))
        value = min(1, max(0, value))
        shrinkage = quantile**2 * inflation / effective
        centre = (value + shrinkage / 2) / (1 + shrinkage)
        radius = math.sqrt(shrinkage * value * (1 - value) + shrinkage**2 / 4) / (1 + shrinkage)
        radius += quantile * math.sqrt(self._unjudged_variance)
        return [max(0, min(value, centre - radius)), min(1, max(value, centre + radius))]

    def lead_over(self, other: "Judged", inflation: float = 1.0, risk: float = _RISK) -> tuple[float, float]:
        """The paired gain, and the margin that holds it but for this risk.

        One pseudo-count of a disagreement keeps that above 0 where none was seen.
        """
        differences = self._influences - other._grouped(self.outcomes.groups)._influences
        unseen = (
            (self._typical_unit * (self.score_span or 1)) ** 2
            + self._unjudged_variance
            + other._unjudged_variance
        )
        margin = self._margin(differences, inflation, risk, unseen)
        if self.timeless:
            margin = max(margin, self.timeless.lead_over(other, inflation, risk)[1])
        return (self.value - other.value) * (1 if self.metric.higher_is_better else -1), margin

    def mean_cost(self, inflation: float = 1.0) -> tuple[float, float]:
        """With its margin."""
        margin = self._margin(self._of_mean(self.spent), inflation, _RISK)
        if self.timeless:
            margin = max(margin, self.timeless.mean_cost(inflation)[1])
        return self.outcomes.mean(self.spent), margin

    def _margin(self, influences: Floats, inflation: float, risk: float, unseen: float = 0.0) -> float:
        noise = self._quantile(risk) * math.sqrt(influences @ influences + unseen)
        ahead = abs(forecast_shift(influences)) + noise * math.sqrt(FORECAST_INFLATION)
        return max(noise * math.sqrt(inflation), ahead if self.is_trending else 0)

    def by_period(self, periods: Ints, *, is_trending: bool) -> "Judged":
        """With these periods, numbered in time order, as the independent units. Its own trend counts too."""
        judged = replace(self._grouped(periods), timeless=self)
        return replace(judged, is_trending=is_trending or has_trend(judged._influences))

    def _grouped(self, groups: Ints | None) -> "Judged":
        outcomes = self.outcomes
        return self if groups is outcomes.groups else replace(self, outcomes=replace(outcomes, groups=groups))

    @property
    def _typical_unit(self) -> float:
        """The share of all that goes right or wrong at once. A group may, but a period is many examples."""
        return 1 / (len(self.spent) if self.timeless else self._independent)

    @cached_property
    def _unjudged_variance(self) -> float:
        """What a few known scores cannot show about their member's unknown ones, even if they all agree.

        With none known, those may lie anywhere in the range. With k, the error falls as 1 / (k + 2).
        """
        outcomes = self.outcomes
        if outcomes.scores is None or not (is_unknown := np.isnan(outcomes.scores)).any():
            return 0.0
        members = outcomes.decisions + 1
        shares = np.bincount(members, outcomes.weights * is_unknown) / outcomes.weights.sum()
        errors = shares * (self.score_span or abs(self.value)) / (np.bincount(members, ~is_unknown) + 2)
        return float(errors @ errors)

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
