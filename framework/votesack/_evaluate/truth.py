"""Truths from the members' agreement: Dawid and Skene's method, guarded against families of members.

Their method takes members to err independently, so a family that shares its mistakes passes for a set of
experts. Here a family has the say of one member. Known truths stay fixed, and so anchor the rest.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from votesack._data.examples import SparseVotes
from votesack._data.labels import ABSTAIN
from votesack._data.types import Floats, Ints
from votesack._evaluate.kinship import says_of

_MOST_CLOSED_LABELS = 32
_ROUNDS = 60
# Imagined examples that pull a member's confusions toward its one accuracy, and that toward the pool's.
_CONFUSION_PULL, _ACCURACY_PULL = 1.0, 4.0


@dataclass(frozen=True)
class Inference:
    codes: Ints
    """−1 for an example that nobody answered."""
    confidences: Floats
    accuracies: Floats


def infer(votes: SparseVotes, members: int) -> Inference:
    valid = votes.codes >= 0
    votes = replace(
        votes,
        members=votes.members[valid],
        examples=votes.examples[valid],
        codes=votes.codes[valid].astype(np.intp),
    )
    if not votes.codes.size:
        return Inference(votes.truth, (votes.truth >= 0).astype(float), np.zeros(members))
    model = (_Closed if 2 <= len(votes.labels) <= _MOST_CLOSED_LABELS else _Open)(votes, members)
    says = says_of(votes, members)
    chances = model.start(says)
    for _ in range(_ROUNDS):
        before, chances = chances, model.updated(chances, says)
        if np.abs(chances - before).max() < 1e-3:
            break
    codes = model.decided(chances)
    confidences = model.chance_of(chances, codes)
    answered = np.bincount(votes.members, minlength=members)
    right = np.bincount(votes.members, model.right(chances), members)
    heard = (np.bincount(votes.examples, minlength=len(codes)) > 0) | (votes.truth >= 0)
    return Inference(np.where(heard, codes, ABSTAIN), confidences * heard, _shrunk(right, answered))


def _shrunk(right: NDArray[Any], answered: NDArray[Any]) -> Floats:
    mean = (right.sum() + 0.5) / (answered.sum() + 1)
    return np.asarray((right + _ACCURACY_PULL * mean) / (answered + _ACCURACY_PULL))


class _Closed:
    """Chances are examples × labels, and each member has a table of confusions."""

    def __init__(self, votes: SparseVotes, members: int) -> None:
        from scipy.sparse import csr_array

        self._votes, self._members, self._size = votes, members, len(votes.labels)
        shape = (len(votes.truth), members * self._size)
        self._heard = csr_array(
            (np.ones(len(votes.codes)), (votes.examples, votes.members * self._size + votes.codes)),
            shape=shape,
        )
        self._known = np.flatnonzero(votes.truth >= 0)

    def start(self, says: Floats) -> Floats:
        counts = self._heard @ np.kron(says[:, np.newaxis], np.eye(self._size))
        return self._anchored(counts + 1e-9)

    def updated(self, chances: Floats, says: Floats) -> Floats:
        size, same = self._size, np.eye(self._size)
        counts = (self._heard.T @ chances).reshape(self._members, size, size)
        accuracy = _shrunk(np.einsum("mkk->m", counts), counts.sum(axis=(1, 2)))[:, np.newaxis, np.newaxis]
        counts += _CONFUSION_PULL * (accuracy * same + (1 - accuracy) * (1 - same) / (size - 1))
        evidence = np.log(counts / counts.sum(axis=1, keepdims=True)) * says[:, np.newaxis, np.newaxis]
        scores = self._heard @ evidence.reshape(-1, size) + np.log(chances.sum(axis=0) + 1)
        return self._anchored(np.exp(scores - scores.max(axis=1, keepdims=True)))

    def decided(self, chances: Floats) -> Ints:
        return np.asarray(chances.argmax(axis=1))

    def chance_of(self, chances: Floats, codes: Ints) -> Floats:
        return chances[np.arange(len(codes)), codes]

    def right(self, chances: Floats) -> Floats:
        return chances[self._votes.examples, self._votes.codes]

    def _anchored(self, odds: Floats) -> Floats:
        odds[self._known] = np.eye(self._size)[self._votes.truth[self._known]]
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))


class _Open:
    """Chances are by candidate, which is an example and an answer to it, and each member has one accuracy."""

    def __init__(self, votes: SparseVotes, members: int) -> None:
        self._votes, self._members = votes, members
        pairs, self._candidate = np.unique(
            votes.examples.astype(np.int64) * len(votes.labels) + votes.codes, return_inverse=True
        )
        self._example, self._code = np.divmod(pairs, len(votes.labels))
        self._truth = votes.truth[self._example]

    def start(self, says: Floats) -> Floats:
        return self._normalised(2 * np.bincount(self._candidate, says[self._votes.members]))

    def updated(self, chances: Floats, says: Floats) -> Floats:
        who = self._votes.members
        accuracy = _shrunk(
            np.bincount(who, self.right(chances), self._members), np.bincount(who, minlength=self._members)
        )
        worth = np.log1p(accuracy / (1 - accuracy) * min(max(len(self._votes.labels) - 1, 1), 10)) * says
        return self._normalised(np.bincount(self._candidate, worth[who]))

    def decided(self, chances: Floats) -> Ints:
        codes, order = np.zeros(len(self._votes.truth), dtype=np.intp), np.argsort(chances, kind="stable")
        codes[self._example[order]] = self._code[order]
        return np.where(self._votes.truth >= 0, self._votes.truth, codes)

    def chance_of(self, chances: Floats, codes: Ints) -> Floats:
        found = np.bincount(self._example, chances * (self._code == codes[self._example]), len(codes))
        return np.where(self._votes.truth >= 0, 1.0, found)

    def right(self, chances: Floats) -> Floats:
        return chances[self._candidate]

    def _normalised(self, scores: NDArray[Any]) -> Floats:
        """Beside the candidates stands "none of these", with a score of 0."""
        top = np.zeros(len(self._votes.truth))
        np.maximum.at(top, self._example, scores)
        odds = np.exp(scores - top[self._example])
        chances = odds / (np.bincount(self._example, odds, len(top)) + np.exp(-top))[self._example]
        return np.asarray(np.where(self._truth >= 0, self._truth == self._code, chances))
