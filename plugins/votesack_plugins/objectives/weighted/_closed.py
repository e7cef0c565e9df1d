"""The model for a small, closed label set: every label is a slot, whether or not anyone voted for it."""

import math
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np

import votesack
from votesack import Floats, Ints
from votesack_plugins.objectives.weighted._confusions import Confusions
from votesack_plugins.objectives.weighted._records import Records, by_member, shrunk_accuracy
from votesack_plugins.objectives.weighted._softmax import (
    Design,
    Singles,
    fit,
    gradient,
    prior_precision,
    whitened,
)

_CELLS_IN_SEARCH = 60_000
_CELLS_IN_FINAL_FIT = 20_000_000
# A search tries many subsets, so it would exploit luck in accuracies per label that rest on few examples.
_LEAST_PSEUDO_COUNT_IN_SEARCH = 300


class ClosedModel:
    max_size = 2000

    def __init__(
        self,
        votes: votesack.Votes,
        records: Records,
        labels: Ints,
        rows: Ints,
        *,
        closed: bool,
        per_label: bool,
    ) -> None:
        self._votes, self._labels, self._rows = votes, labels, rows
        self._records, self._closed = records, closed
        size = len(labels)
        # Abstentions, and answers that are no label of the set, share the last slot.
        self._slot = np.full(len(votes.labels) + 1, size)
        self._slot[labels] = np.arange(size)
        truth = self._slot[votes.truth]
        cell = self._slot * size
        counts = [np.bincount(cell[answers] + truth, minlength=(size + 1) * size) for answers in votes.codes]
        tables = np.reshape(counts, (-1, size + 1, size))
        # Answers outside a closed set count as abstentions here, so the records are counted anew.
        accuracy = shrunk_accuracy(records.right, tables[:, :-1].sum(axis=(1, 2)), len(truth))
        self._evidence = cache(Confusions(tables.astype(float), accuracy, per_label=per_label).evidence)
        self._prior = _log_prior(np.bincount(truth, minlength=size)) * per_label
        # The loss takes a row that nobody answers for a guess, but serving forgoes even the lucky guesses.
        self._silence_penalty = math.log(size) / (size - 1)
        self._search_rows = rows[: max(3000, _CELLS_IN_SEARCH // size)]
        self._search_truth = truth[self._search_rows]
        self.examples = len(self._search_rows)
        self._in_search = lru_cache(maxsize=300)(
            lambda *group: self._features(group, self._search_rows, _LEAST_PSEUDO_COUNT_IN_SEARCH)
        )

    def design(self, members: Sequence[int]) -> Design:
        features = [self._in_search(*group) for group in self._records.sharing_weights(members)]
        silence = self._silence_penalty * len(self._unanswered(members, self._search_rows))
        return Design(self._with_prior(features, self.examples), self._search_truth, constant=silence)

    def guesses(self, base: Sequence[int], weights: Floats, candidates: Ints) -> Floats:
        """The value after one Newton step from the base's weights, with the candidate's at 0."""
        design = self.design(base)
        loss, chances = design.loss(weights)
        theirs = np.array([self._in_search(candidate) for candidate in candidates.tolist()])
        precision, start = prior_precision(len(weights)), np.append(weights, 0)
        pull = precision @ start
        ours, their_rows = whitened(design.features, chances), whitened(theirs, chances)
        inverse = np.linalg.inv(ours @ ours.T + precision[:-1, :-1])
        slope = gradient(design.features, chances, design.truth) + pull[:-1]
        coupling = their_rows @ ours.T + precision[-1, :-1]
        their_slope = gradient(theirs, chances, design.truth) + pull[-1] - coupling @ inverse @ slope
        own = np.einsum("jc,jc->j", their_rows, their_rows) + precision[-1, -1]
        curvature = np.maximum(own - ((coupling @ inverse) * coupling).sum(axis=1), 1e-6)
        values = loss + (start @ pull - slope @ inverse @ slope - their_slope**2 / curvature) / 2
        open_rows = self._unanswered(base, self._search_rows)
        filled = [len(open_rows) - len(self._unanswered([candidate], open_rows)) for candidate in candidates]
        return np.asarray(values - self._silence_penalty * np.array(filled))

    def rule(self, members: Sequence[int], names: Sequence[str]) -> votesack.Vote:
        groups = self._records.sharing_weights(members)
        rows = self._rows[: _CELLS_IN_FINAL_FIT // (len(self._labels) * len(groups))]
        features = self._with_prior([self._features(group, rows, 0) for group in groups], len(rows))
        weights = fit(Design(features, self._slot[self._votes.truth[rows]])).weights
        weight_of = by_member(groups, weights[1:])
        tables = [weight_of[member] * self._evidence(member, 0)[0][:-1] for member in members]
        bias = weights[0] * self._prior
        return votesack.Vote(
            weights={
                name: round(float(table.diagonal().mean()), 4)
                for name, table in zip(names, tables, strict=True)
            },
            labels=[self._votes.labels[code] for code in self._labels],
            bias=((bias - bias.max()).round(4) + 0.0).tolist(),
            tables={name: (table.round(4) + 0.0).tolist() for name, table in zip(names, tables, strict=True)},
            closed=self._closed,
        )

    def _features(self, group: Sequence[int], rows: Ints, least_pseudo_count: float) -> Singles:
        """Slots × examples. The truth's entry leaves that example out, so no table flatters itself."""
        truth = self._slot[self._votes.truth[rows]]
        features, of_truth = np.zeros((len(self._labels), len(rows)), dtype=np.float32), np.zeros(len(rows))
        for member in group:
            whole, left_out = self._evidence(member, least_pseudo_count)
            answers = self._votes.codes[member].take(rows)
            sparse = 4 * self._records.answered[member] < len(self._rows)
            where = np.flatnonzero(answers >= 0) if sparse else slice(None)
            voted = self._slot[answers[where]]
            features[:, where] += whole.T.astype(np.float32).take(voted, axis=1)
            of_truth[where] += left_out[voted, truth[where]]
        features[truth, np.arange(len(rows))] = of_truth
        return features

    def _unanswered(self, members: Sequence[int], rows: Ints) -> Ints:
        for member in members:
            rows = rows[self._slot[self._votes.codes[member].take(rows)] == len(self._labels)]
        return rows

    def _with_prior(self, features: list[Singles], examples: int) -> Singles:
        prior = np.broadcast_to(self._prior[:, np.newaxis], (len(self._prior), examples))
        return np.stack([prior, *features], dtype=np.float32)


def _log_prior(counts: Ints) -> Floats:
    """The labels' log frequencies, flattened as far as leave-one-out likelihood asks."""

    def likelihood(pseudo_count: float) -> float:
        chances = ((counts - 1).clip(0) + pseudo_count) / (counts.sum() - 1 + pseudo_count * len(counts))
        return float(counts @ np.log(chances)) + (pseudo_count == 1e9)

    logs = np.log(counts + max((1e9, 1000, 100, 30, 10, 3, 1), key=likelihood))
    return np.asarray(logs - logs.mean())
