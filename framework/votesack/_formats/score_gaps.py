"""Blanks and outliers in a table of scores to select on: what they are taken for, and a note that says so."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from votesack._data.pool import Pool
from votesack._plugin.errors import VotesackError, listed, quoted

_MOST_NAMED = 5


def with_gaps_settled(pool: Pool) -> tuple[Pool, list[str]]:
    """An example without any score is left out, and a call that failed gets the lowest score."""
    assert pool.scores is not None
    is_known = ~np.isnan(pool.scores.values)
    if unscored := _members_without(is_known, pool):
        raise VotesackError(
            f"{pool._source}: {listed(unscored)} has no score at all; score it, or leave it out"
        )
    if mute := _members_without(pool.scores.replies.codes >= 0, pool):
        raise VotesackError(
            f"{pool._source}: every answer of {listed(mute)} is blank; fill that column in, or remove it"
        )
    notes = []
    if (rows := np.flatnonzero(is_known.any(axis=0))).size < pool.examples:
        notes.append(f"{pool.examples - len(rows):,} examples have no score at all, and are left out.")
        pool = pool.take(rows)
    assert pool.scores is not None
    scores, is_blank = pool.scores, np.isnan(pool.scores.values)
    has_failed, (lowest, _) = is_blank & (scores.replies.codes < 0), scores.range
    if (is_unknown := is_blank & ~has_failed).any():
        notes.append(
            f"Some scores are blank ({_counted(is_unknown, pool)}). They count as unknown, and each member's "
            "known scores stand for them. If a blank means a failure, give it the lowest score."
        )
    if has_failed.any():
        notes.append(
            f"Some answers are blank, and so are their scores ({_counted(has_failed, pool)}). They count as "
            f"calls that failed: paid for, and with the lowest score, {lowest:g}. If those members were not "
            'asked, give `missing="unasked"`.'
        )
        pool = replace(pool, scores=replace(scores, values=np.where(has_failed, lowest, scores.values)))
    return pool, [*notes, *_outliers(pool)]


def _members_without(marks: NDArray[np.bool_], pool: Pool) -> list[str]:
    return [pool.names[member] for member in np.flatnonzero(~marks.any(axis=1))]


def _counted(marks: NDArray[np.bool_], pool: Pool) -> str:
    by_name = zip(pool.names, marks.sum(axis=1), strict=True)
    counts = [f"{quoted(name)} {count:,}" for name, count in by_name if count]
    more = f" and {len(counts) - _MOST_NAMED} more" if len(counts) > _MOST_NAMED else ""
    return ", ".join(counts[:_MOST_NAMED]) + more


def _outliers(pool: Pool) -> Iterator[str]:
    assert pool.scores is not None
    values, (lowest, highest) = pool.scores.values, pool.scores.range
    if (is_outside := (values < lowest) | (values > highest)).any():
        yield (
            f"Some scores, such as {values[is_outside][0]:g}, lie far outside the others' range of "
            f"{lowest:g} to {highest:g} ({_counted(is_outside, pool)}). They count in full, and may decide "
            "the result. If they stand for errors, blank them."
        )
