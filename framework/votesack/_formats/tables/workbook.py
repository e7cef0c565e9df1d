"""Excel workbooks. The table is on the sheet whose header has the most of the expected titles."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from votesack._data import limits
from votesack._data.sheet import Header
from votesack._data.text import to_text
from votesack._formats.tables.columns import ColumnTable
from votesack._formats.tables.table import HEADER_WITHIN, Expected, Table
from votesack._plugin.errors import VotesackError, listed, printable, quoted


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
