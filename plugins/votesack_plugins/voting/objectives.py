"""The objectives that vote on recorded examples: a learned weighted vote, and the plain average."""

from functools import lru_cache
from typing import ClassVar, Literal

import numpy as np

import votesack
from votesack import plugin
from votesack.plugin import Ints, Members
from votesack_plugins.voting import average_rule as average


class Weighted(plugin.Objective):
    """A vote with learned, regularised weights: per member, and per label where the data support it.

    With a `mean_budget`, it hands over to the learner `cascade`. docs/weighted.md has the method.
    """

    kind: Literal["weighted"] = "weighted"
    per_label: bool = True
    """Whether a member's weight may depend on the label. Without it, each member has one weight."""

    needs: ClassVar[tuple[str, ...]] = ("votes",)
    honours: ClassVar[tuple[str, ...]] = ("metric", "weights", "quorum", "groups", "inputs")
    survives_fork: ClassVar[bool] = True

    def bind(self, pool: votesack.Pool) -> plugin.Scorer:
        return self.bind_for(pool, plugin.Goal())

    def bind_for(self, pool: votesack.Pool, goal: plugin.Goal) -> plugin.Scorer:
        from votesack_plugins.voting.learned import LearnedVotes
        from votesack_plugins.voting.scorer import WeightedScorer

        return WeightedScorer(pool, goal, LearnedVotes(self.decline, pool, goal, per_label=self.per_label))

    def under_mean_budget(self) -> plugin.Learner:
        return plugin.Learner.of({"kind": "cascade", "per_label": self.per_label})


class Average(plugin.Objective):
    """The metric of the plain mean of the members' probabilities. It learns nothing but the members."""

    kind: Literal["average"] = "average"

    needs: ClassVar[tuple[str, ...]] = ("votes",)
    honours: ClassVar[tuple[str, ...]] = ("metric", "weights")

    def bind(self, pool: votesack.Pool) -> plugin.Scorer:
        return self.bind_for(pool, plugin.Goal())

    def bind_for(self, pool: votesack.Pool, goal: plugin.Goal) -> plugin.Scorer:
        assert pool.votes is not None
        if (labels := pool.votes.closed_labels()) is None:
            raise self.decline("it needs a closed set of labels")
        return _AverageScorer(pool, goal.metric, labels)


class _AverageScorer(plugin.Scorer):
    basis = "measured"

    def __init__(self, pool: votesack.Pool, metric: plugin.Metric, labels: Ints) -> None:
        super().__init__(pool)
        assert pool.votes is not None
        votes = self._votes = pool.votes
        self.note = plugin.measured_on(pool)
        self.metric = self._metric = metric
        self._labels = labels
        slots = np.full(len(votes.labels) + 1, -1)
        slots[labels] = np.arange(len(labels))
        self._shares = lru_cache(maxsize=64)(
            lambda member: average.shares(votes.answers(member).recoded(slots), len(labels))
        )
        self._weights = np.ones(pool.examples) if pool.weights is None else pool.weights

    def error(self, members: Members) -> float:
        return self._metric.loss(self.value(members))

    def value(self, members: Members) -> float:
        return self._metric.value(self._outcomes(members))

    def accuracy(self, members: Members) -> float:
        outcomes = self._outcomes(members)
        return outcomes.mean(outcomes.decisions == outcomes.truth)

    def rule(self, members: Members) -> plugin.Rule:
        return average.Average(labels=[self._votes.labels[code] for code in self._labels])

    def lone_rule(self, member: int) -> plugin.Rule:
        return self.rule([member])

    def _outcomes(self, members: Members) -> plugin.Outcomes:
        verdicts = average.averaged(np.asarray(sum(self._shares(int(member)) for member in sorted(members))))
        decisions = np.append(self._labels, -1)[verdicts.values]
        return plugin.Outcomes(
            self._votes.truth,
            decisions,
            self._votes.labels,
            self._weights,
            verdicts.probabilities,
            self._labels.tolist(),
        )
