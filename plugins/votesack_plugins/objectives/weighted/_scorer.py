"""Scores a subset by how well a weighted vote of its members explains the truth."""

import math
from collections import deque
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import ClassVar, NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints, Members
from votesack_plugins.objectives._notes import measured_on
from votesack_plugins.objectives.weighted._copies import Copies
from votesack_plugins.objectives.weighted._independence import error_factors, imagined_examples
from votesack_plugins.objectives.weighted._luck import FEW_EXAMPLES, are_weak, is_proven
from votesack_plugins.objectives.weighted._models import Model
from votesack_plugins.objectives.weighted._records import MOST_OWN_WEIGHTS
from votesack_plugins.objectives.weighted._rules import learned_rule
from votesack_plugins.objectives.weighted._softmax import ROUGH, Fit, fit

_GUESSES_AT_ONCE = 256
_CLEARLY_BETTER = 0.6
_ROWS_OF_A_LARGE_POOL = 1000
# In nats: what a member must explain to be worth having.
_MEMBER_PENALTY = 0.05
_NATS_PER_MISSING_ANSWER = 3.0
_ERRORS_THAT_TEST_AN_ENSEMBLE = 20
# The matrix products are small, and on a busy machine their threads mostly wait for each other.
one_thread = partial(ThreadpoolController().limit, limits=1, user_api="blas")


class Served(NamedTuple):
    rule: plugin.Rule
    accuracy: float
    value: float


class WeightedScorer(plugin.Scorer):
    basis = "measured"
    surrogate = "penalised log loss"
    capabilities: ClassVar[tuple[type, ...]] = (plugin.Screening,)
    metric: plugin.Metric

    def __init__(self, pool: votesack.Pool, goal: plugin.Goal, model: Model) -> None:
        super().__init__(pool)
        self.note, self.metric, self.max_size = measured_on(pool), goal.metric, model.max_size
        self._model, self._votes, self._by_accuracy = model, model.votes, goal.is_accuracy
        self._factors = error_factors(model.votes, model.records, model.records.accuracy)
        self._imagined = imagined_examples(model.records)
        self._fit = lru_cache(maxsize=100_000)(self._fitted)
        self._rule = lru_cache(maxsize=256)(self._learned)
        self._served = lru_cache(maxsize=256)(self._serve)
        # Only then are fits rough, and started from their neighbours, which moves their last digits.
        self._is_large = pool.examples >= _ROWS_OF_A_LARGE_POOL
        self._latest: deque[dict[int, float]] = deque(maxlen=30)
        self._lone = cache(self._alone)
        self._copies = Copies(model.votes)
        self._last_scored: tuple[int, ...] = ()

    def error(self, members: Members) -> float:
        distinct = self._last_scored = self._copies.distinct(members)
        return float(
            self._penalised(self._fit(distinct).value, len(members), self._factors[list(distinct)].prod())
            + self._shortfall(members)
        )

    def guesses_with(self, base: Members, candidates: Ints) -> Floats:
        distinct = near = self._copies.distinct(base)
        if not distinct and len(candidates) <= 64 and not self._is_large:
            return np.array([self.error([candidate]) for candidate in candidates])
        # A selector that drops members asks about parts of what it has just scored.
        last, most = self._last_scored, min(len(distinct) + 2, MOST_OWN_WEIGHTS)
        if len(last) <= most and set(distinct) <= set(last):
            near = last
        values = np.empty(len(candidates))
        with one_thread():
            for start in range(0, len(candidates), _GUESSES_AT_ONCE):
                batch = np.s_[start : start + _GUESSES_AT_ONCE]
                values[batch] = self._model.guesses(distinct, candidates[batch], self._fit_of, near)
        factors = self._factors[list(distinct)].prod() * self._factors[candidates]
        guesses = self._penalised(values, len(base) + 1, factors)
        taken = set(distinct)
        guesses[[self._copies.original(other) in taken for other in candidates.tolist()]] = guesses.max()
        if self.pool.quorum > 1:
            guesses += [self._shortfall([*base, candidate]) for candidate in candidates.tolist()]
        return guesses

    def accuracy(self, members: Members) -> float:
        return self._served(_key(members)).accuracy

    def value(self, members: Members) -> float:
        return self._served(_key(members)).value

    def rule(self, members: Members) -> plugin.Rule:
        return self._served(_key(members)).rule if len(members) == 1 else self._rule(_key(members))

    def lone_rule(self, member: int) -> plugin.Rule:
        """A bare label has no probabilities, so for a metric on those the member is calibrated."""
        return self.rule([member]) if self.metric.needs_probabilities else plugin.Vote()

    def lone_errors(self, members: Ints) -> Floats | None:
        if self._by_accuracy or self.metric.needs_probabilities or self.pool.quorum > 1:
            return None if self.metric.needs_probabilities else super().lone_errors(members)
        return np.array([self.metric.loss(self._lone(member).value) for member in members.tolist()])

    def prefers_single(self, best: Members, single: Members) -> bool:
        """The loss can prefer members that make the vote surer of itself, but no more often right."""
        can_be_mended = (
            1 - self.pool.accuracy[single[0]]
        ) * self.pool.examples >= _ERRORS_THAT_TEST_AN_ENSEMBLE
        loss_decides = self._is_large and self._by_accuracy and can_be_mended
        if loss_decides and self.error(best) < _CLEARLY_BETTER * self.error(single):
            return False
        if self._by_accuracy and self.pool.quorum == 1 and self._overrules_by_luck(best, int(single[0])):
            return True
        ours, theirs = (self.metric.loss(self.value(members)) for members in (best, single))
        had_chances = (
            self._is_large
            or (1 - self.accuracy(single)) * self.pool.examples >= _ERRORS_THAT_TEST_AN_ENSEMBLE
        )
        no_dearer = math.fsum(self.pool.cost[list(single)]) <= math.fsum(self.pool.cost[list(best)])
        return self.pool.quorum == 1 and (ours > theirs or (ours == theirs and had_chances and no_dearer))

    def _overrules_by_luck(self, members: Members, leader: int) -> bool:
        records, helpers = self._model.records, [member for member in members if member != leader]
        if records.examples >= FEW_EXAMPLES or any(map(self._model.details, members)):
            return False
        if not are_weak(self._votes, records, helpers, leader):
            return False
        ours = votesack.Ensemble.of(self.pool, members, self.rule(members)).right_on(self.pool)
        return not is_proven(ours, self._votes.codes[leader] == self._votes.truth)

    def _shortfall(self, members: Members) -> float:
        """The answers missing from a quorum. Each loses its example, which is worse than any usual loss."""
        if self.pool.quorum == 1:
            return 0.0
        sample = self._model.search
        answers = (self._votes.codes[np.ix_(np.asarray(members), sample.rows)] >= 0).sum(axis=0)
        missing = np.average((self.pool.quorum - answers).clip(0), weights=sample.counts)
        return _NATS_PER_MISSING_ANSWER * float(missing)

    def _penalised(self, values: float | Floats, size: int, independent_errors: float | Floats) -> Floats:
        total = values + _MEMBER_PENALTY * size + self._imagined * independent_errors
        return np.asarray(total / self._model.examples)

    def _fit_of(self, members: Members) -> Fit:
        return self._fit(self._copies.distinct(members))

    def _fitted(self, members: tuple[int, ...]) -> Fit:
        with one_thread():
            design = self._model.design(members)
            if not self._is_large or len(design.features) <= len(members):
                return fit(design)
            found = fit(design, self._start(members), tolerance=ROUGH)
        self._latest.append(dict(zip((-1, *members), found.weights.tolist(), strict=True)))
        return found

    def _start(self, members: Sequence[int]) -> Floats | None:
        """The weights of the most similar recent fit, scaled to say as much in all."""
        wanted = set(members)
        nearest = min(self._latest, key=lambda weights: len(wanted.symmetric_difference(weights)), default={})
        shared = [nearest[member] for member in members if member in nearest]
        if not shared:
            return np.append(0.9, np.full(len(members), 1.0)) if len(members) == 1 else None
        scale, usual = ((len(nearest) - 1) / len(members)) ** 0.4, sum(shared) / len(shared)
        return np.array([nearest[-1], *(nearest.get(member, usual) * scale for member in members)])

    def _learned(self, members: tuple[int, ...]) -> plugin.Rule:
        names = [self.pool.names[member] for member in members]
        with one_thread():
            return learned_rule(self._model, members, names, None if self._by_accuracy else self.metric)

    def _serve(self, members: tuple[int, ...]) -> Served:
        served = self._judged(members, self._rule(members))
        if len(members) > 1 or self.metric.needs_probabilities:
            return served
        alone = self._lone(members[0])
        lead = self.metric.loss(alone.value) - self.metric.loss(served.value)
        # Where they decide equally well, a rule that reads confidences still knows better when it is unsure.
        return served if lead > 1e-12 or (lead > -1e-12 and self._model.details(members[0])) else alone

    def _alone(self, member: int) -> Served:
        return self._judged([member], plugin.Vote())

    def _judged(self, members: Sequence[int], rule: plugin.Rule) -> Served:
        outcomes = votesack.Ensemble.of(self.pool, members, rule).outcomes(self.pool, self.metric)
        return Served(rule, outcomes.mean(outcomes.decisions == outcomes.truth), self.metric.value(outcomes))


def _key(members: Members) -> tuple[int, ...]:
    return tuple(sorted(map(int, members)))
