"""Reads a members table, and the votes that go with it, into a pool."""

from dataclasses import replace

from votesack._data import limits
from votesack._data.pool import Pool
from votesack._data.sheet import Sheet
from votesack._data.text import is_summary
from votesack._formats.tables.opening import open_table
from votesack._formats.tables.table import Expected, TableSource
from votesack._formats.votes import read_recorded
from votesack._plugin.errors import VotesackError

_EXPECTED = Expected("members", {"name", "cost", "accuracy"}, limits.MEMBERS, counts_cells=False)


def read_pool(
    members: TableSource | Pool | None, votes: TableSource | None = None, truth: TableSource | None = None
) -> Pool:
    """Read the tables once, to use them in many calls. Every `members` argument takes the pool."""
    if members is None:
        raise VotesackError("members: a members table is required")
    pool = members if isinstance(members, Pool) else _read_members(members)
    if votes is None:
        if truth is not None:
            raise VotesackError("truth: it goes with votes in long form, and there are no votes")
        return pool
    recorded, points, notes = read_recorded(votes, pool.names, truth)
    return replace(pool, votes=recorded, points=points, _notes=tuple(notes))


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
