"""Where the calls and the money of a cascade or a router go."""

from collections import Counter

import numpy as np

from votesack._api.result import Route, Usage
from votesack._data.inputs import as_first_spelt
from votesack._data.types import Ints
from votesack._plugin import defaults
from votesack._serve.building import Rehearsal

# What a person reads through. A rarer value than this is served as the average.
_MOST_CATEGORIES, _FEWEST_EXAMPLES = 30, 3


def usage_in(rehearsal: Rehearsal) -> dict[str, Usage]:
    pool, names = rehearsal.examples, rehearsal.ensemble.members
    weights = np.ones(pool.examples) if pool.weights is None else pool.weights
    calls, bills = dict.fromkeys(names, 0.0), dict.fromkeys(names, 0.0)
    for name, rows, _ in rehearsal.served.batch.heard:
        (member,) = pool.positions(name)
        usual, own = pool.cost[member], pool.call_costs(member)
        calls[name] += weights[rows].sum()
        bills[name] += np.sum(weights[rows] * (usual if own is None else own[rows]))
    return {
        name: Usage(
            examples=min(calls[name] / weights.sum(), 1),
            calls=calls[name] / (sum(calls.values()) or 1),
            bill=bills[name] / (sum(bills.values()) or 1),
        )
        for name in names
    }


def routes_in(rehearsal: Rehearsal) -> dict[str, dict[str, Route]] | None:
    inputs = rehearsal.examples.inputs
    if not (inputs and rehearsal.ensemble.inputs):
        return None
    firsts = np.empty(rehearsal.examples.examples, dtype=np.intp)
    for name, rows, _ in reversed(rehearsal.served.batch.heard):
        firsts[rows] = rehearsal.ensemble.members.index(name)
    routes = {}
    for name, column in inputs.columns.items():
        if inputs.featurizers[name]["kind"] == defaults.FEATURIZER_FOR_CATEGORIES:
            values = as_first_spelt(column)
            by_example = np.array(values, dtype=object)
            routes[name] = {
                value: _route(rehearsal, np.flatnonzero(by_example == value), firsts)
                for value, count in Counter(values).most_common(_MOST_CATEGORIES)
                if count >= _FEWEST_EXAMPLES
            }
    return {name: own for name, own in routes.items() if own} or None


def _route(rehearsal: Rehearsal, rows: Ints, firsts: Ints) -> Route:
    pool = rehearsal.examples
    weights = np.ones(pool.examples) if pool.weights is None else pool.weights
    total = weights[rows].sum()
    shares = np.bincount(firsts[rows], weights[rows]) / (total or 1)
    ranked = np.argsort(-shares, kind="stable")[: np.count_nonzero(shares)].tolist()
    return Route(
        examples=total / weights.sum(),
        first={rehearsal.ensemble.members[place]: min(shares[place], 1) for place in ranked},
        mean_cost=float(weights[rows] @ rehearsal.served.batch.spent[rows]) / (total or 1),
    )
