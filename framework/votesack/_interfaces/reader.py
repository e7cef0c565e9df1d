"""The reader interface: is this file mine, and which answers does it hold?"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from votesack._data.answer import Answer
from votesack._data.sheet import Sheet
from votesack._plugin.component import Component
from votesack._plugin.errors import VotesackError, printable


@dataclass(frozen=True, slots=True)
class Entry:
    """One member's answer to one example, as a log has it.

    Attributes:
        member: None for an entry that gives only a truth.
        example: An id that is the same in every member's log. A position in the file is not.
        question: Any JSON value that tells questions apart. Logs that differ in it are not joined.
        correct: The tool's own verdict. It overrules the comparison of the answer with the truth.
        repeat: Tells apart the runs of one example, such as epochs. The lowest that did not fail is taken.
        tokens: How many went in, and how many came out.
        failed: The call gave neither an answer nor a verdict.
    """

    member: str | None
    example: str
    answer: Answer
    truth: str | None = None
    question: Any = None
    correct: bool | None = None
    repeat: int = 0
    tokens: tuple[float, float] | None = None
    failed: bool = False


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
        """The objects of a JSON Lines file."""

    @abstractmethod
    def parts(self, wanted: Callable[[str], bool]) -> Iterator[Any]:
        """The JSON documents in a zip archive whose names are wanted."""

    @abstractmethod
    def table(self, titles: Iterable[str]) -> Sheet:
        """Any kind of table. Its header is the early row with the most of these lower-case titles."""

    @abstractmethod
    def answer_columns(self) -> list[str]:
        """The members of a wide table, as `select` finds them without a members table."""

    @abstractmethod
    def beside(self, name: str) -> "LogFile | None":
        """Another file of the same folder, if it exists."""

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
