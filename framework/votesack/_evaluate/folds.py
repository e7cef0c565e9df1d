"""Splits of the examples that keep groups whole, and that test on the future where there is a time."""

import numpy as np

from votesack._data.pool import Pool
from votesack._data.types import Ints


def folds_in(pool: Pool, folds: int, seed: int) -> list[tuple[Ints, Ints]]:
    """The rows to select on and to test on. Empty if the examples cannot be split at all."""
    sampling, rows = pool._sampling, np.arange(pool.examples)
    if sampling.time is not None:
        # The latest fold comes first: it is most like the future, and may be the only one that is run.
        starts = np.unique(np.quantile(sampling.time, np.arange(1, folds + 1) / (folds + 1), method="higher"))
        periods = np.searchsorted(starts, sampling.time, side="right")
        splits = [
            _apart(pool, rows[periods < period], rows[periods == period])
            for period in range(len(starts), 0, -1)
        ]
    else:
        order, units = _shuffled(pool, seed)
        parts = np.array_split(order, min(folds, len(order)))
        splits = [
            (rows[~np.isin(units, part)], part if sampling.groups is None else rows[np.isin(units, part)])
            for part in parts
        ]
    return [(seen, new) for seen, new in splits if seen.size and new.size]


def halves(pool: Pool, held_out: float, seed: int) -> tuple[Ints, Ints]:
    """One split, with about this share of the examples held out: the latest, if there is a time."""
    sampling, rows = pool._sampling, np.arange(pool.examples)
    if sampling.time is not None:
        start = np.sort(sampling.time)[min(int(pool.examples * (1 - held_out) + 1e-9), pool.examples - 1)]
        return _apart(pool, rows[sampling.time < start], rows[sampling.time >= start])
    order, units = _shuffled(pool, seed)
    seen, new = np.split(order, [int(len(order) * (1 - held_out) + 1e-9)])
    return (seen, new) if sampling.groups is None else (rows[np.isin(units, seen)], rows[np.isin(units, new)])


def _shuffled(pool: Pool, seed: int) -> tuple[Ints, Ints]:
    """The independent units in random order, and each example's unit."""
    units = (
        np.arange(pool.examples) if pool.groups is None else np.unique(pool.groups, return_inverse=True)[1]
    )
    return np.random.default_rng(seed).permutation(int(units.max()) + 1), units


def _apart(pool: Pool, seen: Ints, new: Ints) -> tuple[Ints, Ints]:
    """A group that reaches into the tested period is not selected on."""
    return seen if pool.groups is None else seen[~np.isin(pool.groups[seen], pool.groups[new])], new
