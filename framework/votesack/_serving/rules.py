"""Decision rules. They are plain data, so a saved ensemble needs no plugin and runs no code."""

from collections.abc import Sized
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from votesack._config import Config

WEIGHT_DECIMALS = 4
MOST_LABELS = 256

_Weight = Annotated[float, Field(ge=-1e6, le=1e6)]


class Vote(Config):
    """The label with the highest score wins. With no options, this is plurality.

    A vote for one of `labels` adds its row of the member's table to those labels' scores, which start at
    `bias`. A vote for any other label adds the member's weight to that label. Weights count to four
    decimals, so that sums are exact in any order.
    """

    kind: Literal["vote"] = "vote"
    ties: Literal["most-accurate", "lose"] = "most-accurate"
    """A tie goes to the label of the most accurate member among those tied, or gives no decision."""
    weights: dict[str, _Weight] | None = None
    """By member. Without them, each vote counts 1."""
    labels: Annotated[list[Annotated[str, Field(min_length=1)]], Field(max_length=MOST_LABELS)] = Field(
        default=[]
    )
    bias: list[_Weight] = Field(default=[])
    tables: dict[str, list[list[_Weight]]] = Field(default={})
    """By member: tables[member][voted][scored]."""
    closed: bool = False
    """Whether a vote outside `labels` counts as an abstention."""

    @model_validator(mode="after")
    def _shapes_agree(self) -> Self:
        rows: list[Sized] = [
            self.bias,
            *self.tables.values(),
            *(row for table in self.tables.values() for row in table),
        ]
        if len(set(self.labels)) < len(self.labels) or any(len(row) != len(self.labels) for row in rows):
            raise ValueError("the labels must be distinct, with an entry each in the bias and the tables")
        if self.closed and not self.labels:
            raise ValueError("a closed vote needs labels")
        return self


class Disc(Config):
    """The mean of the largest group of points in one disc. A tie goes to the most accurate member's group."""

    kind: Literal["disc"] = "disc"
    diameter: Annotated[float, Field(ge=1e-50, le=1e50)]


Rule = Vote | Disc
