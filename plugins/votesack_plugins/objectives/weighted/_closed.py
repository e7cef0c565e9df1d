"""The model for a small, closed label set: every label is a slot, whether or not anyone voted for it."""

import math
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache

import numpy as np

import votesack
from votesack import Floats, Ints
from votesack_plugins.objectives.weighted._confusions import Confusions
from votesack_plugins.objectives.weighted._details import Details
from votesack_plugins.objectives.weighted._records import Records, shrunk_accuracy
from votesack_plugins.objectives.weighted._softmax import Design, Singles, gradient, prior_precision

_CELLS_IN_SEARCH = 60_000
# A search tries many subsets, so it would exploit luck in accuracies per label that rest on few examples.
_LEAST_PSEUDO_COUNT_IN_SEARCH = 300


class ClosedModel:
    max_size = 2000

    def __init__(
        self, votes: votesack.Votes, records: Records, labels: Ints, *, closed: bool, per_label: bool
    ) -> None:
        self.votes, self.records, self.closed, self.per_label = votes, records, closed, per_label
        self.labels = [votes.labels[code] for code in labels]
        size = len(labels)
        # Abstentions, and answers that are no label of the set, share the last slot.
        self._slot = np.full(len(votes.labels) + 1, size)
        self._slot[labels] = np.arange(size)
        truth = self.truth = self._slot[votes.truth]
        cell = self._slot * size
        counts = [
            np.bincount(cell[answers] + truth, records.weights, (size + 1) * size) for answers in votes.codes
        ]
        tables = np.reshape(counts, (-1, size + 1, size)).astype(float)
        # Answers outside a closed set count as abstentions here, so the records are counted anew.
        accuracy = shrunk_accuracy(records.right, tables[:, :-1].sum(axis=(1, 2)), records.examples)
        self._evidence = cache(Confusions(tables, accuracy, per_label=per_label).evidence)
        self.prior = _log_prior(np.bincount(truth, records.weights, size).astype(float)) * per_label
        # The loss takes a row that nobody answers for a guess, but serving forgoes even the lucky guesses.
        self._silence_penalty = math.log(size) / (size - 1)
        self.search_rows = records.rows[: max(3000, _CELLS_IN_SEARCH // size)]
        self.examples = records.total(self.search_rows)
        self.details = cache(self._details)
        self._in_search = lru_cache(maxsize=300)(
            lambda *group: self.evidence(group, self.search_rows, _LEAST_PSEUDO_COUNT_IN_SEARCH)
        )

    def design(self, members: Sequence[int]) -> Design:
        features = [self._in_search(*group) for group in self.records.sharing_weights(members)]
        silence = self._silence_penalty * self.records.total(self.unanswered(members, self.search_rows))
        return self.design_of(features, self.search_rows, silence)

    def design_of(self, features: Iterable[Singles], rows: Ints, constant: float = 0.0) -> Design:
        """The prior, and then these features."""
        prior = np.broadcast_to(self.prior.astype(np.float32)[:, np.newaxis], (len(self.prior), len(rows)))
        return Design(
            np.stack([prior, *features]), self.truth[rows], None, constant, self.records.weights_of(rows)
        )

    def guesses(self, base: Sequence[int], weights: Floats, candidates: Ints) -> Floats:
        """The value after one Newton step from the base's weights, with the candidate's at 0."""
        design = self.design(base)
        loss, chances = design.loss(weights)
        theirs = np.array([self._in_search(candidate) for candidate in candidates.tolist()])
        precision, start = prior_precision(len(weights)), np.append(weights, 0)
        pull, residuals = precision @ start, design.residuals(chances)
        ours, their_rows = design.whitened(design.features, chances), design.whitened(theirs, chances)
        inverse = np.linalg.inv(ours @ ours.T + precision[:-1, :-1])
        slope = gradient(design.features, residuals) + pull[:-1]
        coupling = their_rows @ ours.T + precision[-1, :-1]
        their_slope = gradient(theirs, residuals) + pull[-1] - coupling @ inverse @ slope
        own = np.einsum("jc,jc->j", their_rows, their_rows) + precision[-1, -1]
        curvature = np.maximum(own - ((coupling @ inverse) * coupling).sum(axis=1), 1e-6)
        values = loss + (start @ pull - slope @ inverse @ slope - their_slope**2 / curvature) / 2
        open_rows, total = self.unanswered(base, self.search_rows), self.records.total
        filled = [
            total(open_rows) - total(self.unanswered([candidate], open_rows)) for candidate in candidates
        ]
        return np.asarray(values - self._silence_penalty * np.array(filled))

    def table(self, member: int) -> Floats:
        """Labels given × labels scored."""
        return self._evidence(member, 0)[0][:-1]

    def evidence(
        self, group: Sequence[int], rows: Ints, least_pseudo_count: float = 0, *, left_out: bool = True
    ) -> Singles:
        """Slots × rows: all that the members' answers say, each calibrated on its own."""
        plain = [member for member in group if not self.details(member)]
        evidence = self.label_evidence(plain, rows, least_pseudo_count, left_out=left_out)
        for member in group:
            if details := self.details(member):
                terms = details.terms(
                    self.label_evidence([member], rows, least_pseudo_count, left_out=left_out), rows
                )
                evidence += np.tensordot(details.mix[details.used].astype(np.float32), terms, 1)
        return evidence

    def label_evidence(
        self, group: Sequence[int], rows: Ints, least_pseudo_count: float = 0, *, left_out: bool = True
    ) -> Singles:
        """Slots × rows. The truth's entry leaves that example out, so no table flatters itself."""
        truth = self.truth[rows]
        features, of_truth = np.zeros((len(self.labels), len(rows)), dtype=np.float32), np.zeros(len(rows))
        for member in group:
            whole, without = self._evidence(member, least_pseudo_count)
            answers = self.votes.codes[member].take(rows)
            sparse = 4 * self.records.answered[member] < self.records.examples
            where = np.flatnonzero(answers >= 0) if sparse else slice(None)
            voted = self._slot[answers[where]]
            features[:, where] += whole.T.astype(np.float32).take(voted, axis=1)
            of_truth[where] += (without if left_out else whole)[voted, truth[where]]
        features[truth, np.arange(len(rows))] = of_truth
        return features

    def unanswered(self, members: Sequence[int], rows: Ints) -> Ints:
        for member in members:
            if rows.size:
                rows = rows[self._slot[self.votes.codes[member].take(rows)] == len(self.labels)]
        return rows

    def answers(self, member: int) -> votesack.Answers:
        """In slots, with −1 for an abstention."""
        return self.votes.answers(member).recoded(np.where(self._slot == len(self.labels), -1, self._slot))

    def _details(self, member: int) -> Details | None:
        own = self.votes.detailed.get(member)
        if own is None or (own.confidence is None and own.probabilities is None):
            return None
        details, rows = (
            Details(self.answers(member), self.truth, len(self.labels), self.records.weights),
            self.search_rows,
        )
        if details.used.sum() == 1:
            return None
        return (
            details
            if details.calibrate(
                self.design_of(details.terms(self.label_evidence([member], rows), rows), rows)
            )
            else None
        )


def _log_prior(counts: Floats) -> Floats:
    """The labels' log frequencies, flattened as far as leave-one-out likelihood asks."""

    def likelihood(pseudo_count: float) -> float:
        chances = ((counts - 1).clip(0) + pseudo_count) / (counts.sum() - 1 + pseudo_count * len(counts))
        return float(counts @ np.log(chances)) + (pseudo_count == 1e9)

    logs = np.log(counts + max((1e9, 1000, 100, 30, 10, 3, 1), key=likelihood))
    return np.asarray(logs - logs.mean())
