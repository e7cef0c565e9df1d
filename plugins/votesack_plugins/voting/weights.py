"""The final fit of a subset's weights, as a rule that can be saved and served.

A member's score table is its weight times its evidence. A rule that reads soft outputs also has a bare table
for each member, for an answer that comes without them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.cascades.graph import Correction, Evidence, SubsetVote
from votesack_plugins.shortcuts import memoised
from votesack_plugins.voting.evidence import NONE_OF_THESE, ClosedModel, Model, OpenModel
from votesack_plugins.voting.member_models import MOST_TERMS, rounded
from votesack_plugins.voting.soft import Soft
from votesack_plugins.voting.softmax import (
    Design,
    Floats32,
    Prior,
    Sample,
    fit,
    prior_precision,
    start_weights,
)
from votesack_plugins.voting.tally import ScoreTable

# Rows × slots past which more rows no longer move the weights. Open labels count as ten slots.
_ENOUGH_CELLS, _OPEN_SLOTS = 150_000, 10
# Rows × slots × weights that the fit may hold, which is 80 MB; unless that leaves fewer rows than this.
_MOST_CELLS, _LEAST_ROWS = 20_000_000, 1000
# Half of what the members' weights may differ by. Without these corrections, accuracy falls by 0.06 points.
_MIX_CORRECTION_SD = 0.1
# In log odds: how far a label's own bias may stray from its frequency's. Metrics by label gain from that.
_LABEL_BIAS_SD = 0.6
# In nats.
_LABEL_BIAS_TOLERANCE = 0.5


def learned_rule(
    model: Model, members: Sequence[int], names: Sequence[str], metric: plugin.Metric | None
) -> plugin.Rule:
    """A `Vote` where that will do, since the oldest format can hold it. `metric` is None for accuracy."""
    if metric or any(model.soft_outputs(member) for member in members):
        return _soft_rule(model, members, names, metric)
    if isinstance(model, OpenModel):
        weights, _ = _open_weights(model, members, labels_only=True)
        return plugin.Vote(
            weights=dict(zip(names, rounded(weights * model.label_evidence[list(members)]), strict=True))
        )
    groups = model.records.weight_groups(members)
    sample = _sample(model, len(groups), len(model.labels))
    fitted = fit(model.design_of((model.evidence(group, sample.rows) for group in groups), sample)).weights
    bias = fitted[0] * model.bias
    weights = _by_member(members, groups, fitted[1:])
    tables = {
        name: weight * model.table(member)
        for member, name, weight in zip(members, names, weights, strict=True)
    }
    return plugin.Vote(
        weights={name: round(float(table.diagonal().mean()), 4) for name, table in tables.items()},
        labels=model.labels,
        bias=rounded(bias - bias.max()),
        tables={name: rounded(table) for name, table in tables.items()},
        closed=model.has_strays,
    )


def _soft_rule(
    model: Model, members: Sequence[int], names: Sequence[str], metric: plugin.Metric | None
) -> Soft:
    if isinstance(model, OpenModel):
        return _open_rule(model, members, names)
    groups = model.records.weight_groups(members)
    sample = _sample(model, len(groups) * (1 + MOST_TERMS), len(model.labels))
    design, prior, places = _design_with_terms(model, groups, sample)
    start = np.append(start_weights(len(groups)), prior.mean[1 + len(groups) :])
    fitted = fit(design, start, prior).weights
    group_weights = fitted[1 : 1 + len(groups)]
    shifts = label_shifts(design, fitted) if model.per_label else np.zeros(len(model.labels))
    bias = fitted[0] * model.bias + shifts

    bare = _bare_tables(model, groups, group_weights, bias, sample)
    tables = {}
    for member, name, weight in zip(members, names, _by_member(members, groups, group_weights), strict=True):
        if soft_outputs := model.soft_outputs(member):
            mix = weight * soft_outputs.mix + (fitted[places[member]] if member in places else 0)
            tables[name] = soft_outputs.score_table(mix, model.table(member), bare[member])
        else:
            tables[name] = ScoreTable(bare=rounded(weight * model.table(member)))
    gains = _gains(metric, model.labels, _shifted(design, shifts), fitted) if metric else []
    return Soft(labels=model.labels, bias=rounded(bias - bias.max()), says=tables, gains=gains)


def _design_with_terms(
    model: ClosedModel, groups: list[list[int]], sample: Sample
) -> tuple[Design, Prior, dict[int, slice]]:
    """The usual features, and then each term of the members' soft outputs, whose places come last.

    A member's mix suits it alone. The terms' weights correct that mix for the company that it is in.
    """
    features = [model.evidence(group, sample.rows) for group in groups]
    places = {}
    for member, *others in groups:
        if not others and (soft_outputs := model.soft_outputs(member)):
            terms = soft_outputs.terms(model.evidence([member], sample.rows, labels_only=True), sample.rows)
            places[member] = slice(1 + len(features), 1 + len(features) + len(terms))
            features += terms
    precision = np.eye(1 + len(features)) / _MIX_CORRECTION_SD**2
    precision[: 1 + len(groups), : 1 + len(groups)] = prior_precision(len(groups))
    return model.design_of(features, sample), Prior(np.zeros(len(precision)), precision), places


def _sample(model: Model, weights: int, slots: int, most_slots: int | None = None) -> Sample:
    rows = min(_ENOUGH_CELLS // slots, _MOST_CELLS // (weights * (most_slots or slots)))
    return model.records.sample(max(rows, _LEAST_ROWS))


def _by_member(members: Sequence[int], groups: list[list[int]], weights: Floats) -> Floats:
    """From a weight for each group to one for each member."""
    weight_of = {member: weight for group, weight in zip(groups, weights, strict=True) for member in group}
    return np.array([weight_of[member] for member in members])


def _shifted(design: Design, shifts: Floats) -> Design:
    return replace(design, offsets=shifts.astype(np.float32)[:, np.newaxis])


def label_shifts(design: Design, weights: Floats) -> Floats:
    """What is best added to each label's score, while the weights stay as they are."""
    summed = replace(design, features=design.scores(weights)[np.newaxis])
    precision = _LABEL_BIAS_SD**-2

    def penalised_loss(shifts: Floats) -> plugin.Expansion:
        loss, chances = _shifted(summed, shifts).loss(np.ones(1))
        counted = design.counted(chances)
        return plugin.Expansion(
            value=loss + precision * float(shifts @ shifts) / 2,
            gradient=lambda: design.residuals(chances).sum(axis=1) + precision * shifts,
            hessian=lambda: np.diag(counted.sum(axis=1, dtype=float) + precision) - counted @ chances.T,
        )

    return plugin.minimise(penalised_loss, np.zeros(design.features.shape[1]), _LABEL_BIAS_TOLERANCE)[0]


def _gains(
    metric: plugin.Metric, labels: Sequence[str], design: Design, weights: Floats
) -> list[list[float]]:
    """Truths × decisions, scaled to at most 1; empty if the likeliest label serves the metric."""
    counts = design.counted(np.ones(len(design.truth), dtype=np.float32))
    gains = metric.gains(design.loss(weights)[1].T.astype(float), counts.astype(float), labels)
    return [] if gains is None else list((gains / (np.abs(gains).max() or 1)).round(8).tolist())


def _bare_tables(
    model: ClosedModel, groups: list[list[int]], weights: Floats, bias: Floats, sample: Sample
) -> dict[int, Floats]:
    """For the members with soft outputs: tables fitted as if none gave any, while all else stays as it is."""
    refitted = []
    fixed: Floats32 = bias.astype(np.float32)[:, np.newaxis]
    for group, weight in zip(groups, weights, strict=True):
        if any(map(model.soft_outputs, group)):
            refitted.append(group)
        else:
            fixed = fixed + np.float32(weight) * model.evidence(group, sample.rows)
    if not refitted:
        return {}
    design = model.design_of(
        (model.evidence(group, sample.rows, labels_only=True) for group in refitted), sample
    )
    fitted = fit(replace(design, offsets=fixed)).weights
    members = [member for group in refitted for member in group if model.soft_outputs(member)]
    # The rule has only one bias, so the members' tables share out what this fit adds to it.
    share_of_bias = fitted[0] * model.bias / len(members)
    bare_weights = _by_member(members, refitted, fitted[1:])
    return {
        member: weight * model.table(member) + share_of_bias
        for member, weight in zip(members, bare_weights, strict=True)
    }


def _open_weights(model: OpenModel, members: Sequence[int], *, labels_only: bool) -> tuple[Floats, float]:
    """Each member's weight, and the score of "none of these"."""
    groups = model.records.weight_groups(members)
    sample = _sample(model, len(groups) + 1, _OPEN_SLOTS, most_slots=len(groups) + 1)
    fitted = fit(model.slotted(members, sample, labels_only=labels_only)[1]).weights
    return _by_member(members, groups, fitted[1:]), fitted[0] * NONE_OF_THESE


def _open_rule(model: OpenModel, members: Sequence[int], names: Sequence[str]) -> Soft:
    weights, none_score = _open_weights(model, members, labels_only=False)
    has_curves = any(map(model.soft_outputs, members))
    bare_weights = _open_weights(model, members, labels_only=True)[0] if has_curves else weights
    tables = {
        name: open_table(model, member, weight, bare_weight)
        for member, name, weight, bare_weight in zip(members, names, weights, bare_weights, strict=True)
    }
    return Soft(labels=[], bias=[round(none_score, 4)], says=tables)


def open_table(model: OpenModel, member: int, weight: float, bare_weight: float) -> ScoreTable:
    """`bare_weight` is for an answer that lacks the confidence which this member usually gives."""
    if (curve := model.soft_outputs(member)) is None:
        return ScoreTable(bare=[[round(weight * model.label_evidence[member], 4)]])
    return ScoreTable(
        bare=[[round(bare_weight * model.label_evidence[member], 4)]],
        table=[[0]],
        edges=curve.edges.tolist(),
        sureness=rounded(weight * model.shifted_evidence(member, curve.shifts)),
        by_probability=curve.by_probability,
    )


# MERGED What one weight for each member cannot express: that related members confuse the same labels.
#
#     score[k] += Σ_j correction[k, j] · feature[j],          correction ~ Normal(0, SD²)
#
# The features are each member's answer, one-hot, and that answer's strength. This is a softmax regression on
# top of the vote. It is kept only where the examples show that it is needed.

# In log odds. Anything from 0.2 to 0.5 does about as well.
_SD = 0.3
# With more labels, each confusion is too rare to learn, and the terms grow with their square.
_MOST_LABELS = 12
# More steps no longer change the accuracy.
_STEPS = 3
# The Hessian is the dear part, and is needed only roughly.
_HESSIAN_ROWS = 2000
# The Hessian leaves out how labels compete, so full steps would overshoot: twofold with two labels.
_DAMPING, _DAMPING_FOR_TWO = 0.7, 0.5
# The part of the Occam factor that the fit must gain. The vote has fitted part of the noise already, so the
# whole factor would reject corrections that do help on new examples.
_PART_OF_OCCAM = 0.35


def corrections_for(
    vote: SubsetVote, heard: Mapping[str, Evidence], truth: Ints, counts: Floats32 | None
) -> dict[str, Correction]:
    """By member; empty if the vote does as well without."""
    labels = np.arange(len(vote.bias))[:, np.newaxis]
    is_one_bare_member = len(vote.weights) == 1 and not heard[next(iter(vote.weights))].strength.any()
    if len(labels) > _MOST_LABELS or is_one_bare_member:
        return {}
    # Members × features × examples.
    features = np.empty((len(vote.weights), len(labels) + 1, len(truth)), dtype=np.float32)
    for own, name in zip(features, vote.weights, strict=True):
        own[:-1] = heard[name].codes == labels
        own[-1] = heard[name].strength
    counts = np.ones(len(truth), dtype=np.float32) if counts is None else counts
    fitted = _fitted(vote.scores(heard).astype(np.float32), features.reshape(-1, len(truth)), truth, counts)
    if fitted is None:
        return {}
    return {
        name: Correction(by_answer=rounded(own[:-1]), by_strength=rounded(own[-1]))
        for name, own in zip(vote.weights, np.split(fitted.T.astype(float), len(vote.weights)), strict=True)
    }


def _fitted(scores: Floats32, features: Floats32, truth: Ints, counts: Floats32) -> Floats32 | None:
    """Labels × features, by Newton's method with one block of the Hessian for each label."""
    is_true = (truth == np.arange(len(scores))[:, np.newaxis]).astype(np.float32)
    chances = _softmax(scores)
    variances = chances * (1 - chances) * counts
    descent = ((is_true - chances) * counts) @ features.T
    if not _is_needed(descent, variances @ np.square(features).T):
        return None
    few = np.s_[:, :_HESSIAN_ROWS]
    hessians = np.array([(features[few] * own) @ features[few].T for own in variances[few]])
    hessians *= counts.sum() / counts[:_HESSIAN_ROWS].sum()
    damping = _DAMPING if len(scores) > 2 else _DAMPING_FOR_TWO
    inverses = np.linalg.inv(hessians / damping + np.eye(len(features)) / _SD**2).astype(np.float32)
    terms: Floats32 = np.einsum("kij,kj->ki", inverses, descent)
    for _ in range(_STEPS - 1):
        descent = ((is_true - _softmax(scores + terms @ features)) * counts) @ features.T - terms / _SD**2
        terms += np.einsum("kij,kj->ki", inverses, descent)
    return terms


def _is_needed(gradient: Floats32, hessian_diagonal: Floats32) -> bool:
    """A score test, which needs no fit: what each term alone would gain, against its Occam factor."""
    gain = (gradient**2 / (hessian_diagonal + _SD**-2)).sum()
    return bool(gain > _PART_OF_OCCAM * np.log1p(hessian_diagonal * _SD**2).sum())


def _softmax(scores: Floats32) -> Floats32:
    odds = np.exp(scores - scores.max(axis=0))
    return np.asarray(odds / odds.sum(axis=0))


# MERGED Fits the votes of a cascade, in which many subsets share each member's one score table.

# Rows × labels past which more rows no longer move a vote.
_SUBSET_CELLS = 60_000
# Among open labels, these are enough: there is nothing to learn but a weight for each member.
_SUBSET_ROWS = 2000
# Room for the members of all the cascades on one frontier.
_MEMBERS_CACHED = 32


def own_table(model: Model, member: int) -> ScoreTable:
    """The member's evidence at a weight of 1, at which it is calibrated."""
    if isinstance(model, OpenModel):
        return open_table(model, member, weight=1, bare_weight=1)
    table = model.table(member)
    if soft_outputs := model.soft_outputs(member):
        return soft_outputs.score_table(soft_outputs.mix, table, table)
    return ScoreTable(bare=rounded(table))


class SubsetVotes:
    """A vote lists its members in the order in which they are given."""

    def __init__(self, model: Model, names: Sequence[str]) -> None:
        self._model = model
        self._names = names
        rows = _SUBSET_CELLS // len(model.labels) if model.labels else 0
        self._sample = model.records.sample(max(rows, _SUBSET_ROWS))
        self._left_out = memoised(self._left_out_evidence, _MEMBERS_CACHED)

    def guessed(self, members: Sequence[int]) -> SubsetVote:
        """With the weights that suit a typical pool. It takes no fit."""
        return self._vote(members, start_weights(len(members), bias=1))

    def fitted(self, members: Sequence[int]) -> SubsetVote:
        model = self._model
        if isinstance(model, OpenModel):
            return self._vote(members, fit(model.slotted(members, self._sample)[1]).weights)
        design = model.design_of(map(self._left_out, members), self._sample)
        weights = fit(design).weights
        return self._vote(members, weights, label_shifts(design, weights) if model.per_label else 0)

    def corrected(self, vote: SubsetVote, heard: Mapping[str, Evidence]) -> SubsetVote:
        """With corrections, if they pay. `heard` is on the first so many of the model's rows."""
        model = self._model
        if isinstance(model, OpenModel) or not model.per_label:
            return vote
        sample = model.records.sample(
            min(len(self._sample.rows), *(len(own.codes) for own in heard.values()))
        )
        heard = {name: own.take(slice(len(sample.rows))) for name, own in heard.items()}
        found = corrections_for(vote, heard, model.truth[sample.rows], sample.counts)
        return vote.model_copy(update={"corrections": found}) if found else vote

    def _vote(self, members: Sequence[int], weights: Floats, shifts: Floats | float = 0) -> SubsetVote:
        model = self._model
        unit_bias = np.array([NONE_OF_THESE]) if isinstance(model, OpenModel) else model.bias
        names = [self._names[member] for member in members]
        return SubsetVote(
            weights=dict(zip(names, rounded(weights[1:]), strict=True)),
            bias=rounded(weights[0] * unit_bias + shifts),
        )

    def _left_out_evidence(self, member: int) -> Floats32:
        assert not isinstance(self._model, OpenModel)
        return self._model.evidence([member], self._sample.rows)
