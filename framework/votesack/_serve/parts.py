"""What a saved ensemble may hold beside its rule: a promise, and what was expected of it."""

from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import Field, model_serializer, model_validator

from votesack._plugin.config import Config

_Share = Annotated[float, Field(ge=0, le=1)]
_Count = Annotated[int, Field(ge=0, le=10**12)]


class Promise(Config):
    """An accuracy that holds, with 90% confidence, on the new examples that are answered."""

    accuracy: _Share
    threshold: float | None
    """The least confidence that is answered. None if no promise could be made, so that all is deferred."""
    coverage: _Share
    """The share of the tested examples that was answered."""
    examples: _Count
    """Those that it was tested on, which played no part in the selection."""
    curve: list[list[_Share]] = Field(repr=False)
    """Pairs of a share answered and its accuracy, on the tested examples."""
    stand_in: str | None = None
    """What took the truth's place in the test, if anything. It is then agreement with that which holds."""

    @model_serializer(mode="wrap")
    def _without_unused_stand_in(self, dump: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        """Format 2 has no place for it."""
        return {name: value for name, value in dump(self).items() if name != "stand_in" or value}


class Moments(Config):
    mean: float
    spread: float
    """The standard deviation."""


class Mix(Config):
    """How often each of an input's commonest features lies above 0, which is the average."""

    examples: _Count
    blank: _Count
    """Those with none of these features, as for a blank or a rare category."""
    features: list[Annotated[int, Field(ge=0)]]
    above: list[_Count]

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        if len(self.features) != len(self.above):
            raise ValueError("each feature needs a count")
        if max([self.blank, *self.above]) > self.examples:
            raise ValueError("no count may pass the number of examples")
        return self


class Counts(Config):
    """A member's record on some examples."""

    examples: _Count
    blank: _Count
    agreeing: _Count
    """With the ensemble's decision."""
    checked: _Count
    """Those of the examples whose truth is known."""
    right: _Count
    scores: Moments | None = Field(default=None, exclude_if=lambda scores: scores is None)
    """In a scored pool, where `checked` counts the known scores and `right` the passes."""

    @model_validator(mode="after")
    def _are_parts_of_the_whole(self) -> Self:
        if max(self.blank, self.agreeing, self.checked) > self.examples or self.right > self.checked:
            raise ValueError("no count may pass the number of examples")
        return self


class Baseline(Config):
    """How the ensemble and its members did when it was chosen, for `evaluate` to compare with."""

    examples: _Count
    undecided: _Count
    """Examples that were deferred, or got no decision."""
    mean_cost: float
    cost_spread: float
    """The standard deviation of an example's cost."""
    metric: dict[str, Any]
    estimate: Annotated[list[float], Field(min_length=3, max_length=3)] | None
    """The estimate's value, low and high, if there was one on the truth."""
    overall: dict[str, Counts]
    when_asked: dict[str, Counts]
    inputs: dict[str, Mix] = Field(default={}, exclude_if=lambda inputs: not inputs)
