"""The notes beside a result: what its figures assume, and where they may mislead."""

import math
from collections.abc import Iterator

import numpy as np

from votesack.data.pool import Pool, has_too_few_periods
from votesack.data.types import Members
from votesack.errors import listed, quoted
from votesack.plugin.learner import Fit, Goal
from votesack.plugin.objective import Scorer
from votesack.policy.ensemble import Ensemble
from votesack.policy.replay import Ready, Replay
from votesack.selection.estimate import Estimate, Validated
from votesack.selection.solution import Figures, Judge, Solution, ensemble_of
from votesack.settings import Settings

# Prices in a table are rounded.
_SAME_PRICE = 0.02
# Beyond this many standard errors, a mean cost is not the price that was given.
_NOISE = 3
_MOST_NAMED = 5
_ROUNDING = 1e-9


def on_stand_in(
    pool: Pool, estimate: Estimate | None, agreement: float | None, mean_cost: float | None
) -> Iterator[str]:
    """What the figures mean where something else takes the truth's place."""
    reading = pool.reading
    if not reading.stand_in:
        return
    note = f"These figures measure agreement with {reading.stand_in}, not accuracy on the truth."
    if estimate and not estimate.stand_in:
        note += f" Only the estimate rests on the truth, of {estimate.examples:,} examples."
    if not reading.reference:
        yield f"{note} The members' own answers made those labels, so the figures are too good."
        return
    rows, agreement = ("new", estimate.accuracy) if estimate and estimate.stand_in else ("these", agreement)
    cost = pool.mean_cost[pool.positions(reading.reference)[0]]
    share = f", at {mean_cost / cost:.0%} of its cost" if mean_cost is not None and cost else ""
    if agreement is not None:
        yield f"It agrees with {reading.reference} on {agreement:.1%} of {rows} examples{share}."
    yield note


def on_mismatch(
    scorer: Scorer, judge: Judge, ready: Ready, scored: float | None, *, is_estimated: bool
) -> Iterator[str]:
    """That an ensemble is not served as its objective scored it. Recorded examples can settle that."""
    reason = scorer.mismatch
    if not reason and type(scorer).rule is Scorer.rule:
        reason = "The objective names no rule, so plurality is served."
    metric = judge.metric
    facts = [reason] if reason else []
    is_checkable = judge.can_judge(ready.ensemble, scorer.pool) and (reason or scorer.basis == "measured")
    if scored is not None and is_checkable:
        replay = ready.replay if Goal(metric).is_accuracy else None
        served = replay.accuracy if replay else judge(ready.ensemble, scorer.pool).value
        if abs(served - scored) <= _ROUNDING:
            return
        facts.append(
            f"On the given examples its {metric.heading} is {metric.formatted(served)}, and the objective's "
            f"is {metric.formatted(scored)}."
        )
    if facts and is_estimated:
        facts.append(f"The estimate is the served rule's {metric.kind}, not the objective's own figure.")
    if facts:
        yield " ".join(["The served rule is not what was scored.", *facts])


def on_details(ensemble: Ensemble, pool: Pool) -> Iterator[str]:
    """Whether the recorded confidences and bills are used."""
    detailed = pool.replies.detailed.values() if pool.replies else ()
    facts = []
    if count := sum(
        answers.confidence is not None or answers.probabilities is not None for answers in detailed
    ):
        facts.append(f"There are confidences or probabilities for {count} of the members.")
        if ensemble.service.policy.reads_details:
            facts.append('The rule uses them; `evidence="labels"` would not.')
        else:
            facts.append(f"The rule {'does not read them' if pool.scores else 'goes by labels alone'}.")
    if any(answers.cost is not None for answers in detailed):
        facts.append("The mean cost is that of the recorded calls.")
    if facts:
        yield " ".join(facts)


def on_latency(ensemble: Ensemble, pool: Pool) -> Iterator[str]:
    """What the figures on latency take for granted."""
    if pool.seconds is None:
        return
    members = pool.positions(ensemble.members)
    if (blank := np.isnan(pool.seconds[members]).mean(axis=1)).any() and (blank < 1).all():
        yield f"{blank.mean():.1%} of the calls have no seconds. Each counts as its member's slowest."
    if ensemble.needs_parallel_calls and len(members) > 1:
        yield (
            "The latency holds where members are called side by side: in the gateway, `connect` and "
            "`adecide`, but not in `decide`."
        )


def on_overridden_prices(pool: Pool) -> Iterator[str]:
    """Members whose recorded calls cost something else than the members table says."""
    if not pool.replies or not pool.sheet.has(pool.cost_column):
        return
    clashes = []
    for member, answers in pool.replies.detailed.items():
        if answers.cost is None or not (costs := answers.cost[~np.isnan(answers.cost)]).size:
            continue
        price, mean = pool.cost[member], costs.mean()
        if abs(mean - price) > _SAME_PRICE * price + _NOISE * costs.std() / math.sqrt(len(costs)):
            clashes.append(f"{quoted(pool.names[member])} {price:.4g} against {mean:.4g}")
    if clashes:
        more = f" and {len(clashes) - _MOST_NAMED} more" if len(clashes) > _MOST_NAMED else ""
        yield (
            f"The cost in the members table is not the mean of the recorded calls: "
            f"{', '.join(clashes[:_MOST_NAMED])}{more}. `budget` goes by the table, but `mean_budget` and "
            "mean costs by the calls. After a change of price, update or remove the costs in the votes."
        )


def on_predicted_quorum(pool: Pool, members: Members) -> Iterator[str]:
    """What a prediction assumes about a quorum."""
    note = "The prediction takes it that enough members always answer."
    if pool.votes:
        answers = sum(pool.votes.codes[member] >= 0 for member in members)
        share = np.average(answers >= pool.quorum, weights=pool.weights)
        note += (
            f" They reach the `quorum` on {share:.1%} of the given examples, and the rest get no decision."
        )
    if pool.quorum > 1:
        yield note


def on_constant_answer(pool: Pool, settings: Settings, figures: Figures) -> Iterator[str]:
    """That always giving the commonest label would be as accurate."""
    if not pool.votes or figures.accuracy is None:
        return
    totals = np.bincount(pool.votes.truth, pool.weights)
    share = totals.max() / totals.sum()
    if figures.accuracy <= share + _ROUNDING and share < 1:
        takes_metric = settings.promise is None and "metric" in settings.method.honours
        may_change = takes_metric and pool.votes.closed_labels() is not None
        advice = " If the rarer labels matter, choose another `metric`." if may_change else ""
        yield (
            f"Always answering {quoted(pool.votes.labels[totals.argmax()])} would be right on {share:.1%} of "
            f"these examples, which is no worse.{advice}"
        )


def on_hard_budget(ensemble: Ensemble, replay: Replay | None, pool: Pool, budget: float) -> Iterator[str]:
    """How far single examples pass a hard budget, which goes by the members' usual costs."""
    members = pool.positions(ensemble.members)
    if not (pool.replies and any(pool.answers(member).cost is not None for member in members)):
        return
    spent = (replay or Replay(ensemble, pool)).served.batch.spent
    if (is_over := spent > budget * (1 + _ROUNDING)).any():
        share = np.average(is_over, weights=pool.weights)
        yield (
            f"Bills vary by the call, and `budget` limits only the members' usual costs: {is_over.sum():,} "
            f"of the given examples ({share:.1%}) cost more than {budget:.4g}, and the most expensive "
            f"{spent.max():.4g}."
        )


def on_missing_estimate(pool: Pool, settings: Settings, *, is_split: bool = False) -> Iterator[str]:
    """The options that do nothing without an estimate. With `is_split`, examples are held out otherwise."""
    unused = {"folds"} if is_split else {"folds", "groups", "time"}
    for option in settings.given_for(pool):
        if option in unused:
            reason = ' with `missing="unasked"`' if pool.sparse else ""
            # An objective that honours groups also counts their rows for less.
            but = " splits nothing" if option in settings.method.honours else " has no effect"
            yield f"There is no estimate{reason}, so `{option}`{but}."


def on_time(validated: Validated | None, for_promise: Pool | None) -> Iterator[str]:
    """What the held-out examples show, or cannot show, of change with time."""
    tested = [validated.held_out] if validated else []
    tested += [for_promise] if for_promise else []
    if any(map(has_too_few_periods, tested)):
        yield (
            "The held-out examples have too few distinct times to show how figures vary with time, so "
            "intervals and promises do not allow for that. Give a finer `time`."
        )
    if validated and validated.judged.is_trending:
        yield (
            "The figures have been moving with time, so each interval also holds where its line leads next. "
            "Select again before long."
        )


def on_time_limit(solution: Solution, estimate: Estimate | None, *, is_interrupted: bool) -> Iterator[str]:
    if not solution.stop.optimal and (is_interrupted or solution.cut_short):
        cause = "An interrupt" if is_interrupted else "The time limit"
        yield f"{cause} cut the search short, so a better ensemble may exist."
    if estimate and estimate.hurried:
        yield "The time limit cut the estimate short, so it may be too poor."


def on_cheaper_rival(
    scorer: Scorer, fit: Fit, judge: Judge, solution: Solution, estimate: Estimate
) -> Iterator[str]:
    """A much cheaper ensemble within noise. The given examples favour the chosen one, so the tip is fair."""
    cost = math.fsum(fit.pool.cost[list(solution.members)])
    if not solution.rivals or not cost:
        return
    ours = judge(ensemble_of(fit, solution.members, solution.rule), fit.pool)
    for share in (0.25, 0.5):
        if not (cheap := [rival for rival in solution.rivals if rival.cost <= share * cost]):
            continue
        rival = min(cheap, key=lambda rival: rival.error)
        theirs = judge(ensemble_of(fit, rival.members, scorer.rule(rival.members)), fit.pool)
        lead, margin = ours.lead_over(theirs)
        if lead <= max(margin, estimate.gain_margin if estimate.within_noise else 0):
            gap = f"{100 * abs(lead):.2f} points" if judge.metric.is_share else f"{abs(lead):.3g}"
            yield (
                f"A much cheaper choice is within noise: {listed(rival.names, 5)}, at cost {rival.cost:.6g}, "
                f"is {gap} {'behind' if lead >= 0 else 'ahead'} on the given examples."
            )
            return
