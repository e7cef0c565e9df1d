"""Truths from the members' agreement: Dawid and Skene's method, guarded against families of members.

Their method takes members to err independently, so a family that shares its mistakes passes for a set of
experts. Here a family has the say of one member. Known truths stay fixed, and so anchor the rest.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from votesack._data.examples import SparseVotes
from votesack._data.labels import ABSTAIN
from votesack._data.types import Floats, Ints
from votesack._evaluate.candidates import Candidates
from votesack._evaluate.kinship import says_of

_MOST_CLOSED_LABELS = 32
_ROUNDS = 60
# Imagined examples that pull a member's confusions toward its one accuracy, and that toward the pool's.
_CONFUSION_PULL, _ACCURACY_PULL = 1.0, 4.0


@dataclass(frozen=True)
class Posterior:
    codes: Ints
    """The likeliest truths; −1 for an example that nobody answered."""
    confidences: Floats
    accuracies: Floats

    @classmethod
    def of(cls, votes: SparseVotes, members: int, codes: Ints, confidences: Floats, right: Floats) -> Self:
        """`right` is each answer's chance of being the truth. Known truths stay as they are."""
        is_known = votes.truth >= 0
        heard = np.bincount(votes.examples, minlength=len(codes)) > 0
        return cls(
            np.where(is_known, votes.truth, np.where(heard, codes, ABSTAIN)),
            np.where(is_known, 1.0, confidences * heard),
            _shrunk(
                np.bincount(votes.members, right, members), np.bincount(votes.members, minlength=members)
            ),
        )

    @property
    def doubts(self) -> Floats:
        return 1 - self.confidences


def dawid_skene(votes: SparseVotes, members: int) -> Posterior:
    """For votes that hold valid answers only."""
    if not votes.codes.size:
        return Posterior(votes.truth, (votes.truth >= 0).astype(float), np.zeros(members))
    model = (_Closed if 2 <= len(votes.labels) <= _MOST_CLOSED_LABELS else _Open)(votes, members)
    says = says_of(votes, members)
    chances = model.start(says)
    for _ in range(_ROUNDS):
        before, chances = chances, model.updated(chances, says)
        if np.abs(chances - before).max() < 1e-3:
            break
    codes = model.decided(chances)
    return Posterior.of(votes, members, codes, model.chance_of(chances, codes), model.right(chances))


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
    """Chances are by candidate, and each member has one accuracy."""

    def __init__(self, votes: SparseVotes, members: int) -> None:
        self._votes, self._members, self._candidates = votes, members, Candidates(votes)

    def start(self, says: Floats) -> Floats:
        return self._chances(2 * says)

    def updated(self, chances: Floats, says: Floats) -> Floats:
        who = self._votes.members
        accuracy = _shrunk(
            np.bincount(who, self.right(chances), self._members), np.bincount(who, minlength=self._members)
        )
        worth = np.log1p(accuracy / (1 - accuracy) * min(max(len(self._votes.labels) - 1, 1), 10))
        return self._chances(worth * says)

    def decided(self, chances: Floats) -> Ints:
        return self._candidates.likeliest(chances)

    def chance_of(self, chances: Floats, codes: Ints) -> Floats:
        return self._candidates.chance_of(chances, codes)

    def right(self, chances: Floats) -> Floats:
        return chances[self._candidates.of_answer]

    def _chances(self, weights: Floats) -> Floats:
        return self._candidates.anchored(
            np.bincount(self._candidates.of_answer, weights[self._votes.members])
        )
