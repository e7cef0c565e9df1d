"""Data frames, Arrow tables and mappings of columns."""

import json
import subprocess
import sys
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from votesack.data import limits
from votesack.data.sheet import Header
from votesack.data.text import fold, to_text, words
from votesack.errors import VotesackError, listed, printable, quoted
from votesack.io.tables.table import HEADER_WITHIN, ColumnTable, Expected, Table

Named: TypeAlias = list[tuple[Any, Any]]


def from_frame(frame: Any, expected: Expected, name: str | None = None) -> Table:
    name, indexed = name or f"the {expected.what} table", []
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
    return ColumnTable(header, [values for _, values in columns], whole=expected.whole)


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


def _aligned(columns: Named, name: str) -> Named:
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


def _reindexed(columns: Named, series: Mapping[Any, Any], keys: Any, whose: str, name: str) -> Named:
    for title, values in series.items():
        if not values.index.is_unique or len(values) != len(keys) or set(values.index) != set(keys):
            raise VotesackError(
                f"{name}: the index of {quoted(title)} does not match {whose}; to join by position, "
                f"pass its .values"
            )
    return [(title, values.reindex(keys).array if title in series else values) for title, values in columns]


# MERGED Parquet files.

_TRIAL_READ = "import sys, polars; polars.scan_parquet(sys.stdin.buffer).collect()"


def from_parquet(path: Path, name: str, expected: Expected) -> Table:
    import polars as pl

    try:
        # An open file, so that polars never takes the name for a pattern or an address.
        with path.open("rb") as stream:
            scan = pl.scan_parquet(stream)
            titles = scan.collect_schema().names()
            expected.check(scan.select(pl.len()).collect().item(), len(titles), name)
            # A damaged page can make polars abort, so another process reads the pages first.
            stream.seek(0)
            trial = subprocess.run(
                [sys.executable, "-P", "-c", _TRIAL_READ], stdin=stream, capture_output=True
            )
            if trial.returncode:
                raise VotesackError(
                    f"{name}: it is not a readable Parquet file; its data is damaged or too large"
                )
            table = from_frame(scan.collect(), expected, name)
            stream.seek(0)
            indexes = _index_columns(pl.read_parquet_metadata(stream).get("pandas", "{}"))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise VotesackError(f"{name}: it is not a readable Parquet file ({printable(str(error))})") from None
    table.header.index = {place for place, title in enumerate(titles) if title in indexes}
    return table


def _index_columns(pandas_note: str) -> list[Any]:
    try:
        return list(json.loads(pandas_note)["index_columns"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return []


# MERGED Excel workbooks. The table is on the sheet whose header has the most of the expected titles.


def from_workbook(path: Path, name: str, expected: Expected) -> Table:
    with _opened(path, name, values=True) as book:
        title, start = _find_table(book, name, expected)
        source = f"{name}, sheet {quoted(title)}"
        cells, unsure = _cells(book[title], start, source)
    if unsure:
        with _opened(path, name, values=False) as book:
            for cell in _each_cell(book[title], start):
                if cell.data_type == "f" and (cell.row, cell.column) in unsure:
                    raise VotesackError(
                        f"{source}, row {cell.row}, column {cell.column_letter}: its formula has no stored "
                        "value; open the workbook in a spreadsheet and save it"
                    )
    last, width = (max(place) for place in zip(*cells, strict=True))
    limits.SHEET_CELLS.check(last * width, name)
    expected.check(last - start, width, source)
    columns = [[cells.get((row, column)) for row in range(start, last + 1)] for column in range(1, width + 1)]
    header = Header(source, [to_text(column[0]) for column in columns])
    return ColumnTable(header, [column[1:] for column in columns], start + 1)


@contextmanager
def _opened(path: Path, name: str, *, values: bool) -> Iterator[Any]:
    from openpyxl import load_workbook

    with path.open("rb") as stream, warnings.catch_warnings(action="ignore", category=UserWarning):
        try:
            limits.WORKBOOK_BYTES.check(
                sum(part.file_size for part in zipfile.ZipFile(stream).infolist()), name
            )
            yield load_workbook(stream, read_only=True, data_only=values, keep_links=False)
        except (VotesackError, MemoryError):
            raise
        except Exception as error:
            # Damage surfaces as whatever the zip, XML or cell parser happens to raise.
            raise VotesackError(
                f"{name}: it is not a readable xlsx workbook ({printable(str(error))})"
            ) from None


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
