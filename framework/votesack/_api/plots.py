"""Plots. They never touch pyplot's global state."""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from statistics import median_low

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from votesack._api.result import Result
from votesack._data.pool import Pool
from votesack._formats.writing import write_atomically
from votesack._interfaces.metric import Metric
from votesack._interfaces.objective import Goal
from votesack._interfaces.rule import Rule
from votesack._plugin import defaults
from votesack._plugin.errors import VotesackError
from votesack._serve.ensemble import Ensemble


def new_axes() -> tuple[Figure, Axes]:
    figure = Figure(figsize=(7.5, 4.4), layout="constrained")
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
) -> None:
    """Label the axes, and draw the single members for comparison."""
    # Members far worse than every result would squeeze the results into a corner. The better half shows.
    sign, reach = 1 if metric.higher_is_better else -1, axes.dataLim
    floor = min(sign * reach.y0, sign * reach.y1) - max(reach.height, 0.05)
    floor = min(floor, median_low([sign * value for value in values] or [0]))
    if shown := [single for single in zip(costs, values, strict=True) if sign * single[1] >= floor]:
        hidden = f" ({len(costs) - len(shown)} more {'below' if sign > 0 else 'above'})" * (
            len(shown) < len(costs)
        )
        x, y = zip(*shown, strict=True)
        axes.scatter(x, y, s=14, color="0.6", label=f"{singles}{hidden}", zorder=1)
    if axes.dataLim.x0 > 0 and axes.dataLim.x1 > 20 * axes.dataLim.x0:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="mean cost" if mean else "cost", ylabel=metric.kind)
    if metric.is_share:
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def plot_frontier(results: Sequence[Result], pool: Pool | None = None) -> Figure:
    """The metric against cost, with the estimates where there are any, and the pool's single members."""
    if not results:
        raise VotesackError("results: there is nothing to plot")
    figure, axes = new_axes()
    costs, first = [result._spending for result in results], results[0]
    if any(result.value is None for result in results):
        axes.step(costs, [result.error for result in results], "o-", where="post")
        axes.set(xlabel="cost", ylabel="error")
        return figure
    label = "on the examples used to select" if first.basis == "measured" else "predicted"
    style = "default" if first._is_cascade else "steps-post"
    axes.plot(
        costs, [result.value or 0 for result in results], "o-", drawstyle=style, markersize=4, label=label
    )
    if estimated := [(result._spending, result.estimate) for result in results if result.estimate]:
        value, low, high = np.transpose([(own.value, own.low, own.high) for _, own in estimated])
        spent = [cost if own.mean_cost is None else own.mean_cost for cost, own in estimated]
        axes.errorbar(
            spent,
            value,
            [value - low, high - value],
            fmt="s",
            markersize=4,
            capsize=3,
            label="estimate for new examples, 95%",
        )
    marks = {
        "cheapest within noise of the best": (
            "o",
            "C2",
            [result for result in results if result.cheapest_within_noise],
        ),
        "cut short by the time limit": ("x", "C3", [result for result in results if result.cut_short]),
    }
    for label, (marker, colour, marked) in marks.items():
        if spots := [(result._spending, result.value or 0) for result in marked]:
            axes.plot(
                *zip(*spots, strict=True), marker, color=colour, markersize=12, fillstyle="none", label=label
            )
    pool = pool and pool._priced_for(first.config["budget"])
    values = _lone_values(pool, first._metric) if pool else []
    single_costs = (pool.mean_cost if first._is_cascade else pool.cost).tolist() if pool and values else []
    against_cost(axes, single_costs, values, first._metric, mean=first._is_cascade)
    axes.legend(loc="lower right" if first._metric.higher_is_better else "upper right")
    return figure


def _lone_values(pool: Pool, metric: Metric) -> list[float]:
    """Bare labels have no probabilities, so a metric on those shows no single members."""
    if Goal(metric).is_accuracy:
        return pool.accuracy.tolist() if pool.has_accuracy else []
    if not pool.votes or metric.needs_probabilities:
        return []
    rule = Rule.of(defaults.RULE)
    return [metric.value(Ensemble.of(pool, [member], rule).outcomes(pool)) for member in range(len(pool))]


def plot_promise(result: Result) -> Figure:
    """Accuracy against the share answered, on the examples that the promise was tested on."""
    if (promise := result.promise) is None:
        raise VotesackError("result: it has no promise to plot")
    figure, axes = new_axes()
    if promise.curve:
        axes.plot(
            *zip(*promise.curve, strict=True),
            label=f"on {promise.examples:,} examples that did not select it",
        )
    axes.axhline(promise.accuracy, color="0.5", linestyle="--", label=f"the promise, {promise.accuracy:.4g}")
    axes.axvline(promise.coverage, color="C2", label=f"answers {promise.coverage:.1%}")
    figure_name = f"agreement with {promise.stand_in}" if promise.stand_in else "accuracy"
    axes.set(xlabel="share answered, surest first", xlim=(-0.01, 1.01))
    axes.set_ylabel(f"{figure_name} on those answered", parse_math=False)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="lower left")
    return figure


def save_figure(figure: Figure, path: Path) -> None:
    content = io.BytesIO()
    # A name may hold letters that the plot's font lacks. The tables show it in full.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        figure.savefig(content, format=path.suffix[1:].lower(), dpi=130)
    write_atomically(path, content.getvalue())
