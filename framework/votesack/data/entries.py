"""Answers as a log has them: one at a time, or one run's as columns."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

from votesack.data import limits
from votesack.data.answer import Answer
from votesack.data.text import to_text
from votesack.data.types import Floats, Ints
from votesack.errors import quoted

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
        scores_may_be_confidences: Then they count only if they look like credit.
    """

    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)
    invocation: str = ""
    returns: str = ""
    confidence: str = ""
    in_crowd: bool = False
    scores_may_be_confidences: bool = False


_PLAIN_SETUP = Setup()


@dataclass(frozen=True, slots=True)
class Entry:
    """One member's answer to one example, as a log has it.

    Attributes:
        member: None for an entry that gives only a truth or inputs.
        example: An id that is the same in every member's log. A position in the file is not.
        answer: It must owe nothing to the truth.
        question: Any JSON value that tells questions apart. Logs that differ in it are not joined.
        correct: The tool's own verdict. Unless the answers and the truths give every verdict, the result is a
            scored pool.
        repeat: Tells apart the runs of one example, such as epochs. The lowest that did not fail is taken.
        tokens: How many went in, cached ones included, and how many came out, thinking included.
        failed: The call gave neither an answer nor a verdict.
        score: In place of `correct`, where there is partial credit.
        other_truths: Aliases, or other ways to read the target. They must owe nothing to the answer.
        cached_tokens: How many of those that went in were read from the provider's cache.
        reply: The whole reply, if the answer is only a part of it. A scored pool holds this.
        inputs: What is known before anyone is asked: `task`, `category` and `prompt`.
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
    score: float | None = None
    other_truths: tuple[str, ...] = ()
    cached_tokens: float = 0
    reply: Any = None
    inputs: Mapping[str, str] | None = None
    setup: Setup = _PLAIN_SETUP


@dataclass(frozen=True, eq=False)
class Entries:
    """One member's entries from one run, as columns, which are far quicker. A column may be left out.

    Attributes:
        places: Where each stands in the file, for messages. A number is a row's.
        truths: A tuple holds a truth and its other forms.
        scores: With 1 and 0 for a verdict.
        probabilities: A column for each label.
        tokens: Three columns: in, out, and cached.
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
    setup: Setup = _PLAIN_SETUP

    def __iter__(self) -> Iterator[Entry]:
        return map(self._entry, range(len(self.examples)))

    def take(self, rows: Sequence[int]) -> "Entries":
        """With only these rows."""

        def taken(column: Any) -> Any:
            if isinstance(column, Mapping):
                return {key: taken(own) for key, own in column.items()}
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

        chances = {
            label: own for label, column in self.probabilities.items() if (own := cell(column)) is not None
        }
        target: Any = cell(self.truths)
        forms = [
            form for form in (target if isinstance(target, tuple) else [target]) if form not in (None, "")
        ]
        read, written, cached = map(cell, [None] * 3 if self.tokens is None else self.tokens)
        score, label = cell(self.scores), self.labels[row]
        if label in (None, "") and any(chances.values()):
            label = max(chances, key=chances.__getitem__)
        return Entry(
            self.member,
            self.examples[row],
            Answer(label, cell(self.confidences), chances or None, cell(self.costs)),
            next(iter(forms), None),
            cell(self.questions),
            correct=bool(score) if score in (0, 1) else None,
            repeat=int(cell(self.repeats) or 0),
            tokens=None if read is None or written is None else (read, written),
            failed=bool(cell(self.failed)),
            score=None if score in (0, 1) else score,
            other_truths=tuple(forms[1:]),
            cached_tokens=cached or 0,
            reply=cell(self.replies),
            inputs={name: column[row] for name, column in self.inputs.items()} or None,
            setup=self.setup,
        )


def in_columns(placed: Iterable[tuple[Entry, str]], where: str) -> Iterator[Entries]:
    """From entries, each with its place in the file: the columns of each member and setup."""
    runs: dict[tuple[str | None, Setup], list[tuple[Entry, str]]] = defaultdict(list)
    member, setup, run = None, None, []
    for count, (entry, place) in enumerate(placed, 1):
        if entry.setup is not setup or entry.member != member:
            member, setup = entry.member, entry.setup
            run = runs[member, setup]
        run.append((entry, place))
        limits.LOGGED_ANSWERS.check(count, where)
    for (member, setup), run in runs.items():
        yield _columns(member, setup, *zip(*run, strict=True))


def _columns(member: str | None, setup: Setup, entries: Sequence[Entry], places: Sequence[str]) -> Entries:
    def column(name: str) -> list[Any]:
        return list(map(attrgetter(name), entries))

    labels, replies = column("answer.label"), column("reply")
    tokens = [(*entry.tokens, entry.cached_tokens) if entry.tokens else (math.nan,) * 3 for entry in entries]
    inputs = [entry.inputs or {} for entry in entries]
    return Entries(
        member,
        column("example"),
        labels,
        places,
        truths=[
            (entry.truth, *entry.other_truths) if entry.other_truths else entry.truth for entry in entries
        ],
        questions=column("question"),
        scores=[entry.correct if entry.score is None else entry.score for entry in entries],
        confidences=column("answer.confidence"),
        probabilities=_by_label(column("answer.probabilities"), f"the member {quoted(member)}"),
        costs=column("answer.cost"),
        tokens=np.array(tokens, dtype=float).T,
        repeats=column("repeat"),
        failed=column("failed"),
        replies=[label if reply is None else reply for label, reply in zip(labels, replies, strict=True)],
        inputs={name: [to_text(own.get(name)) for own in inputs] for name in set[str]().union(*inputs)},
        setup=setup,
    )


def _by_label(rows: Sequence[Mapping[Any, float] | None], where: str) -> dict[Any, Floats]:
    columns: dict[Any, Floats] = {}
    for row, chances in enumerate(rows):
        for label, chance in chances.items() if chances else ():
            if label not in columns:
                limits.CLOSED_LABELS.check(len(columns) + 1, where)
                limits.LOGGED_CELLS.check((len(columns) + 1) * len(rows), where)
                columns[label] = np.full(len(rows), np.nan)
            columns[label][row] = chance
    return columns
