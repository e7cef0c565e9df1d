"""Results as a person wants to read them."""

from collections.abc import Collection

from votesack._api.result import Match, Result, Score, Single
from votesack._cli.terminal import say, show_notes, show_table
from votesack._data.pool import Pool
from votesack._evaluate.estimate import Estimate
from votesack._interfaces.intervals import Interval
from votesack._interfaces.metric import Metric
from votesack._interfaces.objective import Goal
from votesack._plugin import defaults
from votesack._plugin.errors import listed
from votesack._serve.checking import Evaluation
from votesack._serve.ensemble import Ensemble
from votesack._serve.parts import Promise

_WHY_UNPROVED = {
    "time-limit": "the time limit ended the search",
    "interrupted": "the search was interrupted",
    "unprovable": "the errors are too small, or the ensembles too large, for a proof",
    "size-limit": "larger ensembles are affordable than the objective can score",
}


def quality(scored: Score | Single, metric: Metric) -> str:
    if scored.accuracy is None or scored.value is None:
        return f"error {scored.error:.10g}"
    if Goal(metric).is_accuracy:
        return f"{scored.accuracy:.2%} (error {scored.error:.4g})"
    return f"{metric._shown(scored.value)} (accuracy {scored.accuracy:.2%})"


def show_score(score: Score, pool: Pool) -> None:
    _show_members(score, pool)
    _show_facts(
        {"Cost": f"{score.cost:.6g}", _quality_label(score): quality(score, score._metric)}, score.notes
    )


def show_result(result: Result, pool: Pool) -> None:
    _show_members(result, pool)
    single, metric = result.best_single, result._metric
    if steps := result.ensemble.rule.steps():
        for number, step in enumerate(steps, 1):
            say(f"  {number}. {step}")
        say()
    facts = {
        "Cost": _spending(result, pool._cost_column),
        _quality_label(result): quality(result, metric),
        "Best single": f"{quality(single, metric)}: {single.name}, at cost {single.cost:.6g}",
        **(_estimate_facts(result.estimate, result.matches, metric) if result.estimate else {}),
        **({"Promise": _promised(result.promise)} if result.promise else {}),
        "Status": _status(result),
        "Search": f"{result.evaluations:,} evaluations in {result.seconds:.2f} s",
    }
    _show_facts(facts, result.notes)


def show_frontier(results: list[Result]) -> None:
    estimates = any(result.estimate for result in results)
    agreement = any(result.estimate and result.estimate.stand_in for result in results)
    titles = [
        ">mean cost" if results[0]._is_cascade else ">cost",
        f">{_quality_label(results[0]).lower()}",
        *["on new examples" + ", agreement" * agreement] * estimates,
        *[">answers"] * bool(results[0].promise),
        "status",
        "members",
    ]
    rows = [
        [
            f"{result._spending:.6g}",
            quality(result, result._metric),
            *[
                _interval(result.estimate, result._metric) + " *" * result.cheapest_within_noise
                if result.estimate
                else ""
            ]
            * estimates,
            *([f"{result.promise.coverage:.1%}"] if result.promise else []),
            result.status + ", cut short" * result.cut_short,
            ", ".join(result.members)
            if len(result.members) <= 6
            else f"{len(result.members)} (--json lists them)",
        ]
        for result in results
    ]
    show_table(titles, rows)
    if any(result.cheapest_within_noise for result in results):
        say()
        say("* The cheapest that is within noise of the best.")
    if matches := [result.matches for result in results if result.matches]:
        best = min(matches, key=lambda match: (results[0]._metric.loss(match.value), match.cost_share))
        say(f"A cascade {_matching(best, results[-1].estimate, results[0]._metric)}.")
    # The points' notes can differ, and together would contradict each other.
    show_notes(results[-1].notes)


def show_evaluation(found: Evaluation, ensemble: Ensemble) -> None:
    facts = {"Examples": f"{found.examples:,}, of which {found.checked:,} have a truth"}
    if found.accuracy is not None:
        form = ".2%" if found.value == found.accuracy else ".4g"
        rows = ", on those answered" if ensemble.promise else ""
        facts["Accuracy"] = f"{found.accuracy:.2%}{rows}"
        name = "Accuracy" if found.metric == defaults.METRIC else found.metric
        facts[name] = f"{found.value:{form}} ({found.low:{form}} to {found.high:{form}}){rows}"
    if ensemble.promise:
        facts["Promised"] = _promised_figure(ensemble.promise)
    facts |= {"Answered": f"{found.coverage:.2%}", "Mean cost": f"{found.mean_cost:.4g}"}
    if ensemble.expected and not found.drift:
        facts["Drift"] = "nothing has moved beyond noise"
    _show_facts(facts, [*(f"{drift}." for drift in found.drift), *found.notes])


def _quality_label(score: Score) -> str:
    if score.accuracy is None:
        return "Score"
    name = ("agreement" if score.stand_in else score.metric) if Goal(score._metric).is_accuracy else None
    return (
        f"{name.title() if name else score.metric} here"
        if score.basis == "measured"
        else f"Predicted {name or score.metric}"
    )


def _interval(interval: Interval, metric: Metric) -> str:
    return "{} ({} to {})".format(*map(metric._shown, (interval.value, interval.low, interval.high)))


def _matching(match: Match, estimate: Estimate | None, metric: Metric) -> str:
    margin = "1 point" if metric.is_share else f"{match.margin:.2g}"
    figure = f"{metric._shown(match.value)}{' agreement' if estimate and estimate.stand_in else ''}"
    return (
        f"matches {match.name} at {max(match.cost_share, 0.01):.0%} of its cost: it is at most {margin} "
        f"worse than that member's {figure}, at 95% confidence"
    )


def _estimate_facts(estimate: Estimate, match: Match | None, metric: Metric) -> dict[str, str]:
    gain = f"{100 * estimate.gain:+.2f} ± {100 * estimate.gain_margin:.2f} points"
    gain = gain if metric.is_share else f"{estimate.gain:+.3g} ± {estimate.gain_margin:.2g}"
    if estimate.within_noise:
        verdict = "within noise, so the single member may do as well"
    elif estimate.stand_in:
        verdict = "beyond noise, but in agreement and not in accuracy"
    else:
        verdict = "a real gain" if estimate.gain > 0 else "a real loss, so use the single member"
    facts = {"On new examples": f"{_interval(estimate, metric)}, by cross-validating the selection"}
    if estimate.stand_in:
        facts["On new examples"] += f", as agreement with {estimate.stand_in}"
    if estimate.mean_cost is not None:
        facts["  mean cost"] = (
            f"{estimate.mean_cost:.4g} ({estimate.mean_cost_low:.4g} to {estimate.mean_cost_high:.4g})"
        )
    facts |= {"  best single": _interval(estimate.best_single, metric), "  gain": f"{gain}: {verdict}"}
    return facts | ({"  so it": _matching(match, estimate, metric)} if match else {})


def _show_members(score: Score, pool: Pool) -> None:
    objective = score.config["objective"]["kind"]
    say(f"{len(score.members)} of {len(pool):,} members, by the objective {objective}", "bold")
    say()
    places = pool.positions(score.members)
    columns = {"member": score.members, ">cost": [f"{cost:.6g}" for cost in pool.cost[places]]}
    if pool.has_accuracy:
        columns[">agreement" if score.stand_in else ">accuracy"] = [
            f"{accuracy:.2%}" for accuracy in pool.accuracy[places]
        ]
    if forms := score.ensemble.forms:
        columns["recorded replies"] = [str(forms[name]) for name in score.members]
    show_table(list(columns), zip(*columns.values(), strict=True))
    say()
    if labels := sorted({label for form in (forms or {}).values() for label in form.labels or ()}):
        say(f"  The labels are {listed(labels)}.")
        say()


def _show_facts(facts: dict[str, str], notes: Collection[str]) -> None:
    width = max(map(len, facts))
    for label, fact in facts.items():
        say(f"{label:<{width}}  {fact}")
    show_notes(notes)


def _spending(result: Result, column: str) -> str:
    budget = result.config["budget"]
    limits = budget if isinstance(budget, dict) else {} if budget is None else {"cost": budget}
    parts = [f"{result.cost:.6g} of {limits[column]:.6g}" if column in limits else f"{result.cost:.6g}"]
    parts += [
        f"{name} {result.costs[name]:.6g} of {limit:.6g}" for name, limit in limits.items() if name != column
    ]
    if most := result.config["max_members"]:
        parts.append(f"{len(result.members)} of at most {most} members")
    if result._is_cascade:
        parts[0] = (
            f"{result._spending:.4g} on average, of {result.config['mean_budget']:.6g}; at most {parts[0]}"
        )
    elif result.expected_cost is not None and result.expected_cost < result.cost * 0.9995:
        parts.append(f"{result.expected_cost:.4g} on average with early exit")
    return "; ".join(parts)


def _promised(promise: Promise) -> str:
    if promise.threshold is None:
        return f"{promise.accuracy:.4g} cannot be promised, so every example is deferred"
    return (
        f"answers {promise.coverage:.1%} of the examples with {_promised_figure(promise)}, at 90% confidence"
    )


def _promised_figure(promise: Promise) -> str:
    if promise.stand_in:
        return f"at least {promise.accuracy:.2%} agreement with {promise.stand_in} (not accuracy)"
    return f"an accuracy of at least {promise.accuracy:.2%}"


def _status(result: Result) -> str:
    if result.status == "optimal":
        return "optimal: proved, no affordable ensemble is better"
    if result.surrogate and result.stop_reason in ("proved", "stalled"):
        found = "the least" if result.surrogate.optimal else "a low"
        return f"feasible: the search found {found} {result.surrogate.name}, which stands in for the error"
    why = _WHY_UNPROVED.get(result.stop_reason, f"the search ended with '{result.stop_reason}'")
    floor = f"; no affordable error is below {result.error_bound:.4g}" if result.error_bound else ""
    return f"feasible, not proved: {why}{floor}"
