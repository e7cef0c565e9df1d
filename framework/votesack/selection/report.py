"""What the page of `select` and `frontier` says: one result against one member, in plain words."""

import math
from collections.abc import Callable, Iterator, Sequence

from votesack.data.pool import Pool
from votesack.display import Block, Line, Tabulation
from votesack.errors import VotesackError
from votesack.plugin.learner import Goal
from votesack.policy.judged import Interval
from votesack.selection.figures import MemberComparison, Usage
from votesack.selection.page import Curve, PageTarget, ReportPage, check_page, per_thousand
from votesack.selection.result import Result, figure_name, routes_table, with_interval

UNIT_OF_COST = "Costs are in the unit in which the members' prices were given, and those prices hold."


def check_report(report: PageTarget | None, against: str | None) -> None:
    if against is not None and not report:
        raise VotesackError("against: it names the member that a page compares with, so it needs `report`")
    check_page(report)


def recommended(results: Sequence[Result]) -> Result:
    """The cheapest that matches the rival, or else the cheapest within noise of the best.

    Without estimates, it is the cheapest that looks as good as the rival, or else the best.
    """

    def rank(result: Result) -> tuple[bool, ...]:
        rival, loss = _comparison(result).member, result.reported_metric.loss
        is_matched = bool(result.matches and result.matches.name == rival.name)
        looks_as_good = loss(result.credible_value or 0) <= loss(rival.value or 0)
        return (
            is_matched,
            not is_matched and result.cheapest_within_noise,
            looks_as_good and not result.estimate,
        )

    best = max(results, key=rank)
    return best if any(rank(best)) else results[-1]


def page_of(result: Result, curve: Sequence[Result], pool: Pool) -> ReportPage:
    """`curve` is the frontier around the result, and may be empty."""
    comparison, estimate = _comparison(result), result.estimate
    subject, description = _described(result)
    savings = []
    if estimate and estimate.mean_cost_low is not None and estimate.mean_cost_high is not None:
        ends = f"{per_thousand(estimate.mean_cost_low)} and {per_thousand(estimate.mean_cost_high)}"
        savings.append(Line(f"With 95% confidence, the cost of 1,000 new requests is between {ends}."))
    caption = "Each point on the line is the best choice that was found at that cost for one request."
    if not result.is_cascade:
        caption += " A vote is drawn at the cost of asking all its members."
    return ReportPage(
        subject=subject,
        description=description,
        rival=comparison.member.name,
        # The higher of the two figures, as for `matches`.
        cost=max(result.expected_cost or 0, (estimate and estimate.mean_cost) or 0) or result.spending,
        rival_cost=comparison.member.cost,
        risk=_risk(result, comparison),
        savings=savings,
        risks=list(_risks(result, comparison, subject)),
        members=list(_members(result, comparison)),
        curve=Curve(curve or [result], pool, caption, result),
        assumptions=list(_assumptions(result, pool)),
        notes=result.notes,
    )


def who_answers(usage: dict[str, Usage], served: dict[str, float]) -> Iterator[Block]:
    """`served` has the share of the requests that get each member's answer."""
    yield Tabulation(
        {
            "member": name,
            ">requests that ask it": f"{own.examples:.1%}",
            ">requests that get its answer": f"{served[name]:.1%}",
            ">share of the bill": f"{own.bill:.1%}",
        }
        for name, own in sorted(usage.items(), key=lambda pair: -pair[1].examples)
    )
    if sum(own.examples for own in usage.values()) > 1.0005:
        yield Line("Where several members give the answer, it is counted for the most accurate of them.")
    if (rest := 1 - sum(served.values())) >= 0.0005:
        yield Line(f"The other {rest:.1%} get no answer, or one that was no member's first choice.")


def _comparison(result: Result) -> MemberComparison:
    assert result.comparison is not None
    return result.comparison


def _described(result: Result) -> tuple[str, str]:
    """What to call the ensemble, and what that means."""
    if len(result.members) == 1:
        return f"Using only {result.members[0]}", "The best choice is one member alone."
    if result.reported_metric.needs_scores:
        return "This router", "A router chooses, for each request, whose answer to serve."
    if result.is_cascade:
        return "This cascade", "A cascade asks further members only while the answer is in doubt."
    return "This vote", "A vote asks several members, and combines their answers."


def _risk(result: Result, comparison: MemberComparison) -> str:
    rival, estimate, metric = comparison.member.name, result.estimate, result.reported_metric
    if result.members == [rival]:
        return f"The choice is {rival} itself, so nothing changes."
    if estimate is None:
        return "The risk is not known, since the choice was not tested on new examples."
    if estimate.stand_in and comparison.is_reference and Goal(metric).is_accuracy:
        return differences(rival, estimate.value, estimate.low, estimate.high, confidence=0.95)
    is_counted = Goal(metric).is_accuracy or (metric.needs_scores and metric.is_share)

    def worded(gain: float, rounded: Callable[[float], int]) -> str:
        if is_counted:
            count = rounded(1000 * gain)
            return f"{abs(count):,} {'more' if count >= 0 else 'fewer'}"
        size = f"{100 * abs(gain):.2f} points" if metric.is_share else f"{abs(gain):.3g}"
        return f"{size} {'better' if gain >= 0 else 'worse'}"

    gain, margin = comparison.gain, comparison.gain_margin
    if not is_counted:
        claim = f"Its {metric.heading} is about {worded(gain, round)} than that of {rival}."
    elif estimate.stand_in:
        lead = f"about {worded(gain, round)} than {rival} does"
        claim = f"Of 1,000 requests, it agrees with {estimate.stand_in} on {lead}."
    else:
        claim = f"Of 1,000 requests, it gets about {worded(gain, round)} right than {rival}."
    ends = f"{worded(gain - margin, math.floor)} and {worded(gain + margin, math.ceil)}"
    return f"{claim} With 95% confidence, the true figure is between {ends}."


def differences(reference: str, agreement: float, low: float, high: float, *, confidence: float) -> str:
    """An agreement with its interval, as the requests in 1,000 that get another answer."""
    fewest, most = math.floor(round(1000 * (1 - high), 6)), math.ceil(round(1000 * (1 - low), 6))
    return (
        f"Of 1,000 requests, about {1000 * (1 - agreement):,.0f} get another answer than {reference} would "
        f"give. With {confidence:.0%} confidence, the true figure is between {fewest:,} and {most:,}."
    )


def _risks(result: Result, comparison: MemberComparison, subject: str) -> Iterator[Block]:
    rival, estimate, metric = comparison.member, result.estimate, result.reported_metric
    name = figure_name(metric, estimate.stand_in if estimate else result.stand_in).lower()
    if estimate:
        title = f"{name} on new examples (95% interval)"
    else:
        title = f"{name} on the given examples" if result.basis == "measured" else f"predicted {name}"

    def figure(interval: Interval | None, value: float | None) -> str:
        if interval:
            return with_interval(interval, metric)
        return "not known" if value is None else metric.formatted(value)

    figures = [
        (f"{rival.name} alone", figure(comparison.interval, rival.value)),
        (subject, figure(estimate, result.value)),
    ]
    yield Tabulation({"": who, f">{title}": shown} for who, shown in figures)
    if estimate and not comparison.is_reference and result.members != [rival.name]:
        yield Line("Both were tested on the same examples. The difference above compares them one by one.")
    for found in result.requirements:
        yield Line(f"The requirement {found.requirement} is met, with 90% confidence: it is {found}.")
    if not rival.meets_requirements:
        yield Line(f"{rival.name} alone was not shown to meet the requirements.")
    if promise := result.promise:
        promised = promise.figure(is_scored=metric.needs_scores)
        yield Line(
            f"It answers {promise.coverage:.1%} of the requests, and defers the others to a person. "
            + f"Those that it answers have {promised}, with 90% confidence." * bool(promise.coverage)
        )


def _members(result: Result, comparison: MemberComparison) -> Iterator[Block]:
    if comparison.usage is None:
        costs = zip(result.members, result.ensemble.costs, strict=True)
        yield Tabulation({"member": name, ">cost of 1,000 calls": per_thousand(cost)} for name, cost in costs)
        return
    yield from who_answers(comparison.usage, comparison.served)
    yield from (routes_table(name, routes) for name, routes in (result.routes or {}).items())


def _assumptions(result: Result, pool: Pool) -> Iterator[str]:
    estimate = result.estimate
    if result.basis == "predicted" and not estimate:
        yield "The figures are predicted from each member's own accuracy, and not counted on examples."
    else:
        yield f"New requests are like the {pool.examples:,} recorded examples, in their mix and difficulty."
        yield "The members go on answering as they did when they were recorded."
    if estimate:
        yield (
            f"Cross-validation tells how the choice will do: it was made again without each of "
            f"{estimate.folds} parts of the examples, and tested on that part."
            if estimate.folds > 1
            else f"A choice made without {estimate.examples:,} of the examples, and tested on those, tells "
            "how this one will do."
        )
        if pool.groups is None and pool.sampling.time is None:
            yield "The examples are independent. If many are near copies, the intervals are too narrow."
    if stand_in := estimate.stand_in if estimate else result.stand_in:
        yield f"No true answers were known. The figures measure agreement with {stand_in}, not accuracy."
    elif pool.examples:
        yield f"The recorded {'scores' if pool.scores else 'true answers'} are right."
    yield UNIT_OF_COST
    if result.promise:
        yield "The table of risks counts deferred requests too. What a person costs for those is left out."
