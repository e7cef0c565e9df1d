"""Excel workbooks. The table is on the sheet whose header has the most of the expected titles."""

import re
import zipfile
import zlib
from pathlib import Path

from votesack._data import limits
from votesack._data.sheet import Header
from votesack._data.text import to_text
from votesack._formats.tables.table import HEADER_WITHIN, Expected, Table
from votesack._plugin.errors import VotesackError, listed, printable, quoted

_CELL_ADDRESS = re.compile(rb"""\br=["']([A-Za-z]{1,7})(\d{1,10})["']""")
_ERROR_CELL = re.compile(rb"""<(?:\w+:)?c\s[^>]{0,200}?\bt=["']e["'][^>]{0,200}>""")


def from_workbook(path: Path, name: str, expected: Expected) -> Table:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        _inspect(path, name)
        with CalamineWorkbook.from_path(str(path)) as book:
            sheets = {
                title: book.get_sheet_by_name(title).to_python(skip_empty_area=False)
                for title in book.sheet_names
            }
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise VotesackError(f"{name}: it is not a readable xlsx workbook ({printable(str(error))})") from None

    headers = {
        title: max(
            (expected.matches([to_text(cell) for cell in row]), -place)
            for place, row in enumerate(rows[:HEADER_WITHIN])
        )
        for title, rows in sheets.items()
        if rows
    }
    if not headers:
        raise VotesackError(f"{name}: the workbook is empty")
    most = max(matches for matches, _ in headers.values())
    title, *rivals = (title for title, (matches, _) in headers.items() if matches == most)
    if rivals and most:
        raise VotesackError(f"{name}: the sheets {listed([title, *rivals])} each hold such a table; keep one")
    start = -headers[title][1]
    titles, *rows = ([to_text(cell) for cell in row] for row in sheets[title][start:])
    source = f"{name}, sheet {quoted(title)}"
    expected.check(len(rows), len(titles), source)
    return Table(Header(source, titles), enumerate(rows, start + 2))


def _inspect(path: Path, name: str) -> None:
    """Refuse what the reader would mishandle: it fills a sheet's whole range, and reads errors as blanks."""
    with zipfile.ZipFile(path) as archive:
        limits.WORKBOOK_BYTES.check(sum(part.file_size for part in archive.infolist()), name)
        for part in archive.namelist():
            if "worksheets/" not in part or not part.endswith(".xml"):
                continue
            content = archive.read(part)
            rows, letters = 0, {b"A"}
            for address in _CELL_ADDRESS.finditer(content):
                rows = max(rows, int(address[2]))
                letters.add(address[1])
            limits.SHEET_CELLS.check(rows * max(map(_column_number, letters)), name)
            if broken := _ERROR_CELL.search(content):
                cell = _CELL_ADDRESS.search(broken[0])
                where = f"row {cell[2].decode()}, column {cell[1].decode()}" if cell else "a cell"
                raise VotesackError(
                    f"{name}, {where}: it holds a formula's error, such as #N/A; fix or clear it"
                )


def _column_number(letters: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(letters.upper()[::-1]))
