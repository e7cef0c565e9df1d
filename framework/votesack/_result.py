"""What `select` and `score` return."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True, defer_build=True)


class Single(Record):
    """The best affordable single member, for comparison."""

    name: str
    cost: float
    accuracy: float | None
    error: float


class Score(Record):
    """How good one ensemble is."""

    members: list[str]
    """Names, in the pool's order."""
    cost: float
    """The members' total in the column `cost`."""
    accuracy: float | None
    """As the objective computes it; None where it has no meaning. Read `notes` before you quote it."""
    error: float
    """Computed directly, so it stays exact where the accuracy rounds to 1."""
    notes: list[str]
    """What the figures assume, and which rows they come from."""
    details: dict[str, float]
    """What the objective learned from the pool, such as a fitted correlation."""
    config: dict[str, Any]
    """Every option with defaults filled in. Pass it back as keyword arguments to repeat the call."""


class Result(Score):
    """The ensemble that a search chose, and what is known about it."""

    costs: dict[str, float]
    """The members' total in each budgeted column."""
    status: Literal["optimal", "feasible"]
    """`optimal` only when proved."""
    error_bound: float | None
    """No affordable ensemble has a lower error; None where that is not known."""
    best_single: Single
    evaluations: int
    """Ensembles scored and branches bounded."""
    seconds: float
    """Time spent searching, without reading and compiling."""
    stop_reason: str
