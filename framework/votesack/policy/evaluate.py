"""The one way in which an ensemble is judged: by running the policy that it serves."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from votesack.config import Record
from votesack.data import limits
from votesack.data.answer import ABSTAIN, LabelCodes
from votesack.data.examples import (
    FALLBACK_COST,
    FORECAST_INFLATION,
    STAYED,
    as_first_spelt,
    forecast_shift,
    has_trend,
)
from votesack.data.pool import Pool
from votesack.data.text import digest_of, is_digest, loose_form
from votesack.data.truth import verification_note, verification_weights
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, listed, quoted
from votesack.plugin.metric import Metric, Outcomes
from votesack.policy.drift import Baseline, Drift, drifts, malformed, moved_inputs, observed
from votesack.policy.service import Served, Service, has_decision

_RISK = 0.05
_MOST_BLOCKS = 200
# No decision has this code.
_NOT_PASSED = -2


class Interval(Record):
    """A figure on new examples. `low` and `high` are the 95% interval of `value`."""

    accuracy: float
    low: float
    high: float
    value: float = Field(default_factory=lambda fields: fields["accuracy"])
    """In the chosen metric, which by default is the accuracy."""


@dataclass(frozen=True, eq=False)
class Judged:
    """An ensemble's outcomes on some examples, and how far the metric's value may lie from its value on all.

        variance = Σ_u influence[u]²

    A unit u is an example, a group or a period. Its influence is its share of the deviation from the mean, or
    for a metric that is no mean, the jackknife's. A share gets Wilson's interval at the number of independent
    examples that would have this variance. Any other value gets the normal interval.
    """

    outcomes: Outcomes
    metric: Metric
    spent: Floats
    deferred: NDArray[np.bool_]
    confidence: Floats | None = None
    """By example, from one metered run: NaN where there is no decision, or none that a promise may cover."""
    timeless: "Judged | None" = None
    """If the outcomes' groups are periods of time: the same by example or group. No interval is narrower."""
    is_trending: bool = False
    """Whether each interval must also hold a forecast."""
    score_span: float = 0.0
    """In a scored pool, the width of the scores' range."""

    @staticmethod
    def joined(parts: Sequence["Judged"]) -> "Judged":
        outcomes = Outcomes.joined([part.outcomes for part in parts])
        spent = np.concatenate([part.spent for part in parts])
        deferred = np.concatenate([part.deferred for part in parts])
        span = max(part.score_span for part in parts)
        return Judged(outcomes, parts[0].metric, spent, deferred, score_span=span)

    @cached_property
    def value(self) -> float:
        return self.metric.value(self.outcomes)

    @property
    def accuracy(self) -> float:
        """The share that is right. For points and for scores, it is the metric's own value."""
        outcomes = self.outcomes
        if outcomes.are_points or outcomes.scores is not None:
            return self.value
        return outcomes.mean(outcomes.decisions == outcomes.truth)

    def answered(self) -> "Judged | None":
        """Without the deferred examples; None if that leaves none."""
        if not self.deferred.any():
            return self
        return None if self.deferred.all() else self.among(~self.deferred)

    def among(self, kept: NDArray[np.bool_]) -> "Judged":
        """The same on only the marked examples."""
        arrays: dict[str, Any] = {
            name: part[kept] for name, part in vars(self.outcomes).items() if isinstance(part, np.ndarray)
        }
        return replace(
            self,
            outcomes=replace(self.outcomes, **arrays),
            spent=self.spent[kept],
            deferred=self.deferred[kept],
            confidence=None,
            timeless=self.timeless and self.timeless.among(kept),
        )

    def interval(self, inflation: float = 1.0) -> Interval:
        """The value with its 95% interval. `inflation` multiplies the variance."""
        ends = self._ends(self.value, inflation)
        if self.is_trending:
            ends += self._ends(self.value + forecast_shift(self._influences), FORECAST_INFLATION)
        if self.timeless:
            ends += self.timeless._ends(self.value, inflation)
        return Interval(accuracy=self.accuracy, value=self.value, low=min(ends), high=max(ends))

    def _ends(self, value: float, inflation: float) -> list[float]:
        """The interval's ends: Wilson's for a share, and otherwise the normal ones."""
        variance, quantile = float(self._influences @ self._influences), self._quantile(_RISK)
        if not self.metric.is_share:
            radius = quantile * math.sqrt((variance + self._unjudged_variance) * inflation)
            return [value - radius, value + radius]
        # A pseudo-count of one typical group, for the mistakes that heavy groups have not shown yet.
        typical = self._typical_unit
        effective = min(len(self.spent), (self.value * (1 - self.value) + typical) / (variance + typical**2))
        value = min(1, max(0, value))
        shrinkage = quantile**2 * inflation / effective
        centre = (value + shrinkage / 2) / (1 + shrinkage)
        radius = math.sqrt(shrinkage * value * (1 - value) + shrinkage**2 / 4) / (1 + shrinkage)
        radius += quantile * math.sqrt(self._unjudged_variance)
        return [max(0, min(value, centre - radius)), min(1, max(value, centre + radius))]

    def lead_over(self, other: "Judged", inflation: float = 1.0, risk: float = _RISK) -> tuple[float, float]:
        """The paired gain, and the margin that holds it but for this risk.

        One pseudo-count of a disagreement keeps that above 0 where none was seen.
        """
        differences = self._influences - other._grouped(self.outcomes.groups)._influences
        unseen = (self._typical_unit * (self.score_span or 1)) ** 2
        unseen += self._unjudged_variance + other._unjudged_variance
        margin = self._margin(differences, inflation, risk, unseen)
        if self.timeless:
            margin = max(margin, self.timeless.lead_over(other, inflation, risk)[1])
        return (self.value - other.value) * (1 if self.metric.higher_is_better else -1), margin

    def mean_cost(self, inflation: float = 1.0) -> tuple[float, float]:
        """The mean cost of a decision, and its margin."""
        margin = self._margin(self._of_mean(self.spent), inflation, _RISK)
        if self.timeless:
            margin = max(margin, self.timeless.mean_cost(inflation)[1])
        return self.outcomes.mean(self.spent), margin

    def _margin(self, influences: Floats, inflation: float, risk: float, unseen: float = 0.0) -> float:
        noise = self._quantile(risk) * math.sqrt(influences @ influences + unseen)
        ahead = abs(forecast_shift(influences)) + noise * math.sqrt(FORECAST_INFLATION)
        return max(noise * math.sqrt(inflation), ahead if self.is_trending else 0)

    def by_period(self, periods: Ints, *, is_trending: bool) -> "Judged":
        """With these periods, numbered in time order, as the independent units. Its own trend counts too."""
        judged = replace(self._grouped(periods), timeless=self)
        return replace(judged, is_trending=is_trending or has_trend(judged._influences))

    def _grouped(self, groups: Ints | None) -> "Judged":
        outcomes = self.outcomes
        return self if groups is outcomes.groups else replace(self, outcomes=replace(outcomes, groups=groups))

    @property
    def _typical_unit(self) -> float:
        """The share of all that goes right or wrong at once. A group may, but a period is many examples."""
        return 1 / (len(self.spent) if self.timeless else self._independent)

    @cached_property
    def _unjudged_variance(self) -> float:
        """What a few known scores cannot show about their member's unknown ones, even if they all agree.

        With none known, those may lie anywhere in the range. With k, the error falls as 1 / (k + 2).
        """
        outcomes = self.outcomes
        if outcomes.scores is None or not (is_unknown := np.isnan(outcomes.scores)).any():
            return 0.0
        members = outcomes.decisions + 1
        shares = np.bincount(members, outcomes.weights * is_unknown) / outcomes.weights.sum()
        errors = shares * (self.score_span or abs(self.value)) / (np.bincount(members, ~is_unknown) + 2)
        return float(errors @ errors)

    @cached_property
    def _units(self) -> Ints:
        groups = self.outcomes.groups
        return np.arange(len(self.spent)) if groups is None else np.unique(groups, return_inverse=True)[1]

    @cached_property
    def _independent(self) -> float:
        """Kish's count of the independent examples or groups."""
        totals = np.bincount(self._units, self.outcomes.weights)
        return float(totals.sum() ** 2 / (totals @ totals))

    def _quantile(self, risk: float) -> float:
        """The two-sided quantile: Student's, where the variance may rest on a few groups."""
        if self.outcomes.groups is None:
            return NormalDist().inv_cdf(1 - risk / 2)
        from scipy.special import stdtrit

        return float(stdtrit(max(1.0, self._independent - 1), 1 - risk / 2))

    @cached_property
    def _influences(self) -> Floats:
        """What each independent part adds to the value's deviation. The squares sum to the variance."""
        outcomes, metric = self.outcomes, self.metric
        if (credits := metric.credits(outcomes)) is not None:
            return self._of_mean(credits)
        blocks = self._units % _MOST_BLOCKS
        kept = (outcomes.weights * (blocks != block) for block in np.unique(blocks))
        values = [
            metric.value(replace(outcomes, weights=rest)) if rest.any() else self.value for rest in kept
        ]
        without = np.array(values)
        return np.asarray((without.mean() - without) * math.sqrt(1 - 1 / len(without)))

    def _of_mean(self, values: Floats) -> Floats:
        weights = self.outcomes.weights
        deviations = weights * (values - self.outcomes.mean(values))
        return np.asarray(np.bincount(self._units, deviations) / weights.sum())


def evaluate(service: Service, examples: Pool, metric: Metric, *, metered: bool = False) -> Judged:
    """Run the served policy, on deferred rows too. Costs and confidences need the slower `metered`."""
    new_batch, truth = service.from_pool(examples)
    refuse_other_metric(metric, is_scored=service.serves_whole)
    served = service.run(new_batch(metered=metered))
    decisions = served.proposed
    labels = served.batch.labels
    classes = list(range(len(service.labels)))
    if examples.votes and labels is not examples.votes.labels:
        # Back to the pool's codes, so that the outcomes of different rules can be joined.
        coder = LabelCodes(examples.votes.labels, respelling=service.matching.respelling)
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
    """Each served answer's score. Where nobody answered, it is the blanks' lowest, or else that of all."""
    assert examples.scores is not None
    values, decisions = examples.scores.values, served.proposed
    scores = values[decisions, np.arange(len(decisions))]
    if (unanswered := np.flatnonzero(decisions < 0)).size and not np.isnan(values).all():
        blanks = np.ix_(np.array(examples.positions(served.batch.service.policy.panel.order)), unanswered)
        is_blank = examples.scores.replies.codes[blanks] < 0
        given = np.fmin.reduce(np.where(is_blank, values[blanks], np.nan))
        scores[unanswered] = np.nan_to_num(given, nan=examples.scores.range[0])
    return np.asarray(scores)


def passes_as_truths(decisions: Ints, scores: Floats) -> Ints:
    """Truths under which just the answers that passed are right, for a calibration or a promise."""
    return np.where((scores == 1) & (decisions >= 0), decisions, _NOT_PASSED)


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
    reference: str | None = Field(default=None, exclude_if=lambda reference: reference is None)
    """The member whose answers took the truth's place, if any. The figures are then agreement with it."""
    parts: dict[str, "Evaluation"] = Field(default={})
    """With `by`: the same for each value of that column, the commonest first. Drift is about the whole."""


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
    judged: list[Judged] = []
    notes: list[str] = []
    for rerun in reruns:
        verification = _verification(rerun.pool, rerun.served, among=~rerun.served.deferred)
        notes += [] if verification is None else [verification_note(verification)]
        if (checked := _checked(rerun, verification)).examples:
            judged += filter(None, [evaluate(rerun.service, checked, metric).answered()])
    interval = Judged.joined(judged).interval() if judged else None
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
    )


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
