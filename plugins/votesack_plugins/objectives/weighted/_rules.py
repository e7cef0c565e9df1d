"""The final fit, on all the rows that memory allows, and the rule that comes of it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from votesack import plugin
from votesack.plugin import Floats
from votesack_plugins.objectives.weighted._closed import ClosedModel
from votesack_plugins.objectives.weighted._details import Details, rounded
from votesack_plugins.objectives.weighted._models import Model
from votesack_plugins.objectives.weighted._open import NONE_OF_THESE, OpenModel
from votesack_plugins.objectives.weighted._records import by_member
from votesack_plugins.objectives.weighted._sample import Sample
from votesack_plugins.objectives.weighted._softmax import EXACT, ROUGH, Design, Singles, fit, prior_covariance
from votesack_plugins.rules._score_table import ScoreTable
from votesack_plugins.rules.soft import Soft

_CELLS_IN_FINAL_FIT = 20_000_000
# On a closed set of labels, and on an open one.
_CELLS_THAT_SETTLE_A_WEIGHT, _ROWS_THAT_SETTLE_A_WEIGHT = 150_000, 15_000
# How far the weights of a member's table and terms may stray from the mix that suits it alone: all members'
# together, and each one's own.
_SHARED_SPREAD = np.array([0.3, 0.3, 0.3, 1.0])
_OWN_SPREAD = np.array([0.1, 0.1, 0.1, 0.4])
_BIAS_SPREAD = 0.6
_LOSS_THAT_MATTERS = 4e-5


def learned_rule(
    model: Model, members: Sequence[int], names: Sequence[str], metric: plugin.Metric | None
) -> plugin.Rule:
    """A `Vote` where that will do, since format 1 can hold it. `metric` is None for accuracy."""
    if metric or any(model.details(member) for member in members):
        return soft_rule(model, members, names, metric)
    if isinstance(model, OpenModel):
        weights, _ = _open_weights(model, members, plain=True)
        return plugin.Vote(
            weights={
                name: round(weights[member] * model.worth[member], 4)
                for member, name in zip(members, names, strict=True)
            }
        )
    groups = model.records.sharing_weights(members)
    sample = _sample(model, len(groups))
    fitted = _settled(model.design_of((model.label_evidence(group, sample.rows) for group in groups), sample))
    weight_of, bias = by_member(groups, fitted[1:]), fitted[0] * model.prior
    tables = {
        name: weight_of[member] * model.table(member) for member, name in zip(members, names, strict=True)
    }
    return plugin.Vote(
        weights={name: round(float(table.diagonal().mean()), 4) for name, table in tables.items()},
        labels=model.labels,
        bias=rounded(bias - bias.max()),
        tables={name: rounded(table) for name, table in tables.items()},
        closed=model.closed,
    )


def soft_rule(
    model: Model,
    members: Sequence[int],
    names: Sequence[str],
    metric: plugin.Metric | None,
    emphasis: Floats | None = None,
) -> Soft:
    """`emphasis` multiplies the examples' weights."""
    if isinstance(model, OpenModel):
        return _open_rule(model, members, names)
    groups = model.records.sharing_weights(members)
    # Members that share a weight keep the mix that suits each of them alone.
    details = [model.details(group[0]) if len(group) == 1 else None for group in groups]
    sample = _sample(model, sum(own.used.sum() if own else 1 for own in details))
    rows = sample.rows
    tables = [model.label_evidence(group, rows) for group in groups]
    terms = [
        own.terms(table, rows) if own else [model.evidence(group, rows)]
        for own, table, group in zip(details, tables, groups, strict=True)
    ]
    design = model.design_of(chain.from_iterable(terms), sample)
    if emphasis is not None:
        design = replace(design, counts=design.counted(emphasis[rows].astype(np.float32)))
    weights, bias, chances = _fit_with_bias(model, design, *_prior(details))
    shares = np.split(weights[1:], np.cumsum([len(own) for own in terms])[:-1])

    says = {}
    bare = _bare_tables(model, groups, tables, shares, bias, sample)
    for group, share in zip(groups, shares, strict=True):
        for member in group:
            own = model.details(member)
            mix = share * own.mix[own.used] if own and len(group) > 1 else share
            says[member] = (
                own.say(bare[member], model.table(member), mix)
                if own
                else ScoreTable(bare=rounded(bare[member]))
            )
    counts = np.ones(len(rows)) if design.counts is None else design.counts.astype(float)
    gains = metric.gains(chances.T.astype(float), counts, model.labels) if metric else None
    return Soft(
        labels=model.labels,
        bias=rounded(bias - bias.max()),
        says={name: says[member] for member, name in zip(members, names, strict=True)},
        gains=[] if gains is None else (gains / max(np.abs(gains).max(), 1e-300)).round(8).tolist(),
    )


def _sample(model: ClosedModel, features: int) -> Sample:
    most = min(_CELLS_IN_FINAL_FIT // features, _CELLS_THAT_SETTLE_A_WEIGHT) // len(model.labels)
    return model.records.sample(max(1000, most))


def _settled(design: Design, start: Floats | None = None, precision: Floats | None = None) -> Floats:
    """The weights, as exactly as matters for each example's loss."""
    return fit(design, start, precision, tolerance=max(EXACT, _LOSS_THAT_MATTERS * len(design.truth))).weights


def _prior(details: Sequence[Details | None]) -> tuple[Floats, Floats]:
    """A start, and the prior's precision: the usual prior on each member's mix, with some freedom around
    it."""
    mixes = [np.ones(1), *(own.mix[own.used] if own else np.ones(1) for own in details)]
    owners = np.repeat(np.arange(len(mixes)), [len(mix) for mix in mixes])
    kinds = np.concatenate([[-1], *(np.flatnonzero(own.used) if own else [-1] for own in details)])
    mix, free = np.concatenate(mixes), kinds >= 0
    covariance = prior_covariance(len(details))[np.ix_(owners, owners)] * np.outer(mix, mix)
    covariance += (kinds[:, np.newaxis] == kinds) * (free * _SHARED_SPREAD[kinds] ** 2) / len(details) ** 0.5
    covariance += np.diag(free * _OWN_SPREAD[kinds] ** 2)
    return mix * np.where(owners, len(details) ** -0.6, 1), np.asarray(np.linalg.inv(covariance))


def _fit_with_bias(
    model: ClosedModel, design: Design, start: Floats, precision: Floats
) -> tuple[Floats, Floats, Singles]:
    """Each label's bias may also stray from the prior's, by Newton steps between two fits."""
    weights, shifts = fit(design, start, precision, tolerance=ROUGH).weights, np.zeros(len(model.labels))
    if not model.per_label:
        return weights, weights[0] * model.prior, design.loss(weights)[1]
    shifts, _ = _shifted(design, weights, shifts)
    weights = _settled(replace(design, offsets=shifts.astype(np.float32)[:, np.newaxis]), weights, precision)
    shifts, chances = _shifted(design, weights, shifts)
    return weights, weights[0] * model.prior + shifts, chances


def _shifted(design: Design, weights: Floats, shifts: Floats) -> tuple[Floats, Singles]:
    """The labels' shifts after two Newton steps, and the probabilities with them."""
    summed = replace(design, features=design.scores(weights)[np.newaxis])

    def chances_with(shifts: Floats) -> Singles:
        return replace(summed, offsets=shifts.astype(np.float32)[:, np.newaxis]).loss(np.ones(1))[1]

    for _ in range(2):
        counted = design.counted(chances := chances_with(shifts))
        curvature = np.diag(counted.sum(axis=1) + _BIAS_SPREAD**-2) - counted @ chances.T
        slope = design.residuals(chances).sum(axis=1) + shifts / _BIAS_SPREAD**2
        shifts = shifts - np.linalg.solve(curvature, slope).clip(-1, 1)
    return shifts, chances_with(shifts)


def _bare_tables(
    model: ClosedModel,
    groups: list[list[int]],
    tables: list[Singles],
    shares: list[Floats],
    bias: Floats,
    sample: Sample,
) -> dict[int, Floats]:
    """For answers without details: weights fitted as if no member gave any, while the rest stay as they
    are."""
    refitted = [place for place, group in enumerate(groups) if any(map(model.details, group))]
    weights, offsets = np.array([share[0] for share in shares]), bias.astype(np.float32)[:, np.newaxis]
    extra = np.zeros((len(groups), len(bias)))
    if refitted:
        for place in set(range(len(groups))) - set(refitted):
            offsets = offsets + np.float32(weights[place]) * tables[place]
        design = model.design_of((tables[place] for place in refitted), sample)
        fitted = _settled(replace(design, offsets=offsets))
        weights[refitted] = fitted[1:]
        extra[refitted] = fitted[0] * model.prior / sum(len(groups[place]) for place in refitted)
    return {
        member: weights[place] * model.table(member) + extra[place]
        for place, group in enumerate(groups)
        for member in group
    }


def _open_weights(model: OpenModel, members: Sequence[int], *, plain: bool) -> tuple[dict[int, float], float]:
    groups = model.records.sharing_weights(members)
    rows = min(_ROWS_THAT_SETTLE_A_WEIGHT, _CELLS_IN_FINAL_FIT // (len(groups) + 1) ** 2)
    weights = _settled(model.slotted(members, model.records.sample(max(1000, rows)), plain=plain)[1])
    return by_member(groups, weights[1:]), weights[0] * NONE_OF_THESE


def _open_rule(model: OpenModel, members: Sequence[int], names: Sequence[str]) -> Soft:
    weights, none_score = _open_weights(model, members, plain=False)
    bare = _open_weights(model, members, plain=True)[0] if any(map(model.details, members)) else weights
    says = {}
    for member, name in zip(members, names, strict=True):
        if sureness := model.details(member):
            says[name] = ScoreTable(
                bare=[[round(bare[member] * model.worth[member], 4)]],
                table=[[0]],
                edges=sureness.edges.tolist(),
                sureness=rounded(weights[member] * model.worth_with(member, sureness.shifts)),
                by_probability=sureness.by_probability,
            )
        else:
            says[name] = ScoreTable(bare=[[round(weights[member] * model.worth[member], 4)]])
    return Soft(labels=[], bias=[round(none_score, 4)], says=says)
