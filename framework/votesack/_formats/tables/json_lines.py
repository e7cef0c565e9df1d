"""JSON Lines: an object for each row, whose keys are the titles."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, TextIO

from votesack._data import limits
from votesack._data.sheet import Header
from votesack._data.text import fold, one_value, words
from votesack._formats.json_text import records_in
from votesack._formats.tables.columns import ColumnTable
from votesack._formats.tables.lines import lines_of, refuse_oversize
from votesack._formats.tables.table import Expected, Table
from votesack._plugin.errors import VotesackError, quoted

SUFFIXES = (".jsonl", ".ndjson")
# Enough to spread the work for each key. A record with lists or objects may be huge, and so waits for none.
_ROWS_AT_ONCE = 256
_NESTED = frozenset([list, dict])


@dataclass(frozen=True, slots=True)
class _Nested:
    """In place of a list or an object, where the column cannot use one: just enough of it for a message."""

    outline: str

    def __repr__(self) -> str:
        return self.outline


# Such cells tend to repeat, and then share one object.
_nested = lru_cache(maxsize=1024)(_Nested)


def _flat(value: Any) -> Any:
    """A list of one value counts as that value."""
    try:
        return one_value(value)
    except TypeError:
        return _nested(quoted(value))


def _alike(
    numbered: Iterator[tuple[int, dict[str, Any]]],
) -> Iterator[tuple[list[int], list[dict[str, Any]]]]:
    """Neighbouring records with the same keys, which can be taken column by column; and their lines."""
    lines: list[int] = []
    records: list[dict[str, Any]] = []
    for number, record in numbered:
        if records and record.keys() != records[0].keys():
            yield lines, records
            lines, records = [], []
        lines.append(number)
        records.append(record)
        if len(records) == _ROWS_AT_ONCE or not _NESTED.isdisjoint(map(type, record.values())):
            yield lines, records
            lines, records = [], []
    if records:
        yield lines, records


def from_json_lines(stream: TextIO, path: Path, size: int, name: str, expected: Expected) -> Table:
    # Unlike CSV, the table is held whole, since a column may first appear in the last row.
    held = replace(expected, limit=limits.JSON_CELLS, counts_cells=True)
    refuse_oversize(path, size, name, held, 1)
    columns: dict[str, list[Any]] = {}
    titles: dict[str, str] = {}
    first_spellings: dict[str, str] = {}
    numbers: list[int] = []
    for lines, records in _alike(records_in(lines_of(stream, name), name, unique_keys=True)):
        row = len(numbers)
        for key in records[0]:
            if key not in titles:
                first = first_spellings.setdefault(fold(key), key)
                # Two spellings are one column, unless they stand side by side.
                titles[key] = key if first in records[0] else first
                columns.setdefault(titles[key], [])
            cells = columns[titles[key]]
            if len(cells) > row:
                raise VotesackError(f"{name}, line {lines[0]}: the key {quoted(key)} appears twice")
            if len(cells) < row:
                held.check(row, len(columns), name)
                cells += [None] * (row - len(cells))
            values = [record[key] for record in records]
            is_unwanted = not _NESTED.isdisjoint(map(type, values)) and words(key) not in expected.whole
            cells += map(_flat, values) if is_unwanted else values
        numbers += lines
        held.check(len(numbers), len(columns), name)
        expected.check(len(numbers), len(columns), name)
        if not row:
            refuse_oversize(path, size, name, expected, len(columns))
            refuse_oversize(path, size, name, held, len(columns))
    if not columns:
        raise VotesackError(f"{name}: the file is empty")
    for cells in columns.values():
        cells += [None] * (len(numbers) - len(cells))
    return ColumnTable(
        Header(name, list(columns)), list(columns.values()), row_numbers=numbers, whole=expected.whole
    )
