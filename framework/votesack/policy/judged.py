"""The one way in which an ensemble is judged: by running the policy that it serves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from votesack import defaults
from votesack.config import Record
from votesack.data.answer import LabelCodes
from votesack.data.examples import (
    FEWEST_PERIODS,
    FORECAST_INFLATION,
    Sampling,
    forecast_shift,
    has_trend,
    periods_of,
)
from votesack.data.pool import Pool
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError
from votesack.plugin.metric import Metric, Outcomes
from votesack.policy.service import Served, Service

_RISK = 0.05
_MOST_BLOCKS = 200
# No decision has this code.
_NOT_PASSED = -2


class Interval(Record):
    """A figure on new examples. `low` and `high` are the 95% interval of `value`."""

    accuracy: float
    low: float
    high: float
    value: float = Field(default_factory=lambda fields: fields["accuracy"])
    """In the chosen metric, which by default is the accuracy."""


class GivenCredits(Metric):
    """The mean of a figure that is known for each example. The outcomes hold that in place of a decision."""

    kind: str = defaults.METRIC

    def value(self, outcomes: Outcomes) -> float:
        return outcomes.mean(self.credits(outcomes))

    def credits(self, outcomes: Outcomes) -> Floats:
        return outcomes.decisions


@dataclass(frozen=True, eq=False)
class Judged:
    """An ensemble's outcomes on some examples, and how far the metric's value may lie from its value on all.

        variance = Σ_u influence[u]²

    A unit u is an example, a group or a period. Its influence is its share of the deviation from the mean, or
    for a metric that is no mean, the jackknife's. A share gets Wilson's interval at the number of independent
    examples that would have this variance. Any other value gets the normal interval.
    """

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
    def of_figures(figures: Floats, sampling: Sampling) -> "Judged":
        """For the interval of a figure's mean: by `interval` if it is a share, and else by `mean_cost`."""
        weights = np.ones(len(figures)) if sampling.weights is None else sampling.weights
        outcomes = Outcomes(figures, figures, (), weights, groups=sampling.groups)
        judged = Judged(outcomes, GivenCredits(), figures, np.zeros(len(figures), dtype=bool))
        return judged.over_time(sampling.time)

    @staticmethod
    def joined(parts: Sequence["Judged"]) -> "Judged":
        outcomes = Outcomes.joined([part.outcomes for part in parts])
        spent = np.concatenate([part.spent for part in parts])
        deferred = np.concatenate([part.deferred for part in parts])
        span = max(part.score_span for part in parts)
        return Judged(outcomes, parts[0].metric, spent, deferred, score_span=span)

    @cached_property
    def value(self) -> float:
        return self.metric.value(self.outcomes)

    @property
    def accuracy(self) -> float:
        """The share that is right. For points and for scores, it is the metric's own value."""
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
        """The same on only the marked examples."""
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

    def under(self, metric: Metric, decisions: Ints | None = None) -> "Judged":
        """The same examples under another metric, and perhaps with other decisions."""
        outcomes = self.outcomes if decisions is None else replace(self.outcomes, decisions=decisions)
        timeless = self.timeless and self.timeless.under(metric, decisions)
        return replace(self, metric=metric, outcomes=outcomes, timeless=timeless)

    def interval(self, inflation: float = 1.0) -> Interval:
        """The value with its 95% interval. `inflation` multiplies the variance."""
        ends = self._ends(self.value, inflation)
        if self.is_trending:
            ends += self._ends(self.value + forecast_shift(self._influences), FORECAST_INFLATION)
        if self.timeless:
            ends += self.timeless._ends(self.value, inflation)
        return Interval(accuracy=self.accuracy, value=self.value, low=min(ends), high=max(ends))

    def _ends(self, value: float, inflation: float) -> list[float]:
        """The interval's ends: Wilson's for a share, and otherwise the normal ones."""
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
        unseen = (self._typical_unit * (self.score_span or 1)) ** 2
        unseen += self._unjudged_variance + other._unjudged_variance
        margin = self._margin(differences, inflation, risk, unseen)
        if self.timeless:
            margin = max(margin, self.timeless.lead_over(other, inflation, risk)[1])
        return (self.value - other.value) * (1 if self.metric.higher_is_better else -1), margin

    def mean_cost(self, inflation: float = 1.0) -> tuple[float, float]:
        """The mean cost of a decision, and its margin."""
        margin = self._margin(self._of_mean(self.spent), inflation, _RISK)
        if self.timeless:
            margin = max(margin, self.timeless.mean_cost(inflation)[1])
        return self.outcomes.mean(self.spent), margin

    def _margin(self, influences: Floats, inflation: float, risk: float, unseen: float = 0.0) -> float:
        noise = self._quantile(risk) * math.sqrt(influences @ influences + unseen)
        ahead = abs(forecast_shift(influences)) + noise * math.sqrt(FORECAST_INFLATION)
        return max(noise * math.sqrt(inflation), ahead if self.is_trending else 0)

    def over_time(self, time: Floats | None, *, is_trending: bool = False) -> "Judged":
        """With periods of time as the independent units, if there are enough. Its own trend counts too."""
        if time is None or (periods := periods_of(time, self.outcomes.groups)).max() + 1 < FEWEST_PERIODS:
            return self
        judged = replace(self._grouped(periods), timeless=self)
        return replace(judged, is_trending=is_trending or has_trend(judged._influences))

    def _grouped(self, groups: Ints | None) -> "Judged":
        outcomes = self.outcomes
        return self if groups is outcomes.groups else replace(self, outcomes=replace(outcomes, groups=groups))

    @property
    def _typical_unit(self) -> float:
        """The share of all that goes right or wrong at once. A group may, but a period is many examples."""
        if (leverage := self.metric.leverage(self.outcomes)) is None:
            return 1 / (len(self.spent) if self.timeless else self._independent)
        weights = self.outcomes.weights * leverage
        totals = weights if self.timeless else np.bincount(self._units, weights)
        return float(totals @ totals / totals.sum() ** 2) if totals.any() else 1.0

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
        """The two-sided quantile: Student's, where the variance may rest on a few groups."""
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
        if outcomes.groups is None and not (metric.needs_probabilities or metric.needs_scores):
            outcomes, blocks = _merged(outcomes, blocks)
        kept = (outcomes.weights * (blocks != block) for block in np.unique(blocks))
        values = [
            metric.value(replace(outcomes, weights=rest)) if rest.any() else self.value for rest in kept
        ]
        without = np.array(values)
        return np.asarray((without.mean() - without) * math.sqrt(1 - 1 / len(without)))

    def _of_mean(self, values: Floats) -> Floats:
        weights = self.outcomes.weights
        deviations = weights * (values - self.outcomes.mean(values))
        return np.asarray(np.bincount(self._units, deviations) / weights.sum())


def _merged(outcomes: Outcomes, blocks: Ints) -> tuple[Outcomes, Ints]:
    """With one row for all the examples of a block that have the same truth and decision, and its block."""
    if outcomes.are_points:
        return outcomes, blocks
    size = len(outcomes.labels) + 1
    cells = (blocks * size + outcomes.truth) * size + outcomes.decisions + 1
    _, firsts, places = np.unique(cells, return_index=True, return_inverse=True)
    weights = np.bincount(places, outcomes.weights).astype(float)
    return Outcomes(outcomes.truth[firsts], outcomes.decisions[firsts], outcomes.labels, weights), blocks[
        firsts
    ]


def evaluate(
    service: Service,
    examples: Pool,
    metric: Metric,
    *,
    metered: bool = False,
    with_probabilities: bool = False,
) -> Judged:
    """Run the served policy, on deferred rows too. Costs and confidences need the slower `metered`."""
    new_batch, truth = service.from_pool(examples)
    refuse_other_metric(metric, is_scored=service.serves_whole)
    served = service.run(new_batch(metered=metered))
    decisions = served.proposed
    labels = served.batch.labels
    classes = list(range(len(service.labels)))
    if examples.votes and labels is not examples.votes.labels:
        # Back to the pool's codes, so that the outcomes of different rules can be joined.
        coder = LabelCodes(examples.votes.labels, respelling=service.matching.respelling)
        theirs = coder.codes_of(labels)
        # The rule may spell a truth its own way, as with True for true.
        theirs[truth] = examples.votes.truth
        truth = theirs[truth]
        decisions = theirs[decisions]
        classes = theirs[classes].tolist()
        labels = coder.labels
    scores = served_scores(examples, served) if examples.scores else None
    outcomes = Outcomes(
        truth if scores is None else passes_as_truths(decisions, scores),
        decisions,
        labels,
        np.ones(len(truth)) if examples.weights is None else examples.weights,
        groups=examples.groups,
        scores=scores,
    )
    if with_probabilities or metric.needs_probabilities:
        outcomes = replace(outcomes, probabilities=service.probabilities(new_batch, served), classes=classes)
    confidence = np.where(served.batch.untested, np.nan, served.confidence) if metered else None
    span = float(np.ptp(examples.scores.range)) if examples.scores else 0.0
    return Judged(outcomes, metric, served.batch.spent, served.deferred, confidence, score_span=span)


def refuse_other_metric(metric: Metric, *, is_scored: bool) -> None:
    if metric.needs_scores != is_scored:
        wanted, found = ("labels", "scores") if is_scored else ("scores", "labels")
        raise VotesackError(
            f"metric: {metric.kind!r} is about {wanted}, and these answers are judged by {found}"
        )


def served_scores(examples: Pool, served: Served) -> Floats:
    """Each served answer's score. Where nobody answered, it is the blanks' lowest, or else that of all."""
    assert examples.scores is not None
    values, decisions = examples.scores.values, served.proposed
    scores = values[decisions, np.arange(len(decisions))]
    if (unanswered := np.flatnonzero(decisions < 0)).size and not np.isnan(values).all():
        blanks = np.ix_(np.array(examples.positions(served.batch.service.policy.panel.order)), unanswered)
        is_blank = examples.scores.replies.codes[blanks] < 0
        given = np.fmin.reduce(np.where(is_blank, values[blanks], np.nan))
        scores[unanswered] = np.nan_to_num(given, nan=examples.scores.range[0])
    return np.asarray(scores)


def passes_as_truths(decisions: Ints, scores: Floats) -> Ints:
    """Truths under which just the answers that passed are right, for a calibration or a promise."""
    return np.where((scores == 1) & (decisions >= 0), decisions, _NOT_PASSED)
