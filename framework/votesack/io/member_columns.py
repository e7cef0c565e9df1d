"""The optional columns beside a member's label: its confidence, its probabilities and its cost."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from votesack.data import limits
from votesack.data.answer import Answers, sum_tolerance, unlisted_label
from votesack.data.examples import ABSTAIN, LabelCodes, label_of
from votesack.data.sheet import Column, Header
from votesack.data.text import GAP, clean, decimal_marks, fold, parse_number, settled, words
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, listed, quoted
from votesack.io.tables.table import Block

# MERGED Which columns hold a member's confidence, probabilities, cost and score, going by their titles.

# After the p, a hyphen that follows the gap is the label's own sign.
_MARK = re.compile(
    rf"(?i)(?:^|(?<={GAP}))(?=(?P<part>confidence$|cost$|score$)|p(?P<gap>\s{GAP}\s|{GAP})(?P<label>.+))"
)
_LAST_GAP = re.compile(rf"(?:\s{GAP}\s|\s+|{GAP})$")
_HINT = re.compile(
    r"(?:conf(?:idence)?|prob(?:a|ability|abilities)?|cost)s?(?![a-z])|(?<![a-z])p(?=[(\[.:=])"
)


@dataclass
class Extras:
    """The columns of one member in a wide table, or of all in a long one."""

    confidence: int | None = None
    cost: int | None = None
    score: int | None = None
    probabilities: dict[int, str] = field(default_factory=dict)
    """The label of each column, as its title spells it."""
    worded: set[int] = field(default_factory=set)
    """The probabilities whose titles have other gaps than underscores around the p."""

    @property
    def places(self) -> list[int]:
        """Without the score, which is no part of an answer."""
        return [place for place in (self.confidence, self.cost, *self.probabilities) if place is not None]


class Split(NamedTuple):
    """One way to read a title."""

    name: str
    part: str
    """`confidence`, `cost`, `score` or `p`."""
    label: str
    worded: bool


def splits(title: str) -> list[Split]:
    """The longest name first, since a name or a label may itself hold "_p_"."""
    found = []
    for mark in _MARK.finditer(title):
        start = title[: mark.start()]
        name = _LAST_GAP.sub("", start)
        if name or not start:
            worded = start[-1:] not in "_" or mark["gap"] not in (None, "_")
            found.append(Split(name, (mark["part"] or "p").lower(), label_of(mark["label"] or ""), worded))
    return found[::-1]


class Spellings:
    """Finds the names or labels that a title may stand for."""

    def __init__(self, known: Iterable[str]) -> None:
        self._by_words: dict[str, list[str]] = defaultdict(list)
        for text in known:
            self._by_words[words(text)].append(text)

    def nearest(self, text: str) -> list[str]:
        """Itself, or else those that differ in letter case, or else those that differ in their gaps too."""
        alike = self._by_words.get(words(text), [])
        return [text] if text in alike else [known for known in alike if fold(known) == fold(text)] or alike


def find_extras(
    header: Header, names: Sequence[str], taken: Collection[int], *, uses_scores: bool = False
) -> tuple[dict[str, Extras], list[str]]:
    """By name, which is empty in a long table; and notes. Columns that are `taken` stay their owners'."""
    spare = {place: title for place, title in enumerate(header.titles) if place not in taken}
    members, found = Spellings(names if spare else ()), defaultdict[str, Extras](Extras)
    places: dict[tuple[str, str, str], int] = {}
    for place, title in list(spare.items()):
        for split in splits(title):
            if (name := _owner(header, members, split.name, title)) is None:
                continue
            first = places.setdefault((name, split.part, split.label), place)
            if first != place and (uses_scores or split.part != "score"):
                raise twice(header, first, place)
            if split.part == "p":
                found[name].probabilities[place] = split.label
                found[name].worded.update([place] * split.worded)
            else:
                setattr(found[name], split.part, place)
            del spare[place]
            break
    return dict(found), _near_misses(header, spare.values(), names)


def unused_scores(header: Header, extras: Iterable[Extras]) -> list[str]:
    """The note for scores in a table that is judged by its labels."""
    titles = [header.titles[own.score] for own in extras if own.score is not None]
    reason = "scores count only in a table without a truth, and without `infer_truth` or `reference`"
    return [f"{header.source}: ignored {listed(titles, 4)}; {reason}"] * bool(titles)


def twice(header: Header, first: int, second: int) -> VotesackError:
    one, other = quoted(header.titles[first]), quoted(header.titles[second])
    if one == other:
        return VotesackError(f"{header.source}: the column {one} appears twice")
    return VotesackError(f"{header.source}: {one} and {other} are one column twice; remove or rename one")


def _owner(header: Header, members: Spellings, spelt: str, title: str) -> str | None:
    names = members.nearest(spelt)
    if len(names) > 1:
        raise VotesackError(
            f"{header.source}: the column {quoted(title)} could be for any of {listed(names)}; "
            "spell the member's name exactly"
        )
    if not names or names == [spelt]:
        return next(iter(names), None)
    # A column of that very spelling may be a member that was not asked for.
    is_another = header.has(spelt) and header.has(names[0]) and header.place(spelt) != header.place(names[0])
    return None if is_another else names[0]


def _near_misses(header: Header, titles: Iterable[str], names: Sequence[str]) -> list[str]:
    """Titles such as `a_conf` or `A Cost (cents)`, whose meaning or unit would be a guess."""
    hints = [(title, hint) for title in titles for hint in _HINT.finditer(fold(title))]
    known, missed = set(map(_letters, names if hints else ())), dict[str, None]()
    for title, hint in hints:
        if (_letters(hint.string[: hint.start()]) or _letters(hint.string[hint.end() :])) in known or (
            "" in known and not hint.start()
        ):
            missed[title] = None
    start = "" if "" in names else "NAME_"
    forms = f"{start}confidence, {start}p_LABEL or {start}cost"
    return [f"{header.source}: ignored {listed(missed)}; such columns are read only as {forms}"] * bool(
        missed
    )


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, fold(text)))


# MERGED A column of figures that programs wrote, in which a blank has many spellings.

_SPELT = dict.fromkeys(["", "na", "n/a", "nan", "null", "none", "#n/a", "-"], math.nan) | {
    sign + word: float(sign + word) for sign in ("", "+", "-") for word in ("inf", "infinity")
}


class NotNumericError(Exception):
    """Its message names the first such cell, and its row."""


def numbers_in(
    cells: Sequence[str], row_numbers: Sequence[int], words: Mapping[str, float] = MappingProxyType({})
) -> tuple[Floats, int | None]:
    """With NaN for a blank; and the first row with a spreadsheet's #N/A, which may be a lookup that failed.

    `words`, in lower case, stand for numbers too.
    """
    if isinstance(cells, Column) and (typed := cells.numbers(exact=False)) is not None:
        return typed, None
    with suppress(ValueError):
        return np.array([cell or "nan" for cell in cells], dtype=float), None
    texts, spelt = list(map(clean, cells)), {**_SPELT, **words}
    parsed = {text: parse_number(text) for text in set(texts)}
    marks, values = decimal_marks(parsed.values()), {}
    for text, number in parsed.items():
        if text.lower() in spelt:
            values[text] = spelt[text.lower()]
        elif number and (value := settled(number, marks)) is not None:
            values[text] = value / 100 if number.unit == "%" else value
    for number_of_row, text in zip(row_numbers, texts, strict=True):
        if text not in values:
            raise NotNumericError(f"{quoted(text)} in row {number_of_row} is not a plain number")
    failed_row = row_numbers[texts.index("#N/A")] if "#N/A" in values else None
    return np.array([values[text] for text in texts]), failed_row


class ExtrasReader:
    """Gathers such columns block by block. One that is not numeric is ignored, with a note."""

    def __init__(self, header: Header, extras: Iterable[Extras]) -> None:
        self._header, self._cells = header, 0
        self._parts: dict[int, list[Floats]] = {place: [] for one in extras for place in one.places}
        self._row_numbers: list[int] = []
        self._unread: dict[int, str] = {}
        self._failed_lookups: set[int] = set()
        self._classes: Sequence[str] = ()
        self.notes: list[str] = []

    def add(self, block: Block) -> None:
        if not self._parts:
            return
        self._cells += len(self._parts) * len(block.row_numbers)
        limits.PROBABILITY_CELLS.check(self._cells, self._header.source)
        self._row_numbers += block.row_numbers
        for place in list(self._parts):
            try:
                numbers, failed_row = numbers_in(block.cells(place), block.row_numbers)
            except NotNumericError as error:
                del self._parts[place]
                self._unread[place] = self._note(place, f"is ignored, since {error}")
                continue
            self._parts[place].append(numbers)
            if failed_row is not None and place not in self._failed_lookups:
                self._failed_lookups.add(place)
                self._note(place, f"has '#N/A' in row {failed_row}; such cells count as blank")

    def know_classes(self, coder: LabelCodes, truth: Ints | None, declared: Sequence[str] | None) -> None:
        """Which labels are possible, so that one without a column of probabilities can be told."""
        if not self._parts:
            return
        codes = {*range(coder.known), *(() if truth is None else np.unique(truth[truth >= 0]).tolist())}
        # A saved ensemble knows its classes, however the new truths are spelt.
        self._classes = declared or [
            coder.labels[code] for code in (range(coder.known) if coder.known > 1 else codes)
        ]

    def answers(
        self, extras: Extras, values: Ints | None, coder: LabelCodes, name: str, rows: Ints | None = None
    ) -> Answers:
        """For the labels in `values`, or for none if they have no column. `rows` picks one member's rows."""

        def column(place: int | None) -> Floats | None:
            if place not in self._parts:
                return None
            if len(self._parts[place]) != 1:
                self._parts[place] = [np.concatenate([np.empty(0), *self._parts[place]])]
            return self._parts[place][0] if rows is None else self._parts[place][0][rows]

        def refuse(wrong: Any, problem: Callable[[int], str]) -> None:
            if wrong.any():
                row = int(wrong.argmax())
                number = self._row_numbers[row if rows is None else rows[row]]
                raise VotesackError(
                    f"{self._header.source}, row {number}, member {quoted(name)}: {problem(row)}"
                )

        confidence, cost = (_if_any(column(place)) for place in (extras.confidence, extras.cost))
        if cost is not None:
            refuse((cost < 0) | np.isinf(cost), lambda row: f"a cost of {cost[row]:g} is not possible")
        labels = self._labels(extras, coder, has_answers=values is not None)
        columns = {place: found for place in labels if (found := column(place)) is not None}
        # With one column unreadable, the others would pass for a top-k list.
        if (
            len(columns) < len(labels)
            or not columns
            or (values is not None and _if_any(np.array([*columns.values()])) is None)
        ):
            if values is None:
                cause = next(self._unread[place] for place in labels if place in self._unread)
                raise VotesackError(f"{cause}; so {quoted(name)} has no answers")
            return Answers(values, confidence, cost=cost)

        chances = np.column_stack([*columns.values()])
        codes = [coder[label] for label in labels.values()]
        classes = self._classes if len(self._classes) > 1 else coder.labels
        if rest := unlisted_label(set(labels.values()), classes):
            chances = np.column_stack([chances, (1 - chances.sum(axis=1)).clip(0)])
            codes.append(coder[rest])
        elif len(classes) > 1 and set(labels.values()) == set(classes):
            _fill_lone_gaps(chances, np.array(codes), values)
        elif values is None and len(codes) == 1:
            refuse(
                chances[:, 0] < 0.5,
                lambda _: (
                    f"only {quoted(coder.labels[codes[0]])} has a probability, which does not tell "
                    "the answer here; add a column of answers, or one for each label"
                ),
            )
        total, slack = np.nansum(chances, axis=1), sum_tolerance(len(codes))
        refuse(
            (chances < 0).any(axis=1),
            lambda _: "a probability is negative; log probabilities go in a confidence",
        )
        whole = (chances > 0).all(axis=1) & (1 < len(coder.labels) <= len(codes))
        refuse(
            (total > 1 + slack) | (whole & (total < 1 - slack)),
            lambda row: f"its probabilities sum to {total[row]:.4g}, not 1",
        )
        likeliest = np.where(total > 0, np.array(codes)[np.nan_to_num(chances).argmax(axis=1)], ABSTAIN)
        chances[total == 0] = np.nan
        return Answers(
            likeliest if values is None else np.where(values < 0, likeliest, values),
            confidence,
            chances,
            codes,
            cost,
        )

    def _labels(self, extras: Extras, coder: LabelCodes, *, has_answers: bool) -> dict[int, str]:
        """The label of each column of probabilities. A title's letter case and gaps are not to be trusted."""
        spelt = set(extras.probabilities.values())
        is_exact = all(label in coder for label in spelt)
        known = Spellings(() if is_exact else (label for label in coder.labels if label not in spelt))
        # Beside titles with `_p_`, one like `bert-p-tuning` is more likely another member's.
        doubtful = extras.worded if len(extras.worded) < len(extras.probabilities) else set()
        places: dict[str, int] = {}
        for place, label in extras.probabilities.items():
            alike = [label] if label in coder else known.nearest(label)
            if not alike and (place in doubtful or (has_answers and len(extras.probabilities) == 1)):
                if place in self._parts:
                    self._note(place, "is ignored, since it names no label")
                continue
            if len(alike) > 1:
                self._note(place, f"counts as a label of its own, since it could be any of {listed(alike)}")
            if (first := places.setdefault(alike[0] if len(alike) == 1 else label, place)) != place:
                raise twice(self._header, first, place)
        return {place: label for label, place in places.items()}

    def _note(self, place: int, remark: str) -> str:
        note = f"{self._header.source}: the column {quoted(self._header.titles[place])} {remark}"
        self.notes += [note] * (note not in self.notes)
        return note


def _fill_lone_gaps(chances: Floats, codes: Ints, values: Ints | None) -> None:
    """Where only one label lacks a probability, and it may be the answer, it gets what the others leave."""
    rows = np.flatnonzero((is_gap := np.isnan(chances)).sum(axis=1) == 1)
    gaps = is_gap[rows].argmax(axis=1)
    may_be_answer = (
        np.ones(len(rows), bool) if values is None else (values[rows] < 0) | (values[rows] == codes[gaps])
    )
    rows, gaps = rows[may_be_answer], gaps[may_be_answer]
    chances[rows, gaps] = (1 - np.nansum(chances[rows], axis=1)).clip(0)


def _if_any(values: Floats | None) -> Floats | None:
    return None if values is None or np.isnan(values).all() else values
