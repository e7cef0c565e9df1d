"""The final fit of a subset's weights, as a rule that can be saved and served.

A member's score table is its weight times its evidence. A rule that reads soft outputs also has a bare table
for each member, for an answer that comes without them.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from votesack import plugin
from votesack.plugin import Floats
from votesack_plugins.evidence._closed import ClosedModel
from votesack_plugins.evidence._model import Model
from votesack_plugins.evidence._open import NONE_OF_THESE, OpenModel
from votesack_plugins.evidence._records import Sample
from votesack_plugins.evidence._soft_outputs import MOST_TERMS, rounded
from votesack_plugins.evidence._softmax import Design, Floats32, Prior, fit, prior_precision, start_weights
from votesack_plugins.rules._score_table import ScoreTable
from votesack_plugins.rules.soft import Soft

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
