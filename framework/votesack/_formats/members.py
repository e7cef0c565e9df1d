"""Reads a members table, and the votes that go with it, into a pool."""

from dataclasses import replace

from votesack._data import limits
from votesack._data.answer import Answers
from votesack._data.examples import Votes
from votesack._data.pool import Pool
from votesack._data.reading import Reading
from votesack._data.sheet import Sheet
from votesack._data.text import is_summary
from votesack._formats.tables.opening import open_table
from votesack._formats.tables.table import Expected, TableSource
from votesack._formats.votes import with_recorded
from votesack._plugin.errors import VotesackError

_EXPECTED = Expected("members", {"name", "cost", "accuracy"}, limits.MEMBERS, counts_cells=False)


def pool_from(
    members: TableSource | Pool | None, votes: TableSource | None, truth: TableSource | None, reading: Reading
) -> Pool:
    if members is None:
        raise VotesackError("members: a members table is required")
    pool = members if isinstance(members, Pool) else _read_members(members)
    if votes is not None:
        pool = with_recorded(pool, votes, truth, reading)
    elif truth is not None:
        raise VotesackError("truth: it goes with votes in long form, and there are no votes")
    for option, value in reading.given.items():
        if not pool.votes:
            raise VotesackError(f"{option}: it needs a votes table")
        if option == "evidence":
            pool = _only_labels(pool, pool.votes)
        elif getattr(pool._reading, option) != value:
            raise VotesackError(f"{option}: the pool was read without it; pass it to read_pool")
    return pool


def _only_labels(pool: Pool, votes: Votes) -> Pool:
    costed = {
        member: Answers(own.values, cost=own.cost)
        for member, own in votes.detailed.items()
        if own.cost is not None
    }
    return replace(
        pool, votes=replace(votes, detailed=costed), _reading=replace(pool._reading, evidence="labels")
    )


def _read_members(source: TableSource) -> Pool:
    with open_table(source, _EXPECTED) as table:
        table.header.place("name")
        sheet = table.sheet()
    pool = Pool(_names(sheet), sheet)
    _ = pool.cost
    return pool


def _names(sheet: Sheet) -> tuple[str, ...]:
    rows: dict[str, int] = {}
    for row, name in enumerate(sheet.text("name")):
        if not name:
            raise sheet.mistake(
                "name", row, "is empty; name the member, or remove the row if it holds totals"
            )
        if is_summary(name):
            raise sheet.mistake("name", row, "looks like a totals row; remove it, or rename the member")
        if name in rows:
            raise sheet.mistake("name", row, f"repeats the name in row {sheet.row_numbers[rows[name]]}")
        rows[name] = row
    return tuple(rows)
