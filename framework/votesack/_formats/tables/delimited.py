"""CSV and its relatives. The separator is the one under which the expected titles appear."""

import csv
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from votesack._data import limits
from votesack._data.sheet import Header
from votesack._formats.tables.lines import lines_of, refuse_oversize
from votesack._formats.tables.plain import PlainBlock, are_plain
from votesack._formats.tables.rows import Row, RowTable
from votesack._formats.tables.table import HEADER_WITHIN, Block, Expected, Table
from votesack._plugin.errors import VotesackError

# Enough to spread the cost of each call to numpy, and few enough for its arrays to stay in the cache.
_CHARACTERS_AT_ONCE = 200_000
_SEPARATORS = ",;\t|"
_FIELD_LIMIT_LOCK = threading.Lock()


def from_text(stream: TextIO, path: Path, size: int, name: str, expected: Expected) -> Table:
    lines = lines_of(stream, name)
    opening = list(islice(lines, HEADER_WITHIN))
    if not any(map(str.strip, opening)):
        raise VotesackError(f"{name}: the file is empty")
    start, separator = _find_header(opening, expected)
    lines = chain(opening[start:], lines)
    _, titles = next(_rows(lines, separator, start + 1, name))
    refuse_oversize(path, size, name, expected, len(titles))
    # A quoted title may span lines.
    first_number = start + 2 + "".join(titles).count("\n")
    return _TextTable(Header(name, titles, separator), lines, first_number, expected)


@dataclass
class _TextTable(Table):
    header: Header
    lines: Iterator[str]
    """Those below the header."""
    first_number: int
    expected: Expected

    def blocks(self, *, keep_empty: bool = False) -> Iterator[Block]:
        """Plain blocks for as long as the lines allow it, and `csv` from then on."""
        header = self.header
        read = 0
        while (chunk := _chunk(self.lines)) and are_plain(chunk, header):
            self.expected.check(read + len(chunk), len(header.titles), header.source)
            yield PlainBlock(chunk, header.separator, self.first_number + read)
            read += len(chunk)
        rows = _rows(chain(chunk, self.lines), header.separator, self.first_number + read, header.source)
        yield from RowTable(header, self._within_limit(rows, read)).blocks(keep_empty=keep_empty)

    def _within_limit(self, rows: Iterator[Row], read: int) -> Iterator[Row]:
        width = len(self.header.titles)
        most = self.expected.most_rows(width)
        yield from islice(rows, most - read)
        if any(any(cells) for _, cells in rows):
            self.expected.check(most + 1, width, self.header.source)


def _chunk(lines: Iterator[str]) -> list[str]:
    chunk = []
    length = 0
    for line in lines:
        chunk.append(line)
        if (length := length + len(line)) > _CHARACTERS_AT_ONCE:
            break
    return chunk


@contextmanager
def _long_cells_allowed() -> Iterator[None]:
    """A model's answer can pass csv's cap of 128 kB a cell. The cap is a setting of the whole process, so it
    is lifted briefly, and by one thread at a time."""
    with _FIELD_LIMIT_LOCK:
        previous = csv.field_size_limit()
        try:
            csv.field_size_limit(max(previous, limits.LINE_LENGTH.most))
            yield
        finally:
            csv.field_size_limit(previous)


def _find_header(opening: list[str], expected: Expected) -> tuple[int, str]:
    """The header's line and the separator. With no expected title in sight, the first widest row."""
    best = (0, ",")
    best_rank = (-1, 0, 0)
    for separator in _SEPARATORS:
        reader = csv.reader(opening, delimiter=separator, skipinitialspace=True)
        start = 0
        with _long_cells_allowed(), suppress(csv.Error):
            for cells in reader:
                matches = expected.matches(cells)
                rank = (matches, -start, len(cells)) if matches else (0, len(cells), -start)
                if rank > best_rank:
                    best = (start, separator)
                    best_rank = rank
                start = reader.line_num
    return best


def _rows(lines: Iterable[str], separator: str, number: int, name: str) -> Iterator[Row]:
    """Each row with the number of its first line. The first of `lines` has the `number`."""
    row_lines: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line

    source = remembered()
    # Strict, or one unclosed quote would swallow the rows after it.
    reader = csv.reader(source, delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        try:
            cells = next(reader, None)
        except csv.Error:
            cells = _parse_again(row_lines, source, separator, f"{name}, row {number}")
        if cells is None:
            return
        if separator == "\t" and len(row_lines) > 1 and _are_whole_rows(cells):
            raise VotesackError(
                f"{name}, row {number}: a quote joins it with the rows up to {number + len(row_lines) - 1}; "
                "remove it, or save the table with commas"
            )
        yield number, cells
        number += len(row_lines)
        row_lines.clear()


def _parse_again(row_lines: list[str], source: Iterator[str], separator: str, where: str) -> list[str]:
    """A row that the strict parser refused. Only long cells, and spaces after a closing quote, are forgiven.

    Reading from `source` adds the rest of the row to `row_lines`.
    """
    try:
        with _long_cells_allowed():
            whole_row = chain(row_lines.copy(), source)
            cells = next(csv.reader(whole_row, delimiter=separator, skipinitialspace=True))
            trimmed = (re.sub(f'" +(?=[\\n{separator}])', '"', line) for line in row_lines)
            next(csv.reader(trimmed, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise VotesackError(f"{where}: a quote is misplaced or never closed ({error})") from None
    return cells


def _are_whole_rows(cells: list[str]) -> bool:
    """Tab-separated files are often written without quoting, so that a quote in an answer swallows rows."""
    return len(cells) > 1 and {line.count("\t") for line in "\t".join(cells).split("\n")} == {len(cells) - 1}
