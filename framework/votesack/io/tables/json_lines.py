"""JSON Lines, or a JSON array: an object for each row, whose keys are the titles."""

import io
import json
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, TextIO, cast

from votesack.data import limits
from votesack.data.sheet import Header
from votesack.data.text import fold, one_value, words
from votesack.errors import VotesackError, quoted
from votesack.io.files import parsed_json, record_in
from votesack.io.tables.table import HEADER_WITHIN, ColumnTable, Expected, Table, lines_of, refuse_oversize

SUFFIXES = (".jsonl", ".ndjson")
# Enough to spread the work for each key. A record with lists or objects may be huge, and so waits for none.
_ROWS_AT_ONCE = 256
_NESTED = frozenset([list, dict])
_ARRAY = re.compile(rb"(\xef\xbb\xbf)?\s*\[\s*[{\]]")
DECISION = "decision"
"""The key that each line of a log of decisions has."""
# In a torn line, so many places are tried for the start of a whole one.
_MOST_STARTS = 200

_log = logging.getLogger("votesack")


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


def _records(stream: TextIO, size: int, name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each after its line's number, or its place in the array. Either form may have either name."""
    if not _ARRAY.match(cast(io.BufferedReader, stream.buffer).peek(1024)):
        yield from _lines(stream, name)
        return
    limits.JSON_BYTES.check(size, name)
    for number, record in enumerate(parsed_json(stream.read(), name, unique_keys=True), 1):
        if not isinstance(record, dict):
            raise VotesackError(f"{name}, row {number}: it should be an object, not {quoted(record)}")
        yield number, record


def _lines(stream: TextIO, name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """A crash may tear a log's line, which must not cost the others. In any other table, it is an error."""
    torn: list[VotesackError] = []
    is_log = None
    for number, line in enumerate(lines_of(stream, name, refuses_nul=False), 1):
        try:
            record = record_in(line, f"{name}, line {number}", unique_keys=True)
        except VotesackError as error:
            torn.append(error.with_traceback(None))
            record = _decision_at_the_end(line)
        if record is not None and is_log is None:
            is_log = _is_decision(record)
        if torn and (is_log is False or (is_log is None and len(torn) > HEADER_WITHIN)):
            raise torn[0]
        if record is not None:
            yield number, record
    if torn and not is_log:
        raise torn[0]
    if torn:
        _log.warning("%s of the log's lines are torn, and left out. The first: %s", f"{len(torn):,}", torn[0])


def _decision_at_the_end(line: str) -> dict[str, Any] | None:
    """A torn line has no line end, so the next may follow on it."""
    for start in islice(re.finditer('{"', line), _MOST_STARTS):
        with suppress(ValueError, RecursionError):
            if _is_decision(record := json.loads(line[start.start() :])):
                return dict(record)
    return None


def _is_decision(record: dict[str, Any]) -> bool:
    return isinstance(decision := record.get(DECISION), dict) and {"time", "asked"} <= decision.keys()


def from_json_lines(stream: TextIO, path: Path, size: int, name: str, expected: Expected) -> Table:
    # Unlike CSV, the table is held whole, since a column may first appear in the last row.
    held = replace(expected, limit=limits.JSON_CELLS, counts_cells=True)
    refuse_oversize(path, size, name, held, 1)
    columns: dict[str, list[Any]] = {}
    titles: dict[str, str] = {}
    first_spellings: dict[str, str] = {}
    numbers: list[int] = []
    for lines, records in _alike(_records(stream, size, name)):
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
