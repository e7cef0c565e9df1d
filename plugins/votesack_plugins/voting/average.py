"""The plain mean of the members' probabilities: the rule `average`, and the objective that scores it."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints, Members
from votesack_plugins.voting.tally import best_decision


class AverageRule(plugin.Rule):
    """The plain mean of the members' probabilities. An answer without any gives its label all of it."""

    kind: Literal["average"] = "average"
    labels: Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)]
    """Any other answer abstains. A tie goes to the first."""

    @model_validator(mode="after")
    def _labels_differ(self) -> Self:
        if len(set(self.labels)) < len(self.labels):
            raise ValueError("the labels must be distinct")
        return self

    def bind(self, panel: plugin.Panel) -> plugin.Policy:
        return _AveragePolicy(panel, self.labels)


def shares(answers: plugin.Answers, size: int) -> Floats:
    """Rows × labels: what each answer adds to the sum. An abstention adds nothing."""
    codes = np.where(answers.values < np.intp(size), answers.values, -1)
    chances = answers.distribution(size)
    return np.where(
        (np.isnan(chances[:, 0]) | (codes < 0))[:, np.newaxis], np.eye(size + 1, size)[codes], chances
    )


def averaged(sums: Floats) -> plugin.Verdicts:
    """The decisions, from the sums of the members' `shares`."""
    totals = sums.sum(axis=1)
    chances = np.divide(sums.T, totals, out=np.full(sums.T.shape, 1 / sums.shape[1]), where=totals > 0)
    return plugin.Verdicts(*best_decision(chances, totals > 0, [], tie=1e-9))


class _AveragePolicy(plugin.Policy):
    def __init__(self, panel: plugin.Panel, labels: Sequence[str]) -> None:
        super().__init__(panel)
        self.labels = labels
        self._codes = {label: code for code, label in enumerate(labels)}

    def step(self, answers: Mapping[str, votesack.Answer]) -> plugin.Ask | plugin.Verdict:
        if not answers:
            return plugin.Ask(self.panel.order)
        verdicts = self._decided(map(self._as_batch, answers.values()))
        assert verdicts.confidence is not None
        return plugin.Verdict([*self.labels, None][verdicts.values[0]], float(verdicts.confidence[0]))

    def probabilities(self, heard: Mapping[str, votesack.Answer]) -> Sequence[float] | None:
        chances = self._decided(map(self._as_batch, heard.values())).probabilities
        return None if chances is None else chances[0].tolist()

    def run(self, batch: plugin.Batch) -> plugin.Verdicts:
        return self._decided(batch.ask(name, np.arange(batch.examples)) for name in self.panel.order)

    def _decided(self, heard: Iterable[plugin.Answers]) -> plugin.Verdicts:
        return averaged(np.asarray(sum(shares(answers, len(self.labels)) for answers in heard)))

    def _as_batch(self, answer: votesack.Answer) -> plugin.Answers:
        given = answer.probabilities or {}
        listed = [self._codes.get(label, -1) for label in given]
        return plugin.Answers(
            np.array([self._codes.get(answer.label, -1)]), None, np.array([list(given.values())]), listed
        )


class Average(plugin.Objective):
    """The metric of the plain mean of the members' probabilities. It learns nothing but the members."""

    kind: Literal["average"] = "average"

    needs: ClassVar[tuple[str, ...]] = ("votes",)
    honours: ClassVar[tuple[str, ...]] = ("metric", "weights", "require")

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
            lambda member: shares(votes.answers(member).recoded(slots), len(labels))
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
        return AverageRule(labels=[self._votes.labels[code] for code in self._labels])

    def lone_rule(self, member: int) -> plugin.Rule:
        return self.rule([member])

    def _outcomes(self, members: Members) -> plugin.Outcomes:
        verdicts = averaged(np.asarray(sum(self._shares(int(member)) for member in sorted(members))))
        decisions = np.append(self._labels, -1)[verdicts.values]
        return plugin.Outcomes(
            self._votes.truth,
            decisions,
            self._votes.labels,
            self._weights,
            verdicts.probabilities,
            self._labels.tolist(),
        )
