"""Fits a forecast: the members' scores and costs become traits, and each input is regressed on for those.

The traits are principal components. The first is mostly an example's difficulty, and the others are
specialities. Each input gets its own penalty for each trait, and is fitted to what the narrower inputs left.
An input that gains nothing beyond noise in cross-validation is left out.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.evidence._softmax import Floats32
from votesack_plugins.forecasts._ridge import Ridge
from votesack_plugins.rules._forecast import (
    LARGEST_WEIGHT,
    Forecast,
    Foreseen,
    Outlook,
    Regression,
    set_of,
    tickets_of,
)

# The principal components take time in their cube.
_MOST_MEMBERS = 1000
# The rows that it is fitted on; and fewer where these many rows × members, or × numbers, would be too slow.
_MOST_ROWS, _MOST_CELLS = 20_000, 10_000_000
_SKILL_TRAITS, _COST_TRAITS = 24, 4
# A trait of 0.1 is a cost of twice the mean. At usual prices that matters about as much as 0.1 of skill.
_COST_SCALE = 0.1
# A few huge bills would otherwise be all that is fitted.
_COST_QUANTILE = 0.99
_FOLDS_TO_VALIDATE, _SETS_TO_SERVE = 5, 10
# With so many examples for each feature, a fit is nearly as good on new ones, and needs no sets.
_EXAMPLES_PER_FEATURE = 30
# In nats: what a trait must gain from an input. Noise passes one time in ten, and is then shrunk hard.
_TRAIT_GAIN = 1.0
# What all traits must gain beyond that: so much, and so much for each. Noise passes about one time in 100.
_INPUT_GAIN, _FOR_EACH_TRAIT = 5.0, 0.45
# For all inputs together, which keeps the saved file under 2 MB. A weight seldom has over three characters.
_MOST_BYTES, _BYTES_PER_WEIGHT = 1_400_000, 5
# Fewer values than this make too coarse a lottery.
_VALUES_FOR_LOTS = 50
# Of the variance of a member's scores. Honest inputs seldom explain a third.
_SUSPICIOUS = 0.9
_DECIMALS = 6


@dataclass(frozen=True, eq=False)
class Fitted:
    forecast: Forecast
    foreseen: Foreseen
    """For the pool's examples."""
    notes: list[str]


class _Traits(NamedTuple):
    values: Floats32
    """Examples × traits."""
    skill: Floats
    cost: Floats
    """Both are members × traits."""


class _Input(NamedTuple):
    name: str
    featurizer: plugin.Featurizer
    ridge: Ridge


def fit_forecast(
    pool: votesack.Pool,
    means: Floats,
    scores_of: Callable[[Ints], Floats],
    counts: Floats | None,
    *,
    with_costs: bool,
) -> Fitted:
    """`scores_of` gives members × those rows, and `counts` what each example counts for."""
    regressions: dict[str, Regression] = {}
    lots, notes = None, []
    skill = cost = np.zeros((len(pool), 0))
    if pool.inputs:
        if len(pool) > _MOST_MEMBERS:
            raise votesack.VotesackError(
                f"inputs: they go with at most {_MOST_MEMBERS:,} members, not {len(pool):,}"
            )
        # It cannot be cut short, and would leave a large pool's search no time.
        with plugin.off_the_clock():
            fit = _Fit(pool, pool.inputs, counts)
            traits = fit.traits(scores_of(fit.rows) - means[:, np.newaxis], with_costs=with_costs)
            regressions = fit.regressions(traits)
        used = sorted({trait for own in regressions.values() for trait in own.traits})
        regressions = {
            name: own.model_copy(update={"traits": list(map(used.index, own.traits))})
            for name, own in regressions.items()
        }
        skill, cost = traits.skill[:, used].round(_DECIMALS), traits.cost[:, used].round(_DECIMALS)
        lots, notes = fit.lots if fit.lots in regressions else None, fit.notes
    members = {
        name: Outlook(
            skill=round(means[member], _DECIMALS + 3),
            skill_by_trait=skill[member].tolist(),
            cost=pool.mean_cost[member],
            cost_by_trait=cost[member].tolist(),
        )
        for member, name in enumerate(pool.names)
    }
    forecast = Forecast(inputs=regressions, lots=lots, members=members)
    if regressions:
        with plugin.off_the_clock():
            forecast = _with_true_mean_costs(forecast, pool)
    return Fitted(forecast, forecast.of(pool.inputs, pool.examples), notes)


def _with_true_mean_costs(forecast: Forecast, pool: votesack.Pool) -> Forecast:
    foreseen = forecast.of(pool.inputs, pool.examples)
    members = {}
    for name, outlook in forecast.members.items():
        mean = float(np.average(foreseen.cost(name), weights=pool.weights))
        members[name] = outlook.model_copy(update={"cost": outlook.cost * (outlook.cost / (mean or 1))})
    return forecast.model_copy(update={"members": members})


class _Fit:
    def __init__(self, pool: votesack.Pool, inputs: plugin.Inputs, counts: Floats | None) -> None:
        self._pool = pool
        self._uses_lots = False
        self.notes: list[str] = []
        widest = max(
            len(pool), *(column[0].size if column.ndim > 1 else 1 for column in inputs.columns.values())
        )
        self.rows = np.random.default_rng(0).permutation(pool.examples)[
            : min(_MOST_ROWS, _MOST_CELLS // widest)
        ]
        self._counts = np.ones(len(self.rows)) if counts is None else counts[self.rows]
        self._inputs = inputs.take(self.rows)

        tickets = {name: tickets_of(column) for name, column in self._inputs.columns.items()}
        distinct = {name: len(np.unique(own)) for name, own in tickets.items()}
        finest = max(sorted(distinct), key=distinct.__getitem__)
        self.lots = finest if distinct[finest] >= _VALUES_FOR_LOTS else None
        self._tickets = tickets[finest]

        # Copies of an example, and its group, must not stand on both sides of a fold.
        units = np.arange(len(self.rows)) if pool.groups is None else pool.groups[self.rows]
        self._tells_apart = self.lots is not None and 2 * distinct[finest] >= len(np.unique(units))
        if pool.groups is None and self._tells_apart:
            units = np.unique(self._tickets, return_inverse=True)[1]
        self._folds = np.unique(units, return_inverse=True)[1] % _FOLDS_TO_VALIDATE

    def traits(self, scores: Floats, *, with_costs: bool) -> _Traits:
        """From members × examples centred scores."""
        self._uses_lots = with_costs
        by_skill = self._components(scores, _SKILL_TRAITS)
        costs = self._relative_costs() if with_costs else scores[:, :0]
        by_cost = self._components(costs, _COST_TRAITS) if costs.any() else by_skill[:, :0]
        values = [scores.T @ by_skill, *([_COST_SCALE * costs.T @ by_cost] if by_cost.size else [])]
        return _Traits(
            np.hstack(values).astype(np.float32),
            np.hstack([by_skill, np.zeros_like(by_cost)]),
            np.hstack([np.zeros_like(by_skill), by_cost / _COST_SCALE]),
        )

    def regressions(self, traits: _Traits) -> dict[str, Regression]:
        """None at all, unless some input tells something."""
        inputs = sorted(
            map(self._featurized, self._inputs.columns), key=lambda own: (own.ridge.width, own.name)
        )
        left = traits.values.copy()
        regressions, room = {}, _MOST_BYTES
        for place, (name, featurizer, ridge) in enumerate(inputs):
            found = ridge.validated(left, self._folds)
            if np.maximum(found.gains - _TRAIT_GAIN, 0).sum() < _INPUT_GAIN + _FOR_EACH_TRAIT * left.shape[1]:
                continue
            is_wide = ridge.width * _EXAMPLES_PER_FEATURE > len(self.rows)
            sets = _SETS_TO_SERVE if is_wide and self._tells_apart else 1
            fixed, per_trait = _bytes_of(featurizer), sets * ridge.width * _BYTES_PER_WEIGHT
            if fixed + per_trait > room:
                raise votesack.VotesackError(
                    f"inputs: with {name!r}, they are too many to save; leave some out"
                )
            most = max(1, (room // (len(inputs) - place) - fixed) // per_trait)
            kept = np.argsort(-found.gains)[: min(most, np.count_nonzero(found.gains > _TRAIT_GAIN))]
            weights = ridge.weights(left[:, kept], found.penalties[kept], set_of(self._tickets, sets), sets)
            regressions[name] = _saved(featurizer, kept, weights)
            room -= fixed + len(kept) * per_trait
            self._note_giveaway(name, traits, kept, found.predictions[:, kept])
            left[:, kept] -= found.predictions[:, kept]
        needs_lots = regressions and (
            self._uses_lots or any(len(own.weights) > 1 for own in regressions.values())
        )
        self._note_idle([name for name in self._inputs.columns if name not in regressions], bool(needs_lots))
        for name, featurizer, _ in inputs:
            if needs_lots and name == self.lots:
                regressions.setdefault(name, Regression(featurizer=featurizer))
        return {name: regressions[name] for name in self._inputs.columns if name in regressions}

    def _featurized(self, name: str) -> _Input:
        column = self._inputs.columns[name]
        featurizer = plugin.Featurizer.of(self._inputs.featurizers[name]).fit(column)
        return _Input(name, featurizer, Ridge(featurizer.transform(column), self._counts))

    def _components(self, centred: Floats, most: int) -> Floats:
        """Members × components, by falling variance."""
        variances, directions = np.linalg.eigh((centred * self._counts) @ centred.T)
        return np.asarray(directions[:, variances > 1e-9 * variances[-1]][:, ::-1][:, :most])

    def _relative_costs(self) -> Floats:
        """Members × examples: each call's cost over its member's mean, less 1."""
        relative = np.zeros((len(self._pool), len(self.rows)))
        for member, own in enumerate(relative):
            if (recorded := self._pool.call_costs(member)) is not None and np.ptp(recorded[self.rows]):
                capped = np.minimum(recorded[self.rows], np.quantile(recorded[self.rows], _COST_QUANTILE))
                if mean := np.average(capped, weights=self._counts):
                    own[:] = capped / mean - 1
        return relative

    def _note_giveaway(self, name: str, traits: _Traits, kept: Ints, predictions: Floats32) -> None:
        scores = traits.values @ traits.skill.T
        spreads = self._counts @ scores**2
        errors = self._counts @ (scores - predictions @ traits.skill[:, kept].T) ** 2
        explained = np.where(spreads > 1e-6 * spreads.max(), 1 - errors / (spreads + 1e-300), 0)
        if explained.max() > _SUSPICIOUS:
            self.notes.append(
                f"The input {name!r} foretells almost exactly how {self._pool.names[explained.argmax()]!r} "
                "does. Unless it is known before the call, it gives the outcome away, and no figure holds."
            )

    def _note_idle(self, names: list[str], needs_lots: bool) -> None:
        beyond = "noise" if len(names) == len(self._inputs.columns) else "the other inputs"
        for name in names:
            use = "only draws lots" if needs_lots and name == self.lots else "is not used"
            self.notes.append(f"The input {name!r} told nothing beyond {beyond}, so it {use}.")


def _bytes_of(featurizer: plugin.Featurizer) -> int:
    """When it is saved, each string in a list stands indented on a line of its own."""
    text = featurizer.model_dump_json()
    return len(text) + text.count(",") + 14 * text.count('","')


def _saved(featurizer: plugin.Featurizer, traits: Ints, weights: Floats32) -> Regression:
    """From features × sets × traits."""
    scales = [float(f"{largest / LARGEST_WEIGHT:.5g}") or 1.0 for largest in np.abs(weights).max(axis=(0, 1))]
    whole = np.rint(weights / scales).astype(int).transpose(1, 2, 0)
    return Regression(featurizer=featurizer, traits=traits.tolist(), scales=scales, weights=whole.tolist())
