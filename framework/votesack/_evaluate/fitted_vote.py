"""A weighted vote that is fitted to the known truths alone: a conditional logit.

    P(label | answers) ∝ exp(Σ (shared + own_m)), over the members m that gave the label

It models the truth given all answers, so members that repeat each other share one weight between them.
"""

import numpy as np

from votesack._data.examples import SparseVotes
from votesack._data.types import Floats, Ints
from votesack._evaluate.candidates import Candidates
from votesack._evaluate.dawid_skene import Posterior

# Standard deviations of the prior, in log odds. With few truths it stays near the plain majority.
_SHARED, _OWN = 2.0, 0.7
_FOLDS = 5


class FittedVote:
    def __init__(self, votes: SparseVotes, members: int) -> None:
        self._votes, self._members = votes, members
        self._known = votes.take(np.flatnonzero(votes.truth >= 0))

    def cross_validated(self) -> Ints:
        """The label for each known example, from weights that were fitted without it."""
        count = len(self._known.truth)
        fold_of = np.random.default_rng(0).permutation(count) % _FOLDS
        labels = np.empty(count, dtype=np.intp)
        for fold in range(_FOLDS):
            weights = self._weights(self._known.take(np.flatnonzero(fold_of != fold)))
            held_out = self._known.take(np.flatnonzero(fold_of == fold))
            candidates = Candidates(held_out)
            labels[fold_of == fold] = candidates.likeliest(_scores(held_out, candidates, weights))
        return labels

    def posterior(self) -> Posterior:
        votes, candidates = self._votes, Candidates(self._votes)
        chances = candidates.anchored(_scores(votes, candidates, self._weights(self._known)))
        codes = candidates.likeliest(chances)
        right = chances[candidates.of_answer]
        return Posterior.of(votes, self._members, codes, candidates.chance_of(chances, codes), right)

    def _weights(self, votes: SparseVotes) -> Floats:
        from scipy.optimize import minimize

        candidates = Candidates(votes)
        precision = np.array([_SHARED, *[_OWN] * self._members]) ** -2

        def loss_and_gradient(terms: Floats) -> tuple[float, Floats]:
            scores = _scores(votes, candidates, terms[0] + terms[1:])
            chances, log_normalisers = candidates.softmax(scores)
            loss = log_normalisers.sum() - scores @ candidates.is_true + precision @ terms**2 / 2
            residuals = (chances - candidates.is_true)[candidates.of_answer]
            by_member = np.bincount(votes.members, residuals, self._members)
            return loss, np.append(by_member.sum(), by_member) + precision * terms

        terms = minimize(loss_and_gradient, np.zeros(len(precision)), jac=True, method="L-BFGS-B").x
        return np.asarray(terms[0] + terms[1:])


def _scores(votes: SparseVotes, candidates: Candidates, weights: Floats) -> Floats:
    return np.bincount(candidates.of_answer, weights[votes.members]).astype(float)
