"""What a saved ensemble may hold beside its rule: a promise, and what was expected of it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, model_serializer, model_validator

from votesack.config import Config
from votesack.data.pool import Pool
from votesack.errors import quoted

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


# MERGED How a member was called when it was recorded. The members table hands it on to the ensemble.

SETUP_COLUMN = "recorded_with"


class CallSetup(Config):
    """All but the model's name are digests, so that a saved ensemble holds no prompt."""

    model: str
    prompt: str
    parameters: str
    labels: str
    is_timed: bool
    """Whether its cost is the measured time."""

    def differences_from(self, recorded: "CallSetup") -> list[str]:
        phrases = {
            "model": f"its model is {quoted(self.model)}, not {quoted(recorded.model)}",
            "prompt": "its prompt differs",
            "parameters": "its parameters or its code differ",
            "labels": "its labels differ",
        }
        # What was recorded without its dependencies is compared without them.
        ours = vars(self) | (
            {} if "+" in recorded.parameters else {"parameters": self.parameters.partition("+")[0]}
        )
        return [phrase for part, phrase in phrases.items() if ours[part] != getattr(recorded, part)]


def setups_in(pool: Pool, names: Sequence[str]) -> dict[str, CallSetup] | None:
    """Of those members that have one. A user's own table may have other things in a column of this title."""
    setups = {}
    if pool.sheet.has(SETUP_COLUMN):
        cells = dict(zip(pool.names, pool.texts(SETUP_COLUMN), strict=True))
        for name in names:
            with suppress(ValidationError):
                setups[name] = CallSetup.model_validate_json(cells[name])
    return setups or None
