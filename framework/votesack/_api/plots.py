"""Plots. They never touch pyplot's global state."""

import io
from collections.abc import Sequence
from pathlib import Path
from statistics import median_low

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from votesack._api.result import Result
from votesack._data.pool import Pool
from votesack._formats.writing import write_atomically
from votesack._plugin.errors import VotesackError


def new_axes() -> tuple[Figure, Axes]:
    figure = Figure(figsize=(7.5, 4.4), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return figure, axes


def against_cost(axes: Axes, costs: Sequence[float], accuracies: Sequence[float]) -> None:
    """Label the axes, and draw the single members for comparison."""
    # Members far below every result would squeeze the results into a corner. The better half always shows.
    floor = min(axes.dataLim.y0 - max(axes.dataLim.height, 0.05), median_low(accuracies or [0]))
    if shown := [single for single in zip(costs, accuracies, strict=True) if single[1] >= floor]:
        hidden = f" ({len(costs) - len(shown)} more below)" if len(shown) < len(costs) else ""
        x, y = zip(*shown, strict=True)
        axes.scatter(x, y, s=14, color="0.6", label=f"single members{hidden}", zorder=1)
    if axes.dataLim.x0 > 0 and axes.dataLim.x1 > 20 * axes.dataLim.x0:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="cost", ylabel="accuracy")
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def plot_frontier(results: Sequence[Result], pool: Pool | None = None) -> Figure:
    """Accuracy against cost, with the estimates where there are any, and the pool's single members."""
    if not results:
        raise VotesackError("results: there is nothing to plot")
    figure, axes = new_axes()
    costs = [result.cost for result in results]
    if any(result.accuracy is None for result in results):
        axes.step(costs, [result.error for result in results], "o-", where="post")
        axes.set(xlabel="cost", ylabel="error")
        return figure
    label = "on the examples used to select" if results[0].basis == "measured" else "predicted"
    axes.step(
        costs, [result.accuracy or 0 for result in results], "o-", where="post", markersize=4, label=label
    )
    if estimated := [(result.cost, result.estimate) for result in results if result.estimate]:
        axes.errorbar(
            [cost for cost, _ in estimated],
            [estimate.accuracy for _, estimate in estimated],
            [
                [estimate.accuracy - estimate.low for _, estimate in estimated],
                [estimate.high - estimate.accuracy for _, estimate in estimated],
            ],
            fmt="s",
            markersize=4,
            capsize=3,
            label="estimate for new examples, 95%",
        )
    if unfinished := [result for result in results if result.cut_short]:
        spots = [(result.cost, result.accuracy or 0) for result in unfinished]
        axes.plot(
            *zip(*spots, strict=True), "x", color="C3", markersize=9, label="cut short by the time limit"
        )
    pool = pool and pool._priced_for(results[0].config["budget"])
    singles = (pool.cost.tolist(), pool.accuracy.tolist()) if pool and pool.has_accuracy else ([], [])
    against_cost(axes, *singles)
    axes.legend(loc="lower right")
    return figure


def save_figure(figure: Figure, path: Path) -> None:
    content = io.BytesIO()
    figure.savefig(content, format=path.suffix[1:].lower(), dpi=130)
    write_atomically(path, content.getvalue())
