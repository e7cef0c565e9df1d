"""Chooses the model that suits a pool's labels."""

import math
from collections.abc import Iterable, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import TypeAlias

import numpy as np

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.voting.member_models import (
    PSEUDO_COUNTS,
    ConfidenceCurve,
    SoftOutputs,
    confusion_evidence,
    fit_confidence,
)
from votesack_plugins.voting.softmax import Design, Floats32, Records, Sample

# MERGED Evidence on closed labels. Every label is a slot, whether or not anyone voted for it.
#
#     bias[k] = log P(truth = k)          evidence_m[k] = log P(member m's answer | truth = k)
#
# Both are known up to a constant, which the softmax ignores.

# In nats: the labels count as equally common unless their frequencies gain this, as for Akaike's criterion.
_GAIN_FOR_A_BIAS = 1.0
# Enough examples to fit the three weights of a member's soft outputs.
_ROWS_FOR_A_MIX = 2000


class ClosedModel:
    """`labels` are codes of the votes. With `has_strays`, some answers are outside them, and abstain."""

    def __init__(
        self, votes: plugin.Votes, records: Records, labels: Ints, *, has_strays: bool, per_label: bool
    ) -> None:
        self.votes = votes
        self.records = records
        self.has_strays = has_strays
        self.per_label = per_label
        self.labels = [votes.labels[code] for code in labels]
        # By code. Abstentions and strays share one more slot, after the labels'.
        self._slot = np.full(len(votes.labels) + 1, len(labels))
        self._slot[labels] = np.arange(len(labels))
        self.truth = self._slot[votes.truth]

        counts = self._counts = self._confusion_counts()
        accuracy = records.accuracy_among(counts[:, :-1].sum(axis=(1, 2))) if has_strays else records.accuracy
        self._tables = confusion_evidence(counts, accuracy, per_label=per_label)
        self.bias = (
            _log_frequencies(np.bincount(self.truth, records.weights, len(labels)).astype(float)) * per_label
        )
        self.is_mute = ~self._tables.whole.any(axis=(1, 2)) & ~np.isin(
            range(len(counts)), list(votes.detailed)
        )
        """By member: whether its evidence is always 0."""
        self.soft_outputs = cache(self._soft_outputs)

    def design_of(self, evidence: Iterable[Floats32], sample: Sample) -> Design:
        """With a weight for the bias, and then one for each slots × rows array of evidence."""
        evidence = list(evidence)
        features = np.empty((len(evidence) + 1, len(self.labels), len(sample.rows)), dtype=np.float32)
        features[0] = self.bias[:, np.newaxis]
        for place, own in enumerate(evidence, 1):
            features[place] = own
        return Design(features, self.truth[sample.rows], sample.counts)

    def evidence(
        self, group: Sequence[int], rows: Ints, *, left_out: bool = True, labels_only: bool = False
    ) -> Floats32:
        """Slots × rows: the sum of these members' evidence.

        With `left_out`, no example counts in the table that scores it, so that a fit is not flattered. That
        leaks the example's truth, so it is only for fitting weights.
        """
        evidence_of = partial(self._evidence, left_out=left_out, labels_only=labels_only)
        if len(group) == 1:
            return evidence_of(group[0], rows)
        total = np.zeros((len(self.labels), len(rows)), dtype=np.float32)
        for member in group:
            # Large groups come from crowds, where each member answers few examples.
            answered = np.flatnonzero(self.votes.codes[member].take(rows) >= 0)
            total[:, answered] += evidence_of(member, rows[answered])
        return total

    def table(self, member: int) -> Floats:
        """Labels given × labels scored: the evidence of a label alone."""
        return np.asarray(self._tables.whole[member, :-1])

    def label_loss(self, member: int) -> float:
        """The mean log loss of the member's labels alone, with weights of 1."""
        scores = self._tables.whole[member] + self.bias
        losses = np.log(np.exp(scores).sum(axis=1, keepdims=True)) - scores
        return float(np.vdot(self._counts[member], losses)) / self.records.examples

    def answers(self, member: int) -> plugin.Answers:
        """In slots, with −1 for an abstention."""
        return self.votes.answers(member).recoded(np.where(self._slot == len(self.labels), -1, self._slot))

    def _voted(self, member: int, rows: Ints) -> Ints:
        return np.asarray(self._slot.take(self.votes.codes[member].take(rows)))

    def _evidence(self, member: int, rows: Ints, *, left_out: bool, labels_only: bool) -> Floats32:
        voted = self._voted(member, rows)
        of_label = self._tables.whole[member].T.astype(np.float32).take(voted, axis=1)
        if left_out:
            truth = self.truth.take(rows)
            true_cells = truth * len(rows) + np.arange(len(rows))
            of_label.ravel()[true_cells] = self._tables.left_out[member].take(
                voted * len(self.labels) + truth
            )
        soft_outputs = None if labels_only else self.soft_outputs(member)
        return soft_outputs.evidence(of_label, rows) if soft_outputs else of_label

    def _confusion_counts(self) -> Floats:
        """Members × slots voted × true slots."""
        labels = len(self.labels)
        first_cell = self._slot * labels
        counts = [
            np.bincount(first_cell.take(answers) + self.truth, self.records.weights, (labels + 1) * labels)
            for answers in self.votes.codes
        ]
        return np.reshape(counts, (-1, labels + 1, labels)).astype(float)

    def _soft_outputs(self, member: int) -> SoftOutputs | None:
        """None if the member has none that tell anything."""
        own = self.votes.detailed.get(member)
        if own is None or (own.confidence is None and own.probabilities is None):
            return None
        found = SoftOutputs(self.answers(member), self.truth, len(self.labels), self.records.weights)
        if not found.tell_anything:
            return None
        sample = self.records.sample(_ROWS_FOR_A_MIX)
        of_labels = self.evidence([member], sample.rows, labels_only=True)
        found.fit_mix(of_labels, sample.rows, partial(self.design_of, sample=sample))
        return found


def _log_frequencies(counts: Floats) -> Floats:
    """Centred on 0, and shrunk toward that as far as leave-one-out likelihood asks."""

    def log_likelihood(pseudo_count: float) -> float:
        chances = ((counts - 1).clip(0) + pseudo_count) / (counts.sum() - 1 + pseudo_count * len(counts))
        return float(counts @ np.log(chances))

    best = max(PSEUDO_COUNTS, key=log_likelihood)
    if log_likelihood(best) < log_likelihood(PSEUDO_COUNTS[0]) + _GAIN_FOR_A_BIAS:
        return np.zeros(len(counts))
    logs = np.log(counts + best)
    return np.asarray(logs - logs.mean())


# MERGED Evidence on open labels, as in free text. An example's slots are the answers given, and "none of these".
#
#     evidence_m[k] = log(1 + odds_m)  if member m gave answer k, and else 0
#     odds_m = accuracy_m / (1 − accuracy_m) · (the number of wrong answers that members choose among)
#
# The 1 keeps a poor member's answer from counting against that answer. The bias scores only "none of these".
# All this needs only who agrees with whom, so its cost does not grow with the number of labels.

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


Model: TypeAlias = ClosedModel | OpenModel


def model_for(pool: votesack.Pool, goal: plugin.Goal, *, per_label: bool) -> Model:
    """Among many labels the open model is quicker, but metrics and probabilities need the closed one."""
    votes = pool.votes
    assert votes is not None
    records = Records(pool)
    needs_labels = not goal.is_accuracy or any(
        own.probabilities is not None for own in votes.detailed.values()
    )
    labels = votes.used_labels()
    has_strays = len(labels) > plugin.FEW_LABELS
    if has_strays:
        closed = votes.closed_labels(lenient=needs_labels)
        if closed is None or (len(closed) > plugin.FEW_LABELS and not needs_labels):
            return OpenModel(votes, records)
        labels = closed
    if len(labels) < 2:
        return OpenModel(votes, records)
    truths = np.bincount(votes.truth, minlength=len(votes.labels))
    commonest_first = labels[np.argsort(-truths[labels], kind="stable")]
    return ClosedModel(votes, records, commonest_first, has_strays=has_strays, per_label=per_label)
