"""A log on disk."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from votesack._data import limits
from votesack._data.reading import Reading
from votesack._data.sheet import Sheet
from votesack._data.text import words
from votesack._formats.guessed_members import members_in
from votesack._formats.json_text import parsed_json, records_in
from votesack._formats.reading import reading
from votesack._formats.tables.lines import lines_of, refuse_oversize
from votesack._formats.tables.opening import open_table
from votesack._formats.tables.table import Expected
from votesack._formats.unpacking import open_text, plain_name, unpacked_size, zip_parts
from votesack._interfaces.reader import LogFile
from votesack._plugin.errors import printable, quoted

_RECORDS = Expected("answers", (), limits.LOGGED_ANSWERS)
# More characters than any file has blanks before its first bracket.
_OPENING = 1024
# Counting a file's lines takes a tenth as long as reading it, so only a long one is counted ahead.
_LINES_BEFORE_COUNTING = 100_000


class DiskFile(LogFile):
    def __init__(self, path: Path) -> None:
        self.path, self.place, self.notes = path, "", []
        self.stem, self.suffix = plain_name(path).stem, plain_name(path).suffix.lower()
        self._name = printable(str(path))
        self.wanted: set[tuple[str, str]] = set()
        self.offered: set[tuple[str, str]] = set()
        """Both hold an option and a name, from `offers`."""

    @cached_property
    def _size(self) -> int:
        return unpacked_size(self.path, self._name)

    @cached_property
    def _document(self) -> Any:
        with reading(self.path), open_text(self.path) as stream:
            limits.JSON_BYTES.check(self._size, self._name)
            return parsed_json(stream.read(), self._name)

    def document(self) -> Any:
        return self._document

    def records(self) -> Iterator[dict[str, Any]]:
        with reading(self.path), open_text(self.path) as stream:
            size, is_array = self._size, stream.read(_OPENING).lstrip().startswith("[")
            stream.seek(0)
            if is_array:
                yield from self._items()
            numbered = () if is_array else records_in(lines_of(stream, self._name), self._name)
            for count, (number, record) in enumerate(numbered):
                if count == _LINES_BEFORE_COUNTING:
                    refuse_oversize(self.path, size, self._name, _RECORDS, 1)
                self.place = f"line {number}"
                yield record
        self.place = ""

    def _items(self) -> Iterator[dict[str, Any]]:
        for number, item in enumerate(self._document, 1):
            self.place = f"item {number}"
            if not isinstance(item, dict):
                raise self.mistake(f"it should be an object, not {quoted(item)}")
            yield item

    def parts(self, wanted: Callable[[str], bool]) -> Iterator[Any]:
        with reading(self.path):
            for title, content in zip_parts(self.path, self._name, wanted):
                self.place = title
                yield parsed_json(content.decode(), self.where)
        self.place = ""

    def table(self, titles: Iterable[str]) -> Sheet:
        with open_table(self.path, _expecting(titles)) as table:
            return table.sheet()

    def header(self, titles: Iterable[str]) -> list[str]:
        with open_table(self.path, _expecting(titles)) as table:
            return table.header.titles

    def answer_columns(self) -> list[str]:
        return members_in(self.path, Reading(), may_be_scored=True)[0]

    def offers(self, option: str, wanted: Collection[str], names: Collection[str]) -> bool:
        self.wanted.update((option, name) for name in wanted)
        self.offered.update((option, name) for name in names)
        return super().offers(option, wanted, names)

    def beside(self, name: str) -> LogFile | None:
        path = self.path.with_name(name)
        return DiskFile(path) if path.is_file() else None


def _expecting(titles: Iterable[str]) -> Expected:
    known = set(titles)
    return Expected("votes", known, limits.LOGGED_CELLS, whole=set(map(words, known)))
