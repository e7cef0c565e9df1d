"""The rule `average`: the plain mean of the members' probabilities."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

import votesack
from votesack import plugin
from votesack.plugin import Floats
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


Average = AverageRule  # MOVED
