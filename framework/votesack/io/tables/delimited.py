"""CSV and its relatives. The separator is the one under which the expected titles appear."""

import csv
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import numpy as np
from numpy.typing import NDArray

from votesack.data import limits
from votesack.data.examples import LabelCodes
from votesack.data.sheet import Header
from votesack.data.types import Ints
from votesack.errors import VotesackError
from votesack.io.tables.table import (
    HEADER_WITHIN,
    Block,
    Expected,
    Row,
    RowTable,
    Table,
    lines_of,
    refuse_oversize,
)

# MERGED The quick way through lines without quotes: a short cell's bytes, read as one number, stand for its text.
#
# `csv` would read the same. But selecting among 1,000 members on 100,000 rows then takes four times as long,
# and twice as long with `numpy.loadtxt`; polars is no quicker than that.

# The bytes in the largest number; and by a cell's length, the mask that keeps just its own.
_WORD = 8
_MASKS = np.array([(1 << 8 * length) - 1 for length in range(_WORD + 1)], dtype=np.uint64)
# So many cells nearly always show all the labels.
_FIRST_CELLS = 2048


def are_plain(lines: Sequence[str], header: Header) -> bool:
    """Whether each line is a whole row in ASCII, and none is quoted, empty or a repeat of the header."""
    text = "".join(lines)
    separator = header.separator
    titles = header.titles
    if not text.isascii() or '"' in text or not all(titles):
        return False
    if any(line.lstrip(" ").startswith(titles[0]) for line in lines) and all(
        title in text for title in titles
    ):
        return False
    return all(
        line.count(separator) == len(titles) - 1 and line.lstrip(f"{separator} \t\n") for line in lines
    )


class PlainBlock(Block):
    def __init__(self, lines: Sequence[str], separator: str, first_number: int) -> None:
        self.row_numbers = range(first_number, first_number + len(lines))
        self._text = "".join(lines)
        # Padded, so that a whole word can be read at the last cell.
        self._content = self._text.encode() + bytes(_WORD)
        characters = np.frombuffer(self._content, dtype=np.uint8)
        self._is_end = (characters == ord(separator)) | (characters == ord("\n"))

    @cached_property
    def _ends(self) -> Ints:
        """Rows × columns, as is `_starts`."""
        return np.flatnonzero(self._is_end).reshape(len(self.row_numbers), -1)

    @cached_property
    def _starts(self) -> Ints:
        return np.append(0, self._ends.ravel()[:-1] + 1).reshape(self._ends.shape)

    def codes(self, places: Sequence[int], coder: LabelCodes) -> Ints:
        columns = np.array(places)
        if (pairs := self._pairs()) is not None:
            codes = _coded(pairs.take(columns, axis=1).ravel(), coder)
        else:
            starts = self._starts.take(columns, axis=1).ravel()
            lengths = self._ends.take(columns, axis=1).ravel() - starts
            if lengths.max() > _WORD:
                cells = chain.from_iterable(zip(*map(self.cells, places), strict=True))
                codes = np.fromiter(map(coder.__getitem__, cells), dtype=np.int32)
            else:
                words = np.ndarray((len(self._content) - _WORD + 1,), "<u8", self._content, strides=(1,))
                codes = _coded(words[starts] & _MASKS[lengths], coder)
        return np.ascontiguousarray(codes.reshape(-1, len(places)).T, dtype=coder.dtype)

    def _pairs(self) -> NDArray[np.uint16] | None:
        """Rows × columns: each cell as a number, if none has over two characters. Over twice as quick."""
        inside = ~self._is_end[:-_WORD]
        characters = np.frombuffer(self._content, dtype=np.uint8)[:-_WORD]
        if (inside[2:] & inside[1:-1] & inside[:-2]).any():
            return None
        if inside[0] and (inside[1:] != inside[:-1]).all():
            return characters[::2].astype(np.uint16).reshape(len(self.row_numbers), -1)
        characters = characters * inside
        # At each place, the two characters before it, as far as they are of the same cell.
        pairs = np.zeros(len(inside), dtype=np.uint16)
        pairs[1:] = characters[:-1]
        pairs <<= 8
        pairs[2:] |= characters[:-2] * inside[1:-1]
        return pairs.compress(self._is_end[:-_WORD]).reshape(len(self.row_numbers), -1)

    def cells(self, place: int) -> Sequence[str]:
        spans = zip(self._starts[:, place].tolist(), self._ends[:, place].tolist(), strict=True)
        return [self._text[start:end] for start, end in spans]


def _coded(keys: NDArray[np.unsignedinteger], coder: LabelCodes) -> Ints:
    """Labels are numbered in the order in which they appear."""

    def known(among: NDArray[np.unsignedinteger]) -> tuple[NDArray[np.unsignedinteger], Ints]:
        distinct, first = np.unique(among, return_index=True)
        codes = np.empty(len(distinct), dtype=np.int32)
        for place in np.argsort(first).tolist():
            codes[place] = coder[int(distinct[place]).to_bytes(_WORD, "little").strip(b"\0").decode()]
        return distinct, codes

    distinct, codes = known(keys[:_FIRST_CELLS])
    if (highest := int(keys.max())) < 2**16:
        table = np.full(highest + 1, -2, dtype=np.int32)
        table[distinct] = codes
        if (found := table.take(keys.astype(np.intp))).min() > -2:
            return found
    distinct, codes = known(keys)
    return codes[np.searchsorted(distinct, keys)]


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
