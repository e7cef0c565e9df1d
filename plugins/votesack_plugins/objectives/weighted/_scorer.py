"""Scores a subset by how well a weighted vote of its members explains the truth. Lower is better.

    score = ( −log(likelihood · the weights' prior) of the subset's fitted vote      `_losses`
            + a small penalty for each member
            + pseudo-examples · the error under independence                         `_independence`
            + a penalty for each answer that a quorum lacks ) / the examples in the search's sample

The terms are in nats. `_penalties` holds all but the first, for exact scores and for guesses alike. The model
of the vote is in `votesack_plugins.evidence`. The score is no error rate: an example that nobody answers, for
one, costs only a guess. So `prefers_single` ends the search with a check of the decisions themselves.
"""

from typing import ClassVar

import numpy as np

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints, Members
from votesack_plugins.objectives._independence import error_factors, pseudo_examples
from votesack_plugins.objectives._learned import LearnedScorer, Lessons, ascending, one_thread
from votesack_plugins.objectives.weighted._losses import losses_for

# A tie-breaker, far below what a useful member gains. It keeps out those that add nothing.
_MEMBER_PENALTY = 0.05
# An example without its quorum is lost, so it counts like one whose truth was given a chance of 5%.
_MISSING_ANSWER_PENALTY = 3.0


class WeightedScorer(LearnedScorer):
    surrogate = "penalised log loss"
    capabilities: ClassVar[tuple[type, ...]] = (plugin.Screening,)

    def __init__(self, pool: votesack.Pool, goal: plugin.Goal, lessons: Lessons) -> None:
        super().__init__(pool, goal, lessons)
        model = lessons.model
        self._losses = losses_for(pool, model)
        self.max_size = self._losses.max_size
        self._error_factors = error_factors(model.votes, model.records, model.records.accuracy)
        self._pseudo_examples = pseudo_examples(model.records)

    def error(self, members: Members) -> float:
        """The score."""
        with one_thread():
            loss = self._losses.of(self._losses.subset(members))
        return float(loss + self._penalties(np.array([ascending(members)]))[0]) / self._losses.examples

    def guesses_with(self, base: Members, candidates: Ints) -> Floats:
        """The score, roughly, with each one of the candidates."""
        if not len(candidates):
            return np.empty(0)
        with one_thread():
            losses = self._losses.guesses(self._losses.subset(base), candidates)
        subsets = np.empty((len(candidates), len(base) + 1), dtype=np.intp)
        subsets[:, :-1] = base
        subsets[:, -1] = candidates
        return np.asarray((losses + self._penalties(subsets)) / self._losses.examples)

    def _penalties(self, subsets: Ints) -> Floats:
        """In nats, for each row of members."""
        return np.asarray(
            _MEMBER_PENALTY * subsets.shape[1]
            + self._pseudo_examples * self._independent_errors(subsets)
            + _MISSING_ANSWER_PENALTY * self._missing_answers(subsets)
        )

    def _independent_errors(self, subsets: Ints) -> Floats:
        """A copy counts once."""
        members = np.sort(self._losses.original[subsets], axis=1)
        factors = self._error_factors[members]
        factors[:, 1:][members[:, 1:] == members[:, :-1]] = 1
        return np.asarray(factors.prod(axis=1))

    def _missing_answers(self, subsets: Ints) -> Floats:
        """From the quorum, over the sample."""
        if self.pool.quorum == 1:
            return np.zeros(len(subsets))
        sample = self._losses.sample
        answered = {
            member: self._model.answers(member).values.take(sample.rows) >= 0 for member in np.unique(subsets)
        }
        answers = np.array([sum(answered[member] for member in subset) for subset in subsets])
        missing = (self.pool.quorum - answers).clip(0)
        return np.asarray(np.average(missing, axis=1, weights=sample.counts) * self._losses.examples)
