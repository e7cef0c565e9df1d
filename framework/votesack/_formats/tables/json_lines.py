"""JSON Lines: an object for each row, whose keys are the titles."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, TextIO

from votesack._data import limits
from votesack._data.sheet import Header
from votesack._data.text import fold, one_value, words
from votesack._formats.tables.columns import ColumnTable
from votesack._formats.tables.lines import lines_of, refuse_oversize
from votesack._formats.tables.table import Expected, Table
from votesack._plugin.errors import VotesackError, quoted

SUFFIXES = (".jsonl", ".ndjson")
# Enough to spread the work for each key. A record with lists or objects may be huge, and so waits for none.
_ROWS_AT_ONCE = 256
_NESTED = frozenset([list, dict])


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {quoted(key)} appears twice")
    return record


_CAREFUL = json.JSONDecoder(object_pairs_hook=_without_repeats)
QUICK = json.JSONDecoder()
"""For the logs of tools, which never repeat a key. Looking for that would double the time."""


def parsed_json(text: str, where: str, decoder: json.JSONDecoder = _CAREFUL) -> Any:
    if len(text) > limits.JSON_BRACKETS.most:
        # An empty list is three characters of text, and twenty times that in memory.
        limits.JSON_BRACKETS.check(text.count("[") + text.count("{"), where)
    try:
        return decoder.decode(text)
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
    except ValueError as error:
        problem = str(error).partition(";")[0]
    except RecursionError:
        problem = "it is nested too deeply"
    raise VotesackError(f"{where}: it is not valid JSON ({problem})")


def records_in(
    stream: TextIO, name: str, decoder: json.JSONDecoder = _CAREFUL
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object, after the number of its line."""
    for number, line in enumerate(lines_of(stream, name), 1):
        # Files that were joined have a byte order mark in the middle.
        if text := line.lstrip("\ufeff").strip():
            record = parsed_json(text, f"{name}, line {number}", decoder)
            if not isinstance(record, dict):
                raise VotesackError(f"{name}, line {number}: it should be an object, not {quoted(record)}")
            yield number, record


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
    for lines, records in _alike(records_in(stream, name)):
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
