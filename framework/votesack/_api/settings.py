"""Every option of one selection, validated together."""

import sys
from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, NonNegativeFloat, PlainValidator, create_model, model_validator

from votesack._api.options import OPTIONS, TYPES
from votesack._data.pool import Pool
from votesack._interfaces.objective import Objective
from votesack._plugin import defaults
from votesack._plugin.config import Config, Location, as_user_error, invalid
from votesack._plugin.errors import quoted
from votesack._search.selector import Selector
from votesack._search.solve import Problem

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
# Where what is kept differs from what may be given.
_CHECKED: dict[str, Any] = {"budget": CheckedBudget, "objective": Objective, "selector": Selector}


def checked_type(name: str) -> Any:
    """An option's type, with its bounds."""
    return Annotated[_CHECKED.get(name) or TYPES[name], Field(**OPTIONS[name].bounds)]  # type: ignore[call-overload]


if TYPE_CHECKING:

    class _Fields(Config):
        def __getattr__(self, name: str) -> Any: ...

else:
    _Fields = create_model(
        "_Fields",
        __base__=Config,
        **{
            name: (
                checked_type(name),
                Field(option.default, description=option.meaning, validate_default=True),
            )
            for name, option in OPTIONS.items()
        },
    )


class Settings(_Fields):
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

    @property
    def problem(self) -> Problem:
        return Problem(self.limits, self.max_members, self.selector, self.seed)


def default_objective(has_votes: bool) -> str:
    return defaults.OBJECTIVE_WITH_VOTES if has_votes else defaults.OBJECTIVE_WITH_ACCURACIES


def settings_for(members: object, votes: object, **options: Any) -> Settings:
    has_votes = votes is not None or (isinstance(members, Pool) and members.examples > 0)
    default = default_objective(has_votes)
    if options.get("objective") is None:
        options["objective"] = default
    for role, kind in (("objective", default), ("selector", defaults.SELECTOR)):
        if isinstance(options.get(role), Mapping):
            options[role] = {"kind": kind, **options[role]}
    with as_user_error():
        return Settings.model_validate(options)
