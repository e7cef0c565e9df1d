"""How the examples stand after any set of members has answered, and what stopping there would earn.

The reward is part the recorded hit, and part its chance according to a teacher: the vote of the pool's best
members together. Hits alone are too noisy to place a threshold, and the teacher alone has its blind spots.
"""

from collections.abc import Sequence
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.evidence._closed import ClosedModel
from votesack_plugins.evidence._model import Model
from votesack_plugins.evidence._open import OpenModel
from votesack_plugins.evidence._softmax import Floats32, fit
from votesack_plugins.objectives.weighted._stopping import Stage
from votesack_plugins.rules.cascade import stopping_score

_TEACHER_SIZE = 12
_TEACHER_SHARE = 0.6
_ROWS_TO_FIT = 1500
# In nats: the gain at which a stage's fit ends.
_ROUGH = 1.0


class Stages:
    def __init__(self, pool: votesack.Pool, model: Model, metric: plugin.Metric | None, rows: Ints) -> None:
        """`metric` is None for accuracy."""
        self._pool, self._model, self.rows = pool, model, rows
        self._by_likelihood = bool(metric and metric.needs_probabilities)
        weights = np.ones(len(rows)) if pool.weights is None else pool.weights[rows]
        self.weights = weights / weights.sum()
        self.cost = cache(self._cost)
        self.answered = cache(lambda member: ~np.isin(rows, model.unanswered([member], rows)))
        self._fair, self._plain = (
            lru_cache(maxsize=64)(partial(self._evidence, left_out=left_out)) for left_out in (True, False)
        )
        self.of = lru_cache(maxsize=max(50, 10_000_000 // len(rows)))(self._stage)
        teachers = sorted(np.argsort(-model.records.right, kind="stable")[:_TEACHER_SIZE].tolist())
        candidates, chances = self._forecast(teachers, len(rows))
        self.gains = metric.gains(chances.T.astype(float), weights, model.labels) if metric else None
        if self.gains is not None:
            self.gains = (self.gains / max(np.ptp(self.gains), 1e-300)).round(8)
        truth = model.truth[rows]
        self._teacher, self._truth = (candidates, _TEACHER_SHARE * chances), truth
        if candidates is None:
            self._belief = _TEACHER_SHARE * chances + np.float32(1 - _TEACHER_SHARE) * (
                truth == np.arange(len(chances))[:, np.newaxis]
            )
            self._worth = self._belief if self.gains is None else self.gains.T @ self._belief

    def judged(self, decisions: Ints, confidence: Floats, probabilities: NDArray[Any] | None) -> Stage:
        """For a rule's own decisions, with probabilities as rows × labels."""
        candidates, chances = self._teacher
        if candidates is not None:
            reward = ((candidates == decisions) * chances[:-1]).sum(axis=0) + (1 - _TEACHER_SHARE) * (
                decisions == self._truth
            )
            reward = reward * (decisions >= 0)
        elif self._by_likelihood and probabilities is not None:
            reward = np.einsum("kr,rk->r", self._belief, np.log(probabilities + 1e-6))
        else:
            reward = np.where(decisions >= 0, self._worth[decisions, np.arange(len(decisions))], self._worst)
        return Stage(stopping_score(confidence, probabilities, self.gains), reward * self.weights)

    @cached_property
    def _worst(self) -> Floats | float:
        return 0.0 if self.gains is None else np.asarray(self._worth.min(axis=0))

    def _stage(self, members: frozenset[int]) -> Stage:
        ordered = sorted(members)
        candidates, chances = self._forecast(ordered, min(_ROWS_TO_FIT, len(self.rows)))
        rows, heard = np.arange(len(self.rows)), np.any([self.answered(member) for member in ordered], axis=0)
        if candidates is not None:
            leader = chances[:-1].argmax(axis=0) if len(candidates) else 0 * rows
            decisions = candidates[leader, rows] if len(candidates) else leader - 1
            return self.judged(decisions, chances[leader, rows].astype(float), None)
        decisions = (chances if self.gains is None else self.gains.T @ chances).argmax(axis=0)
        return self.judged(np.where(heard, decisions, -1), chances[decisions, rows].astype(float), chances.T)

    def _forecast(self, members: Sequence[int], fitted_on: int) -> tuple[Ints | None, Floats32]:
        """Among open labels the candidate answers, and the slots × rows probabilities."""
        model, sample = self._model, self._model.records.sample(fitted_on)
        if isinstance(model, OpenModel):
            weights = fit(model.slotted(members, sample)[1], tolerance=_ROUGH).weights
            candidates, design = model.slotted(members, model.records.sample(len(self.rows)))
            return candidates, design.loss(weights)[1]
        # Leave-one-out evidence leaks the row's label, so thresholds use the plain evidence.
        design = model.design_of((self._fair(member)[:, :fitted_on] for member in members), sample)
        weights = fit(design, tolerance=_ROUGH).weights
        scores = np.float32(weights[0]) * model.bias.astype(np.float32)[:, np.newaxis]
        for member, weight in zip(members, weights[1:].astype(np.float32), strict=True):
            scores = scores + weight * self._plain(member)
        chances = np.exp(scores - scores.max(axis=0))
        return None, chances / chances.sum(axis=0)

    def _evidence(self, member: int, *, left_out: bool) -> Floats32:
        assert isinstance(self._model, ClosedModel)
        return self._model.evidence([member], self.rows, left_out=left_out)

    def _cost(self, member: int) -> Floats:
        """Scaled to the member's mean on all examples, so that a sample does not misjudge what fits."""
        own, usual = self._model.votes.answers(member).cost, self._pool.cost[member]
        costs = self.weights * (usual if own is None else np.nan_to_num(own[self.rows], nan=usual))
        return np.asarray(costs * (self._pool.mean_cost[member] / costs.sum()) if costs.any() else costs)
