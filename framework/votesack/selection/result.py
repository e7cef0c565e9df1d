"""What `select`, `score` and `frontier` return, and how that reads."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from operator import not_
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import Field

from votesack import defaults
from votesack.data.samples import sample_in
from votesack.data.types import Floats
from votesack.display import Block, Displayed, Facts, Line, Notes, Tabulation
from votesack.errors import VotesackError, listed, quoted
from votesack.plugin.clock import INTERRUPTED, TIME_LIMIT
from votesack.plugin.learner import Goal
from votesack.plugin.metric import Metric
from votesack.policy.ensemble import Ensemble, Promise
from votesack.policy.judged import Interval
from votesack.policy.latency import Timing
from votesack.policy.requirements import Finding
from votesack.selection.estimate import Estimate
from votesack.selection.figures import (
    InputGain,
    Match,
    MemberComparison,
    Overview,
    Route,
    Single,
    Surrogate,
    Usage,
)

if TYPE_CHECKING:
    import polars as pl

_WHY_UNPROVED = {
    "learned": "it was learned from the examples, with no search of all that is affordable",
    "time-limit": "the time limit ended the search",
    "interrupted": "the search was interrupted",
    "unprovable": "the errors are too small, or the ensembles too large, for a proof",
    "baseline": "it is a baseline, chosen with no search",
    "required": "the search was steered to meet the requirements",
    "size-limit": "larger ensembles are affordable than the objective can score",
}
# More would not fit a row.
_MOST_NAMES = 6
# Of a frontier of cascades: the rows that are spread over its range, beside those that stand out.
_SPREAD_ROWS = 6
_LITTLE_MORE = 1.5
_TARGET_DIGITS = 4


class Score(Displayed, Timing):
    """How good one ensemble is."""

    members: list[str]
    """Names, in the pool's order."""
    cost: float
    """The members' total in the column `cost`."""
    expected_cost: float | None
    """The mean cost of one `ensemble.decide`, which stops asking once the answer is certain."""
    basis: Literal["predicted", "measured"]
    """Whether `accuracy` comes from a model, or is counted on the given examples."""
    accuracy: float | None
    """As the objective computes it; None where it has no meaning. Read `notes` before you quote it.

    For a scored pool it is the mean score, as `value` is.
    """
    error: float
    """Computed directly, so it stays exact where the accuracy rounds to 1. For a mean score, its negative."""
    metric: str = defaults.METRIC
    """The kind of metric that `value` is in."""
    value: float | None = Field(default_factory=lambda fields: fields["accuracy"])
    """Like `accuracy`, but in that metric."""
    stand_in: str | None = None
    """What took the truth's place, if anything. `accuracy` and `value` then measure agreement with that."""
    notes: list[str]
    """What the figures assume, and which rows they come from."""
    details: dict[str, float]
    """What the objective learned from the pool, such as a fitted correlation."""
    config: dict[str, Any]
    """Every option with defaults filled in. Pass it back as keyword arguments to repeat the call."""
    ensemble: Ensemble = Field(exclude=True, repr=False)
    overview: Overview | None = Field(default=None, exclude=True)
    """For its summary. None in a run that an earlier release stored."""

    def __repr__(self) -> str:
        metric, value = self.reported_metric, self.credible_value
        figure = f"error {self.error:.4g}" if value is None else f"{metric.kind} {metric.formatted(value)}"
        return f"<{type(self).__name__}: {figure} at cost {self.spending:.6g}, by {listed(self.members, 4)}>"

    def blocks(self) -> Iterable[Block]:
        return _of_result(self) if isinstance(self, Result) else _of_score(self)

    def to_frame(self) -> "pl.DataFrame":
        """A polars frame with a row for each member: its cost, its own figure, and any `usage`."""
        import polars as pl

        overview, usage = self.overview, getattr(self, "usage", None)
        columns: dict[str, Any] = {"member": self.members, "cost": self.ensemble.costs}
        if overview and overview.qualities:
            columns[overview.metric] = [overview.qualities[name] for name in self.members]
        if usage:
            for part in Usage.model_fields:
                columns[f"share_of_{part}"] = [getattr(usage[name], part) for name in self.members]
        return pl.DataFrame(columns)

    @property
    def spending(self) -> float:
        """The cost that its budget is about."""
        return self.cost

    @property
    def credible_value(self) -> float | None:
        """The estimate's value, where there is one."""
        return self.value

    @property
    def reported_metric(self) -> Metric:
        """For showing values. One that is not installed is taken for a share."""
        with suppress(VotesackError):
            metric = Metric.of(self.config.get("metric", self.metric))
            # For scores, the default stands for their usual metric.
            return metric if metric.kind == self.metric else Metric.of(self.metric)
        return Metric.of(defaults.METRIC).model_copy(update={"kind": self.metric})


class Result(Score):
    """The ensemble that a search chose, and what is known about it."""

    costs: dict[str, float]
    """The members' total in each budgeted column."""
    status: Literal["optimal", "feasible"]
    """`optimal` only when proved."""
    error_bound: float | None
    """No affordable ensemble has a lower error; None where that is not known."""
    best_single: Single
    estimate: Estimate | None
    """The accuracy to expect on new examples; None without votes, if switched off, or if withheld."""
    surrogate: Surrogate | None
    evaluations: int
    """Ensembles scored and branches bounded, by a selector. A learner counts none."""
    seconds: float
    """Time spent searching, without reading, compiling, and fitting the inputs."""
    stop_reason: str
    promise: Promise | None = None
    requirements: list[Finding] = Field(default=[], exclude_if=not_)
    """How each of `require` was shown to be met. If one cannot be, there is no result."""
    matches: Match | None = None
    """For a cascade with an estimate, the best member that it matches for less; or the `target`."""
    usage: dict[str, Usage] | None = None
    """For a cascade or a router, by member."""
    routes: dict[str, dict[str, Route]] | None = None
    """Likewise, if it reads inputs: by each input that is a category, and by its commonest values."""
    input_gain: InputGain | None = None
    """From `select`, if the ensemble reads inputs and has an estimate."""
    cheapest_within_noise: bool = False
    """On a frontier: whether it is the cheapest whose estimate is within noise of the best one's."""
    comparison: MemberComparison | None = Field(default=None, exclude=True, repr=False)
    """With the member that a `report` is about. None without one."""

    @property
    def coverage(self) -> float | None:
        """With a promise, the share of the examples that is answered."""
        return self.promise.coverage if self.promise else None

    @property
    def cut_short(self) -> bool:
        """Whether the time limit or an interrupt ended the search or its estimate."""
        return self.stop_reason in (TIME_LIMIT, INTERRUPTED) or bool(self.estimate and self.estimate.hurried)

    @property
    def is_cascade(self) -> bool:
        return self.config.get("mean_budget") is not None

    @property
    def spending(self) -> float:
        return self.expected_cost or 0.0 if self.is_cascade else self.cost

    @property
    def credible_value(self) -> float | None:
        return self.estimate.value if self.estimate else self.value

    @property
    def minimised(self) -> float:
        return self.surrogate.value if self.surrogate else self.error


class Frontier(Displayed, list[Result]):
    """A list of results by rising cost."""

    def __repr__(self) -> str:
        costs = f", at costs from {self[0].spending:.6g} to {self[-1].spending:.6g}" if self else ""
        return f"<Frontier of {len(self)} results{costs}>"

    def blocks(self) -> Iterable[Block]:
        is_for_target = len(self) == 1 and self[0].overview and self[0].overview.is_for_target
        return _of_result(self[0]) if is_for_target else _of_frontier(self) if self else ()

    def to_frame(self) -> "pl.DataFrame":
        """A polars frame with a row for each result. Columns without any figure are left out."""
        import polars as pl

        rows = list(map(_frame_row, self))
        frame = pl.DataFrame(rows, infer_schema_length=None)
        return frame.select(column.name for column in frame.get_columns() if column.null_count() < len(rows))


def _frame_row(result: Result) -> dict[str, Any]:
    estimate = result.estimate
    return {
        "cost": result.cost,
        "mean_cost": result.expected_cost,
        **{name: getattr(result, name) for name in ("metric", "value", "accuracy")},
        "estimate": estimate and estimate.value,
        **{f"estimate_{end}": getattr(estimate, end, None) for end in ("low", "high")},
        **{found.requirement: found.value for found in result.requirements},
        **{name: getattr(result, name) for name in (*Timing.model_fields, "coverage", "status", "members")},
        "matches": result.matches and result.matches.name,
    }


def best_matched(results: Sequence[Result]) -> Result | None:
    """The cheapest of the results that match the best member that any of them matches."""
    matches = [
        (result.reported_metric.loss(result.matches.value), result.matches.cost_share, place)
        for place, result in enumerate(results)
        if result.matches
    ]
    return results[min(matches)[2]] if matches else None


def _of_score(score: Score) -> Iterator[Block]:
    yield Facts({_quality_label(score): _quality(score, score), "Cost": f"{score.cost:.6g}", **score.facts()})
    yield from _members(score)
    yield Notes(score.notes)


def _of_result(result: Result) -> Iterator[Block]:
    """What to expect comes first, then what the ensemble is, and then how it was found."""
    for_target = bool(result.overview and result.overview.is_for_target)
    yield Facts(_outlook(result, for_target=for_target))
    yield from _members(result, result.usage)
    for name, routes in (result.routes or {}).items():
        yield from (Line(), routes_table(name, routes))
    if steps := [*result.ensemble.rule.steps(), *_steps_for_requirements(result.ensemble)]:
        yield Line()
        yield from (Line(f"  {step}") for step in steps)
    facts = {_quality_label(result): _quality(result, result)} if result.estimate else {}
    facts["Status"] = "not proved the cheapest" if for_target and result.surrogate else _status(result)
    # A learner, such as a cascade's or a router's, counts no evaluations.
    counted = f"{result.evaluations:,} evaluations in " if result.evaluations else ""
    facts["Search"] = f"{counted}{result.seconds:.2f} s"
    yield from (Line(), Facts(facts), Notes(result.notes))


def _steps_for_requirements(ensemble: Ensemble) -> Iterator[str]:
    if ensemble.at_once:
        yield "To be in time, it asks all its members at once."
    if ensemble.threshold:
        label, least = ensemble.threshold
        yield f"It answers {quoted(label)} where that label's probability is above {least:.4g}."
    elif ensemble.gains:
        yield "To meet the requirements, it favours some labels over likelier ones."


def _outlook(result: Result, *, for_target: bool) -> dict[str, str]:
    """The best figure that there is for new examples, with its cost, beside the best member."""
    estimate = result.estimate
    single, overview = result.best_single, result.overview
    metric = result.reported_metric
    if estimate:
        against = f", against {estimate.stand_in}" if estimate.stand_in else ""
        figure = f"{with_interval(estimate, metric)}, by cross-validating the selection{against}"
        facts = {f"{figure_name(metric, estimate.stand_in)} on new examples": figure}
    else:
        facts = {_quality_label(result): _quality(result, result)}
    for found in result.requirements:
        facts[f"Required {found.requirement}"] = f"{found}: met, with 90% confidence"
    if result.promise:
        facts["Promise"] = _promised(result.promise, metric)
    if estimate and estimate.mean_cost is not None:
        facts["Mean cost on new examples"] = (
            f"{estimate.mean_cost:.4g} ({estimate.mean_cost_low:.4g} to {estimate.mean_cost_high:.4g})"
        )
    facts["Cost"] = _spending(
        result, overview.cost_column if overview else "cost", with_limits=not for_target
    )
    facts |= result.facts()
    theirs = with_interval(estimate.best_single, metric) if estimate else _quality(single, result)
    single_label = "Best member at about that cost" if for_target else _single_label(result)
    if not (for_target and result.members == [single.name]):
        facts[single_label] = f"{theirs}: {single.name}, at cost {single.cost:.6g}"
        if estimate:
            facts["Gain over that member"] = _gain(result, estimate)
    if result.input_gain:
        facts["Gain from the inputs"] = _gain_from_inputs(result.input_gain, metric)
    if result.matches:
        facts["Saving"] = f"it {matching_text(result)}"
    if (
        overview
        and overview.best
        and (Goal(metric).is_accuracy or metric.needs_scores)
        and not result.stand_in
    ):
        name, cost = overview.best
        if overview.qualities[name] > overview.qualities[single.name]:
            where = " on the given examples" * overview.is_recorded
            figure = Metric.of(overview.metric).formatted(overview.qualities[name])
            facts["Best member of all"] = f"{figure}{where}: {name}, at cost {cost:.6g}"
    return facts


def _single_label(result: Result) -> str:
    if result.requirements and result.best_single.meets_requirements:
        return "Best member that meets that too"
    if result.config.get("exclude") or result.config.get("constraints"):
        return "Best member allowed"
    has_budget = result.config["budget"] is not None or result.is_cascade
    return "Best member within the budget" if has_budget else "Best member"


def _gain_from_inputs(found: InputGain, metric: Metric) -> str:
    cost = "" if found.mean_cost_without is None else f", at a mean cost of {found.mean_cost_without:.4g}"
    noise = ": within noise" if abs(found.gain) <= found.gain_margin else ""
    return (
        f"{_lead(found.gain, found.gain_margin, metric)}{noise}. "
        f"Without them it is {metric.formatted(found.without.value)}{cost}"
    )


def routes_table(
    name: str,
    routes: dict[str, Route],
    cost_title: str = "mean cost",
    cost: Callable[[float], str] = "{:.4g}".format,
) -> Tabulation:
    titles = (f" {name}", ">examples", f">{cost_title}", "asked first")
    rows = [
        (value or "(blank)", f"{route.examples:.1%}", cost(route.mean_cost), _firsts(route))
        for value, route in routes.items()
    ]
    if (rest := 1 - sum(route.examples for route in routes.values())) >= 0.0005:
        rows.append(("(others)", f"{rest:.1%}", "", ""))
    return Tabulation(dict(zip(titles, row, strict=True)) for row in rows)


def _firsts(route: Route) -> str:
    shown = [(name, share) for name, share in route.first.items() if share >= 0.005]
    return shown[0][0] if len(shown) == 1 else ", ".join(f"{name} {share:.0%}" for name, share in shown)


def _gain(result: Result, estimate: Estimate) -> str:
    gain = _lead(estimate.gain, estimate.gain_margin, result.reported_metric)
    single = result.best_single.name
    if result.members == [single]:
        if not math.isclose(result.value or 0, result.best_single.value or 0):
            return f"{gain}: it is the same member, but the rule overrules some of its answers"
        return f"none: the result is that member. What the folds chose gained {gain}"
    if result.ensemble.quorum or set(result.config.get("include") or ()) - {single}:
        flag = "--quorum" if result.ensemble.quorum else "--include"
        return f"{gain}, but the member alone would not meet {flag}"
    if not result.best_single.meets_requirements:
        return f"{gain}, but the member alone would not meet --require"
    if estimate.within_noise:
        return f"{gain}: within noise, so the member alone may do as well"
    if estimate.stand_in:
        return f"{gain}: beyond noise, but in agreement and not in accuracy"
    return f"{gain}: {'a real gain' if estimate.gain > 0 else 'a real loss, so use the member alone'}"


def _members(score: Score, usage: dict[str, Usage] | None = None) -> Iterator[Block]:
    overview, forms = score.overview, score.ensemble.forms

    def row(name: str, cost: float) -> dict[str, str]:
        cells = {"member": name, ">cost": f"{cost:.6g}"}
        if overview and overview.qualities:
            metric = Metric.of(overview.metric)
            cells[f">{figure_name(metric, score.stand_in).lower()}"] = metric.formatted(
                overview.qualities[name]
            )
        if usage:
            cells[">asked on"] = f"{usage[name].examples:.1%}"
            cells[">of the calls"] = f"{usage[name].calls:.1%}"
            cells[">of the bill"] = f"{usage[name].bill:.1%}"
        return cells | {"recorded replies": str(forms[name]) if forms else ""}

    count = f"{overview.chosen} of {overview.offered:,}" if overview else len(score.members)
    heading = Line(f"{count} members, by the objective {score.config['objective']['kind']}", "bold")
    yield from (Line(), heading, Line(), Tabulation(map(row, score.members, score.ensemble.costs)))
    if labels := sorted({label for form in (forms or {}).values() for label in form.labels or ()}):
        yield from (Line(), Line(f"  The labels are {listed(labels)}."))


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
    figure = promise.figure(is_scored=metric.needs_scores)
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


def _of_frontier(results: list[Result]) -> Iterator[Block]:
    """A table of every vote, or of the few cascades that are worth choosing from."""
    is_cascade = results[0].is_cascade
    places = _worth_choosing(results) if is_cascade else range(len(results))
    estimate = next((results[place].estimate for place in places if results[place].estimate), None)
    has_targets = not results[places[0]].promise and results[places[0]].value is not None
    rows = [_frontier_row(results[place], estimate) for place in places]
    for row, place in zip(rows, places, strict=True):
        if is_cascade and has_targets:
            row[">--target"] = _target_for(results, place)
        elif is_cascade:
            row[">--mean-budget"] = f"{results[place].config['mean_budget']:.6g}"
        row["members"] = _members_cell(results[place])
    yield from (Tabulation(rows), Line())
    if any(result.cheapest_within_noise for result in results):
        yield Line("* The cheapest that is within noise of the best.")
    if requirements := [found.requirement for found in results[0].requirements]:
        yield Line(f"Each meets {' and '.join(requirements)}, with 90% confidence.")
    if len(rows) < len(results):
        yield Line(f"These are {len(rows)} of the {len(results)} cascades; --json lists them all.")
    if is_cascade:
        how = "add its --target" if has_targets else "run `votesack select` with its --mean-budget"
        yield Line(f"To see one in full and save it, {how} and --out FILE.", "hint")
    # A note on one point would be taken to be about all.
    yield Notes([note for note in results[-1].notes if all(note in results[place].notes for place in places)])
    if matched := best_matched(results):
        yield from (Line(), Line(f"A cascade {matching_text(matched)}.", "bold"))


def _frontier_row(result: Result, any_estimate: Estimate | None) -> dict[str, str]:
    metric, is_cascade = result.reported_metric, result.is_cascade
    row = {">mean cost": f"{result.spending:.4g}"} if is_cascade else {">cost": f"{result.cost:.6g}"}
    if any_estimate:
        title = f"{figure_name(metric, any_estimate.stand_in).lower()} on new examples"
        mark = " *" * result.cheapest_within_noise
        row[title] = with_interval(result.estimate, metric) + mark if result.estimate else ""
    if not (any_estimate and is_cascade):
        row[f">{_quality_label(result).lower()}"] = _quality(result, result)
    for found in result.requirements:
        row[f" {found.requirement}"] = str(found)
    if not any(found.requirement.startswith("p95_seconds") for found in result.requirements):
        row[">p95 seconds"] = "" if result.p95_seconds is None else f"{result.p95_seconds:.3g}"
    row[">answers"] = f"{result.coverage:.1%}" if result.promise else ""
    row["matches"] = result.matches.name if result.matches and is_cascade else ""
    proof = [] if is_cascade else ["optimal" if result.status == "optimal" else "not proved"]
    return row | {"status": ", ".join(proof + ["cut short"] * result.cut_short)}


def _members_cell(result: Result) -> str:
    if not result.is_cascade:
        names = result.members
    else:
        counts = Counter(sample_in(title)[0] for title in result.ensemble.order)
        names = [f"{name} ×{count}" if count > 1 else name for name, count in counts.items()]
    return f"{len(names)} (--json lists them)" if len(names) > _MOST_NAMES else ", ".join(names)


def _losses(results: list[Result]) -> list[float]:
    """Each result's loss, by its estimate where it has one."""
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
    matched_before = [earlier.matches.name for earlier in results[:place] if earlier.matches]
    return result.matches.name if result.matches and result.matches.name not in matched_before else ""


def _quality(scored: Score | Single, score: Score) -> str:
    """The figure that `score`'s objective computes, with the error where that has more digits."""
    metric = score.reported_metric
    if scored.accuracy is None or scored.value is None:
        return f"error {scored.error:.10g}"
    if metric.needs_scores:
        return metric.formatted(scored.value)
    if not Goal(metric).is_accuracy:
        name = "agreement" if score.stand_in else "accuracy"
        return f"{metric.formatted(scored.value)} ({name} {scored.accuracy:.2%})"
    shown = f"{scored.accuracy:.2%}"
    return (
        f"{shown} (error {scored.error:.4g})" if score.basis == "predicted" or shown == "100.00%" else shown
    )


def figure_name(metric: Metric, stand_in: str | None) -> str:
    if not Goal(metric).is_accuracy:
        return metric.heading.capitalize() if metric.needs_scores else metric.kind
    return "Agreement" if stand_in else "Accuracy"


def _quality_label(score: Score) -> str:
    if score.accuracy is None:
        return "Score"
    name = figure_name(score.reported_metric, score.stand_in)
    return f"{name} on the given examples" if score.basis == "measured" else f"Predicted {name.lower()}"


def with_interval(interval: Interval, metric: Metric) -> str:
    return "{} ({} to {})".format(*map(metric.formatted, (interval.value, interval.low, interval.high)))


def _lead(gain: float, margin: float, metric: Metric) -> str:
    return (
        f"{100 * gain:+.2f} ± {100 * margin:.2f} points" if metric.is_share else f"{gain:+.3g} ± {margin:.2g}"
    )


def matching_text(result: Result) -> str:
    """How a result that matches a member compares with it."""
    match, metric = result.matches, result.reported_metric
    assert match is not None
    points = f"{100 * (match.margin or 0):.2g}"
    margin = f"{points} point{'s' * (points != '1')}" if metric.is_share else f"{match.margin:.2g}"
    figure = metric.formatted(match.value) + " agreement" * bool(result.estimate and result.estimate.stand_in)
    return (
        f"matches {match.name} at {max(match.cost_share, 0.01):.0%} of its cost: it is at most {margin} "
        f"worse than that member's {figure}, at 95% confidence"
    )
