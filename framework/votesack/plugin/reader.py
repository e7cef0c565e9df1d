"""The reader interface: is this file mine, and which calls does it hold?

A reader yields an `Entry` for each logged call. `collect` works on `Entries`, the same data as columns.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import numpy as np

from votesack.data import limits
from votesack.data.answer import Answer
from votesack.data.call import Tokens
from votesack.data.sheet import Sheet
from votesack.data.text import to_text
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, printable, quoted
from votesack.plugin.registry import Component

Figures: TypeAlias = Sequence[float | None] | Floats
"""None or NaN where a figure is not known."""


@dataclass(frozen=True)
class Setup:
    """How a member was run, and what its logged answers are. The entries of one run share one.

    Attributes:
        settings: Such as the revision, the temperature or the prompt, as JSON values. Runs of one model on
            the same examples are separate members if these differ, and are named after them.
        invocation: Runs that share it are one member, whatever their settings: the tasks of one command.
        returns: What the member must return when it is served, unless that is its reply as it is.
        confidence: What the confidence is, such as "the sum of its tokens' log probabilities".
        in_crowd: Each member gets only some of the examples, so none is dropped for lack of an answer.
        scores_may_be_confidences: The scores are then ignored if they look like confidences.
    """

    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)
    invocation: str = ""
    returns: str = ""
    confidence: str = ""
    in_crowd: bool = False
    scores_may_be_confidences: bool = False


@dataclass(frozen=True, slots=True)
class Entry:
    """One logged call of a member, and what the log knows of its example.

    Attributes:
        member: None for an entry that gives only a truth or inputs.
        example: An id that is the same in every member's log. A position in the file is not.
        answer: It must not depend on the truth. Its cost is the call's bill.
        question: Any JSON value that tells questions apart. Logs that differ in it are not joined.
        correct: The tool's own verdict. Unless the answers and the truths give every verdict, the result is a
            scored pool.
        repeat: Tells apart the runs of one example, such as epochs. They become its member's samples.
        tokens: The call's `Tokens`, or a pair of those that it read and wrote.
        failed: The call gave neither an answer nor a verdict.
        score: In place of `correct`, where there is partial credit.
        other_truths: Aliases, or other ways to read the target. They must not depend on the answer.
        cached_tokens: Beside a pair of `tokens`: how many were read from the provider's cache.
        reply: The whole reply, if the answer is only a part of it. A scored pool holds this.
        inputs: What is known before anyone is asked: `task`, `category` and `prompt`.
        seconds: How long the call took.
    """

    member: str | None
    example: str
    answer: Answer
    truth: str | None = None
    question: Any = None
    correct: bool | None = None
    repeat: int = 0
    tokens: Tokens | tuple[float, float] | None = None
    failed: bool = False
    score: float | None = None
    other_truths: tuple[str, ...] = ()
    cached_tokens: float = 0
    reply: Any = None
    inputs: Mapping[str, str] | None = None
    setup: Setup = Setup()
    seconds: float | None = None


# This second form exists for speed: through `Entry`, a reader is twice (JSON) to six times (CSV) as slow.
@dataclass(frozen=True, eq=False)
class Entries:
    """One member's entries from one run, as columns, which are far quicker. A column may be left out.

    Attributes:
        places: Where each stands in the file, for messages. A number is a row's.
        truths: A tuple holds a truth and its other forms.
        scores: With 1 and 0 for a verdict.
        probabilities: A column for each label.
        tokens: A column for each field of `Tokens`: read, written and cached.
    """

    member: str | None
    examples: Sequence[Any]
    labels: Sequence[Any]
    places: Sequence[str] | Ints
    truths: Sequence[Any] | None = None
    questions: Sequence[Any] | None = None
    scores: Figures | None = None
    confidences: Figures | None = None
    probabilities: Mapping[Any, Figures] = field(default_factory=dict)
    costs: Figures | None = None
    tokens: Sequence[Figures] | Floats | None = None
    repeats: Sequence[int] | Ints | None = None
    failed: Sequence[bool] | None = None
    replies: Sequence[Any] | None = None
    inputs: Mapping[str, Sequence[str]] = field(default_factory=dict)
    setup: Setup = Setup()
    seconds: Figures | None = None

    def __iter__(self) -> Iterator[Entry]:
        return map(self._entry, range(len(self.examples)))

    def take(self, rows: Sequence[int]) -> "Entries":
        """These entries, with only the given rows."""

        def taken(column: Any) -> Any:
            if isinstance(column, Mapping):
                return {key: taken(cells) for key, cells in column.items()}
            return column[rows] if isinstance(column, np.ndarray) else [column[row] for row in rows]

        columns = {
            name: taken(column)
            for name, column in vars(self).items()
            if column is not None and name not in ("member", "tokens", "setup")
        }
        return replace(self, **columns, tokens=None if self.tokens is None else list(map(taken, self.tokens)))

    def _entry(self, row: int) -> Entry:
        def cell(column: Any) -> Any:
            return None if column is None or column[row] != column[row] else column[row]

        chances = {key: p for key, column in self.probabilities.items() if (p := cell(column)) is not None}
        label = self.labels[row]
        if label in (None, "") and any(chances.values()):
            label = max(chances, key=chances.__getitem__)
        target = cell(self.truths)
        forms = [own for own in (target if isinstance(target, tuple) else [target]) if own not in (None, "")]
        read, written, cached = map(cell, [None] * 3 if self.tokens is None else self.tokens)
        score = cell(self.scores)
        return Entry(
            self.member,
            self.examples[row],
            Answer(label, cell(self.confidences), chances or None, cell(self.costs)),
            next(iter(forms), None),
            cell(self.questions),
            correct=bool(score) if score in (0, 1) else None,
            repeat=int(cell(self.repeats) or 0),
            tokens=None if read is None or written is None else Tokens(read, written, cached or 0),
            failed=bool(cell(self.failed)),
            score=None if score in (0, 1) else score,
            other_truths=tuple(forms[1:]),
            reply=cell(self.replies),
            inputs={name: column[row] for name, column in self.inputs.items()} or None,
            setup=self.setup,
            seconds=cell(self.seconds),
        )


class LogFile(ABC):
    """A file as a reader gets it: unpacked, decoded and held to the limits.

    Attributes:
        stem: The name without its suffixes.
        suffix: In lower case and without `.gz`, such as `.jsonl`.
        place: Where the reader is, for messages. `records` and `parts` keep it, and a reader may set it.
        notes: Add what the user should know. A note that is given several times is shown once.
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
    def sections(self, key: str, item_start: str) -> Iterator[Any]:
        """The same document in sections, each with some items of its long list `key`. That is quicker.

        The first also has the fields before the list, and the last those after it. The list is cut where the
        regular expression `item_start` finds an item. If it finds none, the one section is `document()`.
        """

    @abstractmethod
    def records(self) -> Iterator[dict[str, Any]]:
        """The objects of a JSON Lines file, or of a file that is one JSON array."""

    @abstractmethod
    def parts(self, wanted: Callable[[str], bool]) -> Iterator[Any]:
        """The JSON documents in a zip archive whose names are wanted."""

    @abstractmethod
    def table(self, titles: Iterable[str]) -> Sheet:
        """Any kind of table. Its header is the early row with the most of these lower-case titles."""

    @abstractmethod
    def header(self, titles: Iterable[str]) -> list[str]:
        """The header that `table` would find, without reading the rows of a CSV file."""

    @abstractmethod
    def answer_columns(self) -> list[str]:
        """The members of a wide table, as `select` finds them without a members table."""

    @abstractmethod
    def beside(self, name: str) -> "LogFile | None":
        """Another file of the same folder, if it exists."""

    @abstractmethod
    def offers(self, option: str, wanted: Collection[str] | str | None, names: Collection[str]) -> bool:
        """Whether to read a part that goes by these names, such as a task and its groups.

        A text in `wanted` holds names with commas between them. With none `wanted`, all are. The names are
        noted, so that one which no file offers is an error.
        """

    def pick(self, option: str, wanted: str | None, offered: Sequence[str]) -> str:
        """The name that the reader's option asks for. Without one, the first on offer, with a note."""
        names = ", ".join(map(repr, offered)) or "none"
        if not offered or (wanted is not None and wanted not in offered):
            raise self.mistake(f"there is no {option}{f' {wanted!r}' if wanted else ''}; the log has {names}")
        if wanted is None and len(offered) > 1:
            self.notes.append(
                f"Took the {option} {offered[0]!r} of {names}; `reader.{option}` picks another."
            )
        return offered[0] if wanted is None else wanted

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
        """A missing key or a wrong type needs no check: it is reported with the file and its place.

        A reader that overrides `read_columns` can return `super().read(file)`, the rows of those columns.
        """
        for entries in self.read_columns(file):
            for entry, place in zip(entries, entries.places, strict=True):
                file.place = place if isinstance(place, str) else f"row {place}"
                yield entry

    def read_columns(self, file: LogFile) -> Iterable[Entries]:
        """What `collect` calls. Override it to read millions of answers without an `Entry` for each."""
        runs: dict[tuple[str | None, Setup], list[tuple[Entry, str]]] = defaultdict(list)
        member, setup, run, where = None, None, [], file.where
        for count, entry in enumerate(self.read(file), 1):
            # Comparing setups is slow, and most entries belong to the same run as the one before.
            if entry.setup is not setup or entry.member != member:
                member, setup = entry.member, entry.setup
                run = runs[member, setup]
            run.append((entry, file.place))
            limits.LOGGED_ANSWERS.check(count, where)
        return (_in_columns(*zip(*run, strict=True)) for run in runs.values())


def _in_columns(entries: Sequence[Entry], places: Sequence[str]) -> Entries:
    def column(name: str) -> list[Any]:
        return list(map(attrgetter(name), entries))

    tokens = [(*row.tokens, row.cached_tokens)[:3] if row.tokens else (math.nan,) * 3 for row in entries]
    inputs = [entry.inputs or {} for entry in entries]
    return Entries(
        entries[0].member,
        column("example"),
        column("answer.label"),
        places,
        truths=[(row.truth, *row.other_truths) if row.other_truths else row.truth for row in entries],
        questions=column("question"),
        scores=[entry.correct if entry.score is None else entry.score for entry in entries],
        confidences=column("answer.confidence"),
        probabilities=_by_label(column("answer.probabilities"), f"the member {quoted(entries[0].member)}"),
        costs=column("answer.cost"),
        tokens=np.array(tokens, dtype=float).T,
        repeats=column("repeat"),
        failed=column("failed"),
        replies=[entry.answer.label if entry.reply is None else entry.reply for entry in entries],
        inputs={name: [to_text(row.get(name)) for row in inputs] for name in set[str]().union(*inputs)},
        setup=entries[0].setup,
        seconds=column("seconds"),
    )


def _by_label(rows: Sequence[Mapping[Any, float] | None], where: str) -> dict[Any, Floats]:
    """A column of probabilities for each label, with NaN in the rows that lack it."""
    columns: dict[Any, Floats] = {}
    for row, chances in enumerate(rows):
        for label, chance in chances.items() if chances else ():
            if label not in columns:
                limits.CLOSED_LABELS.check(len(columns) + 1, where)
                limits.LOGGED_CELLS.check((len(columns) + 1) * len(rows), where)
                columns[label] = np.full(len(rows), np.nan)
            columns[label][row] = chance
    return columns
