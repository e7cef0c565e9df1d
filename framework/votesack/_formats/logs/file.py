"""A log on disk."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from votesack._data import limits
from votesack._data.reading import Reading
from votesack._data.sheet import Sheet
from votesack._formats.guessed_members import members_in
from votesack._formats.reading import reading
from votesack._formats.tables.json_lines import parsed_json, records_in
from votesack._formats.tables.lines import refuse_oversize
from votesack._formats.tables.opening import open_table
from votesack._formats.tables.table import Expected
from votesack._formats.unpacking import open_text, plain_name, unpacked_size, zip_parts
from votesack._interfaces.reader import LogFile
from votesack._plugin.errors import printable

_RECORDS = Expected("answers", (), limits.LOGGED_ANSWERS)


class DiskFile(LogFile):
    def __init__(self, path: Path) -> None:
        self.path, self.place, self.notes = path, "", []
        self.stem, self.suffix = plain_name(path).stem, plain_name(path).suffix.lower()
        self._name = printable(str(path))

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
            refuse_oversize(self.path, self._size, self._name, _RECORDS, 1)
            for number, record in records_in(stream, self._name):
                self.place = f"line {number}"
                yield record
        self.place = ""

    def parts(self, wanted: Callable[[str], bool]) -> Iterator[Any]:
        with reading(self.path):
            for title, content in zip_parts(self.path, self._name, wanted):
                self.place = title
                yield parsed_json(content.decode(), self.where)
        self.place = ""

    def table(self, titles: Iterable[str]) -> Sheet:
        with open_table(self.path, Expected("votes", set(titles), limits.LOGGED_CELLS)) as table:
            return table.sheet()

    def answer_columns(self) -> list[str]:
        return members_in(self.path, Reading())[0]

    def beside(self, name: str) -> LogFile | None:
        path = self.path.with_name(name)
        return DiskFile(path) if path.is_file() else None
