"""Where a cascade's calls and money go."""

import numpy as np

from votesack._api.result import Usage
from votesack._serve.building import Rehearsal


def usage_in(rehearsal: Rehearsal) -> dict[str, Usage]:
    pool, names = rehearsal.examples, rehearsal.ensemble.members
    assert pool.votes is not None
    weights = np.ones(pool.examples) if pool.weights is None else pool.weights
    calls, bills = dict.fromkeys(names, 0.0), dict.fromkeys(names, 0.0)
    for name, rows, _ in rehearsal.served.batch.heard:
        (member,) = pool.positions(name)
        usual, own = pool.cost[member], pool.votes.answers(member).cost
        calls[name] += weights[rows].sum()
        bills[name] += np.sum(weights[rows] * (usual if own is None else np.nan_to_num(own[rows], nan=usual)))
    return {
        name: Usage(
            examples=min(calls[name] / weights.sum(), 1),
            calls=calls[name] / (sum(calls.values()) or 1),
            bill=bills[name] / (sum(bills.values()) or 1),
        )
        for name in names
    }
