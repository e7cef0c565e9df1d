"""A saved ensemble checked on new examples, and compared with what was expected of it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from operator import not_
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from votesack import defaults
from votesack.data import limits
from votesack.data.answer import ABSTAIN
from votesack.data.examples import (
    FALLBACK_COST,
    STAYED,
    as_first_spelt,
)
from votesack.data.pool import Pool
from votesack.data.text import digest_of, is_digest, loose_form
from votesack.data.truth import verification_note, verification_weights
from votesack.data.types import Floats
from votesack.display import Block, Displayed, Facts, Line, Notes, Tabulation
from votesack.errors import VotesackError, listed, quoted
from votesack.plugin.metric import Metric
from votesack.plugin.requirement import Requirement
from votesack.policy.drift import Baseline, Drift, drifts, malformed, moved_inputs, observed
from votesack.policy.judged import Interval, Judged, evaluate, served_scores
from votesack.policy.latency import Latency, Timing, timing
from votesack.policy.requirements import Finding, on_latency, on_metric
from votesack.policy.service import Served, Service, has_decision

if TYPE_CHECKING:
    import polars as pl

_VERDICTS = {
    "met": "met, with 90% confidence",
    "unclear": "these examples are too few to tell whether it holds",
    "broken": "broken, with 90% confidence",
}


class Subject(NamedTuple):
    """What an evaluation's summary says of the ensemble and the call."""

    is_scored: bool = False
    is_share: bool = True
    promised: str | None = None
    has_baseline: bool = False
    by: str | None = None


class Evaluation(Displayed, Timing):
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
    reference: str | None = Field(default=None, exclude_if=lambda reference: reference is None)
    """The member whose answers took the truth's place, if any. The figures are then agreement with it."""
    requirements: list[Finding] = Field(default=[], exclude_if=not_)
    """Those of the ensemble's that these examples can test. One that is broken is also among the `drift`."""
    parts: dict[str, "Evaluation"] = Field(default={})
    """With `by`: the same for each value of that column, the commonest first. Drift is about the whole."""
    subject: Subject = Field(default=Subject(), exclude=True)

    def __repr__(self) -> str:
        figure = self._figure(self) or "not measured"
        return f"<Evaluation: {self.metric} {figure}, on {self.examples:,} examples>"

    def to_frame(self) -> "pl.DataFrame":
        """A polars frame of the figures: one row, or with `by` a row for each part."""
        import polars as pl

        lists = {"drift", "notes", "parts", "requirements"}
        rows = [{"part": value} | part.model_dump(exclude=lists) for value, part in self.parts.items()]
        return pl.DataFrame(rows or [self.model_dump(exclude=lists)], infer_schema_length=None)

    def blocks(self) -> Iterator[Block]:
        is_scored, _, promised, has_baseline, by = self.subject
        outcome = (
            f"an answer of {self.reference}" if self.reference else "a score" if is_scored else "a truth"
        )
        facts = {"Examples": f"{self.examples:,}, of which {self.checked:,} have {outcome}"}
        hits = "Agreement" if self.reference else "Accuracy"
        name = self.metric.replace("_", " ").capitalize() if is_scored else self.metric
        name = hits if self.metric == defaults.METRIC else name
        if self.accuracy is not None:
            rows = ", on those answered" if promised else ""
            if not is_scored:
                facts[hits] = f"{self.accuracy:.2%}{rows}"
            facts[name] = self._figure(self) + rows
        else:
            facts[name] = "not measured"
        for found in self.requirements:
            facts[f"Required {found.requirement}"] = f"{found}: {_VERDICTS[found.status]}"
        if promised:
            facts["Promised"] = promised
        facts |= {"Answered": f"{self.coverage:.2%}", "Mean cost": f"{self.mean_cost:.4g}", **self.facts()}
        if has_baseline and not self.drift:
            facts["Drift"] = (
                "none seen in the cost or the replies, but the quality may have changed"
                if self.value is None
                else "nothing has moved beyond noise"
            )
        yield Facts(facts)
        if by:
            yield Line()
            yield Tabulation(
                {
                    f" {by}": value or "(blank)",
                    ">examples": f"{part.examples:,}",
                    name.lower(): self._figure(part),
                    ">answered": f"{part.coverage:.2%}",
                    ">mean cost": f"{part.mean_cost:.4g}",
                    ">p95 seconds": "" if part.p95_seconds is None else f"{part.p95_seconds:.3g}",
                }
                for value, part in self.parts.items()
            )
        yield Notes([*(f"{drift}." for drift in self.drift), *self.notes])

    def _figure(self, part: "Evaluation") -> str:
        form = ".2%" if self.subject.is_share else ".4g"
        return "" if part.value is None else f"{part.value:{form}} ({part.low:{form}} to {part.high:{form}})"


class Rerun:
    """A metered run of one policy, on the examples that are its to decide."""

    def __init__(self, service: Service, pool: Pool) -> None:
        self.service = service
        self.pool = pool
        self.served = service.run(service.from_pool(pool)[0](metered=True))

    @property
    def spent(self) -> Floats:
        """By example, with what a log says that a fallback cost."""
        more = self.pool.inputs.columns.get(FALLBACK_COST) if self.pool.inputs else None
        return self.served.batch.spent + (0 if more is None else np.nan_to_num(more[:, 0]))

    @cached_property
    def latency(self) -> Latency | None:
        """None also for a log in which a fallback answered, whose calls are no part of the policy."""
        has_fallback = self.pool.inputs and FALLBACK_COST in self.pool.inputs.columns
        return None if has_fallback else Latency.of(self.service, self.pool, self.served)


def check(
    reruns: Sequence[Rerun], own: Service, baseline: Baseline | None, metric: Metric, reference: str | None
) -> Evaluation:
    """Evaluate a saved ensemble on new examples, and compare with its baseline. Nothing is fitted.

    A log has a rerun for each neighbour too, after the ensemble's own.
    """
    found = _evaluation(reruns, metric).model_copy(update={"reference": reference})
    service, pool, served = reruns[0].service, reruns[0].pool, reruns[0].served
    notes = [*pool.table_notes, *_notes(reruns, found)]
    if by_neighbours := sum(rerun.pool.examples for rerun in reruns if rerun.service is not own):
        notes.append(
            f"{by_neighbours:,} of the examples were decided by a neighbour, to hold the budget. They count "
            "in the figures, but not for drift."
        )
    if service is not own:
        return found.model_copy(update={"notes": notes})
    if not (baseline and pool.replies):
        notes.append("The ensemble keeps no record of what was expected, so drift is not checked.")
        return found.model_copy(update={"notes": notes})
    if withheld := [name for name in baseline.inputs if pool.inputs and name not in pool.inputs.columns]:
        notes.append(f"The log does not hold {listed(withheld)}, so a change in that input is not checked.")
    overall = found
    if by_neighbours:
        found = _evaluation(reruns[:1], metric)
    if pool.inputs and STAYED in pool.inputs.columns:
        # On the other lines, a member that the rule wanted was never asked, and would count as blank.
        routed = np.flatnonzero(pool.inputs.columns[STAYED] == "")
        notes.append(
            f"{pool.examples - len(routed):,} of the examples stayed with their conversation's member. They "
            "count in the figures, but not for drift."
        )
        if not routed.size:
            return found.model_copy(update={"notes": notes})
        pool = pool.take(routed)
        served = (rerun := Rerun(service, pool)).served
        found = _evaluation([rerun], metric)
    # A member's record is on all rows, deferred or not.
    are_typical = _verification(pool, served, among=np.ones(pool.examples, dtype=bool)) is None
    # What was expected is about real truths.
    now = observed(service, pool if are_typical and not reference else without_truths(pool), metric, served)
    if found.value is not None and service.least_confidence is None and not reference:
        now = now.model_copy(update={"estimate": [found.value, found.low, found.high]})
    drift = [
        *drifts(baseline, now, metric),
        *moved_inputs(baseline, service, pool),
        *malformed(baseline, service.forms, served),
    ]
    return overall.model_copy(update={"notes": notes, "drift": drift})


def against_reference(service: Service, pool: Pool, reference: str) -> Pool:
    """The pool with this member's answers as its only truths."""
    pool.require(["votes"], "`reference`")
    assert pool.votes is not None
    (member,) = pool.positions(reference)
    answers = pool.votes.codes[member]
    if (answers < 0).any():
        batch = Rerun(service, pool).served.batch
        unasked = batch.unasked(pool.names[member], np.ones(pool.examples, dtype=bool))
        if (answers[unasked] < 0).all():
            raise VotesackError(
                f"reference: {quoted(reference)} has no answer on the rows where the ensemble does without "
                "it, as in a log. Record it on all the rows"
            )
    return replace(pool, votes=replace(pool.votes, truth=answers))


def parts_of(reruns: Sequence[Rerun], metric: Metric, by: str) -> dict[str, Evaluation]:
    """An evaluation for each value of `by`, which is one of the pools' inputs."""
    columns = [rerun.pool.inputs.columns.get(by) if rerun.pool.inputs else None for rerun in reruns]
    if len(given := [column for column in columns if column is not None and column.ndim == 1]) < len(reruns):
        raise VotesackError(f"by: the pool was not read with {quoted(by)} among its `inputs`, as a category")
    places: dict[str, int] = {}
    codes = np.array([places.setdefault(value, len(places)) for value in as_first_spelt(np.hstack(given))])
    limits.PARTS.check(len(places), "by")
    sizes, parts = np.bincount(codes), {}
    by_trial = np.split(codes, np.cumsum([rerun.pool.examples for rerun in reruns[:-1]], dtype=int))
    for value in sorted(places, key=lambda value: (-sizes[places[value]], value)):
        own = [
            Rerun(rerun.service, rerun.pool.take(rows))
            for rerun, theirs in zip(reruns, by_trial, strict=True)
            if (rows := np.flatnonzero(theirs == places[value])).size
        ]
        parts[value] = _evaluation(own, metric)
    return parts


def _evaluation(reruns: Sequence[Rerun], metric: Metric) -> Evaluation:
    """The figures of the reruns together, without drift."""
    judged, notes = _judged(reruns, metric)
    interval = judged and judged.interval()
    given = [rerun.pool.weights for rerun in reruns if rerun.pool.weights is not None]
    weights = np.hstack(given) if given else None
    is_decided = np.hstack([has_decision(rerun.served.values) for rerun in reruns])
    return Evaluation(
        examples=len(is_decided),
        checked=sum(int(_known(rerun.pool, rerun.served).sum()) for rerun in reruns),
        **(interval.model_dump() if interval else dict.fromkeys(Interval.model_fields)),
        metric=metric.kind,
        coverage=float(np.average(is_decided, weights=weights)),
        mean_cost=float(np.average(np.hstack([rerun.spent for rerun in reruns]), weights=weights)),
        drift=[],
        notes=notes[:1],
        **timing(_latency(reruns)),
    )


def _judged(reruns: Sequence[Rerun], metric: Metric) -> tuple[Judged | None, list[str]]:
    """The answered examples that can be checked, if there are any; and notes on how typical they are."""
    judged: list[Judged] = []
    notes: list[str] = []
    for rerun in reruns:
        verification = _verification(rerun.pool, rerun.served, among=~rerun.served.deferred)
        notes += [] if verification is None else [verification_note(verification)]
        if (checked := _checked(rerun, verification)).examples:
            judged += filter(None, [evaluate(rerun.service, checked, metric).answered()])
    return Judged.joined(judged) if judged else None, notes


def _latency(reruns: Sequence[Rerun]) -> Latency | None:
    parts = [rerun.latency for rerun in reruns if rerun.latency]
    return Latency.joined(parts) if len(parts) == len(reruns) else None


def with_requirements(
    found: Evaluation, reruns: Sequence[Rerun], require: Sequence[str], main: Metric
) -> Evaluation:
    """The evaluation with each requirement tested again. `main` is the metric that was optimised."""
    findings, drift, notes = [], [*found.drift], [*found.notes]
    for requirement in map(Requirement.of, require):
        if requirement.is_latency:
            latency = _latency(reruns)
            tested = on_latency(requirement, latency) if latency else None
        else:
            judged, _ = _judged(reruns, requirement.metric(main))
            tested = on_metric(requirement, judged) if judged else None
        if not tested:
            lacking = (
                "each member's `NAME_seconds`"
                if requirement.is_latency
                else "checked examples of the kind that it counts"
            )
            notes.append(f"'{requirement}' was not checked, since that takes {lacking}.")
            continue
        findings.append(tested)
        if tested.status == "broken":
            name, limit = requirement.name, requirement.limit
            drift.append(
                Drift(
                    member=None, figure=name, expected=limit, found=tested.value, requirement=str(requirement)
                )
            )
    return found.model_copy(update={"requirements": findings, "drift": drift, "notes": notes})


def _checked(rerun: Rerun, verification: Floats | None) -> Pool:
    """The examples that the rerun is judged on."""
    pool, known = rerun.pool, _known(rerun.pool, rerun.served)
    if verification is not None and pool.votes:
        sampling = replace(pool.sampling, known=pool.votes.truth, verification=verification)
        return replace(pool, sampling=sampling).verified()
    if known.all() or (pool.scores and (known & ~rerun.served.deferred).any()):
        # The metric allows for unknown scores, member by member.
        return pool
    return pool.take(np.flatnonzero(known))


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


def _notes(reruns: Sequence[Rerun], found: Evaluation) -> Iterator[str]:
    service, pool, served = reruns[0].service, reruns[0].pool, reruns[0].served
    for name, sentences in served.batch.problems.items():
        yield (
            f"On {len(sentences):,} of the examples, the reply of {quoted(name)} was not in its recorded "
            f"form. The first: {sentences[min(sentences)]}"
        )
    # A log may have only a digest of such a truth, so a slip in it cannot be seen there.
    if pool.votes and service.labels:
        strays = [code for code, label in enumerate(pool.votes.labels) if label not in service.labels]
        if count := np.isin(pool.votes.truth, strays).sum():
            yield f"{count:,} of the truths are none of the ensemble's labels; check their spelling."
    for name, count in (+served.batch.unusual).items() if service.least_confidence is not None else ():
        yield (
            f"{count:,} of the examples are deferred because {quoted(name)} gave a blank or a bare label, "
            "which the promise does not cover."
        )
    if found.value is None:
        figure = "Accuracy was not measured, and nor was agreement with a reference"
        figure, outcome = ("The mean score was not measured", "score") if pool.scores else (figure, "truth")
        remedy = "" if found.checked else f" To see that, add a {outcome} to a random sample of the rows."
        yield f"{figure}. Members can grow confidently wrong with no other sign.{remedy}"
    yield from found.notes
    if pool.scores and 0 < found.checked < found.examples:
        yield (
            f"{found.examples - found.checked:,} of the served answers have no score. Their member's "
            "known scores stand for them or, if it has none, all others. The interval allows for that."
        )


def with_truths_matched(pool: Pool, labels: Collection[str]) -> Pool:
    """The pool with its truths spelt as the answers are. Those that were added later often are not.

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
