"""Puts a forecast in front of a policy: it reads the inputs, and hands on what they foretell."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Self

import numpy as np

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.rules._forecast import Forecast, Foreseen
from votesack_plugins.rules._score_table import Score, ScoreTable

# A line may foretell a chance beyond 0 or 1.
_LEAST_CHANCE = 0.02


def log_odds(skill: Floats) -> Floats:
    chance = skill.clip(_LEAST_CHANCE, 1 - _LEAST_CHANCE)
    # Rounded, so that examples which look alike tie exactly. The slope goes on beyond the clip.
    return np.asarray((np.log(chance / (1 - chance)) + skill - chance).round(9))


class Blend(plugin.Config):
    """Makes one confidence of a member's forecast skill and of its own confidence, if it gives one.

    confidence = weight · log odds(skill) + what `own` gives
    """

    weight: Score
    own: ScoreTable
    """With one row and one column."""

    def many(self, answers: plugin.Answers, skill: Floats) -> plugin.Answers:
        own = self.own.many(answers, np.zeros(len(skill), dtype=np.intp))[0]
        return replace(answers, confidence=self.weight * log_odds(skill) + own)

    def one(self, answer: votesack.Answer, skill: Floats) -> votesack.Answer:
        confidence = math.fsum([self.weight * log_odds(skill)[0], *self.own.one(answer, 0, ())])
        return replace(answer, confidence=confidence)


class ForecastPolicy(plugin.Policy):
    """A policy that goes by the forecast itself."""

    foreseen: Foreseen | None = None
    """For the one example of `step`, or for the batch of `run`."""

    def given(self, foreseen: Foreseen) -> Self:
        policy = copy.copy(self)
        policy.foreseen = foreseen
        return policy


class WithForecast(plugin.Policy):
    """The members in `blends` reach the inner policy with a confidence that the forecast has informed."""

    def __init__(
        self, inner: plugin.Policy, forecast: Forecast, blends: Mapping[str, Blend], *, reads_details: bool
    ) -> None:
        super().__init__(inner.panel)
        if not blends.keys() <= forecast.members.keys() == set(inner.panel.order):
            raise ValueError("the ensemble and its forecast must cover the same members")
        self.labels = inner.labels
        self.reads_details = reads_details
        self.input_featurizers = forecast.featurizers
        self._forecast = forecast
        self._blends = blends
        self._foreseen = forecast.of(None, 1)
        self._inner = _given(inner, self._foreseen)

    def for_example(self, inputs: plugin.Inputs) -> plugin.Policy:
        policy = copy.copy(self)
        policy._foreseen = self._forecast.of(inputs, 1)
        policy._inner = _given(self._inner, policy._foreseen)
        return policy

    def step(self, answers: Mapping[str, votesack.Answer]) -> plugin.Ask | plugin.Verdict:
        informed = {
            name: blend.one(answers[name], self._foreseen.skill(name))
            for name, blend in self._blends.items()
            if name in answers
        }
        return self._inner.step({**answers, **informed})

    def run(self, batch: plugin.Batch) -> plugin.Verdicts:
        foreseen = self._forecast.of(batch.inputs, batch.examples)
        return _given(self._inner, foreseen).run(_InformedBatch(batch, foreseen, self._blends))

    def summary(self, inputs: plugin.Inputs) -> Floats:
        return self._forecast.of(inputs, len(next(iter(inputs.columns.values())))).summary

    def serves_any_answer(self, answers: Mapping[str, votesack.Answer], name: str) -> bool:
        return self._inner.serves_any_answer(answers, name)

    def orders(self) -> Iterable[Sequence[str]]:
        return self._inner.orders()


def _given(policy: plugin.Policy, foreseen: Foreseen) -> plugin.Policy:
    return policy.given(foreseen) if isinstance(policy, ForecastPolicy) else policy


class _InformedBatch(plugin.Batch):
    def __init__(self, batch: plugin.Batch, foreseen: Foreseen, blends: Mapping[str, Blend]) -> None:
        self.examples = batch.examples
        self.metered = batch.metered
        self._batch = batch
        self._foreseen = foreseen
        self._blends = blends

    def ask(self, name: str, rows: Ints) -> plugin.Answers:
        answers = self._batch.ask(name, rows)
        blend = self._blends.get(name)
        return blend.many(answers, self._foreseen.skill(name)[rows]) if blend else answers

    def each(self, answers: plugin.Answers) -> list[votesack.Answer]:
        return self._batch.each(answers)

    def joined(self, verdicts: Sequence[plugin.Verdict]) -> plugin.Verdicts:
        return self._batch.joined(verdicts)
