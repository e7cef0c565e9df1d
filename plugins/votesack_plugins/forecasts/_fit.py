"""Fits a forecast: the members' scores and costs become traits, and those are regressed on the inputs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.forecasts._regressions import Regressed, regressed
from votesack_plugins.forecasts._sample import Sample
from votesack_plugins.forecasts._traits import Traits, traits_of
from votesack_plugins.rules._forecast import Forecast, Foreseen, MemberForecast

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
