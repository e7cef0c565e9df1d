"""A frontier as a table: every vote, or the few cascades that are worth choosing from."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context

import numpy as np

from votesack._api.matching import best_matched
from votesack._api.result import Result
from votesack._cli.phrases import figure_name, matching, quality, quality_label, with_interval
from votesack._cli.terminal import say, show_notes, show_table
from votesack._data.types import Floats

# More would not fit a row.
_MOST_NAMES = 6
# Of a frontier of cascades: the rows that are spread over its range, beside those that stand out.
_SPREAD_ROWS = 6
_LITTLE_MORE = 1.5
_TARGET_DIGITS = 4


def show_frontier(results: list[Result]) -> None:
    (_show_cascades if results[0]._is_cascade else _show_votes)(results)
    # The points' notes can differ, and together would contradict each other.
    show_notes(results[-1].notes)
    if matched := best_matched(results):
        assert matched.matches is not None
        say()
        say(f"A cascade {matching(matched.matches, matched.estimate, matched._metric)}.", "bold")


def _show_votes(results: list[Result]) -> None:
    columns = {">cost": [f"{result.cost:.6g}" for result in results], **_figures(results)}
    columns["status"] = [
        ("optimal" if result.status == "optimal" else "not proved") + ", cut short" * result.cut_short
        for result in results
    ]
    _show(columns, results)


def _show_cascades(results: list[Result]) -> None:
    places = _worth_choosing(results)
    rows = [results[place] for place in places]
    columns = {">mean cost": [f"{result._spending:.4g}" for result in rows], **_figures(rows)}
    if any(result.matches for result in rows):
        columns["matches"] = [result.matches.name if result.matches else "" for result in rows]
    if any(result.cut_short for result in rows):
        columns["status"] = ["cut short" * result.cut_short for result in rows]
    has_targets = not rows[0].promise and rows[0].value is not None
    if has_targets:
        columns[">--target"] = [_target_for(results, place) for place in places]
    else:
        columns[">--mean-budget"] = [f"{result.config['mean_budget']:.6g}" for result in rows]
    _show(columns, rows)
    if len(rows) < len(results):
        say(f"These are {len(rows)} of the {len(results)} cascades; --json lists them all.")
    if has_targets:
        say("To see one in full and save it, add its --target and --out FILE.")
    else:
        say("To see one in full and save it, run `votesack select` with its --mean-budget and --out FILE.")


def _figures(results: list[Result]) -> dict[str, list[str]]:
    first, columns = results[0], {}
    if estimate := next((result.estimate for result in results if result.estimate), None):
        columns[f"{figure_name(first._metric, estimate.stand_in).lower()} on new examples"] = [
            with_interval(result.estimate, first._metric) + " *" * result.cheapest_within_noise
            if result.estimate
            else ""
            for result in results
        ]
    if not (estimate and first._is_cascade):
        columns[f">{quality_label(first).lower()}"] = [quality(result, result) for result in results]
    if first.promise:
        columns[">answers"] = [f"{result.coverage:.1%}" for result in results]
    return columns


def _show(columns: dict[str, list[str]], results: list[Result]) -> None:
    columns["members"] = [
        ", ".join(result.ensemble.order if result._is_cascade else result.members)
        if len(result.members) <= _MOST_NAMES
        else f"{len(result.members)} (--json lists them)"
        for result in results
    ]
    show_table(list(columns), zip(*columns.values(), strict=True))
    say()
    if any(result.cheapest_within_noise for result in results):
        say("* The cheapest that is within noise of the best.")


def _losses(results: list[Result]) -> list[float]:
    """By the estimate, where there is one."""
    return [
        result.error if (value := result._credible_value) is None else result._metric.loss(value)
        for result in results
    ]


def _worth_choosing(results: list[Result]) -> list[int]:
    """A few along the curve; the cheapest within noise of the best; and the cheapest for each match."""
    losses = np.array(_losses(results))
    costs = np.array([result._spending for result in results])
    # The very cheapest are seldom worth having, when a little more buys much.
    start = int(np.where(costs <= _LITTLE_MORE * costs[0], losses, np.inf).argmin())
    records = [
        place for place in range(start, len(results)) if losses[place] < losses[:place].min(initial=np.inf)
    ]
    # How far along the curve each is: mostly by its figure, and partly by its cost.
    progress = 2 * _from_0_to_1(-losses[records]) + _from_0_to_1(
        np.log(costs[records] + 1e-9 * costs[-1] + 1e-300)
    )
    places = {records[int(np.abs(progress - level).argmin())] for level in np.linspace(0, 3, _SPREAD_ROWS)}
    places |= {place for place, result in enumerate(results) if result.cheapest_within_noise}
    cheapest_match = {
        result.matches.name: place for place, result in reversed(list(enumerate(results))) if result.matches
    }
    return sorted(places | set(cheapest_match.values()))


def _from_0_to_1(figures: Floats) -> Floats:
    return np.asarray((figures - figures.min()) / (np.ptp(figures) or 1))


def _target_for(results: list[Result], place: int) -> str:
    """The `--target` that gives this very row: its figure, rounded to the safe side, or its match."""
    result, metric = results[place], results[place]._metric
    rounding = ROUND_FLOOR if metric.higher_is_better else ROUND_CEILING
    value = result._credible_value or 0
    target = float(Context(_TARGET_DIGITS, rounding).create_decimal(repr(round(value, 12))))
    if min(_losses(results)[:place], default=math.inf) > metric.loss(target):
        return f"{target:g}"
    is_first_match = result.matches and not any(
        earlier.matches and earlier.matches.name == result.matches.name for earlier in results[:place]
    )
    return result.matches.name if result.matches and is_first_match else ""
