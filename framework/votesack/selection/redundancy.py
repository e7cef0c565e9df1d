"""How many labels to buy for each item: a crowd's accuracy against their number.

The accuracy at k is that of the plurality among k of an item's recorded labels, drawn at random, with ties
split. It is counted exactly, and on the same items for every k, since the hard ones often get more labels.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Annotated, Unpack

import numpy as np
from pydantic import Field

from votesack.config import Config, Record, as_user_error
from votesack.data.examples import Sampling, SparseVotes
from votesack.data.pool import Pool
from votesack.data.types import Floats
from votesack.display import Block, Displayed, Line, Notes, Tabulation
from votesack.errors import VotesackError
from votesack.io.pool import pool_from, read_pool
from votesack.io.table import TableSource, TruthSource
from votesack.options import DataOptions, taking
from votesack.policy.judged import Judged
from votesack.settings import DataSettings

if TYPE_CHECKING:
    import polars as pl

# The exact count takes time in about the fourth power of this.
_MOST_LABELS = 25
# A kind of item that makes up so many in a sample, on average, is absent from one sample in 40.
_UNSEEN_ITEMS = 3.7
_UNUSED = ("quorum", "infer_truth", "reference", "inputs")


class _Extent(Config):
    most: Annotated[int, Field(ge=1, le=_MOST_LABELS)] | None


class RedundancyRow(Record):
    """The plurality of so many labels for each item."""

    labels: int
    accuracy: float
    low: float
    high: float
    """Its 95% interval, for new items that this crowd labels."""


class Redundancy(Displayed, Record):
    """A crowd's accuracy against the number of labels for each item."""

    rows: list[RedundancyRow]
    items: int
    """Those that the figures rest on."""
    notes: list[str]

    def __repr__(self) -> str:
        first, last = self.rows[0], self.rows[-1]
        return (
            f"<Redundancy: {first.accuracy:.2%} with one label, and {last.accuracy:.2%} with {last.labels}>"
        )

    def blocks(self) -> Iterator[Block]:
        yield from (Line(f"The plurality of so many labels for each item, on {self.items:,} items:"), Line())
        yield Tabulation(
            {
                ">labels": str(row.labels),
                ">accuracy": f"{row.accuracy:.2%}",
                ">95% interval": f"{row.low:.2%} to {row.high:.2%}",
            }
            for row in self.rows
        )
        yield Notes(self.notes)

    def to_frame(self) -> "pl.DataFrame":
        """A polars frame of the `rows`."""
        import polars as pl

        return pl.DataFrame([row.model_dump() for row in self.rows])


@taking(DataOptions)
def redundancy(
    votes: TableSource | Pool,
    truth: TruthSource | None = None,
    *,
    most: int | None = None,
    **options: Unpack[DataOptions],
) -> Redundancy:
    """A crowd's accuracy with 1, 2, 3… labels for each item, from a table in which a blank was not asked for.

    Args:
        truth: As for `select`. Items without a truth are left out.
        most: The most labels to look at; items with fewer are left out. By default, what nine in ten have.

    >>> votes = {"task": [*"111222"], "worker": [*"abcbcd"], "label": [*"xxyyyy"], "truth": [*"xxxyyy"]}
    >>> [round(row.accuracy, 3) for row in redundancy(votes).rows]
    [0.833, 0.833, 1.0]
    """
    with as_user_error():
        most = _Extent.model_validate({"most": most}).most
    if isinstance(votes, Pool):
        pool = read_pool(votes, None, truth, **options)
    else:
        with as_user_error():
            settings = DataSettings.model_validate(options | {"missing": options.get("missing") or "unasked"})
        pool = pool_from(None, votes, truth, settings.reading, skips_unknown=True)
    for option in filter(pool.reading.given.__contains__, _UNUSED):
        raise VotesackError(
            f"{option}: it does not apply; labels are held against known truths, by plurality"
        )
    if not (answered := pool.answered()):
        raise VotesackError(f"{pool.source}: it needs labels and their truths")
    answers = answered if isinstance(answered, SparseVotes) else SparseVotes.of(answered)

    tallies = _tallies(answers)
    counts = np.array([right + sum(wrong) for right, wrong in tallies])
    if not counts.any():
        raise VotesackError(f"{pool.source}: no item with a truth has a valid label")
    if counts.max() == 1:
        raise VotesackError(
            f"{pool.source}: no item has two labels. In long form, it needs a column 'worker'"
        )
    most = most or min(_MOST_LABELS, int(np.quantile(counts[counts > 0], 0.1, method="lower")))
    if most > counts.max():
        raise VotesackError(f"most: no item has {most} labels; the most is {counts.max()}")
    kept = np.flatnonzero(counts >= most)
    chances = cache(_chances)
    by_item = np.array([chances(*tallies[item], most) for item in kept.tolist()])
    rows = [_row(labels, own, pool.sampling.take(kept)) for labels, own in enumerate(by_item.T, 1)]
    notes = [note for note in pool.table_notes if not note.startswith("There is no members table")]
    if left_out := [tally for tally, count in zip(tallies, counts, strict=True) if 0 < count < most]:
        alone = np.mean([right / (right + sum(wrong)) for right, wrong in left_out])
        notes.append(
            f"{len(left_out):,} items have fewer than {most} labels, and are left out. One label is right on "
            f"{alone:.2%} of those."
        )
    if most < min(counts.max(), _MOST_LABELS):
        notes.append(
            f"Some items have up to {counts.max():,} labels. To look further on those, raise `most`."
        )
    return Redundancy(rows=rows, items=len(kept), notes=notes)


def _tallies(answers: SparseVotes) -> list[tuple[int, tuple[int, ...]]]:
    """By item: how many of its labels are right, and the count of each wrong label, sorted."""
    is_valid = answers.codes >= 0
    size = int(max(answers.codes.max(initial=0), answers.truth.max())) + 1
    cells = answers.examples[is_valid].astype(np.int64) * size + answers.codes[is_valid]
    cells, counts = np.unique(cells, return_counts=True)
    items, codes = np.divmod(cells, size)
    is_right = codes == answers.truth[items]
    right = np.bincount(items[is_right], counts[is_right], len(answers.truth)).astype(int)
    wrong = np.split(counts[~is_right], np.searchsorted(items[~is_right], range(1, len(right))))
    return [(own, tuple(sorted(others.tolist()))) for own, others in zip(right.tolist(), wrong, strict=True)]


def _chances(right: int, wrong: tuple[int, ...], most: int) -> Floats:
    """For k = 1…most: the chance that the right label wins among k that are drawn without replacement."""
    wins = np.zeros(most + 1)
    for lead in range(1, min(right, most) + 1):
        # ways[k, j]: to draw k labels with `lead` right, no wrong label above that, and j level with it.
        ways = np.zeros((most + 1, most))
        ways[lead, 0] = math.comb(right, lead)
        for count in wrong:
            before = ways.copy()
            for drawn in range(1, min(count, lead) + 1):
                is_level = int(drawn == lead)
                ways[drawn:, is_level:] += math.comb(count, drawn) * before[:-drawn, : most - is_level]
        wins += ways @ (1 / np.arange(1, most + 1))
    return np.asarray(wins[1:] / [float(math.comb(right + sum(wrong), k)) for k in range(1, most + 1)]).clip(
        0, 1
    )


def _row(labels: int, chances: Floats, items: Sampling) -> RedundancyRow:
    """The interval is the normal one, since an item's chance varies less than a hit or a miss would."""
    accuracy, noise = Judged.of_figures(chances, items).mean_cost()
    margin = math.hypot(noise, _UNSEEN_ITEMS / len(chances))
    low, high = max(0, accuracy - margin), min(1, accuracy + margin)
    return RedundancyRow(labels=labels, accuracy=accuracy, low=low, high=high)
