"""An experiment's folder as one page that works offline: its tables and its plots."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import cycle
from pathlib import Path
from statistics import fmean, mean, median, median_high
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from votesack import defaults
from votesack.display import Block, Bold, Line, Tabulation
from votesack.errors import VotesackError, quoted
from votesack.experiments import records
from votesack.experiments.records import BUDGETS, Run, cell, grouped, limits_text, measure_of, title, varying
from votesack.experiments.store import REPORT, Singles, Store, runs_in
from votesack.experiments.summary import NOTHING_TO_COMPARE, Summary, overlap_of, summarised, t_test
from votesack.io import outputs
from votesack.selection.page import check_page, rendered_page
from votesack.selection.plots import against_cost, new_axes, save_figure, shortened
from votesack.selection.result import Result

_OF_THE_SEARCH = ("selector", "time_limit", "estimate", "folds", "seed")
_MARKERS = "osD^vP"
_BARS: dict[str, Any] = {"capsize": 2, "elinewidth": 0.8}
_MOST_SERIES = 20
_MOST_DIFFERENCES = 60
_HELD_OUT = "on held-out examples"
_ESTIMATED = "by cross-validation"
_SELECTED_ON = "on the examples used to select"
_CLAIMED = "as each objective computes it"
_MOST_TRUSTED_FIRST = (_HELD_OUT, _ESTIMATED, _SELECTED_ON, _CLAIMED)


class _Plot(NamedTuple):
    title: str
    caption: str
    figure: Figure


class _Section(NamedTuple):
    title: str
    opening: Iterable[Block]
    plots: Sequence[_Plot] = ()
    tables: Mapping[str, Tabulation] = {}


def report(
    folder: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    baseline: str | None = None,
    figures: str | None = None,
) -> Path:
    """Write the page, by default as report.html in the folder, and return its path.

    Args:
        baseline: As for `summary`.
        figures: With `svg`, `pdf` or `png`, each plot is also a file, in a folder beside the page:
            report-figures for report.html.
    """
    check_page(path := Path(out) if out else Path(folder, REPORT))
    if figures not in (None, "svg", "pdf", "png"):
        raise VotesackError(f"figures: should be svg, pdf or png, not {quoted(figures)}")
    runs, missing = runs_in(folder)
    singles = Store(folder).manifest().singles
    summary = summarised(runs, missing, baseline)
    if baseline is not None and summary is None:
        raise VotesackError(f"baseline: {NOTHING_TO_COMPARE}")
    sections = [_Section("Summary", [Line(f"There is none, since {NOTHING_TO_COMPARE}.".replace("`", ""))])]
    if summary:
        sections = [_Section("Summary", summary.blocks(), list(_difference_plots(summary)))]
    for pool, own in grouped(runs, lambda run: run.pool).items():
        finished = [run for run in own if run.reason is None]
        sections.append(_Section(pool, [], list(_pool_plots(finished, singles.get(pool))), _tables(own)))
    page = rendered_page(
        __package__,
        "report.html.jinja",
        title=Path(folder).resolve().name,
        sections=sections,
        counts=Counter(run.status for run in runs),
        cut_short=sum(map(records.is_cut_short, runs)),
        missing=missing,
    )
    outputs.REPORT.write(path, page)
    plots = [(section.title, plot) for section in sections for plot in section.plots] if figures else []
    # Numbered in the page's order, since two pools' names may differ only in what a file name lacks.
    for number, (pool, plot) in enumerate(plots, 1):
        words = "-".join(re.findall("[a-z0-9]+", f"{pool[:60]} {plot.title[:60]}".lower()))
        save_figure(plot.figure, path.parent / f"{path.stem}-figures/{number:02}-{words}.{figures}")
    return path


def _tables(runs: list[Run]) -> dict[str, Tabulation]:
    """One pool's tables, by their headings."""
    differing = varying(runs, but=BUDGETS)
    selections = [run for run in runs if run.result]
    return {
        # A learner uses no selector.
        "Selectors": _selectors([run for run in selections if _result(run).evaluations]),
        "Chosen members": _choices(selections, differing),
        "Classifiers": _classifiers([run for run in runs if run.status == "done"], differing),
        "Runs without a result, or with a warning": _problems(runs, differing),
    }


def _selectors(runs: list[Run]) -> Tabulation:
    """How close each selector came to the best that any run found for the same problem."""
    differing = varying(runs, but=BUDGETS)
    gaps = {}
    for rivals in grouped(runs, _problem).values():
        least = min(_result(run).minimised for run in rivals)
        # An unproved run without a rival would only be compared with itself.
        for run in rivals if len(rivals) > 1 or _is_proved(rivals[0]) else ():
            above = _result(run).minimised - least
            gaps[run.key] = above / abs(least) if least else math.inf if above else 0.0, above

    def names(run: Run) -> tuple[str, ...]:
        surrogate = _result(run).surrogate
        objective = [run.labels[role] for role in ("objective", "metric") if role in run.labels]
        return (
            ", ".join(objective) + ", cascade" * _result(run).is_cascade,
            ", ".join([run.labels["selector"], *records.settings_text(run, differing)]),
            surrogate.name if surrogate else "error",
        )

    rows = []
    for (objective, selector, minimised), alike in grouped(runs, names).items():
        known = [gaps[run.key] for run in alike if run.key in gaps]
        rows.append(
            {
                "objective": objective,
                "selector": selector,
                "minimised": minimised,
                ">runs": str(len(alike)),
                ">proved least": str(sum(map(_is_proved, alike))),
                ">cut short": str(sum(map(records.is_cut_short, alike))),
                ">median gap": _gap_text(*median_high(known)) if known else "–",
                ">worst gap": _gap_text(*max(known)) if known else "–",
                ">median seconds": f"{median(run.seconds or 0 for run in alike):.3f}",
            }
        )
    caption = (
        "The gap is how far a run lies above the least that any run found for the same problem, in what the "
        "search minimised, on the examples used to select. That least is known to be the optimum only where "
        "a run proved it."
    )
    caveat = " A proof or a gap in anything but the error says nothing certain about the accuracy."
    return Tabulation(rows, caption + caveat * any(_result(run).surrogate for run in runs), blank="–")


def _result(run: Run) -> Result:
    assert run.result is not None
    return run.result


def _problem(run: Run) -> str:
    """What the run was asked to solve. Runs that differ only in how they search have the same."""
    splits = run.config.get("holdout") or run.config.get("promise")
    posed = {name: value for name, value in records.given_in(run).items() if name not in _OF_THE_SEARCH}
    return json.dumps([posed, run.config["seed"] if splits else None], sort_keys=True)


def _is_proved(run: Run) -> bool:
    surrogate = _result(run).surrogate
    return surrogate.optimal if surrogate else run.status == "optimal"


def _gap_text(share: float, above: float) -> str:
    if math.isinf(share):
        return f"{above:.3g} above zero"
    return f"{share:.2%}" if share < 10 else f"{share:.3g} times"


def _choices(runs: list[Run], differing: list[str]) -> Tabulation:
    def row(run: Run) -> dict[str, str]:
        result, shown = _result(run), partial(records.value_cell, run)
        asked, spent = limits_text(run.config), limits_text(result.config)
        rounded = re.sub(r"\d+\.\d{5,}", lambda long: _number(float(long[0])), spent)
        metric = measure_of(run, result.stand_in, of_answered=False)
        if result.stand_in and run.heldout_value is not None and not run.heldout_stand_in:
            metric += "; held out, against the truth"
        return {
            "run": title(run, differing),
            "status": Bold(run.standing) if run.status == "optimal" else run.standing,
            "metric": metric,
            "budget": asked,
            ">came to": "" if spent == asked else rounded,
            ">seed": str(run.config["seed"]),
            ">cost": _number(run.cost),
            ">mean cost": _number(run.spending) if result.is_cascade else "",
            ">error": "" if records.is_scored(run) else _number(result.error),
            ">own figure": shown(result.value),
            ">estimate": shown(result.estimate.value if result.estimate else None),
            ">held out": shown(run.heldout_value),
            ">answered": cell(run.heldout_coverage, ".1%"),
            ">best single, held out": shown(run.single_heldout_value),
            "members": ", ".join(result.members),
        }

    caption = (
        "The error and the own figure are the objective's: predicted, or measured on the examples that made "
        "the choice. Only the estimate and the held-out figures speak of new examples."
    )
    if any(_result(run).is_cascade for run in runs):
        caption += " A cascade's mean cost is on the held-out examples, if there are any."
    if any(run.heldout_coverage is not None for run in runs):
        caption += " With a promise, the held-out figure is about those answered."
    return Tabulation(map(row, runs), caption, blank="–")


def _classifiers(runs: list[Run], differing: list[str]) -> Tabulation:
    rows = [
        {
            "classifier": name,
            ">runs": str(len(alike)),
            ">held-out accuracy": f"{mean(run.heldout_accuracy or 0 for run in alike):.2%}",
            ">ms per batch": _number(mean(run.cost or 0 for run in alike)),
            ">seconds": f"{mean(run.seconds or 0 for run in alike):.3f}",
        }
        for name, alike in grouped(runs, lambda run: title(run, differing)).items()
    ]
    return Tabulation(rows, blank="–")


def _problems(runs: list[Run], differing: list[str]) -> Tabulation:
    rows = [
        {
            "run": title(run, differing),
            "status": run.status,
            "budget": limits_text(run.config) or "–",
            ">seed": str(run.config["seed"]),
            "reason": run.reason or " ".join(run.warnings),
        }
        for run in runs
        if run.reason is not None or run.warnings
    ]
    return Tabulation(rows, blank="–")


def _number(figure: float | None) -> str:
    return "" if figure is None else f"{figure:.4g}" if abs(figure) < 1e4 else f"{figure:,.0f}"


def _pool_plots(runs: list[Run], singles: Singles | None) -> Iterator[_Plot]:
    """The plots of one pool. Each holds one measure, on one kind of examples."""

    def measure(run: Run) -> tuple[str, bool]:
        if records.is_held_out(run) or not run.result:
            return measure_of(run, run.heldout_stand_in), True
        return measure_of(run, run.result.stand_in), False

    for (name, held_out), alike in grouped(runs, measure).items():
        claiming = [run for run in alike if _CLAIMED in _figures(run)]
        # A promise that deferred every example has no figure.
        judged = [run for run in alike if run.heldout_value is not None] if held_out else []
        if valued := judged or claiming:
            rows = next(rows for rows in _MOST_TRUSTED_FIRST if all(rows in _figures(run) for run in valued))
            yield _cost_plot(valued, name, rows, singles)
            claiming = [run for run in claiming if rows in _figures(run)]
            if claiming and rows != _CLAIMED and not alike[0].config.get("promise"):
                yield _claims_plot(claiming, name, rows)


def _figures(run: Run) -> dict[str, tuple[float, tuple[float, float] | None]]:
    """The run's value and its 95% interval, by the kind of examples that they are about."""
    figures = {
        _HELD_OUT: (run.heldout_value, run.heldout_interval),
        _SELECTED_ON: (run.measured_value, run.measured_interval),
    }
    if result := run.result:
        figures[_CLAIMED] = result.value, None
        # Otherwise the estimate is in another measure than the rest.
        if (estimate := result.estimate) and estimate.stand_in == result.stand_in and not result.promise:
            figures[_ESTIMATED] = estimate.value, (estimate.low, estimate.high)
    return {rows: (value, ends) for rows, (value, ends) in figures.items() if value is not None}


def _cost_plot(runs: list[Run], measure: str, rows: str, singles: Singles | None) -> _Plot:
    figure, axes = new_axes()
    differing = varying(runs)
    swept = next((name for name in BUDGETS if name in differing), None)
    named = [name for name in differing if name != swept]

    def label(run: Run) -> str:
        limit = ", mean budget" if records.is_scored(run) else ", cascade"
        return title(run, named) + limit * (run.config.get("mean_budget") is not None and not run.method)

    series = grouped(runs, label)
    cut_short, lone = [], set()
    for (name, alike), marker in zip(list(series.items())[:_MOST_SERIES], cycle(_MARKERS)):
        points = []
        for repeats in grouped(alike, lambda run: limits_text(run.config)).values():
            points.append((fmean(run.spending or 0 for run in repeats), *_with_errors(repeats, rows)))
            if any(map(records.is_cut_short, repeats)):
                cut_short.append(points[-1][:2])
            if spots := [spot for run in repeats if (spot := _held_out_single(run))]:
                lone.add(tuple(map(fmean, zip(*spots, strict=True))))
        x, y, *errors = zip(*sorted(points), strict=True)
        axes.errorbar(x, y, errors, marker=marker, alpha=0.85, label=_legend(name), **_BARS)
    if cut_short:
        axes.plot(
            *np.transpose(cut_short), "x", color="C3", markersize=12, label="cut short by the time limit"
        )

    # The stored members were scored on all rows, by plain accuracy, so they suit no other kind of figure.
    is_plain = measure == defaults.METRIC and not any(map(records.is_held_out, runs))
    members, legend = sorted(lone), "best affordable single member, held out"
    if singles and is_plain and not {"weights", "labels", "match"} & set(differing):
        members, legend = list(zip(singles.costs, singles.accuracies, strict=True)), "single members"
    cascades = [run.config.get("mean_budget") is not None for run in runs]
    costs, values = [cost for cost, _ in members], [value for _, value in members]
    bars = len(axes.collections)
    against_cost(axes, costs, values, records.metric_of(runs[0]), mean=all(cascades), singles=legend)
    # As rings, since a run that chose the single member would hide a dot.
    for dots in axes.collections[bars:] if lone else ():
        dots.set(sizes=[130], facecolor="none", edgecolor="0.3")
    axes.set_ylabel(f"{_legend(measure)}\n{rows}")
    caption = f"{_capital(measure)} {rows}; a point is the mean of a budget's runs."
    caption += " A bar is its 95% interval." * (rows != _CLAIMED)
    caption += " A cascade stands at its mean cost." * any(cascades)
    return _plot(figure, f"{_capital(measure)} against cost", caption + _omitted(len(series), _MOST_SERIES))


def _with_errors(repeats: list[Run], rows: str) -> tuple[float, float, float]:
    """The runs' mean, and how far its 95% interval reaches below and above it.

    Over random splits that is the summary's interval. Otherwise it is the runs' own, from their examples.
    """
    values, intervals = zip(*(_figures(run)[rows] for run in repeats), strict=True)
    middle = fmean(values)
    low, high, _ = t_test(values, overlap_of(repeats[0]) if rows == _HELD_OUT else None)
    if low is None or high is None:
        low, high = np.mean(list(filter(None, intervals)) or [(middle, middle)], axis=0)
    if records.metric_of(repeats[0]).is_share:
        low, high = max(low, 0), min(high, 1)
    return middle, max(0, middle - low), max(0, high - middle)


def _held_out_single(run: Run) -> tuple[float, float] | None:
    """The cost and the held-out value of the run's best affordable member, if that compares with the run."""
    if run.result and run.single_heldout_value is not None and not run.config.get("promise"):
        return run.result.best_single.cost, run.single_heldout_value
    return None


def _claims_plot(runs: list[Run], measure: str, rows: str) -> _Plot:
    figure, axes = new_axes()
    metric = records.metric_of(runs[0])
    series = grouped(runs, lambda run: run.method or run.labels["objective"])
    for (name, alike), marker in zip(list(series.items())[:_MOST_SERIES], cycle(_MARKERS)):
        claimed = [_figures(run)[_CLAIMED][0] for run in alike]
        measured, *errors = zip(*(_with_errors([run], rows) for run in alike), strict=True)
        axes.errorbar(claimed, measured, errors, fmt=marker, alpha=0.7, label=_legend(name), **_BARS)
    ends = min(axes.dataLim.x0, axes.dataLim.y0), max(axes.dataLim.x1, axes.dataLim.y1)
    axes.plot(ends, ends, "--", color="0.6", label="as predicted")
    axes.set_xlabel(f"the objective's {_legend(measure_of(runs[0], None))}")
    axes.set_ylabel(f"{_legend(measure)}\n{rows}")
    for axis in (axes.xaxis, axes.yaxis) if metric.is_share else ():
        axis.set_major_formatter(PercentFormatter(1))
    side = "Below" if metric.higher_is_better else "Above"
    caption = f"Measured {rows}, with 95% intervals. {side} the line is too hopeful."
    caption += _omitted(len(series), _MOST_SERIES)
    return _plot(figure, "Predicted against measured", caption)


def _difference_plots(summary: Summary) -> Iterator[_Plot]:
    paired = [row for row in (*summary.cases, *summary.overall) if row.difference is not None]
    for measure, rows in grouped(paired, lambda row: row.measure).items():
        figure, axes = new_axes()
        # The rows over pools come last, and matter most.
        shown = rows[-_MOST_DIFFERENCES:]
        lines = list(dict.fromkeys((row.pool, row.case) for row in shown))
        methods, scale = grouped(shown, lambda row: row.method), 100 if rows[0].is_share else 1
        for place, (method, alike) in enumerate(methods.items()):
            shift = 0.7 * ((place + 0.5) / len(methods) - 0.5)
            heights = [lines.index((row.pool, row.case)) + shift for row in alike]
            # An end that is None becomes NaN, and gets no bar.
            leads, highs = scale * np.array([(row.difference, row.difference_high) for row in alike], float).T
            errors, marker = np.nan_to_num(highs - leads), _MARKERS[place % len(_MARKERS)]
            axes.errorbar(leads, heights, xerr=errors, fmt=marker, markersize=4, label=_legend(method))
        axes.axvline(0, color="0.4", linewidth=1)
        names = [_legend(", ".join(filter(None, line)) or "over pools", 44) for line in lines]
        axes.set_yticks(range(len(lines)), names)
        axes.set_ylim(len(lines) - 0.5, -0.5)
        unit = ", in points" * rows[0].is_share
        axes.set_xlabel(f"{_legend(measure, 40)}, less {_legend(summary.baseline, 30)}{unit}")
        figure.set_figheight(1.2 + max(0.3 * len(lines), 0.11 * len(shown)))
        side = "Right" if rows[0].higher_is_better else "Left"
        caption = (
            f"{_capital(measure)}, with a 95% interval where there is one. {side} of the line is better."
        )
        yield _plot(figure, "Difference from the baseline", caption + _omitted(len(rows), _MOST_DIFFERENCES))


def _plot(figure: Figure, heading: str, caption: str) -> _Plot:
    labels = figure.axes[0].get_legend_handles_labels()[1]
    columns = 2 if max(map(len, labels)) <= 42 else 1
    figure.set_figheight(figure.get_figheight() + 0.22 * len(labels) / columns)
    figure.legend(loc="outside lower center", ncols=columns, frameon=False, fontsize="small")
    return _Plot(heading, caption, figure)


def _omitted(count: int, most: int) -> str:
    return f" Only {most} of {count} are drawn." if count > most else ""


def _capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def _legend(label: str, most: int = 80) -> str:
    """The label cut short. Matplotlib would hide one that starts with _, and read $ as maths."""
    return shortened(label.lstrip("_"), most).replace("$", r"\$")
