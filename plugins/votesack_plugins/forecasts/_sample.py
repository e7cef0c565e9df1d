"""The examples that a forecast is fitted on, and how they are kept apart."""

import numpy as np

import votesack
from votesack import plugin
from votesack.plugin import Floats, Ints
from votesack_plugins.rules._forecast import tickets_of

# Fewer where these many rows × members, or × numbers, would be too slow.
_MOST_ROWS, _MOST_CELLS = 20_000, 10_000_000
_FOLDS = 5
# Fewer values than this make too coarse a lottery.
_VALUES_FOR_LOTS = 50
# Groups of up to so many are taken for near copies. Featurizers see too few of each to keep its own words.
_NEAR_COPIES, _SEEN_OF_EACH = 20, 2


class Sample:
    """
    Attributes:
        lots: The input whose hash is an example's ticket, if any has enough values.
        tells_apart: Whether that hash differs between most of the independent examples.
        folds: For cross-validation. They keep groups whole; or without any, the copies of that input.
        for_featurizers: Places among the rows.
    """

    def __init__(self, pool: votesack.Pool, inputs: plugin.Inputs, counts: Floats | None) -> None:
        widest = max(len(pool), *(column.size // len(column) for column in inputs.columns.values()))
        order = np.random.default_rng(0).permutation(pool.examples)
        self.rows = order[: min(_MOST_ROWS, _MOST_CELLS // widest)]
        self.counts = np.ones(len(self.rows)) if counts is None else counts[self.rows]
        self.inputs = inputs.take(self.rows)
        units = _numbered(self.rows if pool.groups is None else pool.groups[self.rows])

        tickets = {name: tickets_of(column) for name, column in sorted(self.inputs.columns.items())}
        distinct = {name: len(np.unique(own)) for name, own in tickets.items()}
        fine = [name for name in distinct if distinct[name] >= max(_VALUES_FOR_LOTS, (units.max() + 1) / 2)]
        # The coarsest of those: a prompt keeps its copies together, and an id beside it would not.
        chosen = min(fine, key=distinct.__getitem__) if fine else max(distinct, key=distinct.__getitem__)
        self.lots = chosen if distinct[chosen] >= _VALUES_FOR_LOTS else None
        self.tells_apart = bool(fine)
        self.tickets = tickets[chosen]

        self.for_featurizers = np.arange(len(units))
        if pool.groups is None:
            units = _numbered(self.tickets) if fine else np.arange(len(units))
        elif len(units) <= _NEAR_COPIES * (units.max() + 1):
            by_group = np.argsort(units, kind="stable")
            places_in_group = np.arange(len(units)) - np.searchsorted(units[by_group], units[by_group])
            self.for_featurizers = np.sort(by_group[places_in_group < _SEEN_OF_EACH])
        self.folds = units % _FOLDS


def _numbered(values: Floats | Ints) -> Ints:
    return np.unique(values, return_inverse=True)[1]
