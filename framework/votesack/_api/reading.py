"""From the user's tables and options to a pool."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Unpack, cast

import numpy as np

from votesack._api.options import DataOptions, taking
from votesack._api.settings import DataSettings
from votesack._api.stand_in import with_stand_in
from votesack._data.answer import Answers
from votesack._data.examples import Votes
from votesack._data.labels import ABSTAIN, LabelCodes
from votesack._data.loose import loose_form
from votesack._data.pool import Pool
from votesack._data.reading import Reading
from votesack._data.types import Floats
from votesack._formats.guessed_members import members_in
from votesack._formats.members import read_members
from votesack._formats.suspects import repeats, suspects
from votesack._formats.tables.table import TableSource
from votesack._formats.votes import with_recorded
from votesack._formats.wide_form import Truths
from votesack._plugin.config import as_user_error
from votesack._plugin.errors import VotesackError, listed

_log = logging.getLogger("votesack")
# These say how to find things in the table, so they cannot be applied to a pool that was read already.
_NEED_THE_TABLE = ("weights", "groups", "time", "missing", "infer_truth")
_NEED_NO_VOTES = ("labels", "match", "quorum")


@taking(DataOptions)
def read_pool(
    members: TableSource | Pool | None = None,
    votes: TableSource | None = None,
    truth: TableSource | None = None,
    **options: Unpack[DataOptions],
) -> Pool:
    """Read the tables once, to use them in many calls. Every `members` argument takes the pool.

    Args:
        members: It may be left out if there are votes.
        {options}
    """
    with as_user_error():
        reading = DataSettings.model_validate(options).reading
    return pool_from(members, votes, truth, reading)


def pool_from(
    members: TableSource | Pool | None, votes: TableSource | None, truth: TableSource | None, reading: Reading
) -> Pool:
    if votes is not None:
        pool = answers_from(members, votes, truth, reading, "optional" if reading.stand_in else "required")[0]
    elif members is None:
        raise VotesackError("members: a members table is required, unless there are votes")
    elif truth is not None:
        raise VotesackError("truth: it goes with votes in long form, and there are no votes")
    else:
        pool = members if isinstance(members, Pool) else read_members(members)
        changes = {
            option: value
            for option, value in reading.given.items()
            if getattr(pool._reading, option) != value
        }
        for option in changes:
            if not pool._answered() and option not in _NEED_NO_VOTES:
                raise VotesackError(f"{option}: it needs a votes table")
            if option in _NEED_THE_TABLE or (pool._reading.stand_in and option == "reference"):
                raise VotesackError(f"{option}: the pool was read without it; pass it to read_pool")
        if not changes:
            return pool
        pool = _relabelled(replace(pool, _reading=replace(pool._reading, **changes)))
        return with_stand_in(pool) if "reference" in changes else pool
    pool = with_stand_in(pool) if reading.stand_in else pool
    if not pool.votes:
        return pool
    is_loose = pool._reading.given.get("match") == "loose"
    doubts = chain(
        suspects(pool.votes, pool.names, is_loose=is_loose),
        repeats(pool.votes) if pool.groups is None else (),
    )
    notes = [f"{pool._source}: {doubt}" for doubt in doubts]
    for note in notes:
        _log.warning("%s", note)
    return replace(pool, _notes=(*pool._notes, *notes))


def answers_from(
    members: TableSource | Pool | None,
    votes: TableSource,
    truth: TableSource | None,
    reading: Reading,
    truths: Truths,
) -> tuple[Pool, dict[str, list[str]]]:
    """The pool before any truth is filled in, and the examples' ids."""
    notes = []
    if members is None:
        names, note = members_in(votes, reading)
        members, notes = {"name": names}, [note]
    pool = members if isinstance(members, Pool) else read_members(members)
    pool, ids = with_recorded(pool, votes, truth, reading, truths, LabelCodes())
    if (
        notes
        and pool.votes
        and all(pool.votes.answers(member).cost is not None for member in range(len(pool)))
    ):
        costs = [np.nanmean(cast(Floats, own.cost)) for own in map(pool.votes.answers, range(len(pool)))]
        pool = replace(pool, _sheet=read_members({"name": pool.names, "cost": costs})._sheet)
    return _relabelled(replace(pool, _notes=(*notes, *pool._notes), _reading=reading)), ids


def _relabelled(pool: Pool) -> Pool:
    """With the options `evidence`, `labels` and `match` applied."""
    reading, answered = pool._reading, pool._answered()
    if reading.evidence == "labels" and isinstance(answered, Votes):
        costed = {
            member: Answers(own.values, cost=own.cost)
            for member, own in answered.detailed.items()
            if own.cost is not None
        }
        answered = replace(answered, detailed=costed)
    if answered is None or not (reading.labels or reading.match == "loose"):
        return pool._with_answers(answered) if answered else pool
    truths = [answered.labels[code] for code in dict.fromkeys(answered.truth.tolist()) if code >= 0]
    # Where several spellings are one label, the truth's is kept.
    spellings = list({loose_form(label): label for label in reversed(truths)}.values())[::-1]
    coder = LabelCodes(
        reading.labels or spellings, serving=True, loose=reading.match == "loose", closed=bool(reading.labels)
    )
    if strays := [label for label in truths if coder[label] == ABSTAIN]:
        raise VotesackError(f"labels: the truth {listed(strays)} is not among them")
    codes = coder.codes_of(answered.labels)
    pool = replace(pool, _notes=(*pool._notes, *_merged_truths(truths, coder)))
    recoded, known = answered._recoded(codes, coder.labels), pool._sampling.known
    recoded = replace(recoded, declared=bool(reading.labels)) if isinstance(recoded, Votes) else recoded
    return replace(
        pool._with_answers(recoded),
        _sampling=replace(pool._sampling, known=None if known is None else codes[known]),
    )


def _merged_truths(truths: list[str], coder: LabelCodes) -> Iterator[str]:
    """Two truths that differ only in spelling may be a slip, or two classes, as versions 3.1 and 3.10 are."""
    spellings: dict[int, list[str]] = defaultdict(list)
    for truth in truths:
        spellings[coder[truth]].append(truth)
    if merged := [alike for alike in spellings.values() if len(alike) > 1]:
        more = f", and likewise in {len(merged) - 1} more cases" if len(merged) > 1 else ""
        yield (
            f"The truths {listed(merged[0], 4)} count as one label{more}. If they are different classes, "
            'declare each in `labels`, or do without match="loose".'
        )
