"""Loads the tables whose cells have types: frames, mappings of columns, Parquet, workbooks and JSON."""

import io
import json
import logging
import re
import subprocess
import sys
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby, islice
from typing import Any, BinaryIO, TextIO, TypeAlias, cast

import numpy as np

from votesack.data import limits
from votesack.data.sheet import HEADER_WITHIN, Expected, Header
from votesack.data.text import fold, one_value, to_text, words
from votesack.errors import VotesackError, listed, printable, quoted
from votesack.io.files import UserFile, digest_of_stream, parsed_json, record_in

Loaded: TypeAlias = tuple[Header, Sequence[Any], Sequence[int]]
"""A header, the columns as their library holds them, and each row's number as its author sees it."""
_Named: TypeAlias = list[tuple[Any, Any]]

SUFFIXES = (".jsonl", ".ndjson")
"""The suffixes of files in JSON Lines."""
DECISION = "decision"
"""The key that each line of a log of decisions has."""
_TRIAL_READ = [sys.executable, "-Pc", "import sys, polars; polars.scan_parquet(sys.stdin.buffer).collect()"]
# Enough records to spread the work for each key.
_ROWS_AT_ONCE = 256
_NESTED = frozenset([list, dict])
_ARRAY = re.compile(rb"(\xef\xbb\xbf)?\s*\[\s*[{\]]")
# In a torn line, so many places are tried for the start of a whole one.
_MOST_STARTS = 200

_sound_files: set[str] = set()
_log = logging.getLogger("votesack")


def from_frame(frame: Any, expected: Expected, name: str | None = None) -> Loaded:
    """A data frame, an Arrow table or a mapping of columns."""
    name = name or f"the {expected.what} table"
    indexed = []
    if isinstance(frame, Mapping):
        given = [(title, _sequence(values, title, name, expected)) for title, values in frame.items()]
        columns = _aligned(given, name)
    elif hasattr(frame, "iloc") and hasattr(frame, "columns"):
        # pandas: a named index, such as the members' names, is a column too.
        indexed = [title for title in frame.index.names if title is not None and title not in frame.columns]
        columns = [*((title, frame.index.get_level_values(title)) for title in indexed), *frame.items()]
    elif hasattr(frame, "get_columns"):
        columns = [(values.name, values) for values in frame.get_columns()]
    elif hasattr(frame, "column_names") and hasattr(frame, "columns"):
        columns = list(zip(frame.column_names, frame.columns, strict=True))
    else:
        raise VotesackError(
            f"{expected.what}: should be a path, a pandas or polars frame, or a mapping of columns, "
            f"not {type(frame).__name__}"
        )
    if not columns:
        raise VotesackError(f"{name}: there are no columns")
    first, length = columns[0][0], len(columns[0][1])
    for title, values in columns:
        if len(values) != length:
            raise VotesackError(
                f"{name}: the column {quoted(title)} has {len(values)} rows but {quoted(first)} has {length}"
            )
    expected.check(length, len(columns), name)
    header = Header(name, [to_text(title) for title, _ in columns])
    header.index = set(range(len(indexed)))
    return header, [values for _, values in columns], range(1, length + 1)


def values_of(cells: Any) -> Any:
    """A column's cells to iterate over, from pandas, polars, pyarrow, numpy or any sequence."""
    if hasattr(cells, "iloc"):
        return cells.array
    if hasattr(cells, "to_pylist"):
        return cells.to_pylist()
    # Python's lists would take ten times the memory of the vectors in an array.
    return cells.to_numpy() if hasattr(cells, "to_numpy") and cells.dtype.is_nested() else cells


def _sequence(values: Any, title: object, name: str, expected: Expected) -> Any:
    if isinstance(values, str | bytes | Mapping | set | frozenset) or not hasattr(values, "__iter__"):
        raise VotesackError(f"{name}: the column {quoted(title)} should be a sequence, not {quoted(values)}")
    if getattr(values, "ndim", 1) == 2 and words(to_text(title)) in expected.whole:
        return list(np.asarray(values))
    if getattr(values, "ndim", 1) != 1:
        raise VotesackError(f"{name}: the column {quoted(title)} should have one dimension")
    if hasattr(values, "isna") or hasattr(values, "is_null"):
        return values
    return np.asanyarray(values) if hasattr(values, "__array__") else list(values)


def _aligned(columns: _Named, name: str) -> _Named:
    """pandas Series are joined by their index, never by position."""
    series = {title: values for title, values in columns if hasattr(values, "iloc")}
    names = next((values for title, values in columns if fold(to_text(title)) == "name"), None)
    if names is not None and not hasattr(names, "iloc"):
        # Beside a plain list of names, an index of text can only be meant as those names.
        by_name = {
            title: values for title, values in series.items() if values.index.inferred_type == "string"
        }
        if by_name:
            return _aligned(_reindexed(columns, by_name, list(names), "the column 'name'", name), name)
    if not series:
        return columns
    first, index = next((title, values.index) for title, values in series.items())
    odd = {title: values for title, values in series.items() if not values.index.equals(index)}
    if odd and len(series) < len(columns):
        raise VotesackError(
            f"{name}: {quoted(first)} and {listed(odd)} have different indexes, and other columns have none; "
            "give them all one index, or none"
        )
    return _reindexed(columns, odd, index, f"that of {quoted(first)}", name)


def _reindexed(columns: _Named, series: Mapping[Any, Any], keys: Any, whose: str, name: str) -> _Named:
    for title, values in series.items():
        if not values.index.is_unique or len(values) != len(keys) or set(values.index) != set(keys):
            raise VotesackError(
                f"{name}: the index of {quoted(title)} does not match {whose}; to join by position, "
                f"pass its .values"
            )
    return [(title, values.reindex(keys).array if title in series else values) for title, values in columns]


def from_parquet(file: UserFile, stream: BinaryIO, expected: Expected) -> Loaded:
    import polars as pl

    unreadable = f"{file.name}: it is not a readable Parquet file"
    try:
        # An open file, so that polars never takes the name for a pattern or an address.
        scan = pl.scan_parquet(stream)
        titles = scan.collect_schema().names()
        expected.check(scan.select(pl.len()).collect().item(), len(titles), file.name)
        if not _survives_trial(stream):
            raise VotesackError(f"{unreadable}; its data is damaged or too large")
        header, columns, row_numbers = from_frame(scan.collect(), expected, file.name)
        stream.seek(0)
        pandas_note = pl.read_parquet_metadata(stream).get("pandas", "{}")
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise VotesackError(f"{unreadable} ({printable(str(error))})") from None
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        indexes = list(json.loads(pandas_note)["index_columns"])
        header.index = {place for place, title in enumerate(titles) if title in indexes}
    return header, columns, row_numbers


def _survives_trial(stream: BinaryIO) -> bool:
    """A damaged page can make polars abort, so another process reads the pages first: once for each file."""
    if (digest := digest_of_stream(stream)) not in _sound_files:
        stream.seek(0)
        if subprocess.run(_TRIAL_READ, stdin=stream, capture_output=True).returncode:
            return False
        _sound_files.add(digest)
    return True


def from_workbook(file: UserFile, stream: BinaryIO, expected: Expected) -> Loaded:
    """The table on the sheet whose header has the most of the expected titles."""
    from openpyxl import load_workbook

    with file.unzipping("xlsx workbook"), warnings.catch_warnings(action="ignore", category=UserWarning):
        parts = zipfile.ZipFile(stream).infolist()
        limits.WORKBOOK_BYTES.check(sum(part.file_size for part in parts), file.name)
        book = load_workbook(stream, read_only=True, data_only=True, keep_links=False)
        title, start = _find_table(book, file.name, expected)
        source = f"{file.name}, sheet {quoted(title)}"
        cells, unsure = _cells(book[title], start, source)
        if unsure:
            with_formulas = load_workbook(stream, read_only=True, keep_links=False)
            for cell in _each_cell(with_formulas[title], start):
                if cell.data_type == "f" and (cell.row, cell.column) in unsure:
                    raise VotesackError(
                        f"{source}, row {cell.row}, column {cell.column_letter}: its formula has no stored "
                        "value; open the workbook in a spreadsheet and save it"
                    )
    last, width = (max(place) for place in zip(*cells, strict=True))
    limits.SHEET_CELLS.check(last * width, file.name)
    expected.check(last - start, width, source)
    columns = [[cells.get((row, column)) for row in range(start, last + 1)] for column in range(1, width + 1)]
    header = Header(source, [to_text(column[0]) for column in columns])
    return header, [column[1:] for column in columns], range(start + 1, last + 1)


BINARY_LOADERS = {
    ".parquet": from_parquet,
    ".pq": from_parquet,
    ".xlsx": from_workbook,
    ".xlsm": from_workbook,
}


def _find_table(book: Any, name: str, expected: Expected) -> tuple[str, int]:
    """The sheet's title, and the header's row."""
    headers = {}
    for sheet in book.worksheets:
        # The stated range is often wrong, or reaches to a far cell that is only coloured.
        sheet.reset_dimensions()
        rows = enumerate(islice(sheet.iter_rows(values_only=True), HEADER_WITHIN), 1)
        texts = ((number, [to_text(value) for value in row if value is not None]) for number, row in rows)
        if ranks := [(expected.matches(row), -number) for number, row in texts if row]:
            headers[sheet.title] = max(ranks)
    if not headers:
        raise VotesackError(f"{name}: the workbook is empty")
    most = max(matches for matches, _ in headers.values())
    title, *rivals = (title for title, (matches, _) in headers.items() if matches == most)
    if rivals and most:
        raise VotesackError(f"{name}: the sheets {listed([title, *rivals])} each hold such a table; keep one")
    return title, -headers[title][1]


def _each_cell(sheet: Any, start: int) -> Iterator[Any]:
    sheet.reset_dimensions()
    return (cell for row in sheet.iter_rows(min_row=start) for cell in row if hasattr(cell, "row"))


def _cells(sheet: Any, start: int, source: str) -> tuple[dict[tuple[int, int], Any], set[tuple[int, int]]]:
    """The values by row and column, and the cells that exist without one, as an unsaved formula does."""
    cells, unsure = {}, set()
    for cell in _each_cell(sheet, start):
        if cell.data_type == "e":
            raise VotesackError(
                f"{source}, row {cell.row}, column {cell.column_letter}: it holds a formula's error, "
                f"{printable(str(cell.value))}; fix or clear it"
            )
        if cell.value is not None:
            cells[cell.row, cell.column] = cell.value
        elif cell.data_type == "n":
            unsure.add((cell.row, cell.column))
    return cells, unsure


def from_json(file: UserFile, stream: TextIO, expected: Expected) -> Loaded:
    """JSON Lines, or a JSON array: an object for each row, whose keys are the titles."""
    # Unlike CSV, the table is held whole, since a column may first appear in the last row.
    held = replace(expected, limit=limits.JSON_CELLS, counts_cells=True)
    file.refuse_oversize(held, 1)
    columns: dict[str, list[Any]] = {}
    titles: dict[str, str] = {}
    first_spellings: dict[str, str] = {}
    numbers: list[int] = []
    for lines, records in _batches(_records(file, stream), expected):
        row = len(numbers)
        for key in records[0]:
            if key not in titles:
                first = first_spellings.setdefault(fold(key), key)
                # Two spellings are one column, unless they stand side by side.
                titles[key] = key if first in records[0] else first
                columns.setdefault(titles[key], [])
            cells = columns[titles[key]]
            if len(cells) > row:
                raise VotesackError(f"{file.name}, line {lines[0]}: the key {quoted(key)} appears twice")
            if len(cells) < row:
                held.check(row, len(columns), file.name)
                cells += [None] * (row - len(cells))
            cells += [record[key] for record in records]
        numbers += lines
        held.check(len(numbers), len(columns), file.name)
        expected.check(len(numbers), len(columns), file.name)
        if not row:
            file.refuse_oversize(expected, len(columns))
            file.refuse_oversize(held, len(columns))
    if not columns:
        raise VotesackError(f"{file.name}: the file is empty")
    for cells in columns.values():
        cells += [None] * (len(numbers) - len(cells))
    return Header(file.name, list(columns)), list(columns.values()), numbers


def _batches(numbered: Iterator[tuple[int, dict[str, Any]]], expected: Expected) -> Iterator[tuple[Any, ...]]:
    """Neighbouring records with the same keys, which can be taken column by column, after their lines."""
    flat = ((number, _flat(record, expected)) for number, record in numbered)
    for _, alike in groupby(flat, key=lambda entry: entry[1].keys()):
        while batch := list(islice(alike, _ROWS_AT_ONCE)):
            yield tuple(zip(*batch, strict=True))


def _flat(record: dict[str, Any], expected: Expected) -> dict[str, Any]:
    """The record less unwanted lists and objects, which may be huge. A list of one value is that value."""
    if _NESTED.isdisjoint(map(type, record.values())):
        return record
    for key, value in record.items():
        if type(value) in _NESTED and words(key) not in expected.whole:
            try:
                record[key] = one_value(value)
            except TypeError:
                record[key] = _outline(quoted(value))
    return record


@dataclass(frozen=True, slots=True)
class _Outline:
    """In place of a list or an object, where the column cannot use one: just enough of it for a message."""

    text: str

    def __repr__(self) -> str:
        return self.text


# Such cells tend to repeat, and then share one object.
_outline = lru_cache(maxsize=1024)(_Outline)


def _records(file: UserFile, stream: TextIO) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each record after its line's number, or its place in the array. The suffix does not say which."""
    if not _ARRAY.match(cast(io.BufferedReader, stream.buffer).peek(1024)):
        yield from _lines(file, stream)
        return
    limits.JSON_BYTES.check(file.size, file.name)
    for number, record in enumerate(parsed_json(stream.read(), file.name, unique_keys=True), 1):
        if not isinstance(record, dict):
            raise VotesackError(f"{file.name}, row {number}: it should be an object, not {quoted(record)}")
        yield number, record


def _lines(file: UserFile, stream: TextIO) -> Iterator[tuple[int, dict[str, Any]]]:
    """A crash may tear a log's line, which must not cost the others. In any other table, it is an error."""
    torn: list[VotesackError] = []
    is_log = None
    for number, line in enumerate(file.lines(stream, refuses_nul=False), 1):
        try:
            record = record_in(line, f"{file.name}, line {number}", unique_keys=True)
        except VotesackError as error:
            torn.append(error.with_traceback(None))
            record = _decision_at_the_end(line)
        if record is not None and is_log is None:
            is_log = _is_decision(record)
        if torn and (is_log is False or (is_log is None and len(torn) > HEADER_WITHIN)):
            raise torn[0]
        if record is not None:
            yield number, with_seconds(record) if is_log else record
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


def with_seconds(line: dict[str, Any]) -> dict[str, Any]:
    """A log's line with the time of each call, which it keeps with the decision, as `NAME_seconds`."""
    calls = line[DECISION].get("seconds") if _is_decision(line) else None
    return line | {f"{name}_seconds": calls[name] for name in calls} if isinstance(calls, dict) else line


def _is_decision(record: dict[str, Any]) -> bool:
    return isinstance(decision := record.get(DECISION), dict) and {"time", "asked"} <= decision.keys()
