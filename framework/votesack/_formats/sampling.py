"""The columns that give each example a weight, a group or a time."""

import math
import re
from datetime import UTC, datetime
from typing import Any

import numpy as np

from votesack._data.examples import Sampling
from votesack._data.labels import ABSTAIN, LabelCodes
from votesack._data.numbers import parse_number
from votesack._data.reading import Reading
from votesack._data.sheet import Header, Sheet
from votesack._data.types import Floats, Ints
from votesack._formats.tables.table import Block
from votesack._plugin.errors import VotesackError, quoted


class SamplingReader:
    def __init__(self, header: Header, reading: Reading) -> None:
        self._header, self._groups = header, LabelCodes()
        named = {
            option: title for option in ("weights", "groups", "time") if (title := getattr(reading, option))
        }
        self.places = {
            option: header.place(title, f"column for `{option}`,") for option, title in named.items()
        }
        self._cells: dict[str, list[str]] = {option: [] for option in named}
        self._row_numbers: list[int] = []

    def add(self, block: Block) -> None:
        self._row_numbers += block.row_numbers if self.places else []
        for option, place in self.places.items():
            self._cells[option] += block.cells(place)

    def sampling(self, examples: Ints | None = None) -> Sampling:
        """In a long table, `examples` says which example each row belongs to, or −1 for none."""
        found: dict[str, Any] = {}
        for option, place in self.places.items():
            title = self._header.titles[place]
            sheet = Sheet(
                Header(self._header.source, [title], self._header.separator),
                [self._cells[option]],
                self._row_numbers,
            )
            values = getattr(self, f"_{option}_in")(sheet, title)
            missing = np.isnan(values)
            if examples is not None:
                rows = np.flatnonzero(~missing & (examples >= 0))
                by_example = np.full(examples.max() + 1, np.nan)
                by_example[examples[rows[::-1]]] = values[rows[::-1]]
                ours = by_example[examples]
                sheet.refuse(
                    title,
                    ~missing & (examples >= 0) & (ours != values),
                    "differs from an earlier row of its task",
                )
                missing, values = np.isnan(ours) & (examples >= 0), by_example
            sheet.refuse(title, missing, f"is empty; every example needs a value for `{option}`")
            found[option] = values.astype(np.intp) if option == "groups" else values
        return Sampling(**found)

    def _weights_in(self, sheet: Sheet, title: str) -> Floats:
        weights = sheet.numbers(title, blanks=True)
        sheet.refuse(
            title, (weights < 0) | (weights > 1e100), "is no weight: it must be 0 or more, and not huge"
        )
        if not (weights > 0).any():
            raise VotesackError(f"{sheet.source}, column {quoted(title)}: no weight is above zero")
        return weights

    def _groups_in(self, sheet: Sheet, title: str) -> Floats:
        codes = np.array([self._groups[cell] for cell in sheet.text(title)])
        return np.where(codes == ABSTAIN, np.nan, codes)

    def _time_in(self, sheet: Sheet, title: str) -> Floats:
        cells = sheet.text(title)
        if parse_number(next(filter(None, cells), "0")):
            return sheet.numbers(title, blanks=True)
        seconds = {cell: _seconds(cell) if cell else math.nan for cell in set(cells)}
        sheet.refuse(
            title, [seconds[cell] is None for cell in cells], "is no number, nor a date like 2025-03-31 14:00"
        )
        return np.array([seconds[cell] for cell in cells])


def _seconds(cell: str) -> float | None:
    """Only year-first dates, since 01/02/2025 could be in January or February."""
    text = re.sub(r"^(\d{4})[/.](\d\d)[/.]", r"\1-\2-", cell) + "-01" * bool(
        re.fullmatch(r"\d{4}-\d\d", cell)
    )
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        return None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
