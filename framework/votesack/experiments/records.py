"""What is kept of a run, and the words that tell runs apart, so that unlike runs are never averaged."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from pydantic import Field

from votesack import defaults
from votesack.config import Record
from votesack.experiments.config import is_share
from votesack.options import OPTIONS, is_given
from votesack.plugin.metric import Metric
from votesack.selection.result import Result
from votesack.settings import Settings

_Item = TypeVar("_Item")

BUDGETS = ("budget", "mean_budget", "max_members")
COMPONENTS = ("objective", "provider", "selector", "classifier", "metric")


class Run(Record):
    """One combination of an experiment's grid, and how it went."""

    key: str
    """Made from the config, the data's contents and the plugins' versions."""
    status: Literal["optimal", "feasible", "done", "declined", "failed"]
    """A selection's own status; `done` for a classifier."""
    reason: str | None = None
    """Why it was declined or failed."""
    warnings: list[str] = Field(default_factory=list)
    """What a classifier warned of, such as a fit that did not converge."""
    pool: str
    """The pool's name, or the labelled table's."""
    method: str | None = None
    """Its name among the experiment's `methods`, and the options that it sets."""
    method_options: list[str] = Field(default_factory=list, exclude=True)
    config: dict[str, Any]
    labels: dict[str, str]
    """Each component as its kind and the options that differ from the defaults."""
    versions: dict[str, str]
    result: Result | None = Field(default=None, repr=False)
    measured_accuracy: float | None = None
    """Of the served ensemble, on the examples that selected it."""
    heldout_accuracy: float | None = None
    """On examples that played no part in selecting or training."""
    measured_value: float | None = Field(default_factory=lambda fields: fields["measured_accuracy"])
    heldout_value: float | None = Field(default_factory=lambda fields: fields["heldout_accuracy"])
    """The same two figures in the run's metric."""
    measured_interval: tuple[float, float] | None = None
    heldout_interval: tuple[float, float] | None = None
    """Their 95% intervals, from the luck of the examples alone."""
    heldout_cost: float | None = None
    """The mean cost of a decision on the held-out examples."""
    heldout_coverage: float | None = None
    """With a promise, the share of them that was answered. The held-out figures are then about those."""
    heldout_requirements_kept: bool | None = None
    """With `require`: whether the held-out figures keep to all its limits."""
    single_heldout_value: float | None = None
    """What the best affordable single member, chosen on the same examples, gets on the held-out ones."""
    heldout_examples: int | None = None
    heldout_stand_in: str | None = None
    """What took the truth's place on the held-out examples. Their figures are then agreement with that."""
    cost: float | None = None
    seconds: float | None = None

    def __repr__(self) -> str:
        figure = "" if self.heldout_value is None else f", {value_cell(self, self.heldout_value)} held out"
        return f"<Run of {self.heading} on {self.pool}: {self.standing}{figure}>"

    def named(self, pool: str, method: Mapping[str, Any] | None) -> "Run":
        """The run under the names that the latest config gives it. They are no part of its key."""
        name, options = (method["name"], method["sets"]) if method else (None, [])
        return self.model_copy(update={"pool": pool, "method": name, "method_options": options})

    @property
    def heading(self) -> str:
        return self.method or ", ".join(self.labels.values())

    @property
    def spending(self) -> float | None:
        """The cost that its budget is about. A cascade's is taken from held-out examples, if it can be."""
        if self.result is None or not self.result.is_cascade:
            return self.cost
        return self.result.spending if self.heldout_cost is None else self.heldout_cost

    @property
    def standing(self) -> str:
        return self.status + ", cut short" * is_cut_short(self)

    def flat(self) -> dict[str, Any]:
        """The result's fields and the run's own, side by side."""
        fields = self.model_dump(mode="json", exclude={"result"})
        if self.result is None:
            return fields
        config = self.config | self.result.config | given_in(self)
        return self.result.model_dump(mode="json") | fields | {"config": config}


def given_in(run: Run) -> dict[str, Any]:
    """The options that differ from their defaults, whether or not the run's config spells the others out."""
    given = {name: value for name, value in run.config.items() if is_given(name, value)}
    return {name: value for name, value in given.items() if name != "metric" or name in run.labels}


def grouped(items: Iterable[_Item], key: Callable[[_Item], Any]) -> dict[Any, list[_Item]]:
    groups: dict[Any, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def varying(runs: Sequence[Run], but: Collection[str] = ()) -> list[str]:
    """The options that differ among the runs, other than the seed and those that a run's heading shows."""
    names = dict.fromkeys([*Settings.model_fields, *(name for run in runs for name in run.config)])

    def varies(name: str) -> bool:
        # A component's default may depend on the pool.
        parts = grouped(runs, lambda run: (run.method, run.pool if name in COMPONENTS else None)).values()
        return any(_setting(run, name) != _setting(alike[0], name) for alike in parts for run in alike)

    ignored = {*but, "seed"} if any(run.method for run in runs) else {*but, "seed", *COMPONENTS}
    return [name for name in names if name not in ignored and varies(name)]


def settings_text(run: Run, names: Iterable[str]) -> list[str]:
    return [f"{name}={value_text(_setting(run, name))}" for name in names]


def _setting(run: Run, name: str) -> Any:
    if name in COMPONENTS:
        return run.labels.get(name)
    default = OPTIONS[name].default if name in OPTIONS else None
    return value if is_given(name, value := run.config.get(name, default)) else default


def title(run: Run, names: Iterable[str]) -> str:
    """The run in words: its components, and the options that are named."""
    return ", ".join([run.heading, *settings_text(run, names)])


def metric_of(run: Run) -> Metric:
    return run.result.reported_metric if run.result else Metric.of(defaults.METRIC)


def is_scored(run: Run) -> bool:
    return metric_of(run).needs_scores


def measure_of(run: Run, stand_in: str | None, *, of_answered: bool = True) -> str:
    """The run's metric in words. With a promise, held-out figures are only about the examples answered."""
    metric = run.labels.get("metric", metric_of(run).heading if is_scored(run) else defaults.METRIC)
    answered = " of those answered" * bool(of_answered and run.config.get("promise"))
    return metric + answered + (f" against {stand_in}" if stand_in else "")


def is_cut_short(run: Run) -> bool:
    return bool(run.result and run.result.cut_short)


def is_held_out(run: Run) -> bool:
    return bool(run.config.get("holdout") or run.config.get("test"))


def limits_text(config: Mapping[str, Any]) -> str:
    forms = {"budget": "{}", "mean_budget": "mean {}", "max_members": "{} members"}
    given = (name for name in BUDGETS if config.get(name) not in (None, {}))
    return ", ".join(forms[name].format(value_text(config[name])) for name in given)


def value_text(value: Any) -> str:
    if is_share(value):
        column = "" if value["column"] == "cost" else f" {value['column']}"
        return f"{value_text(value['share'])} of {value['of']}{column}"
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {value_text(part)}" for name, part in value.items())
    if isinstance(value, list):
        return f"[{'; '.join(map(value_text, value))}]"
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return "none" if value is None else str(value)


def cell(value: Any, form: str = "") -> str:
    """A table's cell, which is blank for None."""
    return "" if value is None else format(value, form)


def value_cell(run: Run, value: float | None) -> str:
    return "" if value is None else metric_of(run).formatted(value)
