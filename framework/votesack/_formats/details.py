"""The optional columns beside a member's label: its confidence, its probabilities and its cost."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from votesack._data import limits
from votesack._data.answer import Answers, sum_tolerance
from votesack._data.column import Column
from votesack._data.labels import ABSTAIN, LabelCodes, label_of
from votesack._data.numbers import decimal_marks, parse_number, settled
from votesack._data.sheet import Header
from votesack._data.text import clean, fold
from votesack._data.types import Floats, Ints
from votesack._formats.tables.table import Block
from votesack._plugin.errors import VotesackError, quoted

_BLANK = {"", "na", "n/a", "nan", "null", "none", "#n/a", "-"}


class _NotNumericError(Exception):
    pass


@dataclass
class Details:
    """The columns of one member in a wide table, or of all in a long one."""

    confidence: int | None = None
    cost: int | None = None
    probabilities: dict[int, str] = field(default_factory=dict)
    """The label of each column, as its title spells it."""

    @property
    def places(self) -> list[int]:
        return [place for place in (self.confidence, self.cost, *self.probabilities) if place is not None]


def find_details(header: Header, prefixes: Sequence[str], taken: Collection[int]) -> dict[str, Details]:
    """By prefix, which is `NAME_` or nothing. Columns that are `taken`, as by another member, stay theirs."""
    exact, folded = set(prefixes), {fold(prefix): prefix for prefix in prefixes}
    found: dict[str, Details] = defaultdict(Details)
    for place, title in enumerate(header.titles):
        # The longest prefix wins, since a name or a label may itself hold "_p_".
        for mark in reversed(list(re.finditer(r"(?i)(?:^|(?<=_))(?=(confidence$|cost$|p_)(.*))", title))):
            start, part = title[: mark.start()], mark[1].lower()
            prefix = start if start in exact else folded.get(fold(start))
            if prefix is None or place in taken or (part == "p_" and not mark[2]):
                continue
            details = found[prefix]
            if (
                label_of(mark[2]) in details.probabilities.values()
                or getattr(details, part, None) is not None
            ):
                raise VotesackError(f"{header.source}: the column {quoted(title)} appears twice")
            if part == "p_":
                details.probabilities[place] = label_of(mark[2])
            else:
                setattr(details, part, place)
            break
    return dict(found)


class DetailReader:
    """Gathers such columns block by block. One that is not numeric is ignored, with a note."""

    def __init__(self, header: Header, details: Iterable[Details]) -> None:
        self._header, self._cells = header, 0
        self._parts: dict[int, list[Floats]] = {place: [] for one in details for place in one.places}
        self._row_numbers: list[int] = []
        self.notes: list[str] = []

    def add(self, block: Block) -> None:
        if not self._parts:
            return
        self._cells += len(self._parts) * len(block.row_numbers)
        limits.PROBABILITY_CELLS.check(self._cells, self._header.source)
        self._row_numbers += block.row_numbers
        for place in list(self._parts):
            try:
                self._parts[place].append(_numbers(block, place))
            except _NotNumericError as error:
                del self._parts[place]
                title = quoted(self._header.titles[place])
                self.notes.append(f"{self._header.source}: the column {title} is ignored, since {error}")

    def answers(
        self, details: Details, values: Ints | None, coder: LabelCodes, name: str, rows: Ints | None = None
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

        confidence, cost = (_if_any(column(place)) for place in (details.confidence, details.cost))
        if cost is not None:
            refuse((cost < 0) | np.isinf(cost), lambda row: f"a cost of {cost[row]:g} is not possible")
        columns = {place: found for place in details.probabilities if (found := column(place)) is not None}
        if (
            len(columns) == 1
            and values is not None
            and fold(details.probabilities[min(columns)]) not in map(fold, coder.labels)
        ):
            title = quoted(self._header.titles[columns.popitem()[0]])
            note = f"{self._header.source}: the column {title} is ignored, since it names no label"
            self.notes += [note] * (note not in self.notes)
        # With one column unreadable, the others would pass for a top-k list.
        if (
            len(columns) < len(details.probabilities)
            or not columns
            or (values is not None and _if_any(np.array([*columns.values()])) is None)
        ):
            if values is None:
                raise VotesackError(f"{self.notes[-1]}; so {quoted(name)} has no answers")
            return Answers(values, confidence, cost=cost)

        chances = np.column_stack([*columns.values()])
        listed = [_code(details.probabilities[place], coder) for place in columns]
        total, slack = np.nansum(chances, axis=1), sum_tolerance(len(listed))
        refuse(
            (chances < 0).any(axis=1),
            lambda _: "a probability is negative; log probabilities go in a confidence",
        )
        whole = (chances > 0).all(axis=1) & (1 < len(coder.labels) <= len(listed))
        refuse(
            (total > 1 + slack) | (whole & (total < 1 - slack)),
            lambda row: f"its probabilities sum to {total[row]:.4g}, not 1",
        )
        likeliest = np.where(total > 0, np.array(listed)[np.nan_to_num(chances).argmax(axis=1)], ABSTAIN)
        chances[total == 0] = np.nan
        return Answers(
            likeliest if values is None else np.where(values < 0, likeliest, values),
            confidence,
            chances,
            listed,
            cost,
        )


def _if_any(values: Floats | None) -> Floats | None:
    return None if values is None or np.isnan(values).all() else values


def _code(label: str, coder: LabelCodes) -> int:
    """A title's letter case is not to be trusted, so it may stand for a label that differs only in that."""
    alike = [] if label in coder else [known for known in coder.labels if fold(known) == fold(label)]
    return coder[alike[0] if len(alike) == 1 else label]


def _numbers(block: Block, place: int) -> Floats:
    cells = block.cells(place)
    if isinstance(cells, Column) and (typed := cells.numbers(exact=False)) is not None:
        return typed
    with suppress(ValueError):
        return np.array([cell or "nan" for cell in cells], dtype=float)
    texts = list(map(clean, cells))
    parsed = {text: parse_number(text) for text in set(texts)}
    marks, values = decimal_marks(parsed.values()), {}
    for text, number in parsed.items():
        if text.lower() in _BLANK or text.lower().lstrip("+-") in ("inf", "infinity"):
            values[text] = math.nan if text.lower() in _BLANK else float(text)
        elif number and (value := settled(number, marks)) is not None:
            values[text] = value / 100 if number.unit == "%" else value
    for number_of_row, text in zip(block.row_numbers, texts, strict=True):
        if text not in values:
            raise _NotNumericError(f"{quoted(text)} in row {number_of_row} is not a plain number")
    return np.array([values[text] for text in texts])
