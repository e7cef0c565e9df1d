"""Whether an ensemble is as good as one member: a test of non-inferiority on paired held-out examples."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from votesack.data.pool import Pool
from votesack.plugin.objective import Goal, Scorer
from votesack.policy.intervals import Judged
from votesack.selection.ensembles import lone_member
from votesack.selection.estimate import Judge, Validated
from votesack.selection.result import Match, Result

MARGIN = 0.01
"""How much worse a match may be: one point; or this part of the scores' range, or of the member's value."""
# Where the commonest truth leaves less than this share of the examples, the others are rare. The margin then
# shrinks with their share, and on their own examples it is the 5 points that it amounts to at this share.
_RARE = 0.2
# The chance of a false match, shared among all the tests that one call may pick from.
_RISK = 0.05
# The part of it that goes to the best member, which is the one that people want to match.
_FOR_THE_BEST = 0.8
# Each costs a pass over the held-out rows, and nobody wants to match the weaker ones.
_MOST_RIVALS = 30
# A smaller saving is not worth a claim.
_DEAREST_SHARE = 0.95


class Matcher:
    """Tests cascades, each with its mean cost, against the members that would be worth matching.

    Along a frontier, the dearest is tested first, and the tests end at the first that fails. Such a fixed
    sequence keeps its level however many budgets there are, so only the members divide the risk.
    """

    def __init__(self, scorer: Scorer, judge: Judge, cascades: Sequence[tuple[float, Validated]]) -> None:
        """`cascades` are by rising cost, and were validated on the same examples."""
        self._pool = scorer.pool
        self._cascades = cascades
        self._rivals: dict[int, Judged] = {}
        if self._pool.has_only_inferred_truths:
            return
        candidates = np.argsort(-self._pool.accuracy, kind="stable")[:_MOST_RIVALS]
        least_loss = math.inf
        for member in candidates[np.argsort(self._pool.mean_cost[candidates], kind="stable")].tolist():
            judged = judge(lone_member(scorer, member), cascades[0][1].held_out)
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
        """The places of the cascades that surely cost less, dearest first."""
        price = self._pool.mean_cost[member]
        return [
            place
            for place, (_, validated) in reversed(list(enumerate(self._cascades)))
            if self._cost(place) < _DEAREST_SHARE * price and (validated.estimate.mean_cost_high or 0) < price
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


def best_matched(results: Sequence[Result]) -> Result | None:
    """The cheapest of those that match the best member that any of them matches."""
    matches = [
        (result.reported_metric.loss(result.matches.value), result.matches.cost_share, place)
        for place, result in enumerate(results)
        if result.matches
    ]
    return results[min(matches)[2]] if matches else None


def is_non_inferior(validated: Validated, rival: Judged, looks: float) -> bool:
    """Every test must pass, so each may take the whole risk."""

    def holds(ours: Judged, theirs: Judged, margin: float) -> bool:
        # A margin on both sides leaves half of its risk on each.
        lead, noise = ours.lead_over(theirs, validated.inflation, risk=2 * _RISK / looks)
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
        np.bincount(theirs.outcomes.truth, own.decisions == own.truth)
        for own in (ours.outcomes, theirs.outcomes)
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
    """Those outside the commonest class, if they are so few that a point of accuracy could lose them all."""
    outcomes = judged.outcomes
    if not Goal(judged.metric).is_accuracy or outcomes.are_points:
        return None
    rare = np.asarray(outcomes.truth != np.bincount(outcomes.truth, outcomes.weights).argmax())
    return rare if 0 < outcomes.mean(rare) < _RARE else None
