"""Every option of one selection, validated together."""

import sys
from collections.abc import Mapping
from numbers import Real
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, PlainValidator, model_validator

from votesack._config import Config, Location, invalid
from votesack._errors import quoted
from votesack._objective import Objective
from votesack._selector import Selector

BudgetSpec = float | dict[str, float] | None


def _checked_budget(budget: object) -> BudgetSpec:
    """Finite limits only: an infinite one is no limit, and JSON could not hold it."""
    if budget is None:
        return None
    given = budget if isinstance(budget, Mapping) else {"cost": budget}
    limits: dict[str, float] = {}
    mistakes: list[tuple[Location, str]] = []
    for column, limit in given.items():
        if isinstance(limit, bool) or not isinstance(limit, Real) or limit < 0 or limit != limit:
            place = (str(column),) if given is budget else ()
            mistakes.append((place, f"should be a number, 0 or more, not {quoted(limit)}"))
        elif limit <= sys.float_info.max:
            limits[str(column)] = float(limit)
    if mistakes:
        raise invalid(mistakes)
    return limits if given is budget else limits.get("cost")


_IN_SCHEMA = NonNegativeFloat | dict[str, NonNegativeFloat] | None
CheckedBudget = Annotated[BudgetSpec, PlainValidator(_checked_budget, json_schema_input_type=_IN_SCHEMA)]
MaxMembers = Annotated[int, Field(ge=1)]
Folds = Annotated[int, Field(ge=2, le=100)]
TimeLimit = Annotated[float, Field(ge=0)]


class Settings(Config):
    budget: CheckedBudget = None
    """A limit on the column `cost`, or a table of limits by column."""
    max_members: MaxMembers | None = None
    """The most members that an ensemble may have."""
    objective: Objective
    """What makes one ensemble better than another."""
    selector: Selector = Field(default="auto", validate_default=True)
    """How to search."""
    estimate: bool | None = None
    """Whether to cross-validate the whole selection. By default, yes with votes, except for `measured`."""
    folds: Folds = 5
    """The folds of that cross-validation."""
    time_limit: TimeLimit = 10.0
    """Seconds for all searches together, apart from reading and compiling."""
    seed: Annotated[int, Field(ge=0)] = 0
    """Fixes every random choice."""

    @model_validator(mode="before")
    @classmethod
    def _size_may_stand_in_the_budget(cls, data: Any) -> Any:
        budget = data.get("budget") if isinstance(data, dict) else None
        if not isinstance(budget, Mapping) or "max_members" not in budget:
            return data
        if data.get("max_members") not in (None, budget["max_members"]):
            raise invalid([(("max_members",), "is also given in the budget, with another value")])
        columns = {column: limit for column, limit in budget.items() if column != "max_members"}
        return {**data, "budget": columns, "max_members": budget["max_members"]}

    @property
    def limits(self) -> dict[str, float]:
        if self.budget is None:
            return {}
        return self.budget if isinstance(self.budget, dict) else {"cost": self.budget}


def default_objective(has_votes: bool) -> str:
    return "weighted" if has_votes else "binary"
