"""Meets requirements on metrics: it moves the decision threshold, and tests the result on held-out examples.

    decision = argmax over k of  Σ_truth P(truth) · weight[truth] · gains[truth, k]

Each label that a metric names has a weight of its own, so between two labels that is just the threshold.
For a metric that names none, the weights are a power of each label's rarity, as in logit adjustment.

A requirement must be met twice. The folds' held-out examples show what choosing and fitting have flattered.
The given examples show the served ensemble itself, whose probabilities may lie otherwise than the folds'.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import ClassVar, NamedTuple, TypeAlias

import numpy as np

from votesack import defaults
from votesack.data.pool import Pool
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, quoted
from votesack.plugin.learner import Fit, cached_method
from votesack.plugin.metric import Metric, Outcomes
from votesack.plugin.requirement import Requirement
from votesack.policy.ensemble import Ensemble
from votesack.policy.judged import Judged, refuse_other_metric
from votesack.policy.requirements import Finding, finding
from votesack.selection.estimate import Validated
from votesack.selection.solution import Judge, lone_member
from votesack.settings import Settings

# The first shifts to try. Each round then looks between the best one's neighbours, in steps half as long.
_SHIFTS = np.linspace(-18, 18, 13)
_ROUNDS = 10
# In log odds. One member's threshold is only a guide, and beyond this it would rest on a few examples.
_MOST_TILT = 6.0

_Shifts: TypeAlias = tuple[float, ...]


class Tested(NamedTuple):
    """An ensemble's gains, if it needs any, and what it does with them."""

    gains: Floats | None
    findings: list[Finding]
    given: Judged
    log_weights: Floats | None = None

    def applied(self, other: Judged) -> Judged:
        """Other examples, decided with these gains."""
        assert self.gains is not None
        return _decided_anew(other, self.given.outcomes.classes, self.gains)


class TiltedLogLoss(Metric):
    """The log loss if each label were commoner by its weight. It is most sensitive near their threshold."""

    kind: str = defaults.METRIC_FOR_PROBABILITIES
    weights: dict[str, float]

    higher_is_better: ClassVar[bool] = False
    is_share: ClassVar[bool] = False
    needs_probabilities: ClassVar[bool] = True

    @classmethod
    def near(cls, pilot: Tested) -> "TiltedLogLoss":
        assert pilot.log_weights is not None
        outcomes = pilot.given.outcomes
        weights = np.exp((pilot.log_weights - pilot.log_weights.min()).clip(max=_MOST_TILT)).tolist()
        return cls(
            weights=dict(zip((outcomes.labels[code] for code in outcomes.classes), weights, strict=True))
        )

    def value(self, outcomes: Outcomes) -> float:
        assert outcomes.probabilities is not None
        weights = self._weights_of([outcomes.labels[code] for code in outcomes.classes])
        of_truth = np.equal.outer(outcomes.truth, outcomes.classes) * weights
        chances = (outcomes.probabilities * of_truth).sum(axis=1) / (outcomes.probabilities @ weights)
        return outcomes.mean(-of_truth.sum(axis=1) * np.log(chances + np.finfo(float).eps))

    def gains(self, probabilities: Floats, weights: Floats, labels: Sequence[str]) -> Floats:
        return np.diag(self._weights_of(labels))

    def _weights_of(self, labels: Sequence[str]) -> Floats:
        return np.array([self.weights.get(label, 1.0) for label in labels])


def limited_metrics(pool: Pool, settings: Settings, main: Metric) -> dict[Requirement, Metric]:
    """The metric of each requirement that is not about latency. Raises if one does not suit the pool."""
    metrics = {}
    for requirement in map(Requirement.of, settings.require or ()):
        if requirement.is_latency:
            continue
        try:
            metric = metrics[requirement] = requirement.metric(main)
        except VotesackError:
            problem = "needs options, so it must be the `metric` too"
            raise VotesackError(f"require: {requirement.name} {problem}") from None
        try:
            refuse_other_metric(metric, is_scored=pool.scores is not None)
            metric.check_labels(pool.votes.labels if pool.votes else ())
        except VotesackError as error:
            subject, _, problem = str(error).partition(": ")
            hint = f". Name the label as in '{requirement.name}(LABEL)'" * subject.endswith(".positive")
            raise VotesackError(f"require: in {quoted(str(requirement))}, {problem}{hint}") from None
    return metrics


def moves_threshold(pool: Pool, settings: Settings) -> bool:
    """Whether a requirement asks for more than the metric, and probabilities with a threshold give both."""
    if not (settings.require and pool.votes and "require" in settings.method.honours) or pool.votes.are_keys:
        return False
    main = settings.metric
    pulls = any(
        metric != main and not (metric.needs_probabilities and main.needs_probabilities)
        for metric in limited_metrics(pool, settings, main).values()
    )
    return pulls and pool.votes.closed_labels(lenient=True) is not None


class MetricRequirements:
    """Tests ensembles against the requirements on metrics. With `has_threshold`, it finds the best one."""

    def __init__(self, fit: Fit, judge: Judge, metrics: dict[Requirement, Metric]) -> None:
        self.metrics = metrics
        self.has_threshold = fit.goal.has_threshold
        self._fit = fit
        self._judge = judge
        self._main = judge.metric

    @classmethod
    def of(cls, fit: Fit, judge: Judge, settings: Settings) -> "MetricRequirements | None":
        """None if there are none. The judge is set to give what they need."""
        if fit.goal.has_threshold:
            judge.metric = settings.metric
        metrics = limited_metrics(fit.pool, settings, judge.metric)
        needs_probabilities = any(metric.needs_probabilities for metric in metrics.values())
        judge.with_probabilities = fit.goal.has_threshold or needs_probabilities
        return cls(fit, judge, metrics) if metrics else None

    @cached_method()
    def single(self, member: int) -> Tested:
        return self.tested(lone_member(self._fit, member))

    def are_met_by(self, ensemble: Ensemble) -> bool:
        """On the given examples, with no threshold moved."""
        given = self._on_given(ensemble)
        findings = (_on_both(*required, given, None, None, 1) for required in self.metrics.items())
        return all(found.status == "met" for found in findings)

    def tested(self, ensemble: Ensemble, validated: Validated | None = None) -> Tested:
        """The best threshold that meets the requirements, or else the nearest.

        A limit on the estimate's own metric is held against the interval that the estimate shows.
        """
        pool = self._fit.pool
        given = self._on_given(ensemble)
        held_out, rows, inflation = None, None, 1.0
        if validated and not self._is_one_score(ensemble, validated):
            held_out, inflation = validated.judged, validated.inflation
            is_random = pool.sampling.time is None and pool.sampling.known is None
            rows = validated.rows if is_random and len(validated.rows) < pool.examples else None

        def findings_of(ours: Judged, theirs: Judged | None) -> list[Finding]:
            return [
                _on_both(requirement, metric, ours, theirs, rows, inflation if metric == self._main else 1)
                for requirement, metric in self.metrics.items()
            ]

        if not self.has_threshold:
            return Tested(None, findings_of(given, held_out), given)
        gains, directions = self._gains_and_directions(given.outcomes)
        classes = given.outcomes.classes

        @lru_cache(3)
        def decided(shifts: _Shifts) -> tuple[Floats, Judged, Judged | None]:
            shifted = np.exp(shifts @ directions)[:, np.newaxis] * gains
            shifted /= np.abs(shifted).max()
            ours = _decided_anew(given, classes, shifted)
            return shifted, ours, held_out and _decided_anew(held_out, classes, shifted)

        @cache
        def loss(shifts: _Shifts) -> tuple[float, ...]:
            both = list(filter(None, decided(shifts)[1:]))
            # A metric on probabilities is the same at every threshold, which leaves the choice to accuracy.
            losses = [] if self._main.needs_probabilities else [self._main.loss(own.value) for own in both]
            # The last term leads the search across a plateau, as where every example is flagged.
            return round(sum(losses), 12), -sum(own.accuracy for own in both), sum(map(abs, shifts))

        findings = cache(lambda shifts: findings_of(*decided(shifts)[1:]))

        def shortfall(shifts: _Shifts) -> float:
            return math.fsum(found.shortfall for found in findings(shifts))

        def best_of(tries: list[_Shifts]) -> _Shifts:
            ranked = sorted(tries, key=loss)
            # Intervals are slow to find, so the search for one that is met ends at the first.
            return next((shifts for shifts in ranked if not shortfall(shifts)), None) or min(
                ranked, key=shortfall
            )

        # Once a limit binds, one direction cannot take over from another. So each gets the first move.
        axes = range(len(directions))
        best = best_of([_best_along(axis, (0.0,) * len(axes), best_of) for axis in axes])
        for axis in axes if len(axes) > 1 else ():
            best = _best_along(axis, best, best_of)
        shifted, ours, _ = decided(best)
        return Tested(shifted, findings(best), ours, best @ directions)

    def _on_given(self, ensemble: Ensemble) -> Judged:
        examples = self._fit.pool.verified()
        return self._judge(ensemble, examples).over_time(examples.sampling.time)

    def _is_one_score(self, ensemble: Ensemble, validated: Validated) -> bool:
        """Whether it is a threshold on one member that every fold chose too.

        Then nothing was fitted that could flatter it, and the folds would add only their calibrations' noise.
        """
        pool = self._fit.pool
        is_alone = len({*pool.positions(ensemble.members), *validated.members}) == 1 and not pool.inputs
        return is_alone and self.has_threshold and len(validated.judged.outcomes.classes) == 2

    def _gains_and_directions(self, outcomes: Outcomes) -> tuple[Floats, Floats]:
        """The gains to start from; and directions × labels, along which the weights' logarithms move."""
        assert outcomes.probabilities is not None
        classes, main = np.array(outcomes.classes), self._main
        gains = np.eye(len(classes))
        if len(classes) == 2:
            return gains, gains[1:]
        required = {metric.positive_in(outcomes.labels) for metric in self.metrics.values()}
        if (positive := main.positive_in(outcomes.labels)) is None:
            labels = [outcomes.labels[code] for code in classes]
            own = main.gains(outcomes.probabilities, outcomes.weights, labels)
            gains = gains if own is None else own
        directions = [(classes == code) * 1.0 for code in classes if code in {*required, positive}]
        if None in required or not directions:
            rarity = -np.log(outcomes.weights @ outcomes.probabilities + outcomes.weights.mean())
            directions.append((rarity - rarity.min()) / (np.ptp(rarity) or 1))
        return gains, np.array(directions)


def _best_along(axis: int, start: _Shifts, best_of: Callable[[list[_Shifts]], _Shifts]) -> _Shifts:
    def at(*shifts: float) -> list[_Shifts]:
        return [(*start[:axis], shift, *start[axis + 1 :]) for shift in shifts]

    best, step = best_of([start, *at(*_SHIFTS.tolist())]), float(_SHIFTS[1] - _SHIFTS[0])
    for _ in range(_ROUNDS):
        step /= 2
        best = best_of(at(best[axis], best[axis] - step, best[axis] + step))
    return best


def _decided_anew(judged: Judged, classes: Sequence[int], gains: Floats) -> Judged:
    """The examples decided from their probabilities, as `Service` does with these gains among `classes`."""
    outcomes = judged.outcomes
    assert outcomes.probabilities is not None
    # The folds may have their labels in another order, or lack one.
    expected = outcomes.probabilities @ (np.equal.outer(outcomes.classes, classes) @ gains)
    # Along a short axis, `argmax` is several times slower than a comparison.
    best = expected[:, 1] > expected[:, 0] if len(classes) == 2 else expected.argmax(axis=1)
    is_open = np.zeros(len(outcomes.labels) + 1, dtype=bool)
    is_open[list(outcomes.classes)] = True
    decisions = np.where(is_open[outcomes.decisions], np.take(classes, best), outcomes.decisions)
    return judged.under(judged.metric, decisions)


def _on_both(
    requirement: Requirement,
    metric: Metric,
    given: Judged,
    held_out: Judged | None,
    rows: Ints | None,
    inflation: float,
) -> Finding:
    """The held-out figure, with an interval that also holds the given examples' worse end.

    If the folds have held out only a random part of the given examples, `rows` are its positions.
    """
    given, held_out = given.under(metric), held_out and held_out.under(metric)
    ours = given.interval()
    figures: Sequence[float] = ours.value, ours.low, ours.high
    if held_out and rows is None:
        theirs = held_out.interval(inflation)
        figures = theirs.value, theirs.low, theirs.high
    elif held_out and rows is not None:
        # That part shows by how much the given examples flatter, and all of them together give the level.
        weights = np.zeros(len(given.spent))
        weights[rows] = given.outcomes.weights[rows]
        luck = given.metric.value(replace(given.outcomes, weights=weights)) - ours.value
        theirs = held_out.interval(inflation if inflation > 1 else len(rows) / len(weights))
        figures = [figure - luck for figure in (theirs.value, theirs.low, theirs.high)]
    is_share = given.metric.is_share
    value, low, high = np.clip(figures, *((0, 1) if is_share else (-math.inf, math.inf))).tolist()
    low, high = (min(low, ours.low), high) if requirement.is_minimum else (low, max(high, ours.high))
    return finding(requirement, value, low, high, is_share=is_share)
