"""The weighted vote of any subset of members: a softmax regression of the truth on their evidence.

    P(truth = k | answers) = softmax over k of ( w₀ · bias[k] + Σ_m w_m · evidence_m[k] )

    w₀ ~ Normal(0, 1),      w_m ~ Normal(level, MEMBER_SD²),      level ~ Normal(0, 1)

With all weights at 1 this is naive Bayes. Fitting them undoes the double counting of members whose errors are
correlated: their common level moves freely, and each stays near it until the data say otherwise.

The values of k are called slots. `ClosedModel` and `OpenModel` say what the slots and the evidence are, and
put them in a `Design`. `fit` finds its weights, and a model's `rule` writes them down to be served.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.voting.member_models import (
    PSEUDO_COUNTS,
    ConfidenceCurve,
    Floats32,
    Records,
    Sample,
    SoftOutputs,
    binned,
    confusion_evidence,
    curve_table,
    fit_confidences,
    rounded,
)
from votesack_plugins.voting.tally import ScoreTable, Soft

# Evidence is calibrated already, so weights differ only as far as some members share more errors than others.
_MEMBER_SD = 0.2
# In nats for each example: the gain at which a fit ends. It takes that last step too, which leaves far less.
_TOLERANCE = 1e-4
# Without a better start, members are taken to share this much of their errors, as in a typical real pool.
_USUAL_CORRELATION = 0.3
# Newton's method needs the Hessian only roughly, and it is the expensive part. So it comes from a subsample
# of this many examples, or of this many for each weight if that is more.
_HESSIAN_ROWS, _HESSIAN_ROWS_PER_WEIGHT = 300, 6
# Gives an example that is certain some chance in that subsample, so that its count there stays bounded.
_LEAST_UNCERTAINTY = 1e-3
# In log odds: how far a label's bias may stray from its frequency's. Metrics by label gain from that.
_LABEL_BIAS_SD = 0.6
# In nats.
_LABEL_BIAS_TOLERANCE = 0.5


@dataclass(frozen=True)
class Design:
    """The data of one softmax regression. Each example has some slots, one of which is the truth."""

    features: Floats32
    """Weights × slots × examples. With one more axis in front, it is a stack of independent regressions."""
    truth: Ints
    """Each example's true slot."""
    counts: Floats32 | None = None
    """What each example counts for; None if each counts as one."""
    offsets: Floats32 | None = None
    """Slots × examples, added to the scores. Very negative where a slot does not exist."""
    constant: float = 0.0
    """The part of the loss that no weight changes."""

    def scores(self, weights: Floats) -> Floats32:
        """Slots × examples."""
        flat = weights.astype(np.float32)[..., np.newaxis, :] @ self._flat
        scores = flat.reshape(*weights.shape[:-1], *self.features.shape[-2:])
        if self.offsets is not None:
            scores += self.offsets
        return np.asarray(scores)

    def loss(self, weights: Floats) -> tuple[float, Floats32]:
        """The negative log likelihood in nats, and the slots × examples probabilities."""
        scores = self.scores(weights)
        scores -= scores.max(axis=-2, keepdims=True)
        of_truth = scores.reshape(*weights.shape[:-1], 1, -1).take(self._true_cells, axis=-1)
        probabilities = np.exp(scores, out=scores)
        totals = probabilities.sum(axis=-2, keepdims=True)
        probabilities /= totals
        return float(self.counted(np.log(totals) - of_truth).sum(dtype=float)) + self.constant, probabilities

    def counted(self, values: Floats32) -> Floats32:
        return values if self.counts is None else values * self.counts

    @cached_property
    def all_counts(self) -> Floats32:
        """`counts`, also where each is one."""
        return self.counted(np.ones(len(self.truth), dtype=np.float32))

    def residuals(self, probabilities: Floats32) -> Floats32:
        """Slots × examples. The loss's gradient is their inner product with each feature."""
        return self.counted(probabilities - self._is_truth)

    def gradient(self, probabilities: Floats32) -> Floats:
        residuals = self.residuals(probabilities).reshape(*probabilities.shape[:-2], -1, 1)
        return np.asarray((self._flat @ residuals)[..., 0], dtype=float)

    def hessian(self, probabilities: Floats32) -> Floats:
        subsample = self.hessian_subsample(probabilities)
        whitened = subsample.whitened(self.features.take(subsample.rows, axis=-1, mode="wrap"))
        return np.asarray(whitened @ whitened.mT, dtype=float)

    def hessian_subsample(self, probabilities: Floats32) -> "HessianSubsample":
        """Draws examples in proportion to their uncertainty, since certain ones add nothing to a Hessian."""
        wanted = max(_HESSIAN_ROWS, _HESSIAN_ROWS_PER_WEIGHT * self.features.shape[-3])
        counts = self.all_counts
        if len(counts) <= 2 * wanted:
            return HessianSubsample(np.arange(len(counts)), probabilities, counts)
        stacked = probabilities.reshape(-1, len(counts))
        certainty = np.einsum("kr,kr->r", stacked, stacked) * (probabilities.shape[-2] / len(stacked))
        expected = (1 + _LEAST_UNCERTAINTY - certainty) * counts
        expected *= wanted / expected.sum()
        draws = systematic_draws(expected)
        rows = (draws > 0).nonzero()[0]
        reweighted = counts[rows] * draws[rows] / expected[rows]
        return HessianSubsample(rows, probabilities.take(rows, axis=-1), reweighted.astype(np.float32))

    @property
    def _flat(self) -> Floats32:
        return self.features.reshape(*self.features.shape[:-2], -1)

    @cached_property
    def _is_truth(self) -> Floats32:
        marks = np.zeros(self.features.shape[-2:], dtype=np.float32)
        marks.put(self._true_cells, 1)
        return marks

    @cached_property
    def _true_cells(self) -> Ints:
        """The truths' places in a flattened slots × examples array."""
        return np.asarray(self.truth * np.intp(len(self.truth)) + np.arange(len(self.truth)))


class HessianSubsample(NamedTuple):
    """The examples that stand for all in the loss's second derivatives."""

    rows: Ints
    probabilities: Floats32
    counts: Floats32

    def whitened(self, features: Floats32) -> Floats32:
        """Overwrites these examples' features, so that their inner products are the second derivatives."""
        probabilities = self.probabilities[..., np.newaxis, :, :]
        features -= np.einsum("...kr,...kr->...r", features, probabilities)[..., np.newaxis, :]
        features *= np.sqrt(probabilities * self.counts)
        return features.reshape(*features.shape[:-2], -1)


def systematic_draws(expected: Floats | Floats32) -> Floats:
    """How often each example is drawn in systematic sampling, which leaves less to luck than lots do."""
    drawn = np.floor(expected.cumsum(dtype=float) + 0.5)
    drawn[1:] -= drawn[:-1].copy()
    return np.asarray(drawn)


class FittedWeights(NamedTuple):
    weights: Floats
    loss: float
    """The negative log of the likelihood times the prior, in nats."""


def fit(
    design: Design,
    start: Floats | None = None,
    precision: Floats | None = None,
    mean: Floats | float = 0.0,
    tolerance: float | None = None,
) -> FittedWeights:
    """The most probable weights under a Gaussian prior, by default the vote's. `tolerance` is in nats."""
    members = len(design.features) - 1
    precision = prior_precision(members) if precision is None else precision

    def penalised_loss(weights: Floats) -> plugin.Expansion:
        loss, probabilities = design.loss(weights)
        prior_gradient = (weights - mean) @ precision
        return plugin.Expansion(
            value=loss + float(np.vdot(weights - mean, prior_gradient)) / 2,
            gradient=lambda: design.gradient(probabilities) + prior_gradient,
            hessian=lambda: design.hessian(probabilities) + precision,
        )

    start = start_weights(members) if start is None else start
    tolerance = tolerance or _TOLERANCE * float(design.all_counts.sum())
    return FittedWeights(*plugin.minimise(penalised_loss, start, tolerance))


@cache
def prior_precision(members: int) -> Floats:
    """The inverse covariance of a vote's weights: the bias's, and then the members'."""
    covariance = np.eye(members + 1) * _MEMBER_SD**2
    covariance[1:, 1:] += 1
    covariance[0, 0] = 1
    return np.asarray(np.linalg.inv(covariance))


def start_weights(members: int, correlation: float = _USUAL_CORRELATION, bias: float = 0.5) -> Floats:
    """The weights that would be best if all members were alike, with this correlation between any two."""
    return np.array([bias, *[1 / (1 + max(members - 1, 0) * correlation)] * members])


def label_shifts(design: Design, weights: Floats) -> Floats:
    """The most probable amount to add to each label's score, while the weights stay as they are."""
    summed = replace(design, features=design.scores(weights)[np.newaxis])
    precision = _LABEL_BIAS_SD**-2

    def penalised_loss(shifts: Floats) -> plugin.Expansion:
        loss, probabilities = _shifted(summed, shifts).loss(np.ones(1))
        counted = design.counted(probabilities)
        return plugin.Expansion(
            value=loss + precision * float(shifts @ shifts) / 2,
            gradient=lambda: design.residuals(probabilities).sum(axis=1) + precision * shifts,
            hessian=lambda: np.diag(counted.sum(axis=1, dtype=float) + precision) - counted @ probabilities.T,
        )

    return plugin.minimise(penalised_loss, np.zeros(design.features.shape[1]), _LABEL_BIAS_TOLERANCE)[0]


def _shifted(design: Design, shifts: Floats) -> Design:
    return replace(design, offsets=shifts.astype(np.float32)[:, np.newaxis])


# In nats: the labels count as equally common unless their frequencies gain this, as for Akaike's criterion.
_GAIN_FOR_A_BIAS = 1.0
# Enough examples to fit the three weights of a member's mix.
_ROWS_FOR_A_MIX = 2000
# In nats. At 1, the members' errors add up to a tenth of the log loss of a vote that is seldom wrong.
_MIX_TOLERANCE = 0.3
# The prior on the weights of the bias, and of a mix's table, confidence and probability. The table is
# calibrated already. The last two say much the same thing, so each starts at less than its full weight.
_MIX_MEAN = np.array([1.0, 1.0, 0.5, 0.3])
_MIX_PRECISION = np.diag(np.array([1.0, 0.5, 0.4, 0.4]) ** -2)
# Room for the members of all the cascades on one frontier.
_FEATURES_CACHED = 32


class ClosedModel:
    """The vote on a closed set of labels. Every label is a slot, and bias[k] = log P(truth = k).

    Attributes:
        truth: Each example's true slot.
        is_mute: By member, whether its evidence is always 0.
    """

    def __init__(
        self, votes: plugin.Votes, records: Records, labels: Ints, *, has_strays: bool, per_label: bool
    ) -> None:
        """`labels` are codes of the votes. With `has_strays`, some answers are outside them, and abstain."""
        self.votes = votes
        self.records = records
        self.per_label = per_label
        self.labels = [votes.labels[code] for code in labels]
        self._has_strays = has_strays
        size = len(labels)
        # By code. Abstentions and strays share one more slot, after the labels'.
        self._slot = np.full(len(votes.labels) + 1, size)
        self._slot[labels] = np.arange(size)
        self._slot_or_blank = np.where(self._slot == size, -1, self._slot)
        self.truth = self._slot[votes.truth]
        self.bias = _log_frequencies(np.bincount(self.truth, records.weights, size).astype(float)) * per_label

        cells = ((self._slot * size).take(answers) + self.truth for answers in votes.codes)
        counts = [np.bincount(by_example, records.weights, (size + 1) * size) for by_example in cells]
        # Members × slots voted × true slots, like the tables.
        self._counts = np.reshape(counts, (-1, size + 1, size)).astype(float)
        answered = self._counts[:, :-1].sum(axis=(1, 2))
        accuracy = records.accuracy_among(answered) if has_strays else records.accuracy
        self._tables, self._left_out_tables = confusion_evidence(self._counts, accuracy, per_label=per_label)
        self.is_mute = ~self._tables.any(axis=(1, 2))
        self.is_mute[list(votes.detailed)] = False

    def answers(self, member: int) -> plugin.Answers:
        """The member's answers in slots, with −1 for an abstention."""
        return self.votes.answers(member).recoded(self._slot_or_blank)

    def table(self, member: int) -> Floats:
        """Labels given × labels scored: the evidence of a label alone."""
        return np.asarray(self._tables[member, :-1])

    def label_loss(self, member: int) -> float:
        """The mean log loss of the member's labels alone, with weights of 1."""
        scores = self._tables[member] + self.bias
        losses = np.log(np.exp(scores).sum(axis=1, keepdims=True)) - scores
        return float(np.vdot(self._counts[member], losses)) / self.records.examples

    @plugin.cached_method()
    def soft_outputs(self, member: int) -> SoftOutputs | None:
        """The member's soft outputs with their fitted mix; None if it has none that tell anything."""
        if member not in self.votes.detailed:
            return None
        return self._fitted_outputs(self.records.batch_of(member, len(self.labels))).get(member)

    @plugin.cached_method()
    def _fitted_outputs(self, batch: tuple[int, ...]) -> dict[int, SoftOutputs]:
        size, sample = len(self.labels), self.records.sample(_ROWS_FOR_A_MIX)
        answers = {member: self.answers(member) for member in batch if member in self.votes.detailed}
        curves = _curves_of(answers, size, self.truth, self.records)
        outputs = {member: SoftOutputs(own, size, curves.get(member)) for member, own in answers.items()}
        if not (outputs := {member: own for member, own in outputs.items() if own.tell_anything}):
            return {}
        features = np.zeros((len(outputs), len(_MIX_MEAN), size, len(sample.rows)), dtype=np.float32)
        for terms, (member, own) in zip(features, outputs.items(), strict=True):
            terms[0] = self.bias[:, np.newaxis]
            terms[1] = self._label_evidence(member, sample.rows)
            own.add_confidence(terms[2], sample.rows)
            own.add_probabilities(terms[3], sample.rows)
        design = Design(features, self.truth[sample.rows], sample.counts)
        start = np.tile(_MIX_MEAN, (len(outputs), 1))
        fitted = fit(design, start, _MIX_PRECISION, _MIX_MEAN, _MIX_TOLERANCE).weights
        for own, weights in zip(outputs.values(), fitted, strict=True):
            own.mix = weights[1:]
        return outputs

    def evidence(self, group: Sequence[int], rows: Ints, *, labels_only: bool = False) -> Floats32:
        """Slots × rows: the sum of these members' evidence.

        No example counts in the table that scores it, so that a fit is not too optimistic. That leaks the
        example's truth, so this evidence is only for fitting weights.
        """
        if len(group) == 1:
            of_label = self._label_evidence(group[0], rows)
            outputs = None if labels_only else self.soft_outputs(group[0])
            return outputs.evidence(of_label, rows) if outputs else of_label
        total = np.zeros((len(self.labels), len(rows)), dtype=np.float32)
        for member in group:
            # Large groups come from crowds, where each member answers few examples.
            answered = np.flatnonzero(self.votes.codes[member].take(rows) >= 0)
            total[:, answered] += self.evidence([member], rows[answered], labels_only=labels_only)
        return total

    def _label_evidence(self, member: int, rows: Ints) -> Floats32:
        voted = self._slot.take(self.votes.codes[member].take(rows))
        truth = self.truth.take(rows)
        evidence = self._tables[member].T.astype(np.float32).take(voted, axis=1, mode="wrap")
        left_out = self._left_out_tables[member].take(voted * len(self.labels) + truth)
        evidence.ravel()[truth * len(rows) + np.arange(len(rows))] = left_out
        return np.asarray(evidence)

    def design_of(
        self, groups: list[list[int]], evidence_of: Callable[[list[int]], Floats32], sample: Sample
    ) -> Design:
        """A design with a weight for the bias, and then one for the slots × rows evidence of each group."""
        features = np.empty((1 + len(groups), len(self.labels), len(sample.rows)), dtype=np.float32)
        features[0] = self.bias[:, np.newaxis]
        for place, group in enumerate(groups, 1):
            features[place] = evidence_of(group)
        return Design(features, self.truth[sample.rows], sample.counts)

    def design(self, members: Sequence[int], sample: Sample) -> Design:
        """For many votes among the same members, whose evidence is therefore cached."""
        groups = self.records.weight_groups(members)
        return self.design_of(groups, lambda group: self._feature(sample, *group), sample)

    @plugin.cached_method(_FEATURES_CACHED)
    def _feature(self, sample: Sample, *group: int) -> Floats32:
        return self.evidence(group, sample.rows)

    def score_table(self, member: int, weight: float = 1, bare: Floats | None = None) -> ScoreTable:
        """The member's weighted evidence as it is served. `bare` is for an answer that lacks soft outputs."""
        table = self.table(member)
        if outputs := self.soft_outputs(member):
            return outputs.score_table(weight, table, weight * table if bare is None else bare)
        return ScoreTable(bare=rounded(weight * table))

    def rule(self, members: Sequence[int], names: Sequence[str], metric: plugin.Metric | None) -> plugin.Rule:
        """The members' final vote, which serves the `metric`, or else accuracy."""
        named = list(zip(names, members, strict=True))
        groups = self.records.weight_groups(members)
        sample = _final_sample(self.records, len(self.labels), len(groups))
        design = self.design_of(groups, lambda group: self.evidence(group, sample.rows), sample)
        fitted = fit(design).weights
        weights = _by_member(groups, fitted[1:])
        bias = fitted[0] * self.bias
        if not (metric or self.votes.are_keys or any(map(self.soft_outputs, members))):
            # Unlike `Soft`, this rule can count a label that it never saw, by the member's overall weight.
            tables = {name: weights[member] * self.table(member) for name, member in named}
            return plugin.Vote(
                weights={name: rounded(table.diagonal().mean()) for name, table in tables.items()},
                labels=self.labels,
                bias=rounded(bias - bias.max()),
                tables={name: rounded(table) for name, table in tables.items()},
                closed=self._has_strays,
            )
        shifts = label_shifts(design, fitted) if self.per_label else np.zeros(len(self.labels))
        bias += shifts
        design = _shifted(design, shifts)
        bare = self._bare_tables(groups, design, fitted, sample)
        says = {name: self.score_table(member, weights[member], bare.get(member)) for name, member in named}
        gains = _gains(metric, self.labels, design, fitted) if metric else []
        bias = rounded(bias - bias.max())
        return Soft(labels=self.labels, bias=bias, says=says, gains=gains, only_given=self.votes.are_keys)

    def _bare_tables(
        self, groups: list[list[int]], design: Design, weights: Floats, sample: Sample
    ) -> dict[int, Floats]:
        """Tables for the members with soft outputs, fitted as if none gave any while all else stays fixed."""
        refitted = [group for group in groups if any(map(self.soft_outputs, group))]
        if not refitted:
            return {}
        is_fixed = np.array([True, *(group not in refitted for group in groups)])
        fixed = design.scores(weights * is_fixed)
        bare = self.design_of(
            refitted, lambda group: self.evidence(group, sample.rows, labels_only=True), sample
        )
        fitted = fit(replace(bare, offsets=fixed), np.append(0, weights[~is_fixed])).weights
        bare_weights = _by_member(refitted, fitted[1:])
        members = list(filter(self.soft_outputs, bare_weights))
        # The rule has only one bias, so the members' tables share out what this fit adds to it.
        share_of_bias = fitted[0] * self.bias / len(members)
        return {member: bare_weights[member] * self.table(member) + share_of_bias for member in members}


def _curves_of(
    answers: dict[int, plugin.Answers], labels: int, truth: Ints, records: Records
) -> dict[int, ConfidenceCurve]:
    """With one label, all answers count as that."""
    counted = {
        member: binned(own, np.minimum(own.values, labels - 1), labels, own.values == truth, records.weights)
        for member, own in answers.items()
    }
    return fit_confidences(counted)


def _log_frequencies(counts: Floats) -> Floats:
    """The labels' log frequencies, centred, and shrunk toward 0 as far as leave-one-out likelihood asks."""

    def log_likelihood(pseudo_count: float) -> float:
        shares = ((counts - 1).clip(0) + pseudo_count) / (counts.sum() - 1 + pseudo_count * len(counts))
        return float(counts @ np.log(shares))

    best = max(PSEUDO_COUNTS, key=log_likelihood)
    if log_likelihood(best) < log_likelihood(PSEUDO_COUNTS[0]) + _GAIN_FOR_A_BIAS:
        return np.zeros(len(counts))
    logs = np.log(counts + best)
    return np.asarray(logs - logs.mean())


def _gains(
    metric: plugin.Metric, labels: Sequence[str], design: Design, weights: Floats
) -> list[list[float]]:
    """The metric's gains, as truths × decisions, scaled to at most 1; empty if the likeliest label serves."""
    gains = metric.gains(design.loss(weights)[1].T.astype(float), design.all_counts.astype(float), labels)
    return [] if gains is None else list((gains / (np.abs(gains).max() or 1)).round(8).tolist())


NONE_OF_THESE = 3.0
"""The bias of the slot "none of these": its likely range in log odds, since w₀ has a spread of 1."""
UNSEEN_ANSWERS = 20
"""A truth that nobody gave costs a guess among so many. Otherwise always being wrong would cost nothing."""
MOST_SLOTS = 64
"""Memory grows with members × slots, so a larger ensemble must be sparse, and keep its slots this few."""
# The score of a slot that an example does not have.
_ABSENT = -1e4
# Enough to count how often wrong answers agree.
_MEMBERS_TO_COMPARE, _ROWS_TO_COMPARE = 200, 3000


class OpenModel:
    """The vote on open labels, as in free text. An example's slots are its answers, and "none of these".

        evidence_m[k] = log(1 + odds_m)  if member m gave the answer k, and else 0
        odds_m = accuracy_m / (1 − accuracy_m) · (the number of wrong answers that members choose among)

    The 1 keeps a poor member's answer from counting against that answer. The bias scores only the last slot.
    All this needs only who agrees with whom, so its cost does not grow with the number of labels.
    """

    labels: Sequence[str] = ()
    per_label = False
    bias = np.array([NONE_OF_THESE])

    def __init__(self, votes: plugin.Votes, records: Records) -> None:
        self.votes = votes
        self.records = records
        self.truth = votes.truth
        self.answers = votes.answers
        self.is_mute = records.answered == 0
        wrong_answers = _effective_wrong_answers(votes, records.rows[:_ROWS_TO_COMPARE])
        self._odds = records.accuracy / (1 - records.accuracy) * wrong_answers
        self.label_evidence: Floats = np.log1p(self._odds)
        """By member: the evidence of an answer without a confidence."""

    @plugin.cached_method()
    def soft_outputs(self, member: int) -> ConfidenceCurve | None:
        """The member's confidence curve, which all its answers share as if they were one label."""
        return self._curves(self.records.batch_of(member, 1)).get(member)

    @plugin.cached_method()
    def _curves(self, batch: tuple[int, ...]) -> dict[int, ConfidenceCurve]:
        answers = {member: self.answers(member) for member in batch if member in self.votes.detailed}
        return _curves_of(answers, 1, self.truth, self.records)

    def evidence(self, member: int, rows: Ints, *, labels_only: bool = False) -> Floats32:
        """The evidence for the member's answer on each row; or without confidences, one figure for all."""
        if labels_only or not (curve := self.soft_outputs(member)):
            return self.label_evidence[member : member + 1].astype(np.float32)
        return self._shifted_evidence(member, curve.by_example.take(rows)).astype(np.float32)

    def _shifted_evidence(self, member: int, shifts: Floats) -> Floats:
        return np.asarray(np.log1p(self._odds[member] * np.exp(shifts)))

    def slotted(
        self, members: Sequence[int], sample: Sample, *, labels_only: bool = False
    ) -> tuple[Ints, Design]:
        """The answer in each slot but the last, as slots × rows with −1 for an empty one; and the design."""
        rows = sample.rows
        given = {member: self.votes.codes[member].take(rows) for member in members}
        answers = np.array([given[member] for member in members], dtype=self.votes.codes.dtype)
        slots = distinct_answers(answers.reshape(len(members), len(rows)))
        exists = slots >= 0
        # An empty slot must not match an abstention.
        matchable = np.where(exists, slots, -2)

        groups = self.records.weight_groups(members)
        features = np.zeros((len(groups) + 1, len(slots) + 1, len(rows)), dtype=np.float32)
        features[0, -1] = NONE_OF_THESE
        for feature, group in zip(features[1:, :-1], groups, strict=True):
            for member in group:
                feature += (matchable == given[member]) * self.evidence(member, rows, labels_only=labels_only)

        always = np.ones(len(rows), dtype=bool)
        truth = np.vstack([slots == self.truth[rows], always]).argmax(axis=0)
        offsets = ~np.vstack([exists, always]) * np.float32(_ABSENT)
        guessing = sample.total(rows[truth == len(slots)]) * math.log(UNSEEN_ANSWERS)
        return slots, Design(features, truth, sample.counts, offsets, constant=guessing)

    def design(self, members: Sequence[int], sample: Sample) -> Design:
        return self.slotted(members, sample)[1]

    def score_table(self, member: int, weight: float = 1, bare_weight: float = 1) -> ScoreTable:
        """The member's weighted evidence as it is served. `bare_weight` is for one without confidence."""
        curve = self.soft_outputs(member)
        bare = round((bare_weight if curve else weight) * self.label_evidence[member], 4)
        return curve_table(curve, lambda shifts: weight * self._shifted_evidence(member, shifts), bare)

    def rule(self, members: Sequence[int], names: Sequence[str], metric: plugin.Metric | None) -> plugin.Rule:
        """The members' final vote. Open labels go with no `metric` but accuracy."""
        groups = self.records.weight_groups(members)
        sample = _final_sample(self.records, _OPEN_SLOTS, len(groups) + 1, most_slots=len(groups) + 1)
        bare = _by_member(groups, fit(self.slotted(members, sample, labels_only=True)[1]).weights[1:])
        named = list(zip(names, members, strict=True))
        if not any(map(self.soft_outputs, members)):
            scores = {name: bare[member] * self.label_evidence[member] for name, member in named}
            return plugin.Vote(weights={name: rounded(score) for name, score in scores.items()})
        fitted = fit(self.design(members, sample)).weights
        weights = _by_member(groups, fitted[1:])
        says = {name: self.score_table(member, weights[member], bare[member]) for name, member in named}
        return Soft(labels=[], bias=rounded(fitted[0] * self.bias), says=says)


def distinct_answers(answers: Ints) -> Ints:
    """From members × examples to slots × examples: each example's different answers, padded with −1."""
    is_first = answers >= 0
    if len(answers) > MOST_SLOTS:
        answers = np.sort(answers, axis=0)
        is_first = np.diff(answers, axis=0, prepend=-1) != 0
    else:
        # For a few members, comparing each pair is several times quicker than sorting.
        for place, earlier in enumerate(answers[:-1], 1):
            is_first[place:] &= answers[place:] != earlier
    # Each new answer goes to the next slot, and all others to a spare one at the start.
    places = is_first.astype(np.int32)
    # numpy's cumsum is several times slower down the columns.
    for above, row in pairwise(places):
        row += above
    examples = answers.shape[1]
    slots = np.full((int(places.max(initial=0)) + 1, examples), -1, dtype=answers.dtype)
    slots.ravel()[places * is_first * np.intp(examples) + np.arange(examples)] = answers
    return slots[1:]


def _effective_wrong_answers(votes: plugin.Votes, rows: Ints) -> float:
    """One over the probability that two wrong answers agree, with one pseudo-count of an agreement."""
    answers = np.sort(votes.codes[:_MEMBERS_TO_COMPARE].take(rows, axis=1), axis=0)
    is_wrong = (answers >= 0) & (answers != votes.truth[rows])
    equal_before = np.zeros(len(rows))
    agreeing_pairs = 0.0
    for place in range(1, len(answers)):
        equal_before = (equal_before + 1) * (is_wrong[place] & (answers[place] == answers[place - 1]))
        agreeing_pairs += equal_before.sum()
    wrong = is_wrong.sum(axis=0)
    pairs = (wrong * (wrong - 1)).sum() / 2
    return float((pairs + UNSEEN_ANSWERS) / (agreeing_pairs + 1))


# Rows × slots past which more rows no longer move the weights. Open labels count as ten slots.
_ENOUGH_CELLS, _OPEN_SLOTS = 150_000, 10
# Rows × slots × weights that the fit may hold, which is 80 MB; unless that leaves fewer rows than this.
_MOST_CELLS, _LEAST_ROWS = 20_000_000, 1000


def _final_sample(records: Records, slots: int, weights: int, most_slots: int | None = None) -> Sample:
    rows = min(_ENOUGH_CELLS // slots, _MOST_CELLS // (weights * (most_slots or slots)))
    return records.sample(max(rows, _LEAST_ROWS))


def _by_member(groups: list[list[int]], weights: Floats) -> dict[int, float]:
    return {member: weight for group, weight in zip(groups, weights, strict=True) for member in group}


Model: TypeAlias = ClosedModel | OpenModel


def model_for(pool: votesack.Pool, goal: plugin.Goal, *, per_label: bool) -> Model:
    """Among many labels the open model is quicker, but metrics and probabilities need the closed one."""
    votes = pool.votes
    assert votes is not None
    records = Records(pool)
    has_probabilities = any(answers.probabilities is not None for answers in votes.detailed.values())
    needs_labels = has_probabilities or not goal.is_accuracy
    has_strays = len(used := votes.used_labels()) > plugin.FEW_LABELS
    labels = votes.closed_labels(lenient=needs_labels) if has_strays or votes.are_keys else used
    if labels is None or len(labels) < 2 or (len(labels) > plugin.FEW_LABELS and not needs_labels):
        return OpenModel(votes, records)
    truths = np.bincount(votes.truth, minlength=len(votes.labels))
    commonest_first = labels[np.argsort(-truths[labels], kind="stable")]
    has_strays |= len(labels) < len(used)
    return ClosedModel(votes, records, commonest_first, has_strays=has_strays, per_label=per_label)
