"""The least confidence at which an accuracy can be promised.

It is tested on examples that played no part in the selection. The threshold is lowered while a binomial test
shows the accuracy kept. A fixed sequence of tests needs no correction for their number.

The promise is about rows. Where they are not independent, the test takes their error rate p at an effective
number of rows, as Korn and Graubard do for surveys:

    effective = (p(1 − p) + m) / (Σ_g r_g² + m²)

r_g is group g's errors less p times its answers, and m the largest group's answers, both as shares of all
answers. m stands for one more such group that is wholly wrong, which a sample can easily miss. For
independent rows this is their number, and the test is exact.
"""

import math

import numpy as np
from numpy.typing import NDArray

from votesack.data.pool import Pool
from votesack.data.sampling import FORECAST_INFLATION, forecast_shift, has_trend, periods_of
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError
from votesack.plugin.metric import usual_metric
from votesack.policy.ensemble import Ensemble
from votesack.policy.evaluate import evaluate
from votesack.policy.parts import Promise

# The test needs more examples than the selection does.
HELD_OUT_FOR_PROMISE = 0.6
_RISK = 0.1
# Thresholds are tried at each half per cent of coverage.
_STEPS = 200
# Confidences that are closer than this differ only by rounding.
_SAME_CONFIDENCE = 1e-8


def fewest_examples(accuracy: float) -> int:
    """So many must be answered, all of them right, for the test to pass."""
    return math.ceil(math.log(_RISK) / math.log(accuracy))


def promised(ensemble: Ensemble, examples: Pool, accuracy: float, *, is_declining: bool) -> Promise:
    """`is_declining` tells that the members get worse with time, so that a forecast must pass the test."""
    examples = _fully_scored(examples, ensemble)
    judged = evaluate(ensemble.service.quiet, examples, usual_metric(examples), metered=True)
    assert judged.confidence is not None
    covered = np.flatnonzero(~np.isnan(judged.confidence))
    surest_first = covered[np.argsort(-judged.confidence[covered], kind="stable")]
    confidence = judged.confidence[surest_first]
    wrong = judged.outcomes.decisions != judged.outcomes.truth
    test = _Test(examples, surest_first, wrong[surest_first], is_declining)

    # Equal confidences are answered together.
    sizes = np.flatnonzero(np.diff(confidence, append=-1) < -_SAME_CONFIDENCE) + 1
    sizes = sizes[np.diff(sizes * _STEPS // examples.examples, append=_STEPS + 1) > 0]
    kept = 0
    for size in _sequence(sizes, confidence, accuracy).tolist():
        if test.p_value(size, accuracy) > _RISK:
            break
        kept = size
    return Promise(
        accuracy=accuracy,
        threshold=float(confidence[kept - 1]) - _SAME_CONFIDENCE / 2 if kept else None,
        coverage=test.coverage(kept),
        examples=examples.examples,
        curve=[[round(test.coverage(size), 4), round(1 - test.error(size), 4)] for size in sizes.tolist()],
        stand_in=examples.reading.stand_in if examples.sampling.known is None else None,
    )


def _fully_scored(examples: Pool, ensemble: Ensemble) -> Pool:
    """Leaving out only the served answers that lack a score would change the mix of the members."""
    if examples.scores is None:
        return examples
    is_known = ~np.isnan(examples.scores.values[examples.positions(ensemble.members)]).any(axis=0)
    if not is_known.any():
        raise VotesackError("promise: no held-out example has a score for each of the chosen members")
    return examples.take(np.flatnonzero(is_known))


def _sequence(sizes: Ints, confidence: Floats, accuracy: float) -> Ints:
    """It starts where the confidences, which know nothing of these truths, expect the clearest pass."""
    sizes = sizes[sizes >= fewest_examples(accuracy)]
    clarity = (np.cumsum(confidence)[sizes - 1] - accuracy * sizes) / np.sqrt(sizes)
    return sizes[clarity.argmax() :] if sizes.size else sizes


class _Test:
    """Each method is about the first `size` of the given rows."""

    def __init__(self, examples: Pool, rows: Ints, wrong: NDArray[np.bool_], is_declining: bool) -> None:
        weights = np.ones(examples.examples) if examples.weights is None else examples.weights
        time, groups = examples.sampling.time, examples.groups
        self._total = weights.sum()
        self._weights = weights[rows]
        self._wrong = wrong
        self._is_declining = is_declining
        self._groups = np.arange(len(rows)) if groups is None else groups[rows]
        self._periods = None if time is None else periods_of(time, groups)[rows]

    def coverage(self, size: int) -> float:
        return min(1.0, float(self._weights[:size].sum() / self._total))

    def error(self, size: int) -> float:
        return float(np.average(self._wrong[:size], weights=self._weights[:size]))

    def p_value(self, size: int, accuracy: float) -> float:
        """The chance of so few errors if the accuracy were no higher than this."""
        from scipy.special import betainc

        error = self.error(size)
        shares = self._weights[:size] / self._weights[:size].sum()
        residuals = shares * (self._wrong[:size] - error)
        by_group = np.bincount(self._groups[:size], residuals)
        largest = np.bincount(self._groups[:size], shares).max()
        effective = min(size, (error * (1 - error) + largest) / (by_group @ by_group + largest**2))
        if self._periods is not None:
            by_period = np.bincount(self._periods[:size], residuals).astype(float)
            if 0 < error < 1:
                effective = min(effective, error * (1 - error) / (by_period @ by_period + 1e-300))
            rise = max(0.0, forecast_shift(by_period))
            if self._is_declining or (rise and has_trend(by_period)):
                error += rise
                effective /= FORECAST_INFLATION
        return float(betainc(effective * (1 - error), effective * error + 1, accuracy)) if error < 1 else 1.0


def promise_note(promise: Promise, examples: Pool, *, is_declining: bool) -> str:
    if promise.threshold is not None:
        return (
            f"The promise was tested on {promise.examples:,} examples that played no part in the selection. "
            "It holds for examples like these; the other figures are about all examples, deferred or not."
        )
    if promise.examples < 3 * (needed := fewest_examples(promise.accuracy)):
        return (
            f"The examples are too few to promise {promise.accuracy:.4g}: {promise.examples:,} were left to "
            f"test it, and even with no mistake it takes {needed:,}. Every example will be deferred."
        )
    if is_declining:
        return (
            f"The members have been getting worse with time, so {promise.accuracy:.4g} cannot be promised "
            "for what comes next. Every example will be deferred."
        )
    too_few = "they are too few" if examples.groups is None else "the groups are too few or too unequal"
    return (
        f"No share of the examples is sure enough to promise {promise.accuracy:.4g}, or {too_few} to show "
        "it. Every example will be deferred."
    )
