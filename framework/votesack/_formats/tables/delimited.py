"""CSV and its relatives. The separator is the one under which the expected titles appear."""

import importlib.util
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from votesack._data import limits
from votesack._data.sheet import Header
from votesack._formats.tables.lines import lines_of, refuse_oversize
from votesack._formats.tables.plain import PlainBlock
from votesack._formats.tables.rows import Row, RowTable
from votesack._formats.tables.table import HEADER_WITHIN, Block, Expected, Table
from votesack._plugin.errors import VotesackError

_CHARACTERS_AT_ONCE = 200_000
_SEPARATORS = ",;\t|"


@cache
def _parser() -> Any:
    """A private copy of the csv module's parser. Its cap of 128 kB a cell, which a model's answer can pass,
    is otherwise a setting of the whole process."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None
    assert spec.loader is not None
    parser = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parser)
    parser.field_size_limit(limits.LINE_LENGTH.most)
    return parser


def _reader(lines: Iterable[str], separator: str, *, strict: bool = False) -> Any:
    return _parser().reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def from_text(stream: TextIO, path: Path, size: int, name: str, expected: Expected) -> Table:
    lines = lines_of(stream, name)
    opening = list(islice(lines, HEADER_WITHIN))
    if not any(map(str.strip, opening)):
        raise VotesackError(f"{name}: the file is empty")
    start, separator = _find_header(opening, expected)
    rest = _Counted(chain(opening[start:], lines), start)
    _, titles = next(_rows(rest, separator, start, name))
    refuse_oversize(path, size, name, expected, len(titles))
    return _TextTable(Header(name, titles, separator), rest, expected)


class _Counted(Iterator[str]):
    def __init__(self, lines: Iterator[str], read: int) -> None:
        self.lines, self.read = lines, read

    def __next__(self) -> str:
        self.read += 1
        return next(self.lines)


class _TextTable(Table):
    def __init__(self, header: Header, rest: _Counted, expected: Expected) -> None:
        self.header, self._rest, self._expected = header, rest, expected

    def blocks(self, *, keep_empty: bool = False) -> Iterator[Block]:
        """Plain blocks for as long as the lines allow it, and the csv parser from then on."""
        header, lines, read, rows = self.header, self._rest.lines, self._rest.read, 0
        width = len(header.titles)
        while chunk := _chunk(lines):
            if not (block := PlainBlock.of(chunk, header.separator, header, read + 1)):
                parsed = _rows(chain(chunk, lines), header.separator, read, header.source)
                counted = _counted(parsed, header.source, self._expected, width, rows)
                yield from RowTable(header, counted).blocks(keep_empty=keep_empty)
                return
            read, rows = read + len(chunk), rows + len(chunk)
            self._expected.check(rows, width, header.source)
            yield block


def _chunk(lines: Iterator[str]) -> list[str]:
    chunk, length = [], 0
    for line in lines:
        chunk.append(line)
        if (length := length + len(line)) > _CHARACTERS_AT_ONCE:
            break
    return chunk


def _find_header(opening: list[str], expected: Expected) -> tuple[int, str]:
    """The header's line and the separator. With no expected title in sight, the first widest row."""
    best, best_rank = (0, ","), (-1, 0, 0)
    for separator in _SEPARATORS:
        reader = _reader(opening, separator)
        start = 0
        with suppress(_parser().Error):
            for cells in reader:
                matches = expected.matches(cells)
                rank = (matches, -start, len(cells)) if matches else (0, len(cells), -start)
                if rank > best_rank:
                    best, best_rank = (start, separator), rank
                start = reader.line_num
    return best


def _rows(lines: Iterable[str], separator: str, skipped: int, name: str) -> Iterator[Row]:
    record: list[str] = []

    def recorded() -> Iterator[str]:
        for line in lines:
            record.append(line)
            yield line

    source, number = recorded(), skipped + 1
    # Strict, or one unclosed quote would swallow the rows after it.
    reader = _reader(source, separator, strict=True)
    while True:
        try:
            cells = next(reader, None)
        except _parser().Error:
            try:
                cells = next(_reader(chain(record.copy(), source), separator))
                # Only spaces after a closing quote are forgiven.
                next(
                    _reader(
                        (re.sub(f'" +(?=[\\n{separator}])', '"', line) for line in record),
                        separator,
                        strict=True,
                    )
                )
            except _parser().Error as error:
                raise VotesackError(
                    f"{name}, row {number}: a quote is misplaced or never closed ({error})"
                ) from None
        if cells is None:
            return
        if separator == "\t" and len(record) > 1 and _are_whole_rows(cells):
            raise VotesackError(
                f"{name}, row {number}: a quote joins it with the rows up to "
                f"{number + len(record) - 1}; remove "
                "it, or save the table with commas"
            )
        yield number, cells
        number += len(record)
        record.clear()


def _are_whole_rows(cells: list[str]) -> bool:
    """Tab-separated files are often written without quoting, so that a quote in an answer swallows rows."""
    return len(cells) > 1 and {line.count("\t") for line in "\t".join(cells).split("\n")} == {len(cells) - 1}


def _counted(rows: Iterator[Row], name: str, expected: Expected, width: int, read: int) -> Iterator[Row]:
    most = expected.most_rows(width)
    yield from islice(rows, most - read)
    if any(any(cells) for _, cells in rows):
        expected.check(most + 1, width, name)
