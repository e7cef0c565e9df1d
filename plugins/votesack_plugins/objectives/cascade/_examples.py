"""The rows that a cascade learns from: what each member says and costs there, and what a decision earns.

    reward = TEACHER_SHARE · (the decision's worth according to a teacher) + the rest · (its recorded worth)

The teacher is the vote of the pool's best members together. Recorded hits alone are too noisy to regress on,
and the teacher alone has its blind spots. Evidence depends on an example's answers alone, as it does
when served: leaving the example out of its own tables would leak its truth into the stopping rule.
"""

import math
from collections.abc import Iterable
from functools import cache, cached_property, partial

import numpy as np
from numpy.typing import NDArray

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins._memo import memoised
from votesack_plugins.evidence._model import Model
from votesack_plugins.evidence._subset_votes import SubsetVotes, own_table
from votesack_plugins.rules._batch_accumulators import Standing
from votesack_plugins.rules._graph import lottery_ticket
from votesack_plugins.rules._score_table import Table
from votesack_plugins.rules._subset_vote import Evidence

# More members hardly change the teacher. Any share from 0.3 to 0.85 does about as well.
_TEACHER_SIZE, _TEACHER_SHARE = 12, 0.6
# Past this, more rows no longer move a threshold. Rows × labels bound the memory, at 12 MB for a member.
_MOST_ROWS, _MOST_CELLS = 30_000, 1_500_000
# Room for the teacher and a shortlist.
_MEMBERS_CACHED = 24
# Keeps the logarithm of a probability finite.
_LEAST_CHANCE = 1e-6


class Examples:
    """They are in a fixed random order, so the first so many are a sample too.

    Attributes:
        counts: What each counts for, in independent examples.
        gains: Truths × decisions; empty if the likeliest label serves the metric.
    """

    def __init__(self, pool: votesack.Pool, model: Model, goal: plugin.Goal) -> None:
        self.pool = pool
        self.labels = model.labels
        self.votes = SubsetVotes(model, pool.names)
        self._model = model
        self._by_likelihood = goal.metric.needs_probabilities
        self.rows = model.records.rows[: min(_MOST_ROWS, _MOST_CELLS // max(len(model.labels), 1))]
        weights = model.records.weights
        self.counts: Floats = np.ones(len(self.rows)) if weights is None else weights[self.rows]
        self.truth = model.truth[self.rows]

        self.table = cache(partial(own_table, model))
        self.evidence = memoised(self._evidence, _MEMBERS_CACHED)
        self.is_missing = memoised(self._is_missing)
        self.costs = memoised(self._costs)
        self.tickets = memoised(self._tickets)

        self._ranks = np.argsort(np.lexsort((pool.name_rank, -pool.accuracy))).tolist()
        self._teachers = self.best_first(range(len(pool)))[:_TEACHER_SIZE]
        self._candidates, self._chances = self._teachers_view()
        self.gains: Table = []
        if not goal.is_accuracy:
            gains = goal.metric.gains(self._chances.T, self.counts, model.labels)
            self.gains = [] if gains is None else (gains / (np.ptp(gains) or 1)).round(8).tolist()

    def best_first(self, members: Iterable[int]) -> list[int]:
        return sorted(members, key=self._ranks.__getitem__)

    def mean(self, values: Floats) -> float:
        """Of a figure for each of the first so many."""
        counts = self.counts[: len(values)]
        return float(values @ counts / counts.sum())

    def standard_error(self, values: Floats) -> float:
        return math.sqrt(self.mean((values - self.mean(values)) ** 2) / self.counts[: len(values)].sum())

    def rewards(self, standing: Standing) -> Floats:
        """For decisions on the first so many."""
        decisions = standing.decision
        first = np.s_[..., : len(decisions)]
        if self._candidates is not None:
            believed = ((self._candidates[first] == decisions) * self._chances[first]).sum(axis=0)
            return np.asarray(_blend(believed, decisions == self.truth[first]))
        worth = self._worth[first]
        if self._by_likelihood:
            return np.asarray(np.einsum("kr,rk->r", worth, np.log(standing.probabilities + _LEAST_CHANCE)))
        return np.asarray(worth[decisions, np.arange(len(decisions))])

    @cached_property
    def _worth(self) -> Floats:
        """Decisions × examples, with a last row for no decision. For a likelihood: each label's chance."""
        belief = _blend(self._chances, self.truth == np.arange(len(self.labels))[:, np.newaxis])
        if self._by_likelihood:
            return belief
        if not self.gains:
            return np.vstack([belief, np.zeros(len(self.rows))])
        worth = np.transpose(self.gains) @ belief
        return np.vstack([worth, worth.min(axis=0)])

    def _teachers_view(self) -> tuple[Ints | None, Floats]:
        """The candidate answers, among open labels; and the slots × examples probabilities."""
        vote = self.votes.fitted(self._teachers)
        heard = {self.pool.names[member]: self.evidence(member) for member in self._teachers}
        if self.labels:
            return None, vote.many(heard, []).probabilities.T
        candidates, scores = vote.among_open(heard).candidates()
        return candidates, np.exp(scores - np.logaddexp.reduce(scores, axis=0, initial=vote.bias[0]))

    def _evidence(self, member: int) -> Evidence:
        return Evidence.of(self.table(member), self._model.answers(member).take(self.rows))

    def _is_missing(self, member: int) -> NDArray[np.bool_]:
        return self.evidence(member).codes < 0

    def _tickets(self, member: int) -> Floats:
        codes, places = np.unique(self.evidence(member).codes, return_inverse=True)
        labels = self._model.votes.labels
        return np.array([lottery_ticket(labels[code] if code >= 0 else None) for code in codes])[places]

    def _costs(self, member: int) -> Floats:
        """2 × examples: what could be foreseen, and what was recorded. Both have the member's mean cost.

        A call's own cost is not known before it is made. Regressed on, a heavy tail would pass for a pattern.
        But hard examples often do cost more, so the forecast is a line in the difficulty.
        """
        usual = self.pool.mean_cost[member]
        recorded = self._model.votes.answers(member).cost
        if recorded is not None:
            recorded = np.nan_to_num(recorded[self.rows], nan=self.pool.cost[member])
        if recorded is None or not self.mean(recorded):
            return np.full((2, len(self.rows)), usual)
        foreseen = np.maximum(self.mean(recorded) + self._credible_slope(recorded) * self._difficulty, 0)
        return np.array([costs * usual / self.mean(costs) for costs in (foreseen, recorded)])

    @cached_property
    def _difficulty(self) -> Floats:
        """The share of the teachers that are wrong, centred."""
        wrong = np.mean([self.evidence(member).codes != self.truth for member in self._teachers], axis=0)
        return np.asarray(wrong - self.mean(wrong))

    def _credible_slope(self, costs: Floats) -> float:
        """On the difficulty, shrunk by its own noise as James and Stein do."""
        products = (costs - self.mean(costs)) * self._difficulty
        covariance, noise = self.mean(products), self.standard_error(products)
        if abs(covariance) <= noise:
            return 0.0
        return covariance * (1 - (noise / covariance) ** 2) / self.mean(self._difficulty**2)


def _blend(believed: Floats, recorded: Floats) -> Floats:
    return np.asarray(_TEACHER_SHARE * believed + (1 - _TEACHER_SHARE) * recorded)
