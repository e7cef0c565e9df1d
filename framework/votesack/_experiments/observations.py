"""What a run says about new examples, and which other runs that may be compared with."""

from collections.abc import Sequence
from dataclasses import dataclass

from votesack._experiments.naming import BUDGETS, limits_text, metric_label, settings_text, varying
from votesack._experiments.records import Run
from votesack._interfaces.metric import Metric
from votesack._plugin import defaults

_CONDITIONS = (
    *BUDGETS,
    "holdout",
    "test",
    "groups",
    "time",
    "weights",
    "promise",
    "train_size",
    "batch_size",
)
"""These set the task, or the rows that it is scored on. Every other option belongs to the method."""


@dataclass(frozen=True)
class Observation:
    run: Run
    measure: str
    """The metric, and the examples that it is about. Different measures are never compared."""
    case: str
    """The budget and other conditions. With the pool, it says which runs faced the same task."""
    method: str
    value: float
    single: float | None
    overlap: float | None
    """As for `mean_of`."""


def metric_of(run: Run) -> Metric:
    return run.result._metric if run.result else Metric.of(defaults.METRIC)


def measure_of(run: Run, stand_in: str | None) -> str:
    answered = " of those answered" * bool(run.config.get("promise"))
    return metric_label(run) + answered + (f" against {stand_in}" if stand_in else "")


def observed(runs: Sequence[Run]) -> list[Observation]:
    """A run with neither a held-out figure nor an estimate says nothing, and is left out."""
    differing = varying(runs, but=BUDGETS)
    conditions = [name for name in differing if name in _CONDITIONS]
    options = [name for name in differing if name not in _CONDITIONS]
    roles = [
        role
        for role in ("objective", "provider", "selector", "classifier")
        if role in ("objective", "classifier") or len({run.labels.get(role) for run in runs}) > 1
    ]
    found = []
    for run in runs:
        estimate = run.result.estimate if run.result else None
        holdout = run.config.get("holdout")
        if run.heldout_value is not None:
            measure = f"{measure_of(run, run.heldout_stand_in)}, held out"
            value, single = run.heldout_value, run.single_heldout_value
        elif estimate and not (holdout or run.config.get("test") or run.config.get("promise")):
            measure = f"{measure_of(run, estimate.stand_in)}, cross-validated"
            value, single = estimate.value, estimate.best_single.value
        else:
            continue
        case = ", ".join(filter(None, [limits_text(run.config), *settings_text(run, conditions)]))
        labels = [run.labels[role] for role in roles if role in run.labels]
        method = ", ".join([*labels, *settings_text(run, options)])
        found.append(Observation(run, measure, case, method, value, single, _overlap(run)))
    return found


def _overlap(run: Run) -> float | None:
    holdout, train_size = run.config.get("holdout"), run.config.get("train_size")
    if train_size and run.heldout_examples:
        return float(run.heldout_examples / train_size)
    return holdout / (1 - holdout) if holdout and not run.config.get("time") else None
