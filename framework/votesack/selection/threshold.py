"""Meets requirements on metrics: it moves the decision threshold, and tests the result on held-out examples.

    decision = argmax over k of  Σ_truth P(truth) · exp(shift · direction[truth]) · gains[truth, k]

The direction marks the positive label, so between two labels the shift is just the threshold, in log odds.
Among more labels with no positive one, it is −log of each label's share, as in logit adjustment.

A requirement must be met twice. The folds' held-out examples show what choosing and fitting have flattered.
The given examples show the served ensemble itself, whose probabilities may lie otherwise than the folds'.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from votesack.data.pool import Pool
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, quoted
from votesack.plugin.metric import Metric, Outcomes
from votesack.plugin.requirement import Requirement
from votesack.policy.judged import Judged, refuse_other_metric
from votesack.policy.requirements import Finding, finding
from votesack.settings import Settings

# The first shifts to try. Each round then looks between the best one's neighbours, in steps half as long.
_SHIFTS = np.linspace(-18, 18, 13)
_ROUNDS = 10


class Tested(NamedTuple):
    """An ensemble's gains, if it needs any, and what it does with them."""

    gains: Floats | None
    findings: list[Finding]
    given: Judged
    held_out: Judged | None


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
    """Whether a requirement on decisions pulls against the metric, and a threshold can trade the two."""
    if not (settings.require and pool.votes and "require" in settings.method.honours) or pool.votes.are_keys:
        return False
    metrics = limited_metrics(pool, settings, settings.metric).values()
    pulls = any(metric != settings.metric and not metric.needs_probabilities for metric in metrics)
    return pulls and pool.votes.closed_labels(lenient=True) is not None


class MetricRequirements:
    """Tests ensembles against the requirements on metrics. With `has_threshold`, it finds the best one."""

    def __init__(self, metrics: dict[Requirement, Metric], main: Metric, *, has_threshold: bool) -> None:
        self.metrics = metrics
        self.has_threshold = has_threshold
        self._main = main

    def tested(self, given: Judged, held_out: Judged | None = None, rows: Ints | None = None) -> Tested:
        """The best threshold that meets the requirements, or else the nearest.

        If the folds have held out only a random part of the given examples, `rows` are its positions.
        """
        if not self.has_threshold:
            return Tested(None, self._findings(given, held_out, rows), given, held_out)
        gains, direction = self._gains_and_direction(given.outcomes)
        classes = given.outcomes.classes

        @lru_cache(3)
        def decided(shift: float) -> tuple[Floats, Judged, Judged | None]:
            shifted = np.exp(shift * direction)[:, np.newaxis] * gains
            shifted /= np.abs(shifted).max()
            ours = decided_anew(given, classes, shifted)
            return shifted, ours, held_out and decided_anew(held_out, classes, shifted)

        @cache
        def loss(shift: float) -> tuple[float, float]:
            both = list(filter(None, decided(shift)[1:]))
            # A metric on probabilities is the same at every threshold, which leaves the choice to accuracy.
            losses = [] if self._main.needs_probabilities else [self._main.loss(own.value) for own in both]
            return round(sum(losses), 12), -sum(own.accuracy for own in both)

        findings = cache(lambda shift: self._findings(*decided(shift)[1:], rows))

        def shortfall(shift: float) -> float:
            return math.fsum(found.shortfall for found in findings(shift))

        def best_of(shifts: list[float]) -> float:
            ranked = sorted(shifts, key=loss)
            # Intervals are slow to find, so the search for one that is met ends at the first.
            met = next((shift for shift in ranked if not shortfall(shift)), None)
            return min(ranked, key=shortfall) if met is None else met

        best, step = best_of(sorted(_SHIFTS.tolist(), key=abs)), float(_SHIFTS[1] - _SHIFTS[0])
        for _ in range(_ROUNDS):
            step /= 2
            best = best_of([best, best - step, best + step])
        shifted, ours, theirs = decided(best)
        return Tested(shifted, findings(best), ours, theirs)

    def _gains_and_direction(self, outcomes: Outcomes) -> tuple[Floats, Floats]:
        assert outcomes.probabilities is not None
        classes = np.array(outcomes.classes)
        positives = [metric.positive_in(outcomes.labels) for metric in self.metrics.values()]
        is_positive = np.isin(classes, [place for place in positives if place is not None])
        if len(classes) == 2:
            return np.eye(2), np.array([0.0, 1.0])
        if is_positive.any():
            return np.eye(len(classes)), is_positive.astype(float)
        labels = [outcomes.labels[code] for code in classes]
        gains = self._main.gains(outcomes.probabilities, outcomes.weights, labels)
        rarity = -np.log(outcomes.weights @ outcomes.probabilities + outcomes.weights.mean())
        return np.eye(len(classes)) if gains is None else gains, (rarity - rarity.min()) / (
            np.ptp(rarity) or 1
        )

    def _findings(self, given: Judged, held_out: Judged | None, rows: Ints | None) -> list[Finding]:
        return [
            _on_both(requirement, given.under(metric), held_out and held_out.under(metric), rows)
            for requirement, metric in self.metrics.items()
        ]


def decided_anew(judged: Judged, classes: Sequence[int], gains: Floats) -> Judged:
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


def _on_both(requirement: Requirement, given: Judged, held_out: Judged | None, rows: Ints | None) -> Finding:
    """The held-out figure, with an interval that also holds the given examples' worse end."""
    ours = given.interval()
    figures: Sequence[float] = ours.value, ours.low, ours.high
    if held_out and rows is None:
        theirs = held_out.interval()
        figures = theirs.value, theirs.low, theirs.high
    elif held_out and rows is not None:
        # That part shows by how much the given examples flatter, and all of them together give the level.
        weights = np.zeros(len(given.spent))
        weights[rows] = given.outcomes.weights[rows]
        luck = given.metric.value(replace(given.outcomes, weights=weights)) - ours.value
        theirs = held_out.interval(len(rows) / len(weights))
        figures = [figure - luck for figure in (theirs.value, theirs.low, theirs.high)]
    is_share = given.metric.is_share
    value, low, high = np.clip(figures, *((0, 1) if is_share else (-math.inf, math.inf))).tolist()
    low, high = (min(low, ours.low), high) if requirement.is_minimum else (low, max(high, ours.high))
    return finding(requirement, value, low, high, is_share=is_share)
