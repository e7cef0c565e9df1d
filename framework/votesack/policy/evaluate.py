"""The one way in which an ensemble is judged: by running the rule that it serves."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from votesack.config import Record
from votesack.data import limits
from votesack.data.examples import ABSTAIN, LabelCodes, as_first_spelt
from votesack.data.pool import Pool
from votesack.data.sampling import verification_note, verification_weights
from votesack.data.text import digest_of, is_digest, loose_form
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, listed, quoted
from votesack.plugin.metric import Metric, Outcomes
from votesack.policy.batches import has_decision
from votesack.policy.drift import Drift, drifts, malformed, moved_inputs, observed
from votesack.policy.intervals import Interval, Judged
from votesack.policy.parts import Baseline
from votesack.policy.service import Served, Service

# No decision has this code.
_NOT_PASSED = -2


def evaluate(service: Service, examples: Pool, metric: Metric, *, metered: bool = False) -> Judged:
    """Costs and confidences need `metered`, which is slower. Deferred examples are decided all the same."""
    new_batch, truth = service.from_pool(examples)
    refuse_other_metric(metric, is_scored=service.serves_whole)
    served = service.run(new_batch(metered=metered))
    decisions = served.proposed
    labels = served.batch.labels
    classes = list(range(len(service.labels)))
    if examples.votes and labels is not examples.votes.labels:
        # Back to the pool's codes, so that the outcomes of different rules can be joined.
        coder = LabelCodes(examples.votes.labels, loose=service.loose)
        theirs = coder.codes_of(labels)
        # The rule may spell a truth its own way, as with True for true.
        theirs[truth] = examples.votes.truth
        truth = theirs[truth]
        decisions = theirs[decisions]
        classes = theirs[classes].tolist()
        labels = coder.labels
    scores = served_scores(examples, served) if examples.scores else None
    outcomes = Outcomes(
        truth if scores is None else passes_as_truths(decisions, scores),
        decisions,
        labels,
        np.ones(len(truth)) if examples.weights is None else examples.weights,
        groups=examples.groups,
        scores=scores,
    )
    if metric.needs_probabilities:
        outcomes = replace(outcomes, probabilities=service.probabilities(new_batch), classes=classes)
    confidence = np.where(served.batch.untested, np.nan, served.confidence) if metered else None
    span = float(np.ptp(examples.scores.range)) if examples.scores else 0.0
    return Judged(outcomes, metric, served.batch.spent, served.deferred, confidence, score_span=span)


def refuse_other_metric(metric: Metric, *, is_scored: bool) -> None:
    if metric.needs_scores != is_scored:
        wanted, found = ("labels", "scores") if is_scored else ("scores", "labels")
        raise VotesackError(
            f"metric: {metric.kind!r} is about {wanted}, and these answers are judged by {found}"
        )


def served_scores(examples: Pool, served: Served) -> Floats:
    """By example. Where nobody answered, it is the lowest score of those blanks, or else of all."""
    assert examples.scores is not None
    values, decisions = examples.scores.values, served.proposed
    scores = values[decisions, np.arange(len(decisions))]
    if (unanswered := np.flatnonzero(decisions < 0)).size and not np.isnan(values).all():
        blanks = np.ix_(np.array(examples.positions(served.batch.policy.panel.order)), unanswered)
        is_blank = examples.scores.replies.codes[blanks] < 0
        given = np.fmin.reduce(np.where(is_blank, values[blanks], np.nan))
        scores[unanswered] = np.nan_to_num(given, nan=examples.scores.range[0])
    return np.asarray(scores)


def passes_as_truths(decisions: Ints, scores: Floats) -> Ints:
    """For all that counts right decisions, such as a calibration or a promise."""
    return np.where((scores == 1) & (decisions >= 0), decisions, _NOT_PASSED)


# MERGED A saved ensemble on new examples. Nothing is fitted.


class Evaluation(Record):
    """How an ensemble did on new examples. Without usable truths, the figures that need them are None."""

    examples: int
    checked: int
    """Those of the examples that have a truth, or a score for the answer that is served."""
    accuracy: float | None
    """With a promise, over the examples answered; otherwise over all, with no decision as a wrong one.

    For scores it is their mean, with no answer as the lowest.
    """
    metric: str
    value: float | None
    low: float | None
    high: float | None
    """The 95% interval of `value`, which by default is the accuracy."""
    coverage: float
    """The share of the examples that got a label."""
    mean_cost: float
    drift: list[Drift]
    """What has moved beyond noise. On unchanged data it is empty at least 95% of the time."""
    notes: list[str]
    parts: dict[str, "Evaluation"] = Field(default={})
    """With `by`: the same for each value of that column, the commonest first. Drift is about the whole."""


def check(service: Service, baseline: Baseline | None, pool: Pool, metric: Metric) -> Evaluation:
    served = service.run(service.from_pool(pool)[0](metered=True))
    found = _evaluation(service, pool, served, metric)
    notes = [*pool.table_notes, *_problem_notes(served), *_stray_truth_notes(service, pool)]
    if service.least_confidence is not None:
        notes += _deferral_notes(served)
    if found.value is None:
        notes.append(_unmeasured_note(service, found))
    notes += found.notes
    if pool.scores and 0 < found.checked < pool.examples:
        notes.append(
            f"{pool.examples - found.checked:,} of the served answers have no score. Their member's "
            "known scores stand for them or, if it has none, all others. The interval allows for that."
        )
    if not (baseline and pool.replies):
        notes.append("The ensemble keeps no record of what was expected, so drift is not checked.")
        return found.model_copy(update={"notes": notes})
    if withheld := [name for name in baseline.inputs if pool.inputs and name not in pool.inputs.columns]:
        notes.append(f"The log does not hold {listed(withheld)}, so a change in that input is not checked.")
    is_comparable = found.value is not None and service.least_confidence is None
    interval = Interval.model_validate(found.model_dump()) if is_comparable else None
    # A member's record is on all rows, deferred or not.
    are_typical = _verification(pool, served, among=np.ones(pool.examples, dtype=bool)) is None
    now = observed(service, pool if are_typical else without_truths(pool), metric, interval, served)
    drift = [
        *drifts(baseline, now, metric),
        *moved_inputs(baseline, service, pool),
        *malformed(baseline, service.forms, served),
    ]
    return found.model_copy(update={"notes": notes, "drift": drift})


def parts_of(service: Service, pool: Pool, metric: Metric, by: str) -> dict[str, Evaluation]:
    """`by` is one of the pool's inputs."""
    column = pool.inputs.columns.get(by) if pool.inputs else None
    if column is None or column.ndim != 1:
        raise VotesackError(f"by: the pool was not read with {quoted(by)} among its `inputs`, as a category")
    places: dict[str, int] = {}
    codes = np.array([places.setdefault(value, len(places)) for value in as_first_spelt(column)])
    limits.PARTS.check(len(places), "by")
    sizes, parts = np.bincount(codes), {}
    for value in sorted(places, key=lambda value: (-sizes[places[value]], value)):
        part = pool.take(np.flatnonzero(codes == places[value]))
        served = service.run(service.from_pool(part)[0](metered=True))
        parts[value] = _evaluation(service, part, served, metric)
    return parts


def _evaluation(service: Service, pool: Pool, served: Served, metric: Metric) -> Evaluation:
    """Without drift."""
    known = _known(pool, served)
    verification = _verification(pool, served, among=~served.deferred)
    if verification is not None:
        checked = _reweighted(pool, verification)
    elif known.all() or (pool.scores and (known & ~served.deferred).any()):
        # The metric allows for unknown scores, member by member.
        checked = pool
    else:
        checked = pool.take(np.flatnonzero(known))
    judged = evaluate(service, checked, metric).answered() if checked.examples else None
    interval = judged.interval() if judged else None
    return Evaluation(
        examples=pool.examples,
        checked=int(known.sum()),
        **(interval.model_dump() if interval else dict.fromkeys(Interval.model_fields)),
        metric=metric.kind,
        coverage=float(np.average(has_decision(served.values), weights=pool.weights)),
        mean_cost=float(np.average(served.batch.spent, weights=pool.weights)),
        drift=[],
        notes=[] if verification is None else [verification_note(verification)],
    )


def _known(pool: Pool, served: Served) -> NDArray[np.bool_]:
    if pool.scores:
        return ~np.isnan(served_scores(pool, served))
    return pool.votes.truth >= 0 if pool.votes else np.ones(pool.examples, dtype=bool)


def _verification(pool: Pool, served: Served, among: NDArray[np.bool_]) -> Floats | None:
    """`verification_weights` for standing for just these rows. People label those that looked wrong."""
    rows, known = np.flatnonzero(among), _known(pool, served)
    if pool.scores or known[rows].all():
        return None
    part, uncertainty = pool.take(rows), 1 - np.nan_to_num(served.confidence[rows])
    found = verification_weights(known[rows], uncertainty, served.proposed[rows], part.votes, part.groups)
    if found is None:
        return None
    weights = np.zeros(pool.examples)
    weights[rows] = found
    return weights


def _reweighted(pool: Pool, verification: Floats) -> Pool:
    assert pool.votes is not None
    sampling = replace(pool.sampling, known=pool.votes.truth, verification=verification)
    return replace(pool, sampling=sampling).verified()


def _unmeasured_note(service: Service, found: Evaluation) -> str:
    figure, outcome = (
        ("The mean score was not measured", "score")
        if service.serves_whole
        else ("Accuracy was not measured, and nor was agreement with a reference", "truth")
    )
    remedy = "" if found.checked else f" To see that, add a {outcome} to a random sample of the rows."
    return f"{figure}. Members can grow confidently wrong with no other sign.{remedy}"


def _problem_notes(served: Served) -> Iterator[str]:
    for name, sentences in served.batch.problems.items():
        yield (
            f"On {len(sentences):,} of the examples, the reply of {quoted(name)} was not in its recorded "
            f"form. The first: {sentences[min(sentences)]}"
        )


def _stray_truth_notes(service: Service, pool: Pool) -> Iterator[str]:
    """A log may have only a digest of such a truth, so a slip in it cannot be seen there."""
    if pool.votes and service.labels:
        strays = [code for code, label in enumerate(pool.votes.labels) if label not in service.labels]
        if count := np.isin(pool.votes.truth, strays).sum():
            yield f"{count:,} of the truths are none of the ensemble's labels; check their spelling."


def _deferral_notes(served: Served) -> Iterator[str]:
    for name, count in (+served.batch.unusual).items():
        yield (
            f"{count:,} of the examples are deferred because {quoted(name)} gave a blank or a bare label, "
            "which the promise does not cover."
        )


def with_truths_matched(pool: Pool, labels: Collection[str]) -> Pool:
    """Truths are often added later, and then spelt otherwise than the answers.

    One counts as the ensemble's label that it loosely spells, or as the digest that a log holds of it.
    """
    if not (votes := pool.votes):
        return pool
    by_form = {loose_form(label): code for code, label in enumerate(votes.labels) if label in labels}
    digests = {label: code for code, label in enumerate(votes.labels) if is_digest(label)}
    codes = np.append(np.arange(len(votes.labels)), ABSTAIN).astype(votes.truth.dtype)
    for code in np.unique(votes.truth[votes.truth >= 0]).tolist() if by_form or digests else ():
        if (label := votes.labels[code]) not in labels:
            codes[code] = by_form.get(loose_form(label), digests.get(digest_of(label), code))
    return replace(pool, votes=replace(votes, truth=codes[votes.truth]))


def without_truths(pool: Pool) -> Pool:
    assert pool.votes is not None
    return replace(pool, votes=replace(pool.votes, truth=np.full(pool.examples, ABSTAIN)))


def without_stand_in(pool: Pool) -> Pool:
    """With the real truths, and −1 where they are not known."""
    if not (pool.reading.stand_in and pool.votes):
        return pool
    if (known := pool.sampling.known) is None:
        return without_truths(pool)
    return replace(pool, votes=replace(pool.votes, truth=known))
