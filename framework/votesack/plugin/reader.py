"""The reader interface: is this file mine, and which answers does it hold?"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar

from votesack.data.entries import Entries, Entry, in_columns
from votesack.data.sheet import Sheet
from votesack.errors import VotesackError, printable
from votesack.plugin.registry import Component


class LogFile(ABC):
    """A file as a reader gets it: unpacked, decoded and held to the limits.

    Attributes:
        stem: The name without its suffixes.
        suffix: In lower case and without `.gz`, such as `.jsonl`.
        place: Where the reader is, for messages. `records` and `parts` keep it, and a reader may set it.
        notes: Add what the user should know. A note that several files give is shown once.
    """

    path: Path
    stem: str
    suffix: str
    place: str
    notes: list[str]

    @abstractmethod
    def document(self) -> Any:
        """The whole file as JSON. It is parsed once."""

    @abstractmethod
    def records(self) -> Iterator[dict[str, Any]]:
        """The objects of a JSON Lines file, or of a file that is one JSON array."""

    @abstractmethod
    def parts(self, wanted: Callable[[str], bool]) -> Iterator[Any]:
        """The JSON documents in a zip archive whose names are wanted."""

    @abstractmethod
    def table(self, titles: Iterable[str]) -> Sheet:
        """Any kind of table. Its header is the early row with the most of these lower-case titles."""

    def header(self, titles: Iterable[str]) -> list[str]:
        """That of `table`, without reading the rows of a CSV file."""
        return self.table(titles).header

    @abstractmethod
    def answer_columns(self) -> list[str]:
        """The members of a wide table, as `select` finds them without a members table."""

    @abstractmethod
    def beside(self, name: str) -> "LogFile | None":
        """Another file of the same folder, if it exists."""

    def offers(self, option: str, wanted: Collection[str], names: Collection[str]) -> bool:
        """Whether to read a part that goes by these names, such as a task and its groups.

        With none `wanted`, all are. The names are noted, so that one which no file offers is an error.
        """
        return not wanted or not set(wanted).isdisjoint(names)

    @property
    def where(self) -> str:
        return printable(f"{self.path}, {self.place}" if self.place else str(self.path))

    def mistake(self, problem: str) -> VotesackError:
        return VotesackError(f"{self.where}: {printable(problem)}")


class Reader(Component):
    """Finds members' answers in one kind of file."""

    role: ClassVar[str] = "reader"
    generic: ClassVar[bool] = False
    """Whether it is offered only the files that no other reader claims."""

    @abstractmethod
    def claims(self, file: LogFile) -> bool: ...

    @abstractmethod
    def read(self, file: LogFile) -> Iterable[Entry]:
        """A missing key or a wrong type needs no check: it is reported with the file and its place."""

    def read_columns(self, file: LogFile) -> Iterable[Entries]:
        """What `collect` calls. Override it to read millions of answers without an `Entry` for each."""
        return in_columns(((entry, file.place) for entry in self.read(file)), file.where)
