"""Reads a members table into a pool that has no examples yet."""

from votesack._data import limits
from votesack._data.pool import Pool
from votesack._data.sheet import Sheet
from votesack._data.text import is_summary
from votesack._formats.tables.opening import open_table
from votesack._formats.tables.table import Expected, TableSource

_EXPECTED = Expected("members", {"name", "cost", "accuracy"}, limits.MEMBERS, counts_cells=False)


def read_members(source: TableSource) -> Pool:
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
