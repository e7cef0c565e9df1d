"""Evidence on open labels, as in free text. An example's slots are the answers given, and "none of these".

    evidence_m[k] = log(1 + odds_m)  if member m gave answer k, and else 0
    odds_m = accuracy_m / (1 − accuracy_m) · (the number of wrong answers that members choose among)

The 1 keeps a poor member's answer from counting against that answer. The bias scores only "none of these".
All this needs only who agrees with whom, so its cost does not grow with the number of labels.
"""

import math
from collections.abc import Sequence
from functools import cache, partial
from itertools import pairwise

import numpy as np

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.evidence._confidence import ConfidenceCurve, fit_confidence
from votesack_plugins.evidence._records import Records, Sample
from votesack_plugins.evidence._softmax import Design, Floats32

NONE_OF_THESE = 3.0
"""The bias of that slot: its likely range in log odds, since its weight has a standard deviation of 1."""
UNSEEN_ANSWERS = 20
"""A truth that nobody gave costs a guess among so many. Otherwise always being wrong would cost nothing."""

MOST_SLOTS = 64
"""Memory grows with members × slots, so a larger ensemble must be sparse, and keep its slots this few."""
# The score of a slot that an example does not have.
_ABSENT = -1e4
# Enough to count how often wrong answers agree.
_MEMBERS_TO_COMPARE, _ROWS_TO_COMPARE = 200, 3000


class OpenModel:
    labels: Sequence[str] = ()

    def __init__(self, votes: plugin.Votes, records: Records) -> None:
        self.votes = votes
        self.records = records
        self.truth = votes.truth
        wrong_answers = _effective_wrong_answers(votes, records.rows[:_ROWS_TO_COMPARE])
        self._odds = records.accuracy / (1 - records.accuracy) * wrong_answers
        self.label_evidence: Floats = np.log1p(self._odds)
        """By member: the evidence of an answer without a confidence."""
        self._label_evidence32 = self.label_evidence.astype(np.float32)
        self.is_mute = records.answered == 0
        """By member: whether its evidence is always 0."""
        self.soft_outputs = cache(self._confidence_curve)

    def shifted_evidence(self, member: int, shifts: Floats) -> Floats:
        """Of answers whose confidences shift the log odds of being right by this much."""
        return np.asarray(np.log1p(self._odds[member] * np.exp(shifts)))

    def evidence(self, member: int, rows: Ints, *, labels_only: bool = False) -> Floats32:
        """For the member's own answer on each row; or one figure for all."""
        if labels_only or not (curve := self.soft_outputs(member)):
            return self._label_evidence32[member : member + 1]
        return self.shifted_evidence(member, curve.by_example.take(rows)).astype(np.float32)

    def slotted(
        self, members: Sequence[int], sample: Sample, *, labels_only: bool = False
    ) -> tuple[Ints, Design]:
        """The answer in each slot but the last, as slots × rows with −1 for an empty one; and the design."""
        rows = sample.rows
        given = self._answers(members, rows)
        slots = distinct_answers(given)
        exists = slots >= 0
        # An empty slot must not match an abstention.
        matchable = np.where(exists, slots, -2)
        answers_of = dict(zip(members, given, strict=True))

        groups = self.records.weight_groups(members)
        features = np.zeros((len(groups) + 1, len(slots) + 1, len(rows)), dtype=np.float32)
        features[0, -1] = NONE_OF_THESE
        evidence = partial(self.evidence, rows=rows, labels_only=labels_only)
        for feature, (first, *others) in zip(features[1:, :-1], groups, strict=True):
            np.multiply(matchable == answers_of[first], evidence(first), out=feature)
            for member in others:
                feature += (matchable == answers_of[member]) * evidence(member)

        always = np.ones(len(rows), dtype=bool)
        truth = np.vstack([slots == self.truth[rows], always]).argmax(axis=0)
        offsets = ~np.vstack([exists, always]) * np.float32(_ABSENT)
        guessing = sample.total(rows[truth == len(slots)]) * math.log(UNSEEN_ANSWERS)
        return slots, Design(features, truth, sample.counts, offsets, constant=guessing)

    def answers(self, member: int) -> plugin.Answers:
        return self.votes.answers(member)

    def _answers(self, members: Sequence[int], rows: Ints) -> Ints:
        """Members × rows."""
        answers = [self.votes.codes[member].take(rows) for member in members]
        return np.array(answers, dtype=self.votes.codes.dtype).reshape(len(members), len(rows))

    def _confidence_curve(self, member: int) -> ConfidenceCurve | None:
        if (own := self.votes.detailed.get(member)) is None:
            return None
        # All answers share one curve, as if they were one label.
        return fit_confidence(
            own, np.minimum(own.values, 0), 1, own.values == self.truth, self.records.weights
        )


def distinct_answers(answers: Ints) -> Ints:
    """From members × examples to slots × examples: each example's different answers, padded with −1."""
    is_first = answers >= 0
    if len(answers) > MOST_SLOTS:
        answers = np.sort(answers, axis=0)
        is_first = np.diff(answers, axis=0, prepend=-1) != 0
    else:
        # For a few members, comparing each pair is several times quicker than sorting.
        for place, own in enumerate(answers[:-1], 1):
            is_first[place:] &= answers[place:] != own
    # Each new answer goes to the next slot, and all others to a spare one at the start.
    places = is_first.astype(np.int32)
    # numpy's cumsum is several times slower down the columns.
    for above, row in pairwise(places):
        row += above
    examples = answers.shape[1]
    slots = np.full((int(places.max(initial=0)) + 1, examples), -1, dtype=answers.dtype)
    slots.ravel()[places * is_first * np.intp(examples) + np.arange(examples)] = answers
    return slots[1:]


def _effective_wrong_answers(votes: plugin.Votes, rows: Ints) -> float:
    """One over the chance that two wrong answers agree, with one pseudo-count of an agreement."""
    answers = np.sort(votes.codes[:_MEMBERS_TO_COMPARE].take(rows, axis=1), axis=0)
    is_wrong = (answers >= 0) & (answers != votes.truth[rows])
    equal_before = np.zeros(len(rows))
    agreeing_pairs = 0.0
    for place in range(1, len(answers)):
        equal_before = (equal_before + 1) * (is_wrong[place] & (answers[place] == answers[place - 1]))
        agreeing_pairs += equal_before.sum()
    wrong = is_wrong.sum(axis=0)
    pairs = (wrong * (wrong - 1)).sum() / 2
    return float((pairs + UNSEEN_ANSWERS) / (agreeing_pairs + 1))
