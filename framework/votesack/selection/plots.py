"""The plots of a frontier and of a promise, and what all plots share. None touches pyplot's global state."""

import io
import warnings
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, PercentFormatter

from votesack import defaults
from votesack.data.pool import Pool
from votesack.data.types import Floats
from votesack.errors import VotesackError, printable
from votesack.io import outputs
from votesack.plugin.metric import Metric
from votesack.plugin.objective import Goal
from votesack.plugin.rule import Rule
from votesack.policy.ensemble import Ensemble
from votesack.selection.redundancy import Redundancy
from votesack.selection.result import Result, best_matched

# In inches, with room for the legend below the axes.
_WIDTH, _HEIGHT = 8.0, 5.2
# Ratios of costs.
_LITTLE_MORE, _CLOSE = 1.5, 2.5
# More names would bury the curves.
_MOST_NAMES = 20
# In the order of preference: the direction from the point, and the text's alignment.
_SIDES = [
    ((1, 0), "left", "center"),
    ((0, -1), "center", "top"),
    ((-1, 0), "right", "center"),
    ((0, 1), "center", "bottom"),
    ((1, -1), "left", "top"),
    ((-1, -1), "right", "top"),
    ((-1, 1), "right", "bottom"),
    ((1, 1), "left", "bottom"),
]
# In points, and in pixels.
_DISTANCE, _CLEARANCE = 5, 2
_DOTS_IN_A_SEGMENT = 30


def plot_frontier(results: Sequence[Result], pool: Pool | None = None, *, ax: Axes | None = None) -> Figure:
    """The metric against cost, with the estimates where there are any, and the pool's single members.

    Args:
        ax: Axes to draw on, in place of a new figure's.
    """
    if not results:
        raise VotesackError("results: there is nothing to plot")
    return frontier_figure(results, pool, ax=ax)


def frontier_figure(
    results: Sequence[Result],
    pool: Pool | None,
    *,
    ax: Axes | None = None,
    chosen: Result | None = None,
    inches: float = _WIDTH,
) -> Figure:
    """`plot_frontier` at any width. A `chosen` result is marked, in place of those that stand out."""
    figure, axes = new_axes(ax)
    first = results[0]
    if any(result.value is None for result in results):
        costs = [result.spending for result in results]
        axes.step(costs, [result.error for result in results], "o-", where="post")
        axes.set(xlabel="cost", ylabel="error")
        return figure
    if ax is None:
        figure.set_size_inches(inches, _HEIGHT)
    _draw_curves(axes, results)
    if chosen:
        axes.plot(*_spot(chosen), "*", color="C3", markersize=16, label="this page's choice", zorder=4)
    else:
        _mark(axes, results)
    _skip_steep_start(axes, results)
    axes.update_datalim([_spot(chosen)] if chosen else [])

    pool = pool and pool.priced_for(first.config["budget"])
    # A member as it is need not meet a requirement, and so does not compare.
    values = _lone_values(pool, first.reported_metric) if pool and not first.requirements else []
    costs = (pool.mean_cost if first.is_cascade else pool.cost).tolist() if pool and values else []
    shown = against_cost(axes, costs, values, first.reported_metric, mean=first.is_cascade)
    axes.autoscale_view()
    if first.stand_in and Goal(first.reported_metric).is_accuracy:
        axes.set_ylabel(f"agreement with {first.stand_in}", parse_math=False)
    columns = 2 if inches > _WIDTH * 0.75 else 1
    legend = axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=columns, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    if pool:
        ranked = _front_first(shown, costs, [first.reported_metric.loss(value) for value in values])
        _name_points(axes, [(pool.names[member], costs[member], values[member]) for member in ranked])
    return figure


def plot_promise(result: Result, *, ax: Axes | None = None) -> Figure:
    """Accuracy against the share answered, on the examples that the promise was tested on."""
    if (promise := result.promise) is None:
        raise VotesackError("result: it has no promise to plot")
    figure, axes = new_axes(ax)
    if promise.curve:
        label = f"on {promise.examples:,} examples that did not select it"
        axes.plot(*zip(*promise.curve, strict=True), label=label)
    axes.axhline(promise.accuracy, color="0.5", linestyle="--", label=f"the promise, {promise.accuracy:.4g}")
    axes.axvline(promise.coverage, color="C2", label=f"answers {promise.coverage:.1%}")
    figure_name = f"agreement with {promise.stand_in}" if promise.stand_in else "accuracy"
    axes.set(xlabel="share answered, surest first", xlim=(-0.01, 1.01))
    axes.set_ylabel(f"{figure_name} on those answered", parse_math=False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="lower left")
    return figure


def plot_redundancy(found: Redundancy, *, ax: Axes | None = None) -> Figure:
    """A crowd's accuracy against the number of labels for each item, with its 95% interval."""
    figure, axes = new_axes(ax)
    labels, accuracy, low, high = np.array([list(dict(row).values()) for row in found.rows]).T
    axes.errorbar(labels, accuracy, [accuracy - low, high - accuracy], fmt="o-", markersize=4, capsize=2)
    axes.set(xlabel="labels for each item", ylabel=f"accuracy of the plurality, on {found.items:,} items")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


class _NotebookFigure(Figure):
    """A notebook shows a plain figure only once pyplot has been used."""

    def _repr_png_(self) -> bytes:
        return rendered(self, "png")


def new_axes(given: Axes | None = None) -> tuple[Figure, Axes]:
    if given is not None:
        return given.figure.figure, given
    figure = _NotebookFigure(figsize=(7.5, 4.4), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return figure, axes


def against_cost(
    axes: Axes,
    costs: Sequence[float],
    values: Sequence[float],
    metric: Metric,
    *,
    mean: bool = False,
    singles: str = "single members",
) -> list[int]:
    """Label the axes, and draw the single members for comparison. Returns the places of those that show."""
    # Members far worse than every result would squeeze the results into a corner. The better half shows.
    sign, reach = 1 if metric.higher_is_better else -1, axes.dataLim
    floor = min(sign * reach.y0, sign * reach.y1) - max(reach.height, 0.05)
    floor = min(floor, median_low([sign * value for value in values] or [0]))
    if shown := [place for place, value in enumerate(values) if sign * value >= floor]:
        side = "below" if sign > 0 else "above"
        hidden = f" ({len(costs) - len(shown)} more {side})" if len(shown) < len(costs) else ""
        x, y = np.take([costs, values], shown, axis=1)
        axes.scatter(x, y, s=14, color="0.6", label=f"{singles}{hidden}", zorder=1)
    if axes.dataLim.x0 > 0 and axes.dataLim.x1 > 20 * axes.dataLim.x0:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
        if axes.dataLim.x1 < 1000 * axes.dataLim.x0:
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.set(xlabel="mean cost" if mean else "cost", ylabel=metric.heading)
    if metric.is_share:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return shown


def shortened(name: str, most: int = 30) -> str:
    """Cut in the middle, since models' names often differ only at the end."""
    name = printable(name)
    return name if len(name) <= most else f"{name[: most // 2 - 1]}…{name[-most // 2 :]}"


def rendered(figure: Figure, form: str, **options: Any) -> bytes:
    content = io.BytesIO()
    # A name may hold letters that the plot's font lacks. The tables show it in full.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        figure.savefig(content, format=form, **options)
    return content.getvalue()


def save_figure(figure: Figure, path: Path) -> None:
    outputs.PLOT.write(path, rendered(figure, path.suffix[1:].lower(), dpi=130))


def _draw_curves(axes: Axes, results: Sequence[Result]) -> None:
    if estimated := [result for result in results if result.estimate]:
        figures = [(band.value, band.low, band.high) for result in estimated if (band := result.estimate)]
        costs, (values, lows, highs), points = _with_steps(estimated, figures)
        label = "estimate for new examples, with its 95% band"
        axes.plot(costs, values, "o-", color="C0", markevery=points, markersize=3, linewidth=2, label=label)
        axes.fill_between(costs, lows, highs, color="C0", alpha=0.15, linewidth=0)
        # A band has no width at its last point, which may be its only one.
        axes.plot([costs[-1]] * 2, [lows[-1], highs[-1]], color="C0", alpha=0.3)
    costs, (values,), points = _with_steps(results, [(result.value or 0,) for result in results])
    style, colour = ":" if len(estimated) > 1 else "o-", "C1" if estimated else "C0"
    label = "on the examples used to select" if results[0].basis == "measured" else "predicted"
    axes.plot(costs, values, style, color=colour, markevery=points, markersize=4, label=label)


def _with_steps(
    results: Sequence[Result], figures: Sequence[Sequence[float]]
) -> tuple[Floats, Floats, list[int]]:
    """The costs and figures × corners of a line, and which corners are the results themselves.

    An ensemble holds until the next one is affordable. Only between close cascades are there others.
    """
    corners: list[list[float]] = []
    points = []
    for result, heights in zip(results, figures, strict=True):
        if corners and not (result.is_cascade and result.spending <= _CLOSE * corners[-1][0]):
            corners.append([result.spending, *corners[-1][1:]])
        points.append(len(corners))
        corners.append([result.spending, *heights])
    return np.array(corners)[:, 0], np.array(corners)[:, 1:].T, points


def _mark(axes: Axes, results: Sequence[Result]) -> None:
    for has_mark, label, marker, colour in (
        ("cheapest_within_noise", "cheapest within noise of the best", "o", "C2"),
        ("cut_short", "cut short by the time limit", "x", "C3"),
    ):
        if spots := [_spot(result) for result in results if getattr(result, has_mark)]:
            x, y = zip(*spots, strict=True)
            axes.plot(x, y, marker, color=colour, markersize=12, fillstyle="none", label=label)
    if (matched := best_matched(results)) and (match := matched.matches):
        cost, value = _spot(matched)
        label = f"matches {shortened(match.name)} at {max(match.cost_share, 0.01):.0%} of its cost"
        axes.plot(cost, value, "*", color="C3", markersize=14, label=label, zorder=4)
        if match.cost_share:
            price = max(cost, (matched.estimate and matched.estimate.mean_cost) or 0) / match.cost_share
            axes.plot([cost, price], [match.value] * 2, "--", color="C3", linewidth=1)


def _skip_steep_start(axes: Axes, results: Sequence[Result]) -> None:
    """Start the plot where the metric stops rising steeply, or the first points would flatten the rest."""
    spots = [_spot(result) for result in results]
    *_, (_, start) = (spot for spot in spots if spot[0] <= _LITTLE_MORE * spots[0][0])
    if spots[-1][0] <= _LITTLE_MORE**2 * spots[0][0]:
        return
    bottom, top = axes.dataLim.intervaly
    if results[0].reported_metric.higher_is_better:
        axes.dataLim.intervaly = max(bottom, start - (top - start) / 2), top
    else:
        axes.dataLim.intervaly = bottom, min(top, start + (start - bottom) / 2)


def _spot(result: Result) -> tuple[float, float]:
    return result.spending, result.credible_value or 0


def _front_first(members: list[int], costs: list[float], losses: list[float]) -> list[int]:
    """Those that no cheaper one equals, and then the others; the best first among each."""
    front: list[int] = []
    for member in sorted(members, key=lambda member: (costs[member], losses[member])):
        if not front or losses[member] < losses[front[-1]]:
            front.append(member)
    return list(dict.fromkeys([*reversed(front), *sorted(members, key=losses.__getitem__)]))


def _lone_values(pool: Pool, metric: Metric) -> list[float]:
    """Bare labels have no probabilities, so a metric on those shows no single members."""
    if Goal(metric).is_accuracy or pool.scores:
        return pool.accuracy.tolist() if pool.has_accuracy else []
    if not pool.votes or metric.needs_probabilities:
        return []
    rule = Rule.of(defaults.RULE)
    return [metric.value(Ensemble.of(pool, [member], rule).outcomes(pool)) for member in range(len(pool))]


def _name_points(axes: Axes, points: Sequence[tuple[str, float, float]]) -> None:
    """Write names in order, where there is room. One may cross a curve, but never a name or a point."""
    # A name may hold letters that the plot's font lacks.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        axes.figure.figure.draw_without_rendering()
        dots = axes.transData.transform(np.reshape([(x, y) for _, x, y in points], (-1, 2)))
        curves = _curve_dots(axes)
        taken = [line.get_window_extent() for line in axes.lines if line.get_marker() == "*"]
        for name, x, y in points[:_MOST_NAMES]:
            text = axes.annotate(
                shortened(name), (x, y), (0, 0), textcoords="offset points", parse_math=False
            )
            text.set(fontsize=8, color="0.3", in_layout=False)
            free = []
            for side, (direction, across, up) in enumerate(_SIDES):
                text.set(position=np.multiply(direction, _DISTANCE), ha=across, va=up)
                box = text.get_window_extent().padded(_CLEARANCE)
                is_inside = axes.bbox.count_contains(box.corners()) == 4
                if is_inside and not box.count_overlaps(taken) and not box.count_contains(dots):
                    free.append((bool(box.count_contains(curves)), side, box))
            if not free:
                text.remove()
                continue
            _, side, box = min(free, key=lambda place: place[:2])
            direction, across, up = _SIDES[side]
            text.set(position=np.multiply(direction, _DISTANCE), ha=across, va=up)
            taken.append(box)


def _curve_dots(axes: Axes) -> Floats:
    """In pixels, closely along each line."""
    lines = [axes.transData.transform(line.get_path().vertices) for line in axes.lines]
    segments = [
        np.linspace(start, end, _DOTS_IN_A_SEGMENT) for line in lines for start, end in pairwise(line)
    ]
    return np.vstack([np.empty((0, 2)), *lines, *segments])
