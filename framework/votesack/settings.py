"""Every option of one selection, validated together.

An option has its effect, is refused by name, or gets a note that says why it has none. `CLASHES` holds the
pairs that nothing takes; what an objective or a learner honours is declared on it.
"""

import math
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import TYPE_CHECKING, Annotated, Any, cast

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PlainValidator,
    create_model,
    model_validator,
)

from votesack import defaults
from votesack.config import Config, Location, as_user_error, invalid
from votesack.data.answer import label_of
from votesack.data.budget import Budget
from votesack.data.examples import column_name
from votesack.data.limits import INPUTS
from votesack.data.pool import Pool, Reading
from votesack.data.text import clean, to_text, words
from votesack.errors import DeclinedError, VotesackError, quoted
from votesack.options import DATA_OPTIONS, OPTIONS, TYPES, is_given
from votesack.plugin.answer_format import CheckedMatch
from votesack.plugin.constraint import Constraint, constrained
from votesack.plugin.featurizer import Featurizer
from votesack.plugin.learner import Goal, Method
from votesack.plugin.metric import Metric
from votesack.plugin.objective import Objective
from votesack.plugin.requirement import Requirement
from votesack.plugin.selector import Selector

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


def _as_list(given: object) -> object:
    """One value is a list of one, and an empty list is none."""
    if given is None:
        return None
    is_one = isinstance(given, str | Mapping | Constraint) or not isinstance(given, Iterable)
    return [given] if is_one else list(cast(Iterable[Any], given)) or None


def _as_texts(given: object) -> object:
    values = cast(list[Any] | None, _as_list(given))
    return values and [clean(to_text(value)) for value in values]


def _as_labels(given: object) -> object:
    texts = cast(list[str] | None, _as_texts(given))
    return texts and list(dict.fromkeys(map(label_of, texts)))


def _checked_inputs(given: object) -> list[str | dict[str, Any]] | None:
    specs: list[str | dict[str, Any]] = []
    for place, spec in enumerate(cast(list[Any] | None, _as_list(given)) or ()):
        column = spec.get("column") if isinstance(spec, Mapping) else spec
        if not (isinstance(column, str) and clean(column)):
            raise invalid(
                [((place,), f"should be a column's title, or a table with `column`, not {quoted(spec)}")]
            )
        if words(column) in (words(column_name(earlier)) for earlier in specs):
            raise invalid([((place,), f"{quoted(column)} is named twice")])
        options = {key: spec[key] for key in spec if key != "column"} if isinstance(spec, Mapping) else {}
        if options:
            Featurizer.resolve(options)
        specs.append({"column": clean(column), **options} if options else clean(column))
    if len(specs) > INPUTS.most:
        raise invalid([((), f"over the limit of {INPUTS.most} {INPUTS.unit}; use a vector")])
    return specs or None


def _checked_requirements(given: object) -> list[str] | None:
    texts = cast(list[Any] | None, _as_list(given)) or ()
    return list(dict.fromkeys(str(Requirement.checked(str(text))) for text in texts)) or None


_IN_SCHEMA = NonNegativeFloat | dict[str, NonNegativeFloat] | None
CheckedBudget = Annotated[BudgetSpec, PlainValidator(_checked_budget, json_schema_input_type=_IN_SCHEMA)]
# Where what is kept differs from what may be given.
Texts = Annotated[list[str] | None, BeforeValidator(_as_texts)]
_CHECKED: dict[str, Any] = {
    "labels": Annotated[list[Annotated[str, Field(min_length=1)]] | None, BeforeValidator(_as_labels)],
    "inputs": Annotated[
        list[str | dict[str, Any]] | None,
        PlainValidator(_checked_inputs, json_schema_input_type=list[str | dict[str, Any]] | str | None),
    ],
    "match": CheckedMatch,
    "require": Annotated[
        list[str] | None, PlainValidator(_checked_requirements, json_schema_input_type=list[str] | str | None)
    ],
    "include": Texts,
    "exclude": Texts,
    "constraints": Annotated[list[Constraint] | None, BeforeValidator(_as_list)],
    "budget": CheckedBudget,
    "objective": Method,
    "selector": Selector,
    "metric": Metric,
}


def checked_type(name: str) -> Any:
    """An option's type, with its bounds."""
    return Annotated[_CHECKED.get(name) or TYPES[name], Field(**OPTIONS[name].bounds)]  # type: ignore[call-overload]


def _fields(names: Iterable[str]) -> dict[str, Any]:
    return {
        name: (
            checked_type(name),
            Field(OPTIONS[name].default, description=OPTIONS[name].meaning, validate_default=True),
        )
        for name in names
    }


if TYPE_CHECKING:

    class _DataFields(Config):
        def __getattr__(self, name: str) -> Any: ...

    class _OtherFields(Config): ...

else:
    _DataFields = create_model("_DataFields", __base__=Config, **_fields(DATA_OPTIONS))
    _OtherFields = create_model(
        "_OtherFields", __base__=Config, **_fields(name for name in OPTIONS if name not in DATA_OPTIONS)
    )


class DataSettings(_DataFields):
    @property
    def reading(self) -> Reading:
        return Reading(**{name: getattr(self, name) for name in DATA_OPTIONS})


class Settings(DataSettings, _OtherFields):
    @property
    def given(self) -> list[str]:
        """The options that differ from their defaults."""
        changed = [name for name in OPTIONS if is_given(name, getattr(self, name))]
        return [name for name in changed if name != "metric" or not self.goal.is_accuracy]

    @property
    def goal(self) -> Goal:
        return Goal(self.metric, cascade=self.mean_budget is not None, seed=self.seed)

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

    def hard_budget(self, pool: Pool) -> float:
        """The limit on the members' total cost. A budget may also limit other columns, such as latency."""
        limits = (most for column, most in self.limits.items() if (pool.costs(column) == pool.cost).all())
        return min(limits, default=math.inf)

    @property
    def method(self) -> Method:
        """What is fitted: the `objective`, or the learner that it hands over to under a mean budget."""
        given: Method = self.objective
        if self.mean_budget is not None and isinstance(given, Objective):
            return given.under_mean_budget() or given
        return given

    def given_for(self, pool: Pool) -> list[str]:
        """The options that are set, in this call or when the pool was read."""
        return list(dict.fromkeys([*pool.reading.given, *self.given]))

    def budget_for(self, pool: Pool) -> Budget:
        """All the limits and constraints, for this pool's members."""
        budget = Budget(pool, self.limits, self.max_members)
        budget.mean = math.inf if self.mean_budget is None else self.mean_budget
        constraints = [
            Constraint.of({"kind": kind, "members": names})
            for keyword, kind in defaults.CONSTRAINT_OF_KEYWORD.items()
            if (names := getattr(self, keyword))
        ]
        constraints += self.constraints or ()
        return constrained(budget, pool, constraints, self.max_members) if constraints else budget


def default_objective(has_votes: bool, missing: object, *, is_cascade: bool, is_scored: bool = False) -> str:
    if is_scored:
        return defaults.OBJECTIVE_WITH_SCORES
    if missing == "unasked":
        return defaults.OBJECTIVE_WITH_SPARSE_VOTES
    if not has_votes:
        return defaults.OBJECTIVE_WITH_ACCURACIES
    return defaults.OBJECTIVE_WITH_MEAN_BUDGET if is_cascade else defaults.OBJECTIVE_WITH_VOTES


def settings_for(members: object, votes: object, *, cascade: bool = False, **options: Any) -> Settings:
    """`cascade` says that one is wanted, even without a `mean_budget`."""
    has_votes = votes is not None or (isinstance(members, Pool) and members.examples > 0)
    is_sparse = isinstance(members, Pool) and members.sparse and votes is None
    has_samples = isinstance(members, Pool) and bool(members.first_sample) and members.quorum == 1
    has_samples &= (
        options.get("quorum", 1) == 1 and options.get("selector", defaults.SELECTOR) == defaults.SELECTOR
    )
    default = default_objective(
        has_votes,
        "unasked" if is_sparse else options.get("missing"),
        # Only a cascade asks a member again, and it may stop short of a quorum.
        is_cascade=cascade or options.get("mean_budget") is not None or has_samples,
        is_scored=isinstance(members, Pool) and members.scores is not None and votes is None,
    )
    if options.get("objective") is None:
        options["objective"] = default
    for role, kind in (("objective", default), ("selector", defaults.SELECTOR), ("metric", defaults.METRIC)):
        if isinstance(options.get(role), Mapping):
            options[role] = {"kind": kind, **options[role]}
    with as_user_error():
        return Settings.model_validate(options)


CLASHES = {
    ("promise", "weights"): "a promise is about plain accuracy",
    ("promise", "metric"): "a promise is about plain accuracy",
    ("promise", "target"): "a target is about all examples, and a promise defers some",
    ("promise", "require"): "a requirement is about all examples, and a promise defers some",
    ("reference", "infer_truth"): "only one of them can stand in for the truth",
}
"""Pairs that no objective takes, and why."""


def spelt(options: Iterable[str]) -> str:
    """Options' names as a message lists them."""
    *others, last = (f"`{option}`" for option in options)
    return f"{', '.join(others)} and {last}" if others else last


def refuse_clashes(given: Collection[str]) -> None:
    for (first, second), reason in CLASHES.items():
        if first in given and second in given:
            raise DeclinedError(f"`{first}` does not go with `{second}`: {reason}")


def renamed(text: str, names: dict[str, str]) -> str:
    """A message in the terms of a caller that has its own names for some options."""
    for ours, theirs in names.items():
        text = re.sub(rf"(?m)^{ours}(?=[:.])|(?<=`){ours}(?=[`=])|(?<=')__{ours}(?=')", theirs, text)
    return text


@contextmanager
def renaming(names: dict[str, str]) -> Iterator[None]:
    """Refusals come out `renamed`."""
    try:
        yield
    except VotesackError as error:
        error.args = (renamed(str(error), names),)
        raise
