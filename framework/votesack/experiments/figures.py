"""The report's plots."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from votesack import defaults
from votesack.errors import printable
from votesack.experiments.records import (
    BUDGETS,
    Run,
    Singles,
    grouped,
    is_scored,
    limits_text,
    metric_label,
    title,
    varying,
)
from votesack.experiments.summary import measure_of, metric_of
from votesack.experiments.tables import Summary
from votesack.selection.plots import against_cost, new_axes

_MARKERS = "osD^vP"
_MOST_SERIES = 20
_MOST_DIFFERENCES = 60
_HELD_OUT, _SELECTED_ON = "on held-out examples", "on the examples used to select"
_VALUES: dict[str, Callable[[Run], float | None]] = {
    _HELD_OUT: lambda run: run.heldout_value,
    _SELECTED_ON: lambda run: run.measured_value,
    "as each objective computes it": lambda run: run.result.value if run.result else None,
}
"""The most trustworthy first."""


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    figure: Figure


def pool_plots(runs: Sequence[Run], singles: Singles | None) -> Iterator[Plot]:
    """A plot holds one measure, on one kind of examples."""

    def measure(run: Run) -> tuple[str, bool]:
        held_out = bool(run.config.get("holdout") or run.config.get("test") or not run.result)
        stand_in = run.heldout_stand_in if held_out else run.result.stand_in if run.result else None
        return measure_of(run, stand_in), held_out

    for (name, held_out), own in grouped(runs, measure).items():
        # A promise that deferred every example has no figure.
        judged = [run for run in own if run.heldout_value is not None] if held_out else []
        if valued := judged or [run for run in own if run.result and run.result.value is not None]:
            rows = next(rows for rows, value in _VALUES.items() if None not in map(value, valued))
            yield _cost_plot(valued, name, rows, singles)
            if rows in (_HELD_OUT, _SELECTED_ON) and not own[0].config.get("promise"):
                yield from _claims_plot(valued, name, rows)


def _cost_plot(runs: list[Run], measure: str, rows: str, singles: Singles | None) -> Plot:
    figure, axes = new_axes()
    differing = varying(runs)
    swept = next((name for name in BUDGETS if name in differing), None)
    named = [name for name in differing if name != swept]

    def label(run: Run) -> str:
        limit = ", mean budget" if is_scored(run) else ", cascade"
        return title(run, named) + limit * (run.config.get("mean_budget") is not None)

    series = grouped(runs, label)
    cut_short, lone = [], set()
    for place, (name, own) in enumerate(list(series.items())[:_MOST_SERIES]):
        points = []
        for repeats in grouped(own, lambda run: limits_text(run.config)).values():
            values = [_VALUES[rows](run) or 0 for run in repeats]
            points.append((fmean(run.spending or 0 for run in repeats), fmean(values)))
            cut_short += points[-1:] * any(run.result and run.result.cut_short for run in repeats)
            lone |= _held_out_single(repeats)
        marker = _MARKERS[place % len(_MARKERS)]
        axes.plot(*zip(*sorted(points), strict=True), marker=marker, alpha=0.85, label=_legend(name))
    if cut_short:
        spots = zip(*cut_short, strict=True)
        axes.plot(*spots, "x", color="C3", markersize=12, label="cut short by the time limit")

    # The stored members were scored on all rows, by plain accuracy, so they suit no other kind of figure.
    is_plain = measure == defaults.METRIC and not any(
        run.config.get(name) for run in runs for name in ("holdout", "test")
    )
    members, legend = sorted(lone), "best affordable single member, held out"
    if singles and is_plain and not {"weights", "labels", "match"} & set(differing):
        members, legend = list(zip(singles.costs, singles.accuracies, strict=True)), "single members"
    cascades = [run.config.get("mean_budget") is not None for run in runs]
    costs, values = [cost for cost, _ in members], [value for _, value in members]
    against_cost(axes, costs, values, metric_of(runs[0]), mean=all(cascades), singles=legend)
    # As rings, since a run that chose the single member would hide a dot.
    for dots in axes.collections if lone else ():
        dots.set(sizes=[130], facecolor="none", edgecolor="0.3")
    axes.set_ylabel(f"{_legend(measure)}\n{rows}", parse_math=False)
    caption = f"{_capital(measure)} {rows}; a point is the mean of a budget's runs."
    caption += " A cascade stands at its mean cost." * any(cascades)
    return _plot(figure, f"{_capital(measure)} against cost", caption + _omitted(len(series), _MOST_SERIES))


def _held_out_single(runs: list[Run]) -> set[tuple[float, float]]:
    spots = [
        (run.result.best_single.cost, run.single_heldout_value)
        for run in runs
        if run.result and run.single_heldout_value is not None and not run.config.get("promise")
    ]
    return {(fmean(cost for cost, _ in spots), fmean(value for _, value in spots))} if spots else set()


def _claims_plot(runs: list[Run], measure: str, rows: str) -> Iterator[Plot]:
    runs = [run for run in runs if run.result and run.result.value is not None]
    if not runs:
        return
    figure, axes = new_axes()
    metric, series = metric_of(runs[0]), grouped(runs, lambda run: run.labels["objective"])
    for place, (label, own) in enumerate(list(series.items())[:_MOST_SERIES]):
        claimed = [run.result.value or 0 for run in own if run.result]
        measured = [_VALUES[rows](run) or 0 for run in own]
        axes.plot(claimed, measured, _MARKERS[place % len(_MARKERS)], alpha=0.7, label=_legend(label))
    ends = min(axes.dataLim.x0, axes.dataLim.y0), max(axes.dataLim.x1, axes.dataLim.y1)
    axes.plot(ends, ends, "--", color="0.6", label="as predicted")
    axes.set_xlabel(f"the objective's {_legend(metric_label(runs[0]))}", parse_math=False)
    axes.set_ylabel(f"{_legend(measure)}\n{rows}", parse_math=False)
    for axis in (axes.xaxis, axes.yaxis) if metric.is_share else ():
        axis.set_major_formatter(PercentFormatter(1))
    side = "Below" if metric.higher_is_better else "Above"
    caption = f"Measured {rows}. {side} the line is too hopeful." + _omitted(len(series), _MOST_SERIES)
    yield _plot(figure, "Predicted against measured", caption)


def difference_plots(summary: Summary) -> Iterator[Plot]:
    paired = [row for row in (*summary.cases, *summary.overall) if row.difference is not None]
    for measure, rows in grouped(paired, lambda row: row.measure).items():
        figure, axes = new_axes()
        # The rows over pools come last, and matter most.
        shown = rows[-_MOST_DIFFERENCES:]
        lines = list(dict.fromkeys((row.pool, row.case) for row in shown))
        methods, scale = grouped(shown, lambda row: row.method), 100 if rows[0].is_share else 1
        for place, (method, own) in enumerate(methods.items()):
            shift = 0.7 * ((place + 0.5) / len(methods) - 0.5)
            heights = [lines.index((row.pool, row.case)) + shift for row in own]
            differences = [scale * (row.difference or 0) for row in own]
            margins = [
                0 if row.difference_high is None else row.difference_high - (row.difference or 0)
                for row in own
            ]
            errors, marker = [scale * margin for margin in margins], _MARKERS[place % len(_MARKERS)]
            axes.errorbar(differences, heights, xerr=errors, fmt=marker, markersize=4, label=_legend(method))
        axes.axvline(0, color="0.4", linewidth=1)
        names = [_legend(", ".join(filter(None, line)) or "over pools", 44) for line in lines]
        axes.set_yticks(range(len(lines)), names, parse_math=False)
        axes.set_ylim(len(lines) - 0.5, -0.5)
        unit = ", in points" * rows[0].is_share
        axes.set_xlabel(
            f"{_legend(measure, 40)}, less {_legend(summary.baseline, 30)}{unit}", parse_math=False
        )
        figure.set_figheight(1.2 + max(0.3 * len(lines), 0.11 * len(shown)))
        side = "Right" if rows[0].higher_is_better else "Left"
        caption = (
            f"{_capital(measure)}, with a 95% interval where there is one. {side} of the line is better."
        )
        yield _plot(figure, "Difference from the baseline", caption + _omitted(len(rows), _MOST_DIFFERENCES))


def _plot(figure: Figure, heading: str, caption: str) -> Plot:
    labels = figure.axes[0].get_legend_handles_labels()[1]
    columns = 2 if max(map(len, labels)) <= 42 else 1
    figure.set_figheight(figure.get_figheight() + 0.22 * len(labels) / columns)
    legend = figure.legend(loc="outside lower center", ncols=columns, frameon=False, fontsize="small")
    for text in legend.get_texts():
        text.set_parse_math(False)
    return Plot(heading, caption, figure)


def _omitted(count: int, most: int) -> str:
    return f" Only {most} of {count} are drawn." if count > most else ""


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def _legend(label: str, most: int = 80) -> str:
    shown = printable(label).lstrip("_")
    return shown if len(shown) <= most else f"{shown[: most // 2 - 2]}…{shown[-most // 2 :]}"
