"""What is reported about any one ensemble, whoever chose it."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from votesack.data.pool import Pool
from votesack.data.types import Members
from votesack.errors import VotesackError, quoted
from votesack.io.suspects import has_one_truth
from votesack.plugin.objective import Goal, Scorer
from votesack.policy.ensemble import Ensemble
from votesack.selection.ensembles import Ready, Rehearsal, ready_to_serve, scored_ensemble, with_estimate
from votesack.selection.estimate import Estimate, Judge
from votesack.settings import Settings, takes_metric

# MERGED Tables on which a result would mean something else than its reader thinks.

# Prices in a table are rounded.
_SAME_PRICE = 0.02
# Beyond this many standard errors, a mean cost is not the price that was given.
_NOISE = 3
_MOST_NAMED = 5
_ROUNDING = 1 + 1e-9


def refuse_one_truth(scorer: Scorer, pool: Pool) -> None:
    """A rule that is fitted to such votes learns to give that label whatever the members say."""
    votes = pool.votes
    if votes and scorer.surrogate and has_one_truth(votes):
        raise VotesackError(
            f"{pool.source}: every truth is {quoted(votes.labels[votes.truth[0]])}, so a rule would "
            "learn to give that whatever the members say. If the cells are marks for right and wrong, give "
            "the members' answers instead, or only their accuracies"
        )


def overridden_prices(pool: Pool) -> Iterator[str]:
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


def over_the_budget(ensemble: Ensemble, replay: Rehearsal | None, pool: Pool, budget: float) -> Iterator[str]:
    """How far single examples pass a hard budget, which goes by the members' usual costs."""
    members = pool.positions(ensemble.members)
    if not (pool.replies and any(pool.answers(own).cost is not None for own in members)):
        return
    spent = (replay or Rehearsal(ensemble, pool)).served.batch.spent
    if (is_over := spent > budget * _ROUNDING).any():
        share = np.average(is_over, weights=pool.weights)
        yield (
            f"Bills vary by the call, and `budget` limits only the members' usual costs: {is_over.sum():,} "
            f"of the given examples ({share:.1%}) cost more than {budget:.4g}, and the most expensive "
            f"{spent.max():.4g}."
        )


def no_better_than_a_constant(pool: Pool, accuracy: float | None, *, takes_metric: bool) -> Iterator[str]:
    if not pool.votes or accuracy is None:
        return
    totals = np.bincount(pool.votes.truth, pool.weights)
    share = totals.max() / totals.sum()
    if accuracy <= share + 1e-9 and share < 1:
        may_change = takes_metric and pool.votes.closed_labels() is not None
        advice = " If the rarer labels matter, choose another `metric`." if may_change else ""
        yield (
            f"Always answering {quoted(pool.votes.labels[totals.argmax()])} would be right on {share:.1%} of "
            f"these examples, which is no worse.{advice}"
        )


_SAME = 1e-9


def readied(scorer: Scorer, judge: Judge, members: Members, *, is_cascade: bool = False) -> Ready:
    """The dear part of a report, which needs no estimate and so can be done while the folds are at work."""
    return ready_to_serve(scored_ensemble(scorer, members), scorer.pool, judge.metric, is_cascade=is_cascade)


def score_fields(
    scorer: Scorer,
    judge: Judge,
    settings: Settings,
    members: Members,
    ready: Ready,
    estimate: Estimate | None = None,
) -> dict[str, Any]:
    pool = scorer.pool
    ensemble, expected_cost, _ = ready
    if estimate and not estimate.stand_in:
        ensemble = with_estimate(ensemble, estimate)
    figures = quality(scorer, members)
    mismatch = _mismatch(scorer, judge, ready, figures["value"], estimate is not None)
    stand_in = _stand_in_note(pool, estimate, figures["accuracy"], expected_cost)
    notes = [stand_in, scorer.note, mismatch, _soft_outputs_note(ensemble, pool), *overridden_prices(pool)]
    if scorer.basis == "predicted" and pool.quorum > 1:
        notes.append(_quorum_note(pool, members))
    if scorer.basis == "measured" and Goal(judge.metric).is_accuracy:
        notes += no_better_than_a_constant(pool, figures["accuracy"], takes_metric=takes_metric(settings))
    return {
        "members": ensemble.members,
        "cost": math.fsum(ensemble.costs),
        "expected_cost": expected_cost,
        "basis": scorer.basis,
        **figures,
        "metric": judge.metric.kind,
        "stand_in": pool.reading.stand_in,
        "details": scorer.details,
        "notes": [note for note in (*notes, *pool.notes) if note],
        "ensemble": ensemble,
    }


def quality(scorer: Scorer, members: Members) -> dict[str, Any]:
    accuracy = scorer.accuracy(members)
    error = 1 - accuracy if scorer.surrogate and accuracy is not None else scorer.error(members)
    if scorer.pool.scores and scorer.metric and accuracy is not None:
        error = scorer.metric.loss(accuracy)
    return {"accuracy": accuracy, "error": error, "value": scorer.value(members)}


def _stand_in_note(
    pool: Pool, estimate: Estimate | None, agreement: float | None, mean_cost: float | None
) -> str | None:
    reading = pool.reading
    if not reading.stand_in:
        return None
    note = f"These figures measure agreement with {reading.stand_in}, not accuracy on the truth."
    if estimate and not estimate.stand_in:
        note += f" Only the estimate rests on the truth, of {estimate.examples:,} examples."
    if not reading.reference:
        return f"{note} The members' own answers made those labels, which flatters them."
    rows, agreement = ("new", estimate.accuracy) if estimate and estimate.stand_in else ("these", agreement)
    cost = pool.mean_cost[pool.positions(reading.reference)[0]]
    share = f", at {mean_cost / cost:.0%} of its cost" if mean_cost is not None and cost else ""
    return (
        note
        if agreement is None
        else f"It agrees with {reading.reference} on {agreement:.1%} of {rows} examples{share}. {note}"
    )


def _quorum_note(pool: Pool, members: Members) -> str:
    note = "The prediction takes it that enough members always answer."
    if not pool.votes:
        return note
    answers = sum(pool.votes.codes[member] >= 0 for member in members)
    share = np.average(answers >= pool.quorum, weights=pool.weights)
    return (
        f"{note} They reach the `quorum` on {share:.1%} of the given examples, and the rest get no decision."
    )


def _soft_outputs_note(ensemble: Ensemble, pool: Pool) -> str | None:
    detailed = pool.replies.detailed if pool.replies else {}
    with_soft_outputs = [
        pool.names[member]
        for member, own in detailed.items()
        if own.confidence is not None or own.probabilities is not None
    ]
    notes = []
    if with_soft_outputs:
        reads = ensemble.service.policy.reads_details
        use = (
            'The rule uses them; `evidence="labels"` would not.'
            if reads
            else f"The rule {'does not read them' if pool.scores else 'goes by labels alone'}."
        )
        notes.append(
            f"There are confidences or probabilities for {len(with_soft_outputs)} of the members. {use}"
        )
    if any(own.cost is not None for own in detailed.values()):
        notes.append("The mean cost is that of the recorded calls.")
    return " ".join(notes) or None


def _mismatch(
    scorer: Scorer, judge: Judge, ready: Ready, scored: float | None, estimated: bool
) -> str | None:
    """The note for an ensemble that is not served as it was scored. Recorded examples can settle that."""
    names_no_rule = type(scorer).rule is Scorer.rule
    reason = scorer.mismatch or (
        "The objective names no rule, so plurality is served." if names_no_rule else None
    )
    ensemble, _, rehearsal = ready
    facts = []
    if (
        scored is not None
        and judge.can_judge(ensemble, scorer.pool)
        and (reason or scorer.basis == "measured")
    ):
        by_accuracy = Goal(judge.metric).is_accuracy
        served = rehearsal.accuracy if rehearsal and by_accuracy else judge(ensemble, scorer.pool).value
        if abs(served - scored) <= _SAME:
            return None
        metric = judge.metric
        facts.append(
            f"On the given examples its {metric.heading} is {metric.formatted(served)}, and the objective's is "
            f"{metric.formatted(scored)}."
        )
    elif reason is None:
        return None
    if estimated:
        facts.append(
            f"The estimate is the served rule's {judge.metric.kind}, not the objective's own figure."
        )
    return " ".join(filter(None, ["The served rule is not what was scored.", reason, *facts]))
