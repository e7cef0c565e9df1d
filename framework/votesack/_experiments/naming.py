"""Words that tell a grid's runs apart, so that runs under different conditions are never averaged."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from votesack._api.options import OPTIONS
from votesack._experiments.records import Run
from votesack._experiments.shares import is_share
from votesack._plugin import defaults

_Item = TypeVar("_Item")

BUDGETS = ("budget", "mean_budget", "max_members")
_LABELLED = ("objective", "provider", "selector", "classifier", "metric")


def grouped(items: Iterable[_Item], key: Callable[[_Item], Any]) -> dict[Any, list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def varying(runs: Sequence[Run], but: Collection[str] = ()) -> list[str]:
    """The options that differ among the runs, other than the seed and the components."""
    names = dict.fromkeys(name for run in runs for name in run.config)
    return [
        name
        for name in names
        if name not in (*but, *_LABELLED, "seed")
        and len({json.dumps(_setting(run, name), sort_keys=True) for run in runs}) > 1
    ]


def settings_text(run: Run, names: Iterable[str]) -> list[str]:
    return [f"{name}={value_text(_setting(run, name))}" for name in names]


def title(run: Run, names: Iterable[str]) -> str:
    """Its components, and these of its options."""
    return ", ".join([run._title, *settings_text(run, names)])


def metric_label(run: Run) -> str:
    if is_scored(run) and run.result and run.labels.get("metric", defaults.METRIC) == defaults.METRIC:
        return run.result._metric._title
    return run.labels.get("metric", defaults.METRIC)


def is_scored(run: Run) -> bool:
    return bool(run.result and run.result._metric.needs_scores)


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


def _setting(run: Run, name: str) -> Any:
    """A config leaves out most options that have their default."""
    return run.config.get(name, OPTIONS[name].default if name in OPTIONS else None)
