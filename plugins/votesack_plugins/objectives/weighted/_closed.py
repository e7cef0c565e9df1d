"""The model for a small, closed label set: every label is a slot, whether or not anyone voted for it."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache, partial, reduce

import numpy as np

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.objectives.weighted._confusions import Confusions
from votesack_plugins.objectives.weighted._details import Details
from votesack_plugins.objectives.weighted._neighbours import Neighbours
from votesack_plugins.objectives.weighted._records import Records, shrunk_accuracy
from votesack_plugins.objectives.weighted._sample import Sample
from votesack_plugins.objectives.weighted._softmax import Design, Fit, Singles

_CELLS_IN_SEARCH = 50_000
_CELLS_TO_CALIBRATE = 12_000
# A search tries many subsets, so it would exploit luck in accuracies per label that rest on few examples.
_LEAST_PSEUDO_COUNT_IN_SEARCH = 300


class ClosedModel:
    max_size = 2000

    def __init__(
        self, votes: plugin.Votes, records: Records, labels: Ints, *, closed: bool, per_label: bool
    ) -> None:
        self.votes, self.records, self.closed, self.per_label = votes, records, closed, per_label
        self.labels = [votes.labels[code] for code in labels]
        size = len(labels)
        # Abstentions, and answers that are no label of the set, share the last slot.
        self._slot = np.full(len(votes.labels) + 1, size)
        self._slot[labels] = np.arange(size)
        truth = self.truth = self._slot[votes.truth]
        tables = self._tables = self._confusions(labels)
        # Answers outside a closed set count as abstentions here, so the records are counted anew.
        accuracy = shrunk_accuracy(records.right, tables[:, :-1].sum(axis=(1, 2)), records.examples)
        self._evidence = cache(Confusions(tables, accuracy, per_label=per_label).evidence)
        self.prior = _log_prior(np.bincount(truth, records.weights, size).astype(float)) * per_label
        # The loss takes a row that nobody answers for a guess, but serving forgoes even the lucky guesses.
        self._silence_penalty = math.log(size) / (size - 1)
        self.search = records.thinned_sample(max(3000, _CELLS_IN_SEARCH // size))
        self.examples = self.search.total(self.search.rows)
        self._is_ever_silent = [bool(table[-1].any()) for table in tables]
        self.details, self._lone_loss = cache(self._details), cache(self._alone)
        self._neighbours: Neighbours | None = None
        self._cells = lru_cache(maxsize=600)(self._by_cell)
        self._in_search = lru_cache(maxsize=300)(
            lambda *group: self.evidence(group, self.search.rows, _LEAST_PSEUDO_COUNT_IN_SEARCH)
        )

    def _confusions(self, labels: Ints) -> Floats:
        """Members × slots voted × true slots."""
        size, weights = len(labels), self.records.weights
        # Unless some answers are no label, the codes are counted as they are, and put in order afterwards.
        as_given = size == len(self.votes.labels)
        cells = self.truth * (size + 1) + as_given
        counts = [
            np.bincount(
                cells + (answers if as_given else self._slot.take(answers)), weights, size * (size + 1)
            )
            for answers in self.votes.codes
        ]
        tables = np.reshape(counts, (-1, size, size + 1)).transpose(0, 2, 1)
        return np.ascontiguousarray(tables[:, np.append(labels + 1, 0)] if as_given else tables, dtype=float)

    def design(self, members: Sequence[int]) -> Design:
        features = [self._in_search(*group) for group in self.records.sharing_weights(members)]
        silence = self._silence_penalty * self.search.total(self.unanswered(members, self.search.rows))
        return self.design_of(features, self.search, silence)

    def design_of(self, features: Iterable[Singles], sample: Sample, constant: float = 0.0) -> Design:
        """The prior, and then these features."""
        features = list(features)
        stacked = np.empty((len(features) + 1, len(self.prior), len(sample.rows)), dtype=np.float32)
        stacked[0] = self.prior[:, np.newaxis]
        for place, feature in enumerate(features, 1):
            stacked[place] = feature
        return Design(stacked, self.truth[sample.rows], None, constant, sample.counts)

    def guesses(
        self,
        base: Sequence[int],
        candidates: Ints,
        fitted: Callable[[Sequence[int]], Fit],
        near: Sequence[int],
    ) -> Floats:
        """By a second-order model of the loss at `near`, which serves while the base is much the same."""
        if not base:
            values = np.array([self._lone_loss(candidate) for candidate in candidates.tolist()])
        else:
            leaders = self._leaders(base)
            if self._neighbours is None or not self._neighbours.covers(leaders):
                self._neighbours = Neighbours(
                    self._leaders(near), fitted(near).weights, self.design(near), self._in_search
                )
            values = self._neighbours.values(leaders, candidates.tolist())
        if not (open_rows := self.unanswered(base, self.search.rows)).size:
            return values
        silent = [
            self.search.total(self.unanswered([candidate], open_rows)) for candidate in candidates.tolist()
        ]
        return np.asarray(values + self._silence_penalty * np.array(silent))

    def _leaders(self, members: Sequence[int]) -> list[int]:
        return [group[0] for group in self.records.sharing_weights(members)]

    def _alone(self, member: int) -> float:
        """The member's evidence is calibrated, so its best weights are near 1."""
        if self.details(member) or len(self.labels) > 32:
            return self.design_of([self._in_search(member)], self.search).loss(np.ones(2))[0]
        scores = self._cells(member, _LEAST_PSEUDO_COUNT_IN_SEARCH, True) + self.prior[:, np.newaxis]
        cells = np.arange(scores.shape[1])
        losses = np.log(np.exp(scores).sum(axis=0)) - scores[cells % len(scores), cells]
        return float(self._tables[member].ravel() @ losses) * self.examples / self.records.examples

    def _by_cell(self, member: int, least_pseudo_count: float, left_out: bool) -> Singles:
        """Slots × cells, where a cell is a vote and a truth."""
        whole, without = self._evidence(member, least_pseudo_count)
        size = len(self.labels)
        table = np.repeat(whole.T.astype(np.float32), size, axis=1)
        if left_out:
            table[np.arange(table.shape[1]) % size, np.arange(table.shape[1])] = without.ravel()
        return table

    def table(self, member: int) -> Floats:
        """Labels given × labels scored."""
        return self._evidence(member, 0)[0][:-1]

    def evidence(
        self, group: Sequence[int], rows: Ints, least_pseudo_count: float = 0, *, left_out: bool = True
    ) -> Singles:
        """Slots × rows: all that the members' answers say, each calibrated on its own."""
        tables = partial(
            self.label_evidence, rows=rows, least_pseudo_count=least_pseudo_count, left_out=left_out
        )
        plain = [member for member in group if not self.details(member)]
        parts = [own.mixed(tables([member]), rows) for member in group if (own := self.details(member))]
        return reduce(np.add, [*parts, tables(plain)] if plain else parts)

    def label_evidence(
        self, group: Sequence[int], rows: Ints, least_pseudo_count: float = 0, *, left_out: bool = True
    ) -> Singles:
        """Slots × rows. The truth's entry leaves that example out, so no table flatters itself."""
        truth, size = self.truth[rows], len(self.labels)
        if len(group) == 1 and size**2 <= len(rows):
            cells = self._slot.take(self.votes.codes[group[0]].take(rows)) * size + truth
            return np.asarray(self._cells(group[0], least_pseudo_count, left_out).take(cells, axis=1))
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
        if not all(self._is_ever_silent[member] for member in members):
            return rows[:0]
        for member in members:
            if rows.size:
                rows = rows[self._slot[self.votes.codes[member].take(rows)] == len(self.labels)]
        return rows

    def answers(self, member: int) -> plugin.Answers:
        """In slots, with −1 for an abstention."""
        return self.votes.answers(member).recoded(np.where(self._slot == len(self.labels), -1, self._slot))

    def _details(self, member: int) -> Details | None:
        own = self.votes.detailed.get(member)
        if own is None or (own.confidence is None and own.probabilities is None):
            return None
        details = Details(self.answers(member), self.truth, len(self.labels), self.records.weights)
        if details.used.sum() == 1:
            return None
        sample = self.records.sample(max(1200, _CELLS_TO_CALIBRATE // len(self.labels)))
        terms = details.terms(self.label_evidence([member], sample.rows), sample.rows)
        return details if details.calibrate(self.design_of(terms, sample)) else None


def _log_prior(counts: Floats) -> Floats:
    """The labels' log frequencies, flattened as far as leave-one-out likelihood asks."""

    def likelihood(pseudo_count: float) -> float:
        chances = ((counts - 1).clip(0) + pseudo_count) / (counts.sum() - 1 + pseudo_count * len(counts))
        return float(counts @ np.log(chances)) + (pseudo_count == 1e9)

    logs = np.log(counts + max((1e9, 1000, 100, 30, 10, 3, 1), key=likelihood))
    return np.asarray(logs - logs.mean())
