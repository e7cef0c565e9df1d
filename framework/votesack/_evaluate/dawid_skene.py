"""Truths from the members' agreement: Dawid and Skene's method, guarded against families of members.

    P(truth = k | answers) ∝ P(k) · Π_m P(member m's answer | truth = k) ^ family_weight[m]

Expectation–maximisation alternates between these probabilities and each member's P(answer | truth).
It takes members to err independently, so a family that shares its mistakes would pass for a set of
experts. Here a family has the weight of one member. Known truths stay fixed, and so anchor the rest.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from votesack._data.closed_labels import FEW_LABELS
from votesack._data.examples import SparseVotes
from votesack._data.labels import ABSTAIN
from votesack._data.types import Floats, Ints
from votesack._evaluate.candidates import Candidates
from votesack._evaluate.error_correlation import family_weights

# The rounds end once no probability moves by this much, or else at this many.
_SETTLED, _MOST_ROUNDS = 1e-3, 60
# They shrink a member's confusions toward its one accuracy, and that toward the pool's. They are fixed, since
# the counts rest on guessed truths, which would fit them too.
_CONFUSION_PSEUDO_COUNT, _ACCURACY_PSEUDO_COUNT = 1.0, 4.0
# Among open labels, wrong answers gather on a few. Taking them as spread over all would overrate agreement.
_MOST_WRONG_ANSWERS = 10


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
    def uncertainty(self) -> Floats:
        return 1 - self.confidences


def dawid_skene(votes: SparseVotes, members: int) -> Posterior:
    """For votes that hold valid answers only."""
    if not votes.codes.size:
        return Posterior(votes.truth, (votes.truth >= 0).astype(float), np.zeros(members))
    model = (_Closed if 2 <= len(votes.labels) <= FEW_LABELS else _Open)(votes, members)
    weights = family_weights(votes, members)
    chances = model.start(weights)
    for _ in range(_MOST_ROUNDS):
        before = chances
        chances = model.updated(chances, weights)
        if np.abs(chances - before).max() < _SETTLED:
            break
    codes = model.decided(chances)
    return Posterior.of(votes, members, codes, model.chance_of(chances, codes), model.right(chances))


def _shrunk(right: NDArray[Any], answered: NDArray[Any]) -> Floats:
    mean = (right.sum() + 0.5) / (answered.sum() + 1)
    return np.asarray((right + _ACCURACY_PSEUDO_COUNT * mean) / (answered + _ACCURACY_PSEUDO_COUNT))


class _Closed:
    """Chances are examples × labels, and each member has a table of confusions."""

    def __init__(self, votes: SparseVotes, members: int) -> None:
        from scipy.sparse import csr_array

        self._votes = votes
        self._members = members
        self._size = len(votes.labels)
        shape = (len(votes.truth), members * self._size)
        self._heard = csr_array(
            (np.ones(len(votes.codes)), (votes.examples, votes.members * self._size + votes.codes)),
            shape=shape,
        )
        self._known = np.flatnonzero(votes.truth >= 0)

    def start(self, weights: Floats) -> Floats:
        counts = self._heard @ np.kron(weights[:, np.newaxis], np.eye(self._size))
        return self._anchored(counts + 1e-9)

    def updated(self, chances: Floats, weights: Floats) -> Floats:
        size = self._size
        same = np.eye(size)
        # Members × labels answered × truths.
        counts = (self._heard.T @ chances).reshape(self._members, size, size)
        accuracy = _shrunk(np.einsum("mkk->m", counts), counts.sum(axis=(1, 2)))[:, np.newaxis, np.newaxis]
        counts += _CONFUSION_PSEUDO_COUNT * (accuracy * same + (1 - accuracy) * (1 - same) / (size - 1))
        evidence = np.log(counts / counts.sum(axis=1, keepdims=True)) * weights[:, np.newaxis, np.newaxis]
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
        self._votes = votes
        self._members = members
        self._candidates = Candidates(votes)

    def start(self, weights: Floats) -> Floats:
        return self._chances(2 * weights)

    def updated(self, chances: Floats, weights: Floats) -> Floats:
        who = self._votes.members
        accuracy = _shrunk(
            np.bincount(who, self.right(chances), self._members), np.bincount(who, minlength=self._members)
        )
        wrong_answers = np.clip(len(self._votes.labels) - 1, 1, _MOST_WRONG_ANSWERS)
        return self._chances(np.log1p(accuracy / (1 - accuracy) * wrong_answers) * weights)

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
