"""How close each selector came to the best that any run found for the same problem."""

import json
import math
from collections.abc import Sequence
from statistics import median, median_high

from votesack._api.result import Result
from votesack._experiments.markup import Table
from votesack._experiments.naming import BUDGETS, grouped, settings_text, varying
from votesack._experiments.records import Run

_OF_THE_SEARCH = ("selector", "time_limit", "estimate", "folds", "seed")
_CAPTION = (
    "The gap is how far a run lies above the least that any run found for the same problem, in what the "
    "search minimised, on the examples used to select. That least is known to be the optimum only where a "
    "run proved it."
)


def selectors_table(runs: Sequence[Run]) -> Table:
    differing = varying(runs, but=BUDGETS)
    rivals = grouped(runs, _problem)
    least = {problem: min(_result(run)._minimised for run in own) for problem, own in rivals.items()}

    def gap(run: Run) -> tuple[float, float]:
        """As a share of the least, and as it is."""
        floor = least[_problem(run)]
        above = _result(run)._minimised - floor
        return above / abs(floor) if floor else math.inf if above else 0.0, above

    def gaps(own: list[Run]) -> list[str]:
        # An unproved run without a rival would only be compared with itself.
        known = [gap(run) for run in own if _is_proved(run) or len(rivals[_problem(run)]) > 1]
        return [_gap_text(*pick(known)) if known else "–" for pick in (median_high, max)]

    def names(run: Run) -> tuple[str, ...]:
        surrogate = _result(run).surrogate
        objective = [run.labels[role] for role in ("objective", "metric") if role in run.labels]
        return (
            ", ".join(objective) + ", cascade" * _result(run)._is_cascade,
            ", ".join([run.labels["selector"], *settings_text(run, differing)]),
            surrogate.name if surrogate else "error",
        )

    rows = [
        [
            *shown,
            str(len(own)),
            str(sum(map(_is_proved, own))),
            str(sum(_result(run).cut_short for run in own)),
            *gaps(own),
            f"{median(run.seconds or 0 for run in own):.3f}",
        ]
        for shown, own in grouped(runs, names).items()
    ]
    figures = ("runs", "proved least", "cut short", "median gap", "worst gap", "median seconds")
    caveat = " A proof or a gap in anything but the error says nothing certain about the accuracy."
    return Table(
        _CAPTION + caveat * any(_result(run).surrogate for run in runs),
        ["objective", "selector", "minimised", *(f">{figure}" for figure in figures)],
        rows,
    )


def _result(run: Run) -> Result:
    assert run.result is not None
    return run.result


def _problem(run: Run) -> str:
    splits = run.config.get("holdout") or run.config.get("promise")
    posed = {name: value for name, value in run.config.items() if name not in _OF_THE_SEARCH}
    return json.dumps([posed, run.config["seed"] if splits else None], sort_keys=True)


def _is_proved(run: Run) -> bool:
    surrogate = _result(run).surrogate
    return surrogate.optimal if surrogate else run.status == "optimal"


def _gap_text(share: float, above: float) -> str:
    if math.isinf(share):
        return f"{above:.3g} above zero"
    return f"{share:.2%}" if share < 10 else f"{share:.3g} times"
