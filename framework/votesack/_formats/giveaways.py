"""Inputs that tell the truth or a score too well to have been known before anyone was asked."""

from collections.abc import Iterator

import numpy as np

from votesack._data.inputs import InputColumn
from votesack._data.pool import Pool
from votesack._data.types import Floats, Ints
from votesack._plugin.errors import quoted

# Enough to see a column that tells nearly all.
_MOST_ROWS = 5_000
_MOST_MEMBERS = 100
# Fewer pairs of neighbours can be alike by chance.
_FEWEST_PAIRS = 30
# Of the difference between two random examples: how much may be left between two with the same input.
_LITTLE_LEFT = 0.05


def giveaways(pool: Pool) -> Iterator[str]:
    """Examples with the same text, or with neighbouring numbers, are compared."""
    if pool.inputs is None or pool._replies is None:
        return
    # Shuffled, since neighbours in a sorted table are alike whatever their input.
    sample = pool.take(np.random.default_rng(0).permutation(pool.examples)[:_MOST_ROWS])
    assert sample.inputs is not None
    for name, column in sample.inputs.columns.items():
        if told := next(_told_by(column, sample), None):
            yield (
                f"The input {quoted(name)} gives away {told}. If it is filled in only after the members "
                "have answered, leave it out of `inputs`, or every figure will be too hopeful."
            )


def _told_by(column: InputColumn, pool: Pool) -> Iterator[str]:
    ones, others = _neighbours(column)
    if (votes := pool.votes) and (known := votes.truth >= 0).any():
        shares = np.bincount(votes.truth[known]) / known.sum()
        differ = (votes.truth[ones] != votes.truth[others])[known[ones] & known[others]]
        is_copy = (
            column.ndim == 1 and np.mean((np.take(votes.labels, votes.truth) != column)[known]) < _LITTLE_LEFT
        )
        # A question that is asked twice has one truth, too.
        are_few_values = len(differ) >= max(_FEWEST_PAIRS, 0.9 * known.sum())
        if is_copy or (are_few_values and differ.mean() < _LITTLE_LEFT * (1 - shares @ shares)):
            yield "the truth"
    for member, name in enumerate(pool.names[:_MOST_MEMBERS]):
        if len(ones) >= max(_FEWEST_PAIRS, 0.9 * pool.examples) and _is_told(
            pool._hits(member), ones, others
        ):
            yield f"the scores of {quoted(name)}" if pool.scores else f"whether {quoted(name)} is right"


def _is_told(hits: Floats, ones: Ints, others: Ints) -> bool:
    return bool(np.mean((hits[ones] - hits[others]) ** 2) < _LITTLE_LEFT * 2 * hits.var())


def _neighbours(column: InputColumn) -> tuple[Ints, Ints]:
    """Pairs of rows; none for vectors, which have no order."""
    if column.ndim == 1:
        order = np.argsort(column, kind="stable")
        are_alike = column[order[1:]] == column[order[:-1]]
        return order[1:][are_alike], order[:-1][are_alike]
    order = np.argsort(column[:, 0], kind="stable")[: len(column) if column.shape[1] == 1 else 0]
    return order[1:], order[:-1]
