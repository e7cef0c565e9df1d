"""The plot of a frontier: its estimate as a band, the single members by name, and where one is matched."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from votesack._api.matching import best_matched
from votesack._api.plots import against_cost, new_axes
from votesack._api.point_names import name_points, shortened
from votesack._api.result import Result
from votesack._data.pool import Pool
from votesack._data.types import Floats
from votesack._interfaces.metric import Metric
from votesack._interfaces.objective import Goal
from votesack._interfaces.rule import Rule
from votesack._plugin import defaults
from votesack._plugin.errors import VotesackError
from votesack._serve.ensemble import Ensemble

# In inches, with room for the legend below the axes.
_SIZE = (8.0, 5.2)
# Ratios of costs.
_LITTLE_MORE, _CLOSE = 1.5, 2.5


def plot_frontier(results: Sequence[Result], pool: Pool | None = None) -> Figure:
    """The metric against cost, with the estimates where there are any, and the pool's single members."""
    if not results:
        raise VotesackError("results: there is nothing to plot")
    figure, axes = new_axes()
    first = results[0]
    if any(result.value is None for result in results):
        axes.step(
            [result._spending for result in results], [result.error for result in results], "o-", where="post"
        )
        axes.set(xlabel="cost", ylabel="error")
        return figure
    figure.set_size_inches(_SIZE)
    _draw_curves(axes, results)
    _mark(axes, results)
    _skip_steep_start(axes, results)

    pool = pool and pool._priced_for(first.config["budget"])
    values = _lone_values(pool, first._metric) if pool else []
    costs = (pool.mean_cost if first._is_cascade else pool.cost).tolist() if pool and values else []
    shown = against_cost(axes, costs, values, first._metric, mean=first._is_cascade)
    axes.autoscale_view()
    if first.stand_in and Goal(first._metric).is_accuracy:
        axes.set_ylabel(f"agreement with {first.stand_in}", parse_math=False)
    legend = axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=2, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    if pool:
        ranked = _front_first(shown, costs, [first._metric.loss(value) for value in values])
        name_points(axes, [(pool.names[member], costs[member], values[member]) for member in ranked])
    return figure


def _draw_curves(axes: Axes, results: Sequence[Result]) -> None:
    first = results[0]
    if estimated := [result for result in results if result.estimate]:
        figures = [(own.value, own.low, own.high) for result in estimated if (own := result.estimate)]
        costs, (values, lows, highs), points = _with_steps(estimated, figures)
        label = "estimate for new examples, with its 95% band"
        axes.plot(costs, values, "o-", color="C0", markevery=points, markersize=3, linewidth=2, label=label)
        axes.fill_between(costs, lows, highs, color="C0", alpha=0.15, linewidth=0)
        # A band has no width at its last point, which may be its only one.
        axes.plot([costs[-1]] * 2, [lows[-1], highs[-1]], color="C0", alpha=0.3)
    costs, (values,), points = _with_steps(results, [(result.value or 0,) for result in results])
    axes.plot(
        costs,
        values,
        ":" if len(estimated) > 1 else "o-",
        color="C1" if estimated else "C0",
        markevery=points,
        markersize=4,
        label="on the examples used to select" if first.basis == "measured" else "predicted",
    )


def _with_steps(
    results: Sequence[Result], figures: Sequence[Sequence[float]]
) -> tuple[Floats, Floats, list[int]]:
    """The costs and figures × corners of a line, and which corners are the results themselves.

    An ensemble holds until the next one is affordable. Only between close cascades are there others.
    """
    corners: list[list[float]] = []
    points = []
    for result, own in zip(results, figures, strict=True):
        if corners and not (result._is_cascade and result._spending <= _CLOSE * corners[-1][0]):
            corners.append([result._spending, *corners[-1][1:]])
        points.append(len(corners))
        corners.append([result._spending, *own])
    return np.array(corners)[:, 0], np.array(corners)[:, 1:].T, points


def _mark(axes: Axes, results: Sequence[Result]) -> None:
    marks = {
        "cheapest within noise of the best": (
            "o",
            "C2",
            [own for own in results if own.cheapest_within_noise],
        ),
        "cut short by the time limit": ("x", "C3", [own for own in results if own.cut_short]),
    }
    for label, (marker, colour, marked) in marks.items():
        if marked:
            x, y = zip(*map(_spot, marked), strict=True)
            axes.plot(x, y, marker, color=colour, markersize=12, fillstyle="none", label=label)
    if (matched := best_matched(results)) and (match := matched.matches):
        cost, value = _spot(matched)
        label = f"matches {shortened(match.name)} at {max(match.cost_share, 0.01):.0%} of its cost"
        axes.plot(cost, value, "*", color="C3", markersize=14, label=label, zorder=4)
        if match.cost_share:
            price = max(cost, (matched.estimate and matched.estimate.mean_cost) or 0) / match.cost_share
            axes.plot([cost, price], [match.value] * 2, "--", color="C3", linewidth=1)


def _skip_steep_start(axes: Axes, results: Sequence[Result]) -> None:
    """Where a little more money buys most of the range, the first points would flatten the rest."""
    spots = [_spot(result) for result in results]
    *_, (_, start) = (spot for spot in spots if spot[0] <= _LITTLE_MORE * spots[0][0])
    if spots[-1][0] <= _LITTLE_MORE**2 * spots[0][0]:
        return
    bottom, top = axes.dataLim.intervaly
    if results[0]._metric.higher_is_better:
        axes.dataLim.intervaly = max(bottom, start - (top - start) / 2), top
    else:
        axes.dataLim.intervaly = bottom, min(top, start + (start - bottom) / 2)


def _spot(result: Result) -> tuple[float, float]:
    return result._spending, result._credible_value or 0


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
