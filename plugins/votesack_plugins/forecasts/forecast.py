"""What the inputs foretell about an example before anyone is asked, as it is saved and served.

    traits  = Σ over the inputs of ( its features · its weights )
    skill_m = mean skill + skill_by_trait · traits
    cost_m  = mean cost · ( 1 + cost_by_trait · traits ), give or take the example's lottery ticket

A wide input has several sets of weights, each fitted without the examples whose hash picks it. So the
examples that it was learned from get forecasts like those of new ones, and a budget met there holds later.
"""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import blake2b
from typing import Annotated, Self
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import Field, NonNegativeInt, model_validator

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.voting.tally import Score, ScoreTable

LARGEST_WEIGHT = 999
"""Weights are whole numbers up to this, which keeps the file small."""
# As a part of the mean cost. A line may foretell a call that is free, or that pays.
_LEAST_COST = 0.05
# A ticket moves all costs by up to this part. That only ranks examples which look alike.
_COST_JITTER = 0.01
# Bounds the memory that features take.
_ROWS_AT_ONCE = 5_000

_Weight = Annotated[int, Field(ge=-LARGEST_WEIGHT, le=LARGEST_WEIGHT)]


class Regression(plugin.Config):
    """What one input adds to the traits. It adds nothing if it is only there to draw lots."""

    featurizer: plugin.Featurizer
    traits: list[NonNegativeInt] = Field(default=[])
    scales: list[Score] = Field(default=[])
    """For each of those traits, what a weight of 1 stands for."""
    weights: list[list[list[_Weight]]] = Field(default=[], repr=False)
    """Sets × those traits × features."""

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        lengths = {len(own) for by_trait in self.weights for own in by_trait}
        counts = {len(self.scales), len(set(self.traits)), *map(len, self.weights)}
        if counts != {len(self.traits)} or len(lengths) != bool(self.traits):
            raise ValueError("each trait needs a scale, and in each set a weight for each feature")
        return self

    def of(self, column: plugin.InputColumn, tickets: Floats) -> Floats:
        """Examples × its traits."""
        features, weights = self.featurizer.transform(column), self._scaled.weights
        if features.shape != (len(column), weights.shape[1]):
            raise votesack.VotesackError(
                f"its featurizer gave {features.shape[1]} features, but there are {weights.shape[1]} weights"
            )
        sets = set_of(tickets, len(weights))
        if isinstance(features, plugin.SparseFeatures):
            terms = weights[sets[features.rows], features.columns].T * features.values
            return np.column_stack([np.bincount(features.rows, own, len(column)) for own in terms])
        traits = np.empty((len(column), len(self.traits)))
        for place in set(sets.tolist()):
            traits[sets == place] = features[sets == place] @ weights[place]
        return traits

    @cached_property
    def _scaled(self) -> "_Scaled":
        return _Scaled(np.ascontiguousarray(np.transpose(self.weights, (0, 2, 1)) * self.scales))


@dataclass(frozen=True, eq=False)
class _Scaled:
    """Keeps the array from being compared when two rules are."""

    weights: Floats
    """Sets × features × traits."""


class MemberForecast(plugin.Config):
    """One member's forecast."""

    skill: Score
    skill_by_trait: list[Score] = Field(default=[])
    cost: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    cost_by_trait: list[Score] = Field(default=[])


@dataclass(frozen=True, eq=False)
class Foreseen:
    """The forecast for some examples."""

    traits: Floats
    """Examples × traits."""
    tickets: Floats
    """From 0 to 1."""
    members: dict[str, MemberForecast]

    @property
    def summary(self) -> Floats:
        """Examples × (the traits, and then the ticket)."""
        return np.column_stack([self.traits, self.tickets])

    def skill(self, name: str) -> Floats:
        member = self.members[name]
        return np.asarray(member.skill + self.traits @ member.skill_by_trait)

    def cost(self, name: str) -> Floats:
        member = self.members[name]
        relative = np.maximum(1 + self.traits @ member.cost_by_trait, _LEAST_COST)
        return np.asarray(member.cost * relative * (1 + _COST_JITTER * (self.tickets - 0.5)))

    def take(self, rows: Ints | slice) -> "Foreseen":
        return Foreseen(self.traits[rows], self.tickets[rows], self.members)


# A search judges many rules on the same examples, and all of them share their regressions.
_LATEST: WeakKeyDictionary[plugin.Inputs, tuple[dict[str, Regression], Floats, Floats]] = WeakKeyDictionary()


class Forecast(plugin.Config):
    inputs: dict[str, Regression] = Field(default={})
    lots: str | None = None
    """The input whose hash is an example's ticket."""
    members: Annotated[dict[str, MemberForecast], Field(min_length=1)]

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        lengths = {
            len(loadings)
            for own in self.members.values()
            for loadings in (own.skill_by_trait, own.cost_by_trait)
        }
        if len(lengths) > 1 or any(
            max(own.traits, default=-1) >= self.traits for own in self.inputs.values()
        ):
            raise ValueError("each member needs a figure for each trait")
        if self.lots is not None and self.lots not in self.inputs:
            raise ValueError("lots must be drawn from one of the inputs")
        return self

    @property
    def traits(self) -> int:
        return len(next(iter(self.members.values())).skill_by_trait)

    @property
    def featurizers(self) -> dict[str, plugin.Featurizer]:
        return {name: own.featurizer for name, own in self.inputs.items()}

    def about(self, names: list[str]) -> "Forecast":
        return self.model_copy(update={"members": {name: self.members[name] for name in names}})

    def of(self, inputs: plugin.Inputs | None, examples: int) -> Foreseen:
        if inputs is None or not self.inputs:
            return Foreseen(np.zeros((examples, self.traits)), np.full(examples, 0.5), self.members)
        if (summary := inputs.summary) is not None:
            return Foreseen(summary[:, :-1], summary[:, -1], self.members)
        latest = _LATEST.get(inputs)
        if latest is None or latest[0] is not self.inputs:
            latest = _LATEST[inputs] = (self.inputs, *self._traits_and_tickets(inputs, examples))
        return Foreseen(latest[1], latest[2], self.members)

    def _traits_and_tickets(self, inputs: plugin.Inputs, examples: int) -> tuple[Floats, Floats]:
        tickets = np.full(examples, 0.5) if self.lots is None else tickets_of(inputs.columns[self.lots])
        traits = np.zeros((examples, self.traits))
        for name, regression in self.inputs.items():
            for start in range(0, examples if regression.traits else 0, _ROWS_AT_ONCE):
                rows = slice(start, start + _ROWS_AT_ONCE)
                try:
                    traits[rows, regression.traits] += regression.of(
                        inputs.columns[name][rows], tickets[rows]
                    )
                except votesack.VotesackError as error:
                    raise votesack.VotesackError(f"the input {name!r}: {error}") from None
        return traits, tickets


def tickets_of(column: plugin.InputColumn) -> Floats:
    """A hash of each value, from 0 to 1."""
    if column.ndim == 1:
        values = (text.casefold().encode(errors="replace") for text in column.tolist())
    else:
        # In single precision, which a frame may have rounded them to. Adding 0 makes −0 the same as 0.
        singles = column.clip(-1e38, 1e38).astype("<f4") + 0
        values = (row[~np.isnan(row)].tobytes() for row in singles)
    digests = b"".join(blake2b(value, digest_size=4).digest() for value in values)
    return np.asarray(np.frombuffer(digests, dtype="<u4") / 2**32)


def set_of(tickets: Floats, sets: int) -> Ints:
    """By the hash's last digits, so that it is independent of the luck of the ticket."""
    return np.asarray((tickets * 2**32).astype(np.int64) % sets)


# MERGED Puts a forecast in front of a policy: it reads the inputs, and hands on what they foretell.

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
