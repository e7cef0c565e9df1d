"""Scores a subset by how well a weighted vote of its members explains the truth."""

import hashlib
import math
from functools import lru_cache, partial

import numpy as np
from threadpoolctl import ThreadpoolController

import votesack
from votesack import Floats, Ints, Members
from votesack_plugins.objectives._notes import measured_on
from votesack_plugins.objectives.weighted._closed import ClosedModel
from votesack_plugins.objectives.weighted._independence import error_factors, imagined_examples
from votesack_plugins.objectives.weighted._open import OpenModel
from votesack_plugins.objectives.weighted._records import Records
from votesack_plugins.objectives.weighted._softmax import Fit, fit

_MOST_CLOSED_LABELS = 32
_GUESSES_AT_ONCE = 256
# In nats: what a member must explain to be worth having.
_MEMBER_PENALTY = 0.05
_ERRORS_THAT_TEST_AN_ENSEMBLE = 20
# The matrix products are small, and on a busy machine their threads mostly wait for each other.
_one_thread = partial(ThreadpoolController().limit, limits=1, user_api="blas")


class WeightedScorer(votesack.Scorer):
    basis = "measured"
    surrogate = "penalised log loss"
    capabilities = (votesack.Screening,)

    def __init__(self, pool: votesack.Pool, *, per_label: bool) -> None:
        super().__init__(pool)
        assert pool.votes is not None
        self.note = measured_on(pool)
        self._votes = pool.votes
        records = Records(pool.votes)
        self._model = _model_for(pool.votes, records, per_label)
        self.max_size = self._model.max_size
        self._factors = error_factors(pool.votes, records)
        self._imagined = imagined_examples(records, pool.examples)
        self._fit = lru_cache(maxsize=100_000)(self._fitted)
        self._served = lru_cache(maxsize=256)(self._serve)
        self._fingerprint = lru_cache(maxsize=None)(
            lambda member: hashlib.sha256(self._votes.codes[member].data).digest()
        )

    def error(self, members: Members) -> float:
        distinct = self._distinct(members)
        return float(
            self._penalised(self._fit(distinct).value, len(members), self._factors[list(distinct)].prod())
        )

    def guesses_with(self, base: Members, candidates: Ints) -> Floats:
        distinct = self._distinct(base)
        if not distinct and len(candidates) <= 64:
            return np.array([self.error([candidate]) for candidate in candidates])
        batches = np.array_split(candidates, -(-len(candidates) // _GUESSES_AT_ONCE))
        weights = self._fit(distinct).weights
        with _one_thread():
            values = np.concatenate([self._model.guesses(distinct, weights, batch) for batch in batches])
        factors = self._factors[list(distinct)].prod() * self._factors[candidates]
        guesses = self._penalised(values, len(base) + 1, factors)
        taken = {self._fingerprint(member) for member in distinct}
        guesses[[self._fingerprint(candidate) in taken for candidate in candidates.tolist()]] = guesses.max()
        return guesses

    def accuracy(self, members: Members) -> float:
        return self._served(tuple(sorted(map(int, members))))[1]

    def rule(self, members: Members) -> votesack.Vote:
        return self._served(tuple(sorted(map(int, members))))[0]

    def prefers_single(self, best: Members, single: Members) -> bool:
        """The loss can prefer members that make the vote surer of itself, but no more often right."""
        ours, theirs = self.accuracy(best), self.accuracy(single)
        had_chances = (1 - theirs) * self.pool.examples >= _ERRORS_THAT_TEST_AN_ENSEMBLE
        no_dearer = math.fsum(self.pool.cost[list(single)]) <= math.fsum(self.pool.cost[list(best)])
        return ours < theirs or (ours == theirs and had_chances and no_dearer)

    def _penalised(self, values: float | Floats, size: int, independent_errors: float | Floats) -> Floats:
        total = values + _MEMBER_PENALTY * size + self._imagined * independent_errors
        return np.asarray(total / self._model.examples)

    def _distinct(self, members: Members) -> tuple[int, ...]:
        """A copy adds nothing, and must not seem to by sharing a penalised weight."""
        by_votes = {self._fingerprint(int(member)): int(member) for member in members}
        # Ordered by their votes, so that swapping in a copy changes no rounding, and cost decides.
        return tuple(by_votes[key] for key in sorted(by_votes))

    def _fitted(self, members: tuple[int, ...]) -> Fit:
        with _one_thread():
            return fit(self._model.design(members))

    def _serve(self, members: tuple[int, ...]) -> tuple[votesack.Vote, float]:
        with _one_thread():
            rule = self._model.rule(members, [self.pool.names[member] for member in members])
        accuracy = float(votesack.Ensemble.of(self.pool, members, rule).right_on(self.pool).mean())
        if len(members) == 1 and accuracy <= self.pool.accuracy[members[0]]:
            return votesack.Vote(), float(self.pool.accuracy[members[0]])
        return rule, accuracy


def _model_for(votes: votesack.Votes, records: Records, per_label: bool) -> ClosedModel | OpenModel:
    # Large pools are searched on their first rows, so those must be a fair sample.
    rows = np.random.default_rng(0).permutation(len(votes.truth))
    as_truth = np.bincount(votes.truth, minlength=len(votes.labels))
    as_vote = np.zeros(len(votes.labels) + 1, dtype=bool)
    for answers in votes.codes:
        as_vote[answers] = True
    labels, closed = np.flatnonzero(as_vote[:-1] | (as_truth > 0)), False
    if len(labels) > _MOST_CLOSED_LABELS:
        # Few truths among many answers: the others are noise, unless new truths still keep turning up.
        labels, closed = np.flatnonzero(as_truth), True
    unsettled = closed and np.count_nonzero(as_truth == 1) > 0.01 * len(rows)
    if unsettled or not 2 <= len(labels) <= _MOST_CLOSED_LABELS:
        return OpenModel(votes, records, rows)
    labels = labels[np.argsort(-as_truth[labels], kind="stable")]
    return ClosedModel(votes, records, labels, rows, closed=closed, per_label=per_label)
