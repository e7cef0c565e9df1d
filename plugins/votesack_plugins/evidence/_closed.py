"""Evidence on closed labels. Every label is a slot, whether or not anyone voted for it.

    bias[k] = log P(truth = k)          evidence_m[k] = log P(member m's answer | truth = k)

Both are known up to a constant, which the softmax ignores.
"""

from collections.abc import Iterable, Sequence
from functools import cache, partial

import numpy as np

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.evidence._confusions import PSEUDO_COUNTS, confusion_evidence
from votesack_plugins.evidence._records import Records, Sample
from votesack_plugins.evidence._soft_outputs import SoftOutputs
from votesack_plugins.evidence._softmax import Design, Floats32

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
