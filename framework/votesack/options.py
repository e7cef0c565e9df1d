"""Every option of a selection, declared once.

Python's signatures, the command line's flags, an experiment's keys and the schema all derive from `Options`.
This module imports nothing heavy, so that `--help` stays instant.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias, TypedDict, TypeVar, cast

from votesack import defaults
from votesack.errors import suggestion

if TYPE_CHECKING:
    from votesack.plugin.answer_format import AnswerFormat
    from votesack.plugin.constraint import Constraint
    from votesack.plugin.learner import Method
    from votesack.plugin.metric import Metric
    from votesack.plugin.selector import Selector


ObjectiveSpec: TypeAlias = "str | Mapping[str, Any] | Method"
SelectorSpec: TypeAlias = "str | Mapping[str, Any] | Selector"

MetricSpec: TypeAlias = "str | Mapping[str, Any] | Metric"

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False)
class Option:
    default: Any
    meaning: str
    flag: Any
    """The type of its flag on the command line."""
    metavar: str | None = None
    bounds: Mapping[str, float] = field(default_factory=dict)
    """As arguments of pydantic's Field."""


class DataOptions(TypedDict, total=False):
    """The keywords that describe the votes."""

    evidence: Annotated[
        Literal["all", "labels"],
        Option("all", "With `labels`, confidences and probabilities are ignored.", str, "all|labels"),
    ]
    weights: Annotated[
        str | None, Option(None, "The column of the votes with each example's weight.", str, "COLUMN")
    ]
    groups: Annotated[
        str | None,
        Option(None, "The column whose equal values mark examples that folds must not split.", str, "COLUMN"),
    ]
    time: Annotated[
        str | None,
        Option(None, "The column with each example's time. Folds then test on the future.", str, "COLUMN"),
    ]

    labels: Annotated[
        Sequence[Any] | None, Option(None, "The valid answers. Any other abstains.", list[str], "LABEL,...")
    ]
    match: Annotated[
        "str | Mapping[str, Any] | AnswerFormat | None",
        Option(
            None,
            "When two answers are the same: `exact`, `loose`, `json`, `tool-calls`, `number` or `regex`. By "
            "default `exact`, unless they are JSON or calls of tools.",
            str,
            "KIND",
        ),
    ]
    quorum: Annotated[int, Option(1, "The fewest answers that make a decision.", int, "N", {"ge": 1})]
    missing: Annotated[
        Literal["abstain", "unasked"] | None,
        Option(
            None,
            "What a blank means: the member gave no answer, or was not asked. A crowd's table must say.",
            str,
            "abstain|unasked",
        ),
    ]
    infer_truth: Annotated[
        bool, Option(False, "Infer blank or absent truths from the members' agreement.", bool)
    ]
    reference: Annotated[
        str | None, Option(None, "The member whose answers stand in for the truth.", str, "NAME")
    ]
    inputs: Annotated[
        Sequence[str | Mapping[str, Any]] | None,
        Option(
            None,
            'Columns that are known before anyone is asked. {"column": "zip", "kind": "category"} says how '
            "to read one.",
            list[str],
            "COLUMN,...",
        ),
    ]


class Options(DataOptions, total=False):
    """The keywords of `select` and `frontier`, beside `BUDGET`, which may also be given by position."""

    max_members: Annotated[
        int | None, Option(None, "The most members that an ensemble may have.", int, "N", {"ge": 1})
    ]
    mean_budget: Annotated[
        float | None,
        Option(
            None,
            "A limit on the mean cost of an example. The result is then a cascade.",
            float,
            "LIMIT",
            {"ge": 0},
        ),
    ]
    promise: Annotated[
        float | None,
        Option(
            None,
            "Answer only where this accuracy holds, with 90% confidence, and defer the rest.",
            float,
            "ACCURACY",
            {"gt": 0, "lt": 1},
        ),
    ]
    require: Annotated[
        str | Sequence[str] | None,
        Option(
            None,
            "Limits that must hold on new examples, with 90% confidence, like 'recall >= 0.9' or "
            "'p95_seconds <= 2'.",
            list[str],
            "LIMIT",
        ),
    ]
    include: Annotated[Sequence[str] | None, Option(None, "Members that must be chosen.", list[str], "NAME")]
    exclude: Annotated[
        Sequence[str] | None, Option(None, "Members that must not be chosen.", list[str], "NAME")
    ]
    constraints: Annotated[
        "Sequence[Mapping[str, Any] | Constraint] | None",
        Option(
            None,
            'What else is ruled out, each like {"kind": "at-most", "column": "vendor", "count": 1}.',
            list[str],
            "JSON",
        ),
    ]
    objective: Annotated[
        "ObjectiveSpec | None",
        Option(
            None,
            f"An objective, or a learner. By default `{defaults.OBJECTIVE_WITH_VOTES}` with "
            f"votes, `{defaults.OBJECTIVE_WITH_MEAN_BUDGET}` for a mean budget, "
            f"`{defaults.OBJECTIVE_WITH_SCORES}` with scores, "
            f"and otherwise `{defaults.OBJECTIVE_WITH_ACCURACIES}`.",
            str,
            "KIND",
        ),
    ]
    metric: Annotated["MetricSpec", Option(defaults.METRIC, "What to optimise and report.", str, "KIND")]
    selector: Annotated[
        "SelectorSpec", Option(defaults.SELECTOR, "How to search an objective's subsets.", str, "KIND")
    ]
    estimate: Annotated[
        bool | None,
        Option(
            None,
            "Whether to cross-validate the whole selection. By default, yes for most objectives with votes.",
            bool,
        ),
    ]
    folds: Annotated[int, Option(5, "The folds of that cross-validation.", int, "N", {"ge": 2, "le": 100})]
    time_limit: Annotated[
        float,
        Option(
            10.0,
            "Seconds for all searches together. At the limit, or on Ctrl-C, the best so far is returned.",
            float,
            "SECONDS",
            {"ge": 0},
        ),
    ]
    seed: Annotated[int, Option(0, "Fixes every random choice.", int, "N", {"ge": 0})]


BUDGET = Option(None, "A limit on the column `cost`, or limits by column.", list[str], "[COLUMN=]LIMIT")
TYPES: dict[str, Any] = {name: hint.__origin__ for name, hint in Options.__annotations__.items()}
OPTIONS: dict[str, Option] = {"budget": BUDGET} | {
    name: hint.__metadata__[0] for name, hint in Options.__annotations__.items()
}


DATA_OPTIONS = tuple(DataOptions.__annotations__)


def is_given(name: str, value: Any) -> bool:
    """Whether an option differs from its default. `match="exact"` only rules a guess out."""
    default = OPTIONS[name].default if name in OPTIONS else None
    return bool(value != default and (name, value) != ("match", defaults.FORMAT))


def taking(declared: type) -> Callable[[_Function], _Function]:
    """Spell out `**options` in a function's signature and docstring, and refuse other keywords."""
    return partial(_spelt_out, list(declared.__annotations__))


def _spelt_out(names: list[str], function: _Function) -> _Function:
    signature = inspect.signature(function)
    own = [
        parameter
        for parameter in signature.parameters.values()
        if parameter.kind is not parameter.VAR_KEYWORD
    ]
    shared = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=OPTIONS[name].default, annotation=TYPES[name]
        )
        for name in names
    ]
    spelt_out = signature.replace(parameters=[*own, *shared])

    @wraps(function)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        for name in keywords.keys() - spelt_out.parameters.keys():
            hint = suggestion(name, spelt_out.parameters)
            raise TypeError(f"{function.__name__}() got an unexpected keyword argument {name!r}; {hint}")
        return function(*arguments, **keywords)

    meanings = "\n        ".join(
        f"{name}: {OPTIONS[name].meaning}" for name in spelt_out.parameters if name in OPTIONS
    )
    checked.__doc__ = (function.__doc__ or "").replace("{options}", meanings)
    checked.__signature__ = spelt_out  # type: ignore[attr-defined]
    return cast(_Function, checked)
