"""Fits a forecast: the members' scores and costs become traits, and those are regressed on the inputs."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.cascades.graph import Graph
from votesack_plugins.cascades.rules import Informed
from votesack_plugins.forecasts.forecast import Blend, Forecast, Foreseen, MemberForecast, log_odds
from votesack_plugins.forecasts.regression import Regressed, Sample, Traits, regressed, traits_of
from votesack_plugins.shortcuts import memoised
from votesack_plugins.voting.member_models import fit_confidence, rounded
from votesack_plugins.voting.soft import Soft
from votesack_plugins.voting.softmax import Floats32, Records, effective_weights
from votesack_plugins.voting.tally import ScoreTable

# The principal components take time in their cube.
_MOST_MEMBERS = 1000
# Of the variance of a member's scores. Honest inputs seldom explain a third.
_SUSPICIOUS = 0.9
_DECIMALS = 6


@dataclass(frozen=True, eq=False)
class Fitted:
    forecast: Forecast
    foreseen: Foreseen
    """For the pool's examples."""
    notes: list[str]


def fit_forecast(
    pool: votesack.Pool,
    means: Floats,
    scores_of: Callable[[Ints], Floats],
    counts: Floats | None,
    *,
    with_costs: bool,
) -> Fitted:
    """`scores_of` gives members × those rows, and `counts` what each example counts for."""
    no_loadings = np.zeros((len(pool), 0))
    forecast = Forecast(members=_members(pool, means, no_loadings, no_loadings))
    notes: list[str] = []
    if pool.inputs:
        if len(pool) > _MOST_MEMBERS:
            raise votesack.VotesackError(
                f"inputs: they go with at most {_MOST_MEMBERS:,} members, not {len(pool):,}"
            )
        # It cannot be cut short, and would leave a large pool's search no time.
        with plugin.off_the_clock():
            sample = Sample(pool, pool.inputs, counts)
            traits = traits_of(
                pool, sample, scores_of(sample.rows) - means[:, np.newaxis], with_costs=with_costs
            )
            found = regressed(sample, traits.values)
            if any(one.regression.traits for one in found.values()):
                has_sets = any(len(one.regression.weights) > 1 for one in found.values())
                lots = sample.lots if with_costs or has_sets else None
                forecast = _with_true_mean_costs(_joined(pool, means, traits, found, lots), pool)
        notes += _giveaways(pool, sample, traits, found)
        notes += _on_their_use(forecast, found, with_costs=with_costs)
    return Fitted(forecast, forecast.of(pool.inputs, pool.examples), notes)


def _joined(
    pool: votesack.Pool, means: Floats, traits: Traits, found: dict[str, Regressed], lots: str | None
) -> Forecast:
    """With only the inputs and the traits that are in use."""
    used = sorted({trait for one in found.values() for trait in one.regression.traits})
    inputs = {
        name: regression.model_copy(update={"traits": list(map(used.index, regression.traits))})
        for name, (regression, *_) in found.items()
        if regression.traits or name == lots
    }
    members = _members(pool, means, traits.skill[:, used], traits.cost[:, used])
    return Forecast(inputs=inputs, lots=lots, members=members)


def _members(pool: votesack.Pool, means: Floats, skill: Floats, cost: Floats) -> dict[str, MemberForecast]:
    return {
        name: MemberForecast(
            skill=round(means[member], _DECIMALS + 3),
            skill_by_trait=skill[member].round(_DECIMALS).tolist(),
            cost=pool.mean_cost[member],
            cost_by_trait=cost[member].round(_DECIMALS).tolist(),
        )
        for member, name in enumerate(pool.names)
    }


def _with_true_mean_costs(forecast: Forecast, pool: votesack.Pool) -> Forecast:
    foreseen = forecast.of(pool.inputs, pool.examples)
    members = {}
    for name, member in forecast.members.items():
        mean = float(np.average(foreseen.cost(name), weights=pool.weights))
        members[name] = member.model_copy(update={"cost": member.cost * (member.cost / (mean or 1))})
    return forecast.model_copy(update={"members": members})


def _giveaways(
    pool: votesack.Pool, sample: Sample, traits: Traits, found: dict[str, Regressed]
) -> Iterator[str]:
    scores = traits.values @ traits.skill.T
    spreads = sample.counts @ scores**2
    for name, (regression, predictions, _) in found.items():
        errors = sample.counts @ (scores - predictions @ traits.skill[:, regression.traits].T) ** 2
        explained = np.where(spreads > 1e-6 * spreads.max(), 1 - errors / (spreads + 1e-300), 0)
        if explained.max() > _SUSPICIOUS:
            yield (
                f"The input {name!r} foretells almost exactly how {pool.names[explained.argmax()]!r} does. "
                "Unless it is known before the call, it gives the outcome away, and no figure holds. If "
                "examples are repeated, give `groups`."
            )


def _on_their_use(forecast: Forecast, found: dict[str, Regressed], *, with_costs: bool) -> Iterator[str]:
    for name, (regression, _, is_flattered) in found.items():
        if not regression.traits:
            beyond = "the other inputs" if forecast.inputs else "noise"
            use = "only draws lots" if name == forecast.lots else "is not used"
            kind = regression.featurizer.kind
            yield f"The input {name!r}, read as {kind}, told nothing beyond {beyond}, so it {use}."
        elif is_flattered and with_costs:
            yield (
                f"The input {name!r} has few examples for each feature, so new examples may cost more or "
                "less than these. An id among the `inputs` would mend that."
            )


# MERGED Gives each answer its member's forecast skill as a confidence, joined with its own if it has one.
#
# Votes and cascades learn what a confidence is worth, so that is all they need to weigh a vote by the input.

# In log odds, for the level and for the two weights, which are both near 1 or below.
_PRIOR_SDS = np.array([5.0, 1.0, 1.0])
# In nats of marginal likelihood: what the forecast must add to a member's own confidence.
_LEAST_GAIN = 1.0


@dataclass(frozen=True, eq=False)
class InformedPool:
    """A forecast for a pool of votes, with the pool as the rules behind it see it."""

    fitted: Fitted
    blends: dict[str, Blend]
    pool: votesack.Pool
    with_soft_outputs: frozenset[str]
    """The members that have their own."""

    def rule(self, inner: Soft | Graph) -> plugin.Rule:
        tables = inner.says if isinstance(inner, Soft) else inner.evidence
        blends = {
            name: self.blends[name] for name, own in tables.items() if own.edges and name in self.blends
        }
        if isinstance(inner, Soft) and not blends:
            return inner
        return Informed(
            forecast=self.fitted.forecast.about(list(tables)),
            blends=blends,
            reads_soft_outputs=any(tables[name].table for name in self.with_soft_outputs & tables.keys()),
            vote=inner if isinstance(inner, Soft) else None,
            graph=inner if isinstance(inner, Graph) else None,
        )


def informed_pool(pool: votesack.Pool, *, with_costs: bool) -> InformedPool:
    votes = pool.votes
    assert votes is not None
    counts = Records(pool).weights

    def hits(rows: Ints) -> Floats:
        return np.asarray(votes.codes.take(rows, axis=1) == votes.truth[rows], dtype=float)

    fitted = fit_forecast(pool, pool.accuracy, hits, counts, with_costs=with_costs)
    blends, detailed = {}, dict(votes.detailed)
    for member, name in enumerate(pool.names if fitted.forecast.inputs else ()):
        answers, skill = votes.answers(member), fitted.foreseen.skill(name)
        if blend := _blend(answers, skill, answers.values == votes.truth, counts):
            blends[name] = blend
            detailed[member] = blend.many(answers, skill)
    own = [
        pool.names[member]
        for member, answers in votes.detailed.items()
        if answers.confidence is not None or answers.probabilities is not None
    ]
    return InformedPool(
        fitted, blends, replace(pool, votes=replace(votes, detailed=detailed)), frozenset(own)
    )


def _blend(answers: plugin.Answers, skill: Floats, right: Floats, counts: Floats | None) -> Blend | None:
    """None if the forecast adds nothing. A confidence often knows the difficulty too, so both are weighed."""
    curve = fit_confidence(answers, np.minimum(answers.values, 0), 1, right, counts)
    trials = np.where(answers.values >= 0, 1.0 if counts is None else counts, 0)
    foretold = log_odds(skill)
    own = curve.by_example if curve else np.zeros(len(skill))
    features = np.array([np.ones(len(skill)), own, foretold - foretold.mean()])
    without, both = (
        plugin.LogisticRegression(features[:terms], _PRIOR_SDS[:terms], np.where(right, trials, 0), trials)
        for terms in (2, 3)
    )
    _, own_weight, weight = fit = both.fit()
    gain = both.log_marginal_likelihood(fit) - without.log_marginal_likelihood(without.fit())
    if gain < _LEAST_GAIN or weight <= 0:
        return None
    if curve is None:
        return Blend(weight=1, own=ScoreTable(bare=[[0]]))
    table = ScoreTable(
        bare=[[0]],
        table=[[0]],
        edges=curve.edges.tolist(),
        sureness=rounded(own_weight * curve.shifts),
        by_probability=curve.by_probability,
    )
    return Blend(weight=round(weight, 4), own=table)


# MERGED A judge's scores in a unit of their own, so that the user's unit changes no decision.
#
# Two values become 0 and 1. Any others get the mean ½ and the standard deviation ½, like a fair coin's hits,
# for which the learners' constants were chosen.

# Far above the rounding that a change of unit brings, and far below any difference that matters.
# In examples, for a member that has hardly any known scores: how firmly it is held to the pool's mean.
_PSEUDO_COUNTS = 10.0
# A known score stands for at most so many. Beyond that, its noise does more harm than a flatter fit.
_MOST_WEIGHT = 10.0


class StandardScores:
    """
    Attributes:
        known: Members × examples; NaN where the score is not known.
        counts: What each example counts for, in independent examples; None if each counts as one.
        means: By member. The more of its scores are unknown, the more it leans on the pool's.
    """

    def __init__(self, pool: votesack.Pool) -> None:
        assert pool.scores is not None
        self.known = _standardised(pool.scores.values)
        is_known = ~np.isnan(self.known)
        self.lowest = float(self.known[is_known].min(initial=0))
        weights = np.ones(pool.examples) if pool.weights is None else pool.weights / pool.weights.mean()
        judged, totals = is_known @ weights, np.nan_to_num(self.known) @ weights
        pseudo_counts = _PSEUDO_COUNTS * (1 - is_known.mean(axis=1))
        means = (totals + pseudo_counts * totals.sum() / (judged.sum() or 1)) / (judged + pseudo_counts)
        self.means: Floats = np.where(judged > 0, means, self.lowest).round(_DECIMALS + 3)
        self._stands_for = pool.examples / np.maximum(judged, pool.examples / _MOST_WEIGHT)
        self.counts = effective_weights(pool, lambda: self.on(np.arange(pool.examples)).mean(axis=0))

    def on(self, rows: Ints, members: Ints | slice = np.s_[:]) -> Floats:
        """Members × those rows. A known score also stands for unknown ones, which would flatten a fit."""
        means = self.means[members, np.newaxis]
        deviations = np.nan_to_num(self.known[members].take(rows, axis=1) - means)
        return np.asarray(means + deviations * self._stands_for[members, np.newaxis])

    def served(self, members: Ints) -> Floats:
        """By example, for the member that is served there, or −1 for none."""
        deviations = np.nan_to_num(self.known[members, np.arange(len(members))] - self.means[members])
        return np.where(
            members < 0, self.lowest, self.means[members] + deviations * self._stands_for[members]
        )


def _standardised(scores: Floats) -> Floats:
    known = scores[~np.isnan(scores)]
    if not known.size or known.min() == known.max():
        return scores * 0
    lowest, span = known.min(), np.ptp(known)
    shares = (known - lowest) / span
    centre, spread = (0.5, 0.5) if np.isin(shares, (0, 1)).all() else (shares.mean(), shares.std())
    return np.asarray((0.5 + ((scores - lowest) / span - centre) / (2 * spread)).round(_DECIMALS))


# MERGED The price on cost at which a router meets a budget. It sends each example to the highest of
#
# value − price · cost

# What the dearest call is charged at the two ends of the search, in units of the value.
_NO_CHARGE, _ENDLESS_CHARGE = 1e-7, 1e7
# Enough to part two neighbours among a million lottery tickets.
_HALVINGS = 32
# Of the prices for a bound. Closer ones would change no choice of members.
_PRICE_RATIO = 1.5


def price_within(budget: float, spending: Callable[[float], float], dearest: float) -> float | None:
    """The lowest that was found. None if even the highest spends too much."""
    too_low, enough = _NO_CHARGE / (dearest or 1), _ENDLESS_CHARGE / (dearest or 1)
    if spending(too_low) <= budget:
        return too_low
    if spending(enough) > budget:
        return None
    for _ in range(_HALVINGS):
        middle = math.sqrt(too_low) * math.sqrt(enough)
        if spending(middle) <= budget:
            enough = middle
        else:
            too_low = middle
    return enough


def price_grid(costs: Floats) -> Floats:
    """From 0 to where a whole unit of value no longer pays for the second cheapest member."""
    steps = np.diff(np.unique(costs))
    if not steps.size:
        return np.zeros(1)
    low, high = 1e-3 / costs.max(), 1 / max(steps[0], 1e-4 * costs.max())
    return np.append(0, np.geomspace(low, high, 2 + int(math.log(high / low, _PRICE_RATIO))))


# MERGED What routers among any members would earn, going by the forecast alone.
#
#     value(price) = the mean over the examples of max_m ( skill_m − price · cost_m )
#
# No router within a mean budget earns more than value(price) + price · budget, and at the best price one earns
# just that, if it can draw lots.

# Enough to see a speciality that is one example in a hundred.
_ROWS = 2000
# One takes a quarter of a megabyte.
_MEMBERS_CACHED = 128


class Routers:
    def __init__(self, pool: votesack.Pool, foreseen: Foreseen, counts: Floats) -> None:
        """The examples are in random order."""
        self._pool = pool
        self._foreseen = foreseen.take(slice(_ROWS))
        self._shares = (counts[:_ROWS] / counts[:_ROWS].sum()).astype(np.float32)
        self._prices = price_grid(pool.mean_cost)
        self._merits = memoised(self._merits_of, _MEMBERS_CACHED)
        self._values = memoised(self._values_of)

    def bound(self, members: Collection[int], budget: float) -> float:
        """−∞ if they are all too dear."""
        costs = self._pool.mean_cost[list(members)]
        if costs.min() > budget:
            return -np.inf
        values = self._values(frozenset(members))
        return float(values[0] if budget == np.inf else (values + self._prices * budget).min())

    def most_used(self, members: Ints) -> list[int]:
        """Those that are ever asked, by their largest share of the examples at any price."""
        best = self._best(members.tolist())
        shares = {
            member: ((self._merits(member) == best) @ self._shares).max() for member in members.tolist()
        }
        used = [member for member, share in shares.items() if share]
        return sorted(used, key=lambda member: (-shares[member], self._pool.name_rank[member]))

    def _values_of(self, members: frozenset[int]) -> Floats:
        return np.asarray(self._best(members) @ self._shares, dtype=float)

    def _best(self, members: Collection[int]) -> Floats32:
        first, *others = members
        best = self._merits(first).copy()
        for member in others:
            np.maximum(best, self._merits(member), out=best)
        return best

    def _merits_of(self, member: int) -> Floats32:
        """Prices × examples."""
        name = self._pool.names[member]
        charges = np.outer(self._prices, self._foreseen.cost(name))
        return np.asarray(self._foreseen.skill(name) - charges, dtype=np.float32)
