"""Opens any source as one kind of table: a header, and a stream of blocks of rows.

CSV and its relatives stream by as text. The separator is the one under which the expected titles appear.
Every other source is loaded whole by `frames`, and keeps its types.
"""

import csv
import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import chain, compress, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from votesack.data import limits
from votesack.data.answer import ABSTAIN, LabelCodes
from votesack.data.sheet import HEADER_WITHIN, Column, Expected, Header, Sheet
from votesack.data.text import clean, fold, words
from votesack.data.types import Ints
from votesack.errors import VotesackError, quoted
from votesack.io import files, frames

_UNREADABLE = (".xls", ".xlsb", ".ods", ".numbers", ".gz", ".zip", ".tar")
_SEPARATORS = ",;\t|"
# Files that were joined repeat their header. Without one of these titles, the row might be real answers.
_KEYS = ("truth", "truth_x", "task", "cost", "accuracy", "prompt")
# Enough to spread the cost of each call to numpy, and few enough for its arrays to stay in the cache.
_PLAIN_CHARACTERS_AT_ONCE = 200_000
_CELLS_AT_ONCE = 200_000
# Cells may be long replies, which most readers only look at.
_CHARACTERS_AT_ONCE = 4_000_000
# The bytes in the largest number; and by a cell's length, the mask that keeps just its own.
_WORD = 8
_MASKS = np.array([(1 << 8 * length) - 1 for length in range(_WORD + 1)], dtype=np.uint64)
# So many cells nearly always show all the labels.
_FIRST_CELLS = 2048
_FIELD_LIMIT_LOCK = threading.Lock()


class Frame(Protocol):
    """A pandas or polars data frame."""

    @property
    def columns(self) -> Any: ...


TableSource: TypeAlias = str | os.PathLike[str] | Frame | Mapping[str, Any]
TruthSource: TypeAlias = TableSource | Sequence[Any] | NDArray[Any]
"""A table of tasks and their truths; or the truths alone, one for each row of the votes."""
_Row: TypeAlias = tuple[int, Sequence[str]]
"""A row's number as its author sees it, and its cells."""


class Block(ABC):
    """Some rows of a table."""

    row_numbers: Sequence[int]
    """As the table's author sees them."""

    @abstractmethod
    def cells(self, place: int) -> Sequence[str]:
        """A column as text."""

    def values(self, place: int) -> Sequence[Any]:
        """A column as the table holds it, which in a frame may be anything."""
        return self.cells(place)

    def codes(self, places: Sequence[int], coder: LabelCodes) -> Ints:
        """These columns as labels: a columns × rows array. New labels are numbered row by row."""
        codes = np.fromiter(map(coder.__getitem__, self._row_by_row(places)), dtype=np.int32)
        return np.ascontiguousarray(codes.reshape(-1, len(places)).T, dtype=coder.dtype)

    def _row_by_row(self, places: Sequence[int]) -> Iterator[str]:
        return chain.from_iterable(zip(*map(self.cells, places), strict=True))


class Table(ABC):
    """An open table, which can be read once."""

    header: Header

    @abstractmethod
    def blocks(self, *, keep_empty: bool = False) -> Iterator[Block]:
        """The rows, less empty ones and repeats of the header. `keep_empty` keeps those with all cells."""

    def sheet(self, *, keep_empty: bool = False) -> Sheet:
        """The whole table at once."""
        columns: list[list[str]] = [[] for _ in self.header.titles]
        row_numbers: list[int] = []
        # Cells tend to repeat, and then share one string.
        shared = dict[str, str]().setdefault
        for block in self.blocks(keep_empty=keep_empty):
            row_numbers.extend(block.row_numbers)
            for place, column in enumerate(columns):
                cells = block.cells(place)
                column += map(shared, cells, cells)
        if not row_numbers and not keep_empty:
            raise self.header.mistake("there are no rows below the header")
        return Sheet(self.header, list(columns), row_numbers)

    @property
    def _key(self) -> int | None:
        """The column by which a repeat of the header is spotted."""
        return next((place for place, title in enumerate(self.header.titles) if fold(title) in _KEYS), None)


@contextmanager
def open_table(source: TableSource, expected: Expected) -> Iterator[Table]:
    """The table in a file, a frame or a mapping. A file's suffix tells its format."""
    if not isinstance(source, str | os.PathLike):
        yield _TypedTable(frames.from_frame(source, expected), expected.whole)
        return
    file = files.UserFile(Path(source))
    with files.reading(file.path), file.open_text() as stream:
        if file.suffix in _UNREADABLE or (file.is_gzipped and file.suffix in frames.BINARY_LOADERS):
            raise VotesackError(
                f"{file.name}: cannot read {file.suffix}{'.gz' * file.is_gzipped} files; "
                "save the table as CSV, JSON, xlsx or Parquet"
            )
        if load := frames.BINARY_LOADERS.get(file.suffix):
            yield _TypedTable(load(file, stream.buffer, expected), expected.whole)
        elif file.suffix in (*frames.SUFFIXES, ".json"):
            yield _TypedTable(frames.from_json(file, stream, expected), expected.whole)
        else:
            table = _TextTable(file.lines(stream), file.name, expected)
            file.refuse_oversize(expected, len(table.header.titles))
            yield table


class _TextTable(Table):
    """CSV or one of its relatives, read line by line."""

    def __init__(self, lines: Iterator[str], name: str, expected: Expected) -> None:
        opening = list(islice(lines, HEADER_WITHIN))
        if not any(map(str.strip, opening)):
            raise VotesackError(f"{name}: the file is empty")
        start, separator = _find_header(opening, expected)
        self._lines = chain(opening[start:], lines)
        _, titles = next(_parsed(self._lines, separator, start + 1, name))
        self.header = Header(name, titles, separator)
        # A quoted title may span lines.
        self._first_number = start + 2 + "".join(titles).count("\n")
        self._expected = expected

    def blocks(self, *, keep_empty: bool = False) -> Iterator[Block]:
        """Plain blocks for as long as the lines allow it, and `csv` from then on."""
        header = self.header
        width = len(header.titles)
        read = 0
        while (chunk := self._chunk()) and _are_plain(chunk, header):
            self._expected.check(read + len(chunk), width, header.source)
            yield _PlainBlock(chunk, header.separator, self._first_number + read)
            read += len(chunk)
        rows = _parsed(chain(chunk, self._lines), header.separator, self._first_number + read, header.source)
        most = self._expected.most_rows(width)
        block, characters = [], 0
        for row in self._evened(islice(rows, most - read), keep_empty):
            block.append(row)
            characters += len("".join(row[1]))
            if len(block) * width >= _CELLS_AT_ONCE or characters > _CHARACTERS_AT_ONCE:
                yield _RowBlock(block)
                block, characters = [], 0
        if any(any(cells) for _, cells in rows):
            self._expected.check(most + 1, width, header.source)
        if block:
            yield _RowBlock(block)

    def _chunk(self) -> list[str]:
        chunk = []
        length = 0
        for line in self._lines:
            chunk.append(line)
            if (length := length + len(line)) > _PLAIN_CHARACTERS_AT_ONCE:
                break
        return chunk

    def _evened(self, rows: Iterable[_Row], keep_empty: bool) -> Iterator[_Row]:
        """The rows that count, each as wide as the header."""
        titles = self.header.titles
        key = self._key
        width = len(titles)
        named = max((place + 1 for place, title in enumerate(titles) if title), default=0)
        for number, cells in rows:
            whole = len(cells) == width
            if key is not None and whole and titles[key] in cells[key] and list(map(clean, cells)) == titles:
                continue
            if not any(map(str.strip, cells)):
                if keep_empty and (len(cells) >= named or named == 1):
                    yield number, [""] * width
            elif whole and named == width:
                yield number, cells
            elif len(cells) < named or any(map(str.strip, cells[named:] if len(cells) > width else ())):
                hint = "; is a separator inside a cell without quotes?" if len(cells) > width else ""
                problem = f"it has {len(cells)} cells but the header has {named}"
                raise self.header.mistake(f"{problem} (it starts with {quoted(cells[0])}){hint}", number)
            else:
                yield number, [*cells, *[""] * width][:width]


@contextmanager
def _long_cells_allowed() -> Iterator[None]:
    """Lift csv's cap of 128 kB a cell. It holds for the whole process, so one thread lifts it, briefly."""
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


def _parsed(lines: Iterable[str], separator: str, number: int, name: str) -> Iterator[_Row]:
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


class _RowBlock(Block):
    """Rows that `csv` has parsed."""

    def __init__(self, rows: list[_Row]) -> None:
        self.row_numbers, self._rows = zip(*rows, strict=True)

    def cells(self, place: int) -> Sequence[str]:
        return list(map(itemgetter(place), self._rows))

    def _row_by_row(self, places: Sequence[int]) -> Iterator[str]:
        picked = map(itemgetter(*places), self._rows)
        return chain.from_iterable(picked) if len(places) > 1 else picked


def _are_plain(lines: Sequence[str], header: Header) -> bool:
    """Whether each line is a whole row in ASCII, and none is quoted, empty or a repeat of the header."""
    text = "".join(lines)
    separator = header.separator
    titles = header.titles
    if not text.isascii() or '"' in text or not all(titles):
        return False
    may_repeat = any(line.lstrip(" ").startswith(titles[0]) for line in lines)
    if may_repeat and all(title in text for title in titles):
        return False
    return all(
        line.count(separator) == len(titles) - 1 and line.lstrip(f"{separator} \t\n") for line in lines
    )


class _PlainBlock(Block):
    """The quick way through lines without quotes: a short cell's bytes are read as one number.

    `csv` would read the same. But selecting among 1,000 members on 100,000 rows then takes four times as
    long, and twice as long with `numpy.loadtxt`; polars is no quicker than that.
    """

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
                return super().codes(places, coder)
            numbers = np.ndarray((len(self._content) - _WORD + 1,), "<u8", self._content, strides=(1,))
            codes = _coded(numbers[starts] & _MASKS[lengths], coder)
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
    """The codes of cells that are given as numbers. New labels are numbered as they appear."""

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


class _TypedTable(Table, Block):
    """A table that was loaded whole, and so is its own only block. A column is converted when first read."""

    def __init__(self, loaded: frames.Loaded, whole: Container[str]) -> None:
        """`whole` is as in `Expected`."""
        self.header, self._given, self._all_numbers = loaded
        self._is_whole = [words(title) in whole for title in self.header.titles]
        self._kept = np.ones(len(self._all_numbers), dtype=bool)
        self._columns: dict[int, Column] = {}
        self._faults: dict[int, str] = {}

    def blocks(self, *, keep_empty: bool = False) -> Iterator[Block]:
        kept = np.full(len(self._all_numbers), keep_empty)
        # Vectors come last: they are slow to spell out, and another column has mostly settled it by then.
        for place in sorted(range(len(self._given)), key=self._is_whole.__getitem__):
            if kept.all():
                break
            kept |= self._column(place).present
        if (key := self._key) is not None:
            repeats = self._column(key).has_text(self.header.titles[key])
            for place, title in enumerate(self.header.titles if repeats.any() else ()):
                repeats &= self._column(place).has_text(title)
            kept &= ~repeats
        self._kept = kept
        self.row_numbers = list(compress(self._all_numbers, kept.tolist()))
        if self.row_numbers:
            yield self

    def sheet(self, *, keep_empty: bool = False) -> Sheet:
        """The whole table at once, with columns that keep their types."""
        if next(self.blocks(keep_empty=keep_empty), None) is None:
            return super().sheet(keep_empty=keep_empty)
        columns: list[Sequence[str]] = list(map(self.cells, range(len(self._given))))
        nested = {}
        for place in self._faults:
            cells = self._given[place]
            # A column that is wanted whole gets Python's own lists and dicts.
            is_wanted = self._is_whole[place] and hasattr(cells, "to_list")
            nested[place] = list(compress(cells.to_list(), self._kept)) if is_wanted else self.values(place)
        return Sheet(self.header, columns, self.row_numbers, nested)

    def cells(self, place: int) -> Column:
        column = self._column(place)
        return column if len(self.row_numbers) == len(column) else column.take(self._kept)

    def values(self, place: int) -> Sequence[Any]:
        return list(compress(frames.values_of(self._given[place]), self._kept.tolist()))

    def codes(self, places: Sequence[int], coder: LabelCodes) -> Ints:
        """Only each column's distinct values are looked up."""
        found: list[Any] = []
        positions = []
        indexes = []
        for turn, place in enumerate(places):
            values, first_rows, index = self.cells(place).factorized()
            if place in self._faults:
                raise VotesackError(f"{self.header.where(place)}: {self._faults[place]}")
            span = slice(len(found), len(found) + len(values))
            indexes.append((span, index.astype(np.int8) if len(values) < 128 else index))
            found += values
            positions.append(first_rows * len(places) + turn)
        row_by_row = np.argsort(np.concatenate(positions))
        entries = row_by_row.tolist()
        before = len(coder.labels)
        codes = np.empty(len(found), dtype=np.int32)
        # Text goes first, so that a typed value finds the label that spells it.
        for is_text, code_of in (True, coder.__getitem__), (False, coder.of_value):
            some = [entry for entry in entries if isinstance(found[entry], str) is is_text]
            codes[some] = list(map(code_of, map(found.__getitem__, some)))
        newest = [code for code in dict.fromkeys(codes[row_by_row].tolist()) if code >= before]
        codes = coder.renumbered(newest)[codes]
        by_column = (np.append(codes[span], ABSTAIN).astype(coder.dtype)[index] for span, index in indexes)
        return np.array(list(by_column))

    def _column(self, place: int) -> Column:
        """A column that nobody reads as labels may hold anything, such as lists or the models themselves."""
        if place not in self._columns:
            try:
                self._columns[place] = Column.of(self._given[place])
            except TypeError as error:
                self._columns[place] = Column.of([str(cell) for cell in self._given[place]])
                self._faults[place] = str(error)
        return self._columns[place]
