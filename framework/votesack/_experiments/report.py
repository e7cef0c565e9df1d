"""An experiment's folder as one page that works offline."""

import base64
import io
import json
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from importlib.resources import files
from pathlib import Path
from statistics import mean, median
from typing import Any

import jinja2
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from votesack._api.plots import against_cost, new_axes
from votesack._experiments.records import Run, Singles
from votesack._experiments.store import REPORT, Store
from votesack._formats.writing import write_atomically
from votesack._interfaces.metric import Metric
from votesack._plugin import defaults
from votesack._plugin.errors import VotesackError, printable

_MARKERS = "osD^vP"
_MOST_SERIES = 20
_CONDITIONS = ("time_limit", "holdout", "estimate", "train_size", "batch_size", "folds")


def report(folder: str | os.PathLike[str], out: str | os.PathLike[str] | None = None) -> Path:
    """Write the page, by default as report.html in the folder, and return its path."""
    path = Path(out) if out else Path(folder, REPORT)
    # This also keeps it from overwriting the experiment's inputs or results.
    if path.suffix.lower() not in (".html", ".htm"):
        raise VotesackError(f"{printable(str(path))}: the name must end in .html")
    store = Store(folder)
    manifest = store.manifest()
    runs = store.runs_of(manifest)
    sections = [
        _section(pool, own, manifest.singles.get(pool))
        for pool, own in _by(runs, lambda run: run.pool).items()
    ]
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "percent": lambda figure: "–" if figure is None else f"{figure:.2%}",
        "number": lambda figure: (
            "–" if figure is None else f"{figure:.4g}" if abs(figure) < 1e4 else f"{figure:,.0f}"
        ),
        "limits": _limits_of,
        "plain": printable,
    }
    template = environment.from_string(files(__package__).joinpath("report.html.jinja").read_text("utf-8"))
    counts = {status: len(own) for status, own in _by(runs, lambda run: run.status).items()}
    page = template.render(
        title=Path(folder).resolve().name,
        sections=sections,
        counts=counts,
        missing=len(manifest.runs) - len(runs),
    )
    write_atomically(path, page)
    return path


def _section(pool: str, runs: list[Run], singles: Singles | None) -> dict[str, Any]:
    runs = _told_apart(runs)
    finished = [run for run in runs if run.reason is None]
    selections = [run for run in finished if run.result]
    return {
        "pool": pool,
        "plots": [plot for plot in (_cost_plot(finished, singles), _promise_plot(selections)) if plot],
        "selectors": _selectors(selections),
        "selections": selections,
        "classifiers": [
            {
                "label": label,
                "runs": len(own),
                **{
                    name: mean(getattr(run, name) for run in own)
                    for name in ("heldout_accuracy", "cost", "seconds")
                },
            }
            for label, own in _by((run for run in finished if not run.result), lambda run: run._title).items()
        ],
        "problems": [run for run in runs if run.reason is not None or run.warnings],
    }


def _told_apart(runs: list[Run]) -> list[Run]:
    """Options that vary join the labels, so that runs under different conditions are never averaged."""
    varying = [name for name in _CONDITIONS if len({run.config.get(name) for run in runs}) > 1]

    def relabelled(run: Run) -> Run:
        role = "selector" if "selector" in run.labels else "classifier"
        label = ", ".join([run.labels[role], *(f"{name}={run.config.get(name)}" for name in varying)])
        return run.model_copy(update={"labels": run.labels | {role: label}})

    return list(map(relabelled, runs))


def _selectors(runs: list[Run]) -> list[dict[str, Any]]:
    """A run's gap is how far its error lies above the least that any run found for the same problem."""

    def problem(run: Run) -> str:
        rows = run.config["seed"] if run.config["holdout"] else None
        return json.dumps(
            [rows, *(run.config[key] for key in ("budget", "max_members", "objective", "holdout"))]
        )

    def minimised(run: Run) -> float:
        assert run.result is not None
        return run.result._minimised

    least = {key: min(map(minimised, own)) for key, own in _by(runs, problem).items()}

    def gap(run: Run) -> float:
        above = minimised(run) - least[problem(run)]
        return above / abs(least[problem(run)]) if least[problem(run)] else float("inf") if above else 0.0

    return [
        {
            "objective": objective,
            "selector": selector,
            "runs": len(own),
            "proved": sum(run.status == "optimal" for run in own),
            "median_gap": median(map(gap, own)),
            "worst_gap": max(map(gap, own)),
            "seconds": median(run.seconds or 0 for run in own),
        }
        for (objective, selector), own in _by(
            runs, lambda run: (run.labels["objective"], run.labels["selector"])
        ).items()
    ]


def _cost_plot(runs: list[Run], singles: Singles | None) -> dict[str, str] | None:
    """Each run by the most trustworthy figure that all of them have."""
    figures: dict[str, Callable[[Run], float | None]] = {
        "on held-out examples": lambda run: run.heldout_accuracy,
        "on the examples used to select": lambda run: run.measured_accuracy,
        "as each objective computes it": lambda run: run.result.accuracy if run.result else None,
    }
    runs = [run for run in runs if not run.result or run.result.accuracy is not None]
    if not runs:
        return None
    meaning, accuracy = next(
        choice for choice in figures.items() if all(choice[1](run) is not None for run in runs)
    )
    figure, axes = new_axes()
    for place, (label, own) in enumerate(list(_by(runs, lambda run: run._title).items())[:_MOST_SERIES]):
        groups = _by(
            own, lambda run: json.dumps([run.config.get("budget"), run.config.get("max_members")])
        ).values()
        points = sorted(
            (mean(run.cost or 0 for run in group), mean(accuracy(run) or 0 for run in group))
            for group in groups
        )
        axes.plot(
            *zip(*points, strict=True),
            marker=_MARKERS[place % len(_MARKERS)],
            alpha=0.85,
            label=_legend(label),
        )
    against_cost(
        axes,
        singles.costs if singles else [],
        singles.accuracies if singles else [],
        Metric.of(defaults.METRIC),
    )
    return _image(
        figure, "Accuracy against cost", f"Accuracy {meaning}; a point is the mean of a budget's runs."
    )


def _promise_plot(runs: list[Run]) -> dict[str, str] | None:
    held_out = all(run.heldout_accuracy is not None for run in runs)
    runs = [run for run in runs if run.measured_accuracy is not None]
    if not runs:
        return None
    figure, axes = new_axes()
    for place, (label, own) in enumerate(
        list(_by(runs, lambda run: run.labels["objective"]).items())[:_MOST_SERIES]
    ):
        claimed = [run.result.accuracy or 0 for run in own if run.result]
        measured = [(run.heldout_accuracy if held_out else run.measured_accuracy) or 0 for run in own]
        axes.plot(claimed, measured, _MARKERS[place % len(_MARKERS)], alpha=0.7, label=_legend(label))
    ends = min(axes.dataLim.x0, axes.dataLim.y0), max(axes.dataLim.x1, axes.dataLim.y1)
    axes.plot(ends, ends, "--", color="0.6", label="as predicted")
    axes.set(xlabel="the objective's accuracy", ylabel="measured accuracy")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    rows = "held-out examples" if held_out else "the examples used to select"
    return _image(
        figure,
        "Predicted against measured",
        f"Measured on {rows}. Below the line is too hopeful.",
    )


def _image(figure: Figure, title: str, caption: str) -> dict[str, str]:
    labels = figure.axes[0].get_legend_handles_labels()[1]
    columns = 2 if max(map(len, labels)) <= 42 else 1
    figure.set_figheight(figure.get_figheight() + 0.22 * len(labels) / columns)
    for text in figure.legend(
        loc="outside lower center", ncols=columns, frameon=False, fontsize="small"
    ).get_texts():
        text.set_parse_math(False)
    svg = io.BytesIO()
    # A name may hold letters that the plot's font lacks. The tables show it in full.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return {"title": title, "caption": caption, "data": base64.b64encode(svg.getvalue()).decode()}


def _legend(label: str) -> str:
    shown = printable(label).lstrip("_")
    return shown if len(shown) <= 80 else f"{shown[:38]}…{shown[-40:]}"


def _limits_of(config: dict[str, Any]) -> str:
    budget = config.get("budget")
    if isinstance(budget, dict):
        limits = [f"{column} {limit:g}" for column, limit in budget.items()]
    else:
        limits = [] if budget is None else [f"{budget:g}"]
    if most := config.get("max_members"):
        limits.append(f"{most} members")
    return ", ".join(limits) or "–"


def _by(runs: Iterable[Run], key: Callable[[Run], Any]) -> dict[Any, list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return groups
