"""The two claims that are tested on held-out examples.

A *match* says that an ensemble is as good as one member, by a paired test of non-inferiority.
A *promise* says that the examples which are answered reach an accuracy, by a binomial test.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from votesack.data.examples import FORECAST_INFLATION, forecast_shift, has_trend, periods_of
from votesack.data.pool import Pool
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError
from votesack.plugin.learner import Fit, Goal
from votesack.plugin.metric import usual_metric
from votesack.policy.ensemble import Ensemble, Promise
from votesack.policy.judged import Judged, evaluate
from votesack.selection.estimate import Validated
from votesack.selection.figures import Match
from votesack.selection.solution import Judge, lone_member

MARGIN = 0.01
"""How much worse a match may be: one point; or this part of the scores' range, or of the member's value."""
# Where the commonest truth leaves less than this share of the examples, the others are rare. The margin then
# shrinks with their share, and on their own examples it is the 5 points that it amounts to at this share.
_RARE = 0.2
# The chance of a false match, shared among all the tests that one call may pick from.
_RISK_OF_MATCH = 0.05
# The part of it that goes to the best member, which is the one that people want to match.
_FOR_THE_BEST = 0.8
# Each costs a pass over the held-out rows, and nobody wants to match the weaker ones.
_MOST_RIVALS = 30
# A smaller saving is not worth a claim.
_HIGHEST_COST_SHARE = 0.95

# The test needs more examples than the selection does.
HELD_OUT_FOR_PROMISE = 0.6
_RISK_OF_PROMISE = 0.1
# Thresholds are tried at each half per cent of coverage.
_STEPS = 200
# Confidences that are closer than this differ only by rounding.
_SAME_CONFIDENCE = 1e-8


class Matcher:
    """Tests cascades, each with its mean cost, against the members that would be worth matching.

    Along a frontier, the most expensive is tested first, and the tests end at the first that fails. Such a
    fixed sequence keeps its level however many budgets there are, so only the members divide the risk.
    """

    def __init__(self, fit: Fit, judge: Judge, cascades: Sequence[tuple[float, Validated]]) -> None:
        """`cascades` must be by rising cost, and were validated on the same examples."""
        self._pool = fit.pool
        self._cascades = cascades
        self._rivals: dict[int, Judged] = {}
        if self._pool.has_only_inferred_truths:
            return
        candidates = np.argsort(-self._pool.accuracy, kind="stable")
        candidates = candidates[~self._pool.is_repeat[candidates]][:_MOST_RIVALS]
        least_loss = math.inf
        for member in candidates[np.argsort(self._pool.mean_cost[candidates], kind="stable")].tolist():
            judged = judge(lone_member(fit, member), cascades[0][1].held_out)
            loss = judge.metric.loss(judged.value)
            # Matching a member is no news if a cheaper one is as good.
            if loss < least_loss and self.cheaper_than(member):
                self._rivals[member] = judged
            least_loss = min(least_loss, loss)

    def looks(self, member: int | None) -> float:
        """What divides the risk of a test against this member."""
        if member not in self._rivals or len(self._rivals) == 1:
            return 1
        *others, best = self._rivals
        return 1 / _FOR_THE_BEST if member == best else len(others) / (1 - _FOR_THE_BEST)

    def cheaper_than(self, member: int) -> list[int]:
        """The places of the cascades that surely cost less, most expensive first."""
        price = self._pool.mean_cost[member]
        return [
            place
            for place, (_, validated) in reversed(list(enumerate(self._cascades)))
            if self._cost(place) < _HIGHEST_COST_SHARE * price
            and (validated.estimate.mean_cost_high or 0) < price
        ]

    def matches(self) -> list[Match | None]:
        """For each cascade, the best member that it matches for less."""
        found: list[Match | None] = [None] * len(self._cascades)
        for member, judged in self._rivals.items():
            for place in self.cheaper_than(member):
                if not is_non_inferior(self._cascades[place][1], judged, self.looks(member)):
                    break
                share = self._cost(place) / self._pool.mean_cost[member]
                found[place] = match_of(
                    self._pool.names[member], judged, self._cascades[place][1].held_out, share
                )
        return found

    def _cost(self, place: int) -> float:
        cost, validated = self._cascades[place]
        return max(cost, validated.estimate.mean_cost or 0)


def is_non_inferior(validated: Validated, rival: Judged, looks: float) -> bool:
    """Whether the ensemble is shown to be within the margin of the rival, also on rare classes.

    Every one of these tests must pass, so each may take the whole risk.
    """

    def holds(ours: Judged, theirs: Judged, margin: float) -> bool:
        # A margin on both sides leaves half of its risk on each.
        lead, noise = ours.lead_over(theirs, validated.inflation, risk=2 * _RISK_OF_MATCH / looks)
        return lead - noise >= -margin

    if not holds(validated.judged, rival, _margin(rival, validated.held_out)):
        return False
    rare = _rare_examples(rival)
    if rare is not None and not holds(validated.judged.among(rare), rival.among(rare), MARGIN / _RARE):
        return False
    return not _loses_a_class(validated.judged, rival)


def _loses_a_class(ours: Judged, theirs: Judged) -> bool:
    """Whether it is shown to get under half as many of some class right. A small one hides in the margin."""
    if not Goal(theirs.metric).is_accuracy or theirs.outcomes.are_points:
        return False
    our_hits, their_hits = (
        np.bincount(theirs.outcomes.truth, side.decisions == side.truth)
        for side in (ours.outcomes, theirs.outcomes)
    )
    # Three standard deviations, were each of their hits ours with the chance ½.
    return bool((our_hits < their_hits / 2 - 1.5 * np.sqrt(their_hits)).any())


def match_of(name: str, rival: Judged, examples: Pool, cost_share: float) -> Match:
    return Match(name=name, value=rival.value, cost_share=cost_share, margin=_margin(rival, examples))


def _margin(rival: Judged, examples: Pool) -> float:
    if examples.scores:
        # Unlike a part of the value, this does not depend on where the scale begins.
        lowest, highest = examples.scores.range
        return MARGIN * (highest - lowest)
    if (rare := _rare_examples(rival)) is not None:
        return MARGIN * rival.outcomes.mean(rare) / _RARE
    return MARGIN if rival.metric.is_share else MARGIN * abs(rival.value)


def _rare_examples(judged: Judged) -> NDArray[np.bool_] | None:
    """The examples outside the commonest class, if a point of accuracy could lose them all."""
    outcomes = judged.outcomes
    if not Goal(judged.metric).is_accuracy or outcomes.are_points:
        return None
    rare = np.asarray(outcomes.truth != np.bincount(outcomes.truth, outcomes.weights).argmax())
    return rare if 0 < outcomes.mean(rare) < _RARE else None


def fewest_examples(accuracy: float) -> int:
    """How many examples must be answered, all of them right, for a promise to pass its test."""
    return math.ceil(math.log(_RISK_OF_PROMISE) / math.log(accuracy))


def promised(ensemble: Ensemble, examples: Pool, accuracy: float, *, is_declining: bool) -> Promise:
    """The least confidence at which the accuracy can be promised, tested on held-out examples.

    The threshold is lowered while a binomial test shows the accuracy kept. A fixed sequence of tests needs no
    correction for their number. If the members' accuracy `is_declining`, its forecast must pass the test.
    """
    examples = _fully_scored(examples, ensemble)
    judged = evaluate(ensemble.service.quiet, examples, usual_metric(examples), metered=True)
    assert judged.confidence is not None
    covered = np.flatnonzero(~np.isnan(judged.confidence))
    surest_first = covered[np.argsort(-judged.confidence[covered], kind="stable")]
    confidence = judged.confidence[surest_first]
    wrong = judged.outcomes.decisions != judged.outcomes.truth
    test = _BinomialTest(examples, surest_first, wrong[surest_first], is_declining)

    # Equal confidences are answered together.
    sizes = np.flatnonzero(np.diff(confidence, append=-1) < -_SAME_CONFIDENCE) + 1
    sizes = sizes[np.diff(sizes * _STEPS // examples.examples, append=_STEPS + 1) > 0]
    kept = 0
    for size in _sequence(sizes, confidence, accuracy).tolist():
        if test.p_value(size, accuracy) > _RISK_OF_PROMISE:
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
    """The sizes to test, from where the confidences, which know no truths, expect the clearest pass."""
    sizes = sizes[sizes >= fewest_examples(accuracy)]
    clarity = (np.cumsum(confidence)[sizes - 1] - accuracy * sizes) / np.sqrt(sizes)
    return sizes[clarity.argmax() :] if sizes.size else sizes


class _BinomialTest:
    """Tests the accuracy of the first `size` of the given rows.

    Where rows are not independent, it takes their error rate p at an effective number of rows, as Korn and
    Graubard do for surveys:

        effective = (p(1 − p) + m) / (Σ_g r_g² + m²)

    r_g is group g's errors less p times its answers, and m the largest group's answers, both as shares of all
    answers. m stands for one more such group that is wholly wrong, which a sample can easily miss. For
    independent rows this is their number, and the test is exact.
    """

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
