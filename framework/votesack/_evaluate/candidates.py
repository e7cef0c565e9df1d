"""The labels that were proposed for each example, so that an open set of labels needs no table."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from votesack._data.examples import SparseVotes
from votesack._data.labels import ABSTAIN
from votesack._data.types import Floats, Ints


class Candidates:
    """A candidate is an example and a label that somebody gave it. Scores and chances are by candidate.

    Attributes:
        of_answer: For each answer in the votes, its candidate.
        examples, codes: For each candidate, its example and its label.
    """

    def __init__(self, votes: SparseVotes) -> None:
        self._truth = votes.truth
        pairs, self.of_answer = np.unique(
            votes.examples.astype(np.int64) * len(votes.labels) + votes.codes, return_inverse=True
        )
        self.examples, self.codes = np.divmod(pairs, len(votes.labels))
        self.is_true = votes.truth[self.examples] == self.codes

    def softmax(self, scores: NDArray[Any]) -> tuple[Floats, Floats]:
        """The chances, and each example's log normaliser. Beside the candidates, "none of these" scores 0."""
        top = np.zeros(len(self._truth))
        np.maximum.at(top, self.examples, scores)
        odds = np.exp(scores - top[self.examples])
        totals = np.bincount(self.examples, odds, len(top)) + np.exp(-top)
        return odds / totals[self.examples], top + np.log(totals)

    def anchored(self, scores: NDArray[Any]) -> Floats:
        """The chances, with the known truths certain."""
        return np.asarray(np.where(self._truth[self.examples] >= 0, self.is_true, self.softmax(scores)[0]))

    def likeliest(self, scores: Floats) -> Ints:
        codes, order = np.full(len(self._truth), ABSTAIN), np.argsort(scores, kind="stable")
        codes[self.examples[order]] = self.codes[order]
        return codes

    def chance_of(self, chances: Floats, codes: Ints) -> Floats:
        return np.asarray(
            np.bincount(self.examples, chances * (self.codes == codes[self.examples]), len(codes))
        )
