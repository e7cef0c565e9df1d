"""Results as a person wants to read them."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context

import numpy as np

from votesack import defaults
from votesack.cli.terminal import (
    figure_name,
    lead,
    matching,
    promised_figure,
    quality,
    quality_label,
    say,
    show_facts,
    show_notes,
    show_table,
    with_interval,
)
from votesack.data.pool import Pool
from votesack.data.types import Floats
from votesack.errors import listed
from votesack.plugin.metric import Metric, usual_metric
from votesack.plugin.objective import Goal
from votesack.policy.ensemble import Ensemble
from votesack.policy.evaluate import Evaluation
from votesack.policy.parts import Promise
from votesack.selection.estimate import Estimate
from votesack.selection.matches import best_matched
from votesack.selection.result import InputGain, Result, Route, Score, Usage

_WHY_UNPROVED = {
    "time-limit": "the time limit ended the search",
    "interrupted": "the search was interrupted",
    "unprovable": "the errors are too small, or the ensembles too large, for a proof",
    "size-limit": "larger ensembles are affordable than the objective can score",
}


def show_score(score: Score, pool: Pool) -> None:
    show_facts({quality_label(score): quality(score, score), "Cost": f"{score.cost:.6g}"})
    _show_members(score, pool)
    show_notes(score.notes)


def show_result(result: Result, pool: Pool, *, for_target: bool = False) -> None:
    """What to expect comes first, then what the ensemble is, and then how it was found.

    The limits in the config of a result `for_target` are those of the search's last try, not the user's.
    """
    show_facts(_outlook(result, pool, for_target=for_target))
    _show_members(result, pool, result.usage)
    for name, routes in (result.routes or {}).items():
        _show_routes(name, routes)
    if steps := result.ensemble.rule.steps():
        say()
        for step in steps:
            say(f"  {step}")
    say()
    facts = {quality_label(result): quality(result, result)} if result.estimate else {}
    facts["Status"] = "not proved the cheapest" if for_target and result.surrogate else _status(result)
    facts["Search"] = f"{result.evaluations:,} evaluations in {result.seconds:.2f} s"
    show_facts(facts)
    show_notes(result.notes)


def _outlook(result: Result, pool: Pool, *, for_target: bool) -> dict[str, str]:
    """The best figure that there is for new examples, with its cost, beside the best member."""
    estimate = result.estimate
    single = result.best_single
    metric = result.reported_metric
    if estimate:
        facts = {
            f"{figure_name(metric, estimate.stand_in)} on new examples": _cross_validated(estimate, metric)
        }
    else:
        facts = {quality_label(result): quality(result, result)}
    if result.promise:
        facts["Promise"] = _promised(result.promise, metric)
    if estimate and estimate.mean_cost is not None:
        facts["Mean cost on new examples"] = (
            f"{estimate.mean_cost:.4g} ({estimate.mean_cost_low:.4g} to {estimate.mean_cost_high:.4g})"
        )
    facts["Cost"] = _spending(result, pool.cost_column, with_limits=not for_target)
    theirs = with_interval(estimate.best_single, metric) if estimate else quality(single, result)
    single_label = "Best member at about that cost" if for_target else _single_label(result)
    if not (for_target and result.members == [single.name]):
        facts[single_label] = f"{theirs}: {single.name}, at cost {single.cost:.6g}"
        if estimate:
            facts["Gain over that member"] = _gain(result, estimate)
    if result.input_gain:
        facts["Gain from the inputs"] = _gain_from_inputs(result.input_gain, metric)
    if result.matches:
        facts["Saving"] = f"it {matching(result.matches, estimate, metric)}"
    if pool.has_accuracy and (Goal(metric).is_accuracy or pool.scores) and not result.stand_in:
        best = int(pool.accuracy.argmax())
        if pool.accuracy[best] > pool.accuracy[pool.positions(single.name)[0]]:
            where = " on the given examples" if pool.replies else ""
            figure = usual_metric(pool).formatted(pool.accuracy[best])
            facts["Best member of all"] = (
                f"{figure}{where}: {pool.names[best]}, at cost {pool.cost[best]:.6g}"
            )
    return facts


def _single_label(result: Result) -> str:
    if result.config.get("exclude") or result.config.get("constraints"):
        return "Best member allowed"
    has_budget = result.config["budget"] is not None or result.is_cascade
    return "Best member within the budget" if has_budget else "Best member"


def _gain_from_inputs(found: InputGain, metric: Metric) -> str:
    cost = "" if found.mean_cost_without is None else f", at a mean cost of {found.mean_cost_without:.4g}"
    noise = ": within noise" if abs(found.gain) <= found.gain_margin else ""
    return (
        f"{lead(found.gain, found.gain_margin, metric)}{noise}. "
        f"Without them it is {metric.formatted(found.without.value)}{cost}"
    )


def _show_routes(name: str, routes: dict[str, Route]) -> None:
    say()
    rows = [
        (value or "(blank)", f"{route.examples:.1%}", f"{route.mean_cost:.4g}", _firsts(route))
        for value, route in routes.items()
    ]
    if (rest := 1 - sum(route.examples for route in routes.values())) >= 0.0005:
        rows.append(("(others)", f"{rest:.1%}", "", ""))
    show_table([name.lstrip(">"), ">examples", ">mean cost", "asked first"], rows)


def _firsts(route: Route) -> str:
    shown = [(name, share) for name, share in route.first.items() if share >= 0.005]
    return shown[0][0] if len(shown) == 1 else ", ".join(f"{name} {share:.0%}" for name, share in shown)


def _cross_validated(estimate: Estimate, metric: Metric) -> str:
    reference = f", against {estimate.stand_in}" if estimate.stand_in else ""
    return f"{with_interval(estimate, metric)}, by cross-validating the selection{reference}"


def _gain(result: Result, estimate: Estimate) -> str:
    gain = lead(estimate.gain, estimate.gain_margin, result.reported_metric)
    single = result.best_single.name
    if result.members == [single]:
        return f"none: the result is that member. What the folds chose gained {gain}"
    if result.ensemble.quorum or set(result.config.get("include") or ()) - {single}:
        flag = "--quorum" if result.ensemble.quorum else "--include"
        return f"{gain}, but the member alone would not meet {flag}"
    if estimate.within_noise:
        return f"{gain}: within noise, so the member alone may do as well"
    if estimate.stand_in:
        return f"{gain}: beyond noise, but in agreement and not in accuracy"
    return f"{gain}: {'a real gain' if estimate.gain > 0 else 'a real loss, so use the member alone'}"


def _show_members(score: Score, pool: Pool, usage: dict[str, Usage] | None = None) -> None:
    objective = score.config["objective"]["kind"]
    say()
    say(f"{len(score.members)} of {len(pool):,} members, by the objective {objective}", "bold")
    say()
    places = pool.positions(score.members)
    columns = {"member": score.members, ">cost": [f"{cost:.6g}" for cost in pool.cost[places]]}
    if pool.has_accuracy:
        metric = usual_metric(pool)
        title = figure_name(metric, score.stand_in).lower()
        columns[f">{title}"] = list(map(metric.formatted, pool.accuracy[places]))
    if usage:
        columns[">asked on"] = [f"{usage[name].examples:.1%}" for name in score.members]
        columns[">of the calls"] = [f"{usage[name].calls:.1%}" for name in score.members]
        columns[">of the bill"] = [f"{usage[name].bill:.1%}" for name in score.members]
    if forms := score.ensemble.forms:
        columns["recorded replies"] = [str(forms[name]) for name in score.members]
    show_table(list(columns), zip(*columns.values(), strict=True))
    if labels := sorted({label for form in (forms or {}).values() for label in form.labels or ()}):
        say()
        say(f"  The labels are {listed(labels)}.")


def _spending(result: Result, column: str, *, with_limits: bool) -> str:
    budget = result.config["budget"] if with_limits else None
    limits = budget if isinstance(budget, dict) else {} if budget is None else {"cost": budget}
    parts = [f"{result.cost:.6g}" + (f", of a budget of {limits[column]:.6g}" if column in limits else "")]
    parts += [
        f"{name} {result.costs[name]:.6g} of {limit:.6g}" for name, limit in limits.items() if name != column
    ]
    if most := result.config["max_members"]:
        parts.append(f"{len(result.members)} of at most {most} members")
    if result.is_cascade:
        mean = f"{result.spending:.4g} on average"
        if with_limits and math.isfinite(mean_budget := result.config["mean_budget"]):
            mean += f", of a budget of {mean_budget:.6g}"
        parts[0] = f"{mean}; the members add up to {parts[0]}"
    elif result.expected_cost is not None and f"{result.expected_cost:.4g}" != f"{result.cost:.4g}":
        saving = (
            "since not all are asked" if result.reported_metric.needs_scores else "when asking stops early"
        )
        parts.append(f"{result.expected_cost:.4g} on average, {saving}")
    return "; ".join(parts)


def _promised(promise: Promise, metric: Metric) -> str:
    if promise.threshold is None:
        return f"{promise.accuracy:.4g} cannot be promised, so every example is deferred"
    figure = promised_figure(promise, is_scored=metric.needs_scores)
    return f"answers {promise.coverage:.1%} of the examples with {figure}, at 90% confidence"


def _status(result: Result) -> str:
    if result.status == "optimal":
        return "optimal: proved, no affordable ensemble is better by this objective"
    if result.surrogate and result.stop_reason in ("proved", "stalled"):
        tried = "all affordable" if result.surrogate.optimal else "promising"
        score = result.surrogate.name
        return f"not proved the best: {tried} ensembles were ranked by a smooth score, the {score}"
    why = _WHY_UNPROVED.get(result.stop_reason, f"the search ended with '{result.stop_reason}'")
    floor = f"; no affordable error is below {result.error_bound:.4g}" if result.error_bound else ""
    return f"not proved the best: {why}{floor}"


# MERGED A frontier as a table: every vote, or the few cascades that are worth choosing from.

# More would not fit a row.
_MOST_NAMES = 6
# Of a frontier of cascades: the rows that are spread over its range, beside those that stand out.
_SPREAD_ROWS = 6
_LITTLE_MORE = 1.5
_TARGET_DIGITS = 4


def show_frontier(results: list[Result]) -> None:
    (_show_cascades if results[0].is_cascade else _show_votes)(results)
    # The points' notes can differ, and together would contradict each other.
    show_notes(results[-1].notes)
    if matched := best_matched(results):
        assert matched.matches is not None
        say()
        say(f"A cascade {matching(matched.matches, matched.estimate, matched.reported_metric)}.", "bold")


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
    columns = {">mean cost": [f"{result.spending:.4g}" for result in rows], **_figures(rows)}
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
        columns[f"{figure_name(first.reported_metric, estimate.stand_in).lower()} on new examples"] = [
            with_interval(result.estimate, first.reported_metric) + " *" * result.cheapest_within_noise
            if result.estimate
            else ""
            for result in results
        ]
    if not (estimate and first.is_cascade):
        columns[f">{quality_label(first).lower()}"] = [quality(result, result) for result in results]
    if first.promise:
        columns[">answers"] = [f"{result.coverage:.1%}" for result in results]
    return columns


def _show(columns: dict[str, list[str]], results: list[Result]) -> None:
    columns["members"] = [
        ", ".join(result.ensemble.order if result.is_cascade else result.members)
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
        result.error if (value := result.credible_value) is None else result.reported_metric.loss(value)
        for result in results
    ]


def _worth_choosing(results: list[Result]) -> list[int]:
    """A few along the curve; the cheapest within noise of the best; and the cheapest for each match."""
    losses = np.array(_losses(results))
    costs = np.array([result.spending for result in results])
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
    result, metric = results[place], results[place].reported_metric
    rounding = ROUND_FLOOR if metric.higher_is_better else ROUND_CEILING
    value = result.credible_value or 0
    target = float(Context(_TARGET_DIGITS, rounding).create_decimal(repr(round(value, 12))))
    if min(_losses(results)[:place], default=math.inf) > metric.loss(target):
        return f"{target:g}"
    is_first_match = result.matches and not any(
        earlier.matches and earlier.matches.name == result.matches.name for earlier in results[:place]
    )
    return result.matches.name if result.matches and is_first_match else ""


# MERGED A saved ensemble's record on new examples, as a person wants to read it.


def show_evaluation(found: Evaluation, ensemble: Ensemble, by: str | None) -> None:
    is_scored = ensemble.service.serves_whole
    outcome = "score" if is_scored else "truth"
    facts = {"Examples": f"{found.examples:,}, of which {found.checked:,} have a {outcome}"}
    name = (
        found.metric.replace("_", " ").capitalize()
        if is_scored or found.metric == defaults.METRIC
        else found.metric
    )
    if found.accuracy is not None:
        rows = ", on those answered" if ensemble.promise else ""
        if not is_scored:
            facts["Accuracy"] = f"{found.accuracy:.2%}{rows}"
        facts[name] = _figure(found, is_scored=is_scored) + rows
    else:
        facts[name] = "not measured"
    if ensemble.promise:
        facts["Promised"] = promised_figure(ensemble.promise, is_scored=is_scored)
    facts |= {"Answered": f"{found.coverage:.2%}", "Mean cost": f"{found.mean_cost:.4g}"}
    if ensemble.expected and not found.drift:
        facts["Drift"] = (
            "none seen in the cost or the replies, but the quality may have changed"
            if found.value is None
            else "nothing has moved beyond noise"
        )
    show_facts(facts)
    if by:
        say()
        show_table(
            [by.lstrip(">"), ">examples", name.lower(), ">answered", ">mean cost"],
            [
                (
                    value or "(blank)",
                    f"{part.examples:,}",
                    _figure(part, is_scored=is_scored),
                    f"{part.coverage:.2%}",
                    f"{part.mean_cost:.4g}",
                )
                for value, part in found.parts.items()
            ],
        )
    show_notes([*(f"{drift}." for drift in found.drift), *found.notes])


def _figure(found: Evaluation, *, is_scored: bool) -> str:
    if found.value is None:
        return ""
    is_share = found.metric == defaults.METRIC_FOR_MARKS if is_scored else found.value == found.accuracy
    form = ".2%" if is_share else ".4g"
    return f"{found.value:{form}} ({found.low:{form}} to {found.high:{form}})"
