"""What the inputs predict about an example before anyone is asked, as it is saved and served.

    z       = Σ over the inputs of ( its features · its weights )
    skill_m = mean skill + skill_by_component · z
    cost_m  = mean cost · ( 1 + cost_by_component · z ), give or take the example's lottery ticket

z holds the principal components of the members' scores and costs.

A wide input has several sets of weights, each fitted without the examples whose hash picks it. So the
examples that it was learned from get forecasts like those of new ones, and a budget met there holds later.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from operator import not_
from typing import Annotated, NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import ConfigDict, Field, NonNegativeInt, model_validator

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints

LARGEST_WEIGHT = 999
"""Weights are whole numbers up to this, which keeps the file small."""
# As a part of the mean cost. A linear model may predict a call that is free, or that pays.
_LEAST_COST = 0.05
# A ticket moves all costs by up to this part. That only ranks examples which look alike.
_COST_JITTER = 0.01
# A linear model may predict a chance beyond 0 or 1.
_LEAST_CHANCE = 0.02
# Bounds the memory that features take.
_ROWS_AT_ONCE = 5_000

Score = Annotated[float, Field(ge=-1e6, le=1e6)]
_Weight = Annotated[int, Field(ge=-LARGEST_WEIGHT, le=LARGEST_WEIGHT)]


class WithComponents(plugin.Config):
    """A part of a rule with fields about principal components. Saved files spell those `trait`."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("component", "trait"),
        validate_by_name=True,
        serialize_by_alias=True,
    )


class Regression(WithComponents):
    """What one input adds to the principal components. It adds nothing if it is only there to draw lots."""

    featurizer: plugin.Featurizer
    components: list[NonNegativeInt] = Field(default=[])
    scales: list[Score] = Field(default=[])
    """For each of those components, what a weight of 1 stands for."""
    weights: list[list[list[_Weight]]] = Field(default=[], repr=False)
    """Sets × those components × features."""

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        lengths = {len(row) for matrix in self.weights for row in matrix}
        counts = {len(self.scales), len(set(self.components)), *map(len, self.weights)}
        if counts != {len(self.components)} or len(lengths) != bool(self.components):
            raise ValueError("each principal component needs a scale, and weights for each feature")
        return self

    def of(self, column: plugin.InputColumn, tickets: Floats) -> Floats:
        """Its part in its components, as examples × components."""
        features, weights = self.featurizer.transform(column), self._scaled.weights
        sets, width, _ = weights.shape
        if features.shape != (len(column), width):
            raise votesack.VotesackError(
                f"its featurizer gave {features.shape[1]} features, but there are {width} weights"
            )
        if not isinstance(features, plugin.SparseFeatures):
            chosen = set_of(tickets, sets)
            components = np.empty((len(column), len(self.components)))
            for place in set(chosen.tolist()):
                components[chosen == place] = features[chosen == place] @ weights[place]
            return components
        rows, columns, values, _ = features
        if len(column) == 1:
            return np.asarray(values @ weights[set_of(tickets[0], sets)].take(columns, axis=0))[np.newaxis]
        cells = set_of(tickets, sets)[rows] * width + columns
        by_component = weights.reshape(sets * width, -1).T
        return np.column_stack(
            [np.bincount(rows, own.take(cells) * values, len(column)) for own in by_component]
        )

    @property
    def places(self) -> list[int] | slice:
        """Its components as an index. A slice is far quicker, and suits the usual case."""
        count = len(self.components)
        return slice(count) if self.components == list(range(count)) else self.components

    @cached_property
    def _scaled(self) -> "_Scaled":
        return _Scaled(np.ascontiguousarray(np.transpose(self.weights, (0, 2, 1)) * self.scales))


@dataclass(frozen=True, eq=False)
class _Scaled:
    """Keeps the array from being compared when two rules are."""

    weights: Floats
    """Sets × features × components."""


class MemberForecast(WithComponents):
    """A member's mean skill and cost, and their loadings on the principal components."""

    skill: Score
    skill_by_component: list[Score] = Field(default=[])
    cost: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    cost_by_component: list[Score] = Field(default=[])


class Loadings(NamedTuple):
    """Several members' `MemberForecast`s, as arrays with a row for each."""

    skill: Floats
    skill_by_component: Floats
    cost: Floats
    cost_by_component: Floats

    @classmethod
    def of(cls, members: Iterable[MemberForecast]) -> Self:
        rows = [([own.skill], own.skill_by_component, [own.cost], own.cost_by_component) for own in members]
        return cls(*map(np.array, zip(*rows, strict=True)))


class Predicted(NamedTuple):
    """The forecast for some examples: a row of figures for a member's name, or several for `Loadings`."""

    components: Floats
    """Examples × principal components."""
    tickets: Floats
    """From 0 to 1."""
    members: dict[str, MemberForecast]

    @property
    def summary(self) -> Floats:
        """Examples × (the components, and then the ticket)."""
        return np.concatenate([self.components, self.tickets[:, np.newaxis]], axis=1)

    def skill(self, who: str | Loadings) -> Floats:
        member = self.members[who] if isinstance(who, str) else who
        return np.asarray(member.skill + np.dot(member.skill_by_component, self.components.T))

    def cost(self, who: str | Loadings) -> Floats:
        member = self.members[who] if isinstance(who, str) else who
        relative = np.maximum(1 + np.dot(member.cost_by_component, self.components.T), _LEAST_COST)
        return np.asarray(member.cost * relative * (1 - _COST_JITTER / 2 + _COST_JITTER * self.tickets))

    def take(self, rows: Ints | slice) -> "Predicted":
        return Predicted(self.components[rows], self.tickets[rows], self.members)


# A search judges many rules on the same examples, and all of them share their regressions.
_LATEST: WeakKeyDictionary[plugin.Inputs, tuple[dict[str, Regression], Floats, Floats]] = WeakKeyDictionary()


class Forecast(plugin.Config):
    """Predicts each member's skill and cost on an example, from its inputs."""

    inputs: dict[str, Regression] = Field(default={})
    lots: str | None = None
    """The input whose hash is an example's ticket."""
    draws_lots: bool = Field(default=False, exclude_if=not_)
    """In place of any input: whether the ticket is the example's own, from its prompt or its id."""
    members: Annotated[dict[str, MemberForecast], Field(min_length=1)]

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        lengths = {len(member.skill_by_component) for member in self.members.values()}
        lengths |= {len(member.cost_by_component) for member in self.members.values()}
        used = [place for regression in self.inputs.values() for place in regression.components]
        if len(lengths) > 1 or max(used, default=-1) >= self.components:
            raise ValueError("each member needs a figure for each principal component")
        if self.lots is not None and self.lots not in self.inputs:
            raise ValueError("lots must be drawn from one of the inputs")
        return self

    @property
    def components(self) -> int:
        return len(next(iter(self.members.values())).skill_by_component)

    @property
    def featurizers(self) -> dict[str, plugin.Featurizer]:
        return {name: regression.featurizer for name, regression in self.inputs.items()}

    def about(self, names: list[str]) -> "Forecast":
        return self.model_copy(update={"members": {name: self.members[name] for name in names}})

    def of(self, inputs: plugin.Inputs | None, examples: int) -> Predicted:
        if inputs and (self.inputs or self.draws_lots) and (summary := inputs.summary) is not None:
            return Predicted(summary[:, :-1], summary[:, -1], self.members)
        if inputs is None or not self.inputs:
            tickets = inputs.tickets if inputs and inputs.tickets is not None else np.full(examples, 0.5)
            return Predicted(np.zeros((examples, self.components)), tickets, self.members)
        latest = _LATEST.get(inputs)
        if latest is None or latest[0] is not self.inputs:
            latest = _LATEST[inputs] = (self.inputs, *self._components_and_tickets(inputs, examples))
        return Predicted(latest[1], latest[2], self.members)

    def _components_and_tickets(self, inputs: plugin.Inputs, examples: int) -> tuple[Floats, Floats]:
        drawn_from = (inputs.opening or inputs).columns
        tickets = np.full(examples, 0.5) if self.lots is None else tickets_of(drawn_from[self.lots])
        components = np.zeros((examples, self.components))
        for name, regression in self.inputs.items():
            for start in range(0, examples if regression.components else 0, _ROWS_AT_ONCE):
                rows = slice(start, start + _ROWS_AT_ONCE)
                try:
                    part = regression.of(inputs.columns[name][rows], tickets[rows])
                except votesack.VotesackError as error:
                    raise votesack.VotesackError(f"the input {name!r}: {error}") from None
                components[rows, regression.places] += part
        return components, tickets


def tickets_of(column: plugin.InputColumn) -> Floats:
    """A hash of each value, from 0 to 1."""
    if column.ndim == 1:
        values = (text.casefold().encode(errors="replace") for text in column.tolist())
    else:
        # In single precision, which a frame may have rounded them to. Adding 0 makes −0 the same as 0.
        singles = column.clip(-1e38, 1e38).astype("<f4") + 0
        values = (row[~np.isnan(row)].tobytes() for row in singles)
    digests = [blake2b(value, digest_size=4).digest() for value in values]
    return np.array([int.from_bytes(digest, "little") / 2**32 for digest in digests])


def set_of(tickets: Floats, sets: int) -> Ints:
    """Each example's set of weights, by the hash's last digits, which are independent of the ticket."""
    return np.int64(tickets * 2**32) % sets  # type: ignore[return-value]


def log_odds(skill: Floats) -> Floats:
    chance = skill.clip(_LEAST_CHANCE, 1 - _LEAST_CHANCE)
    # Rounded, so that examples which look alike tie exactly. The slope goes on beyond the clip.
    return np.asarray((np.log(chance / (1 - chance)) + skill - chance).round(9))
