"""What the page of `select` and `frontier` says: one result against one member, in plain words."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from votesack.data.pool import Pool
from votesack.data.text import words
from votesack.display import Block, Line, Tabulation
from votesack.errors import VotesackError, quoted
from votesack.plugin.learner import Goal
from votesack.plugin.metric import Metric
from votesack.policy.ensemble import Promise
from votesack.policy.judged import Interval
from votesack.selection.figures import MemberComparison, Usage
from votesack.selection.page import Curve, PageTarget, ReportPage, check_page, per_thousand
from votesack.selection.result import Result, figure_name, matching_text, routes_table, with_interval

UNIT_OF_COST = (
    "Each member's price is for one request, and will not change. Costs are in the prices' own unit."
)


def check_report(report: PageTarget | None, against: str | None) -> None:
    if against is not None and not report:
        raise VotesackError("against: it names the member that a page compares with, so it needs `report`")
    check_page(report)


def page_of(result: Result, curve: Sequence[Result], pool: Pool) -> ReportPage:
    """`curve` is the frontier around the result, and may be empty."""
    comparison, estimate = _comparison(result), result.estimate
    subject, description = _described(result)
    savings = []
    if estimate and estimate.mean_cost_low is not None and estimate.mean_cost_high is not None:
        ends = f"{per_thousand(estimate.mean_cost_low)} and {per_thousand(estimate.mean_cost_high)}"
        savings.append(Line(f"With 95% confidence, the cost of 1,000 new requests is between {ends}."))
    caption = "Each point on the line is the best choice that was found at that cost."
    if not result.is_cascade:
        caption += " A vote is drawn at the cost of asking all its members."
    risk, catch = _risk(result, comparison), ""
    if promise := result.promise:
        catch = f"but defers {1 - promise.coverage:.0%} of the requests to a person" * (promise.coverage < 1)
        risk = f"{_promised(promise, result)} If it deferred nothing: {risk[0].lower()}{risk[1:]}"
    return ReportPage(
        subject=subject,
        description=description,
        rival=comparison.member.name,
        # The higher of the two figures, as for `matches`.
        cost=max(result.expected_cost or 0, (estimate and estimate.mean_cost) or 0) or result.spending,
        rival_cost=comparison.member.cost,
        is_the_rival=comparison.is_the_same,
        catch=catch,
        risk=risk,
        savings=savings,
        risks=list(_risks(result, comparison, subject)),
        members=list(_members(result, comparison)),
        curve=Curve(curve or [result], pool, caption, result),
        assumptions=list(_assumptions(result, pool)),
        notes=len(set(result.notes)),
    )


def who_answers(usage: dict[str, Usage], served: dict[str, float]) -> Iterator[Block]:
    """`served` has the share of the requests that get each member's answer."""
    yield Line("For what share of the requests is each member asked, and how often is its answer served?")
    yield Tabulation(
        {
            "member": name,
            ">is asked": f"{own.examples:.1%}",
            ">gives the answer": f"{served[name]:.1%}",
            ">share of the bill": f"{own.bill:.1%}",
        }
        for name, own in sorted(usage.items(), key=lambda pair: -pair[1].examples)
    )
    if sum(own.examples for own in usage.values()) > 1.0005:
        yield Line("Where several members give the answer, it is counted for the most accurate of them.")
    if (rest := 1 - sum(served.values())) >= 0.0005:
        yield Line(
            f"The other {rest:.1%} get no member's own answer: the rule overrules them all, or abstains."
        )


def _comparison(result: Result) -> MemberComparison:
    assert result.comparison is not None
    return result.comparison


def _described(result: Result) -> tuple[str, str]:
    """What to call the ensemble, and what that means."""
    gains = result.ensemble.gains
    if len(result.members) == 1 and gains and not np.array_equal(gains, np.eye(len(gains))):
        return f"Retuning {result.members[0]}", "The best choice is one member, with another threshold."
    if len(result.members) == 1:
        return f"Using only {result.members[0]}", "The best choice is one member alone."
    if result.reported_metric.needs_scores:
        return "This router", "A router chooses, for each request, whose answer to serve."
    if result.is_cascade:
        return "This cascade", "A cascade asks further members only while the answer is in doubt."
    return "This vote", "A vote asks several members, and combines their answers."


def _risk(result: Result, comparison: MemberComparison) -> str:
    rival, estimate, metric = comparison.member.name, result.estimate, result.reported_metric
    if comparison.is_the_same:
        return f"The answers are those of {rival} itself, so nothing is risked."
    if estimate is None:
        return "The risk is not known, since the choice was not tested on new examples."
    if estimate.stand_in and comparison.is_reference and Goal(metric).is_accuracy:
        return differences(rival, estimate.value, estimate.low, estimate.high, confidence=0.95)
    gain, margin = comparison.gain, comparison.gain_margin
    if Goal(metric).is_accuracy or (metric.needs_scores and metric.is_share):
        count = round(1000 * gain)
        low, high = math.floor(1000 * (gain - margin)), math.ceil(1000 * (gain + margin))
        ends = f"{abs(low):,} {_more(low)} and {abs(high):,} {_more(high)}"
        if low * high >= 0:
            ends = "{:,} and {:,} {}".format(*sorted([abs(low), abs(high)]), _more(low or high))
        lead = f"about {abs(count):,} {_more(count)}" if count else "about as many"
        than = f"{'than' if count else 'as'} {rival}"
        claim = f"Of 1,000 requests, it gets {lead} right {than}."
        if estimate.stand_in:
            claim = f"Of 1,000 requests, it agrees with {estimate.stand_in} on {lead} {than} does."
    else:
        ends = f"{_better(gain - margin, metric)} and {_better(gain + margin, metric)}"
        claim = f"Its {metric.heading} is about {_better(gain, metric)} than that of {rival}."
    return f"{claim} With 95% confidence, the true figure is between {ends}."


def _more(count: int) -> str:
    return "more" if count >= 0 else "fewer"


def _better(gain: float, metric: Metric) -> str:
    size = f"{100 * abs(gain):.2f} points" if metric.is_share else f"{abs(gain):.3g}"
    return f"{size} {'better' if gain >= 0 else 'worse'}"


def _promised(promise: Promise, result: Result) -> str:
    if not promise.coverage:
        return "The promise could not be shown to hold, so every request is deferred."
    figure = promise.figure(is_scored=result.reported_metric.needs_scores)
    return f"It answers {promise.coverage:.1%} of the requests, and those have {figure}, with 90% confidence."


def differences(reference: str, agreement: float, low: float, high: float, *, confidence: float) -> str:
    """An agreement with its interval, as the requests in 1,000 that get another answer."""
    fewest, most = math.floor(round(1000 * (1 - high), 6)), math.ceil(round(1000 * (1 - low), 6))
    bounds = f"between {fewest:,} and {most:,}" if fewest else f"at most {most:,}"
    return (
        f"Of 1,000 requests, about {1000 * (1 - agreement):,.0f} get a different answer from that of "
        f"{reference}. With {confidence:.0%} confidence, the true figure is {bounds}."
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

    is_its_own_truth = comparison.is_reference and estimate and estimate.stand_in
    figures = [
        (f"{rival.name} alone", figure(None if is_its_own_truth else comparison.interval, rival.value)),
        (subject, figure(estimate, result.value)),
    ]
    yield Tabulation(
        {"": who, f">{title}": shown} for who, shown in figures[: 1 if comparison.is_the_same else 2]
    )
    if estimate and not comparison.is_the_same:
        yield Line(f"Both were tested on the same {estimate.examples:,} examples.")
    if result.matches and result.matches.name == rival.name:
        yield Line(
            f"It {matching_text(result)}. That test looks only for a loss, so its limit can differ from the "
            "interval at the top of this page."
        )
    for found in result.requirements:
        yield Line(f"The requirement {found.requirement} is met, with 90% confidence: it is {found}.")
    if not rival.meets_requirements:
        yield Line(f"{rival.name} alone was not shown to meet the requirements.")
    if result.promise:
        yield Line("The table shows the quality as if nothing were deferred.")


def _members(result: Result, comparison: MemberComparison) -> Iterator[Block]:
    if comparison.usage is None:
        costs = zip(result.members, result.ensemble.costs, strict=True)
        yield Tabulation({"member": name, ">cost of 1,000 calls": per_thousand(cost)} for name, cost in costs)
        return
    yield from who_answers(comparison.usage, comparison.served)
    for name, routes in (result.routes or {}).items():
        # Prompts that repeat are read as categories too, and they are users' text.
        if words(name) != "prompt":
            yield routes_table(name, routes, "cost of 1,000", per_thousand)


def _assumptions(result: Result, pool: Pool) -> Iterator[str]:
    estimate = result.estimate
    if result.basis == "predicted" and not estimate:
        yield "The figures are predicted from each member's own accuracy, and not counted on examples."
    else:
        yield f"New requests are like the {pool.examples:,} recorded examples, in their mix and difficulty."
        yield "The members go on answering as they did when they were recorded."
    if estimate:
        yield "The final choice is as good as the trial choices that were tested on unseen examples."
        if pool.groups is None and pool.sampling.time is None:
            yield "The examples are independent. If many are near copies, the intervals are too narrow."
    if stand_in := estimate.stand_in if estimate else result.stand_in:
        yield f"No true answers were known. The figures measure agreement with {stand_in}, not accuracy."
    elif pool.examples:
        yield f"The recorded {'scores' if pool.scores else 'true answers'} are right."
    if pool.sheet.has(pool.cost_column) and pool.cost_column != "cost":
        yield f"Costs are those in the members' column {quoted(pool.cost_column)}, and they stay as they are."
    elif pool.sheet.has("cost") or (pool.mean_cost != 1).any():
        yield UNIT_OF_COST
    else:
        yield "No prices were given, so a cost is a number of calls."
    if result.cut_short:
        yield "The search was cut short, so a better choice may exist."
    if result.promise:
        yield "What a person costs for the deferred requests is left out."
