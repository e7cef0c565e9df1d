"""The columns that give each example a weight, a group or a time."""

import math
import re
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import numpy as np

from votesack.data.examples import ABSTAIN, LabelCodes, Sampling, Votes
from votesack.data.pool import Pool, Reading
from votesack.data.sheet import Header, Sheet
from votesack.data.text import parse_number
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, quoted
from votesack.io.tables.table import Block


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


# MERGED Copies of a row are no independent examples. Where a table has many, they are found and grouped.

# So many are enough to tell.
_ROWS, _MEMBERS = 20_000, 40


def with_repeats_grouped(pool: Pool) -> Pool:
    """With a note. The user's own groups or periods stay as they are."""
    is_declared = pool.groups is not None or pool.sampling.time is not None
    if is_declared or not pool.votes or (groups := _groups_of_copies(pool.votes)) is None:
        return pool
    note = (
        f"{pool.source}: many rows look like repeats of others, so equal rows count as one group. If a "
        "column tells which belong together, name it with `groups`."
    )
    return replace(
        pool, sampling=replace(pool.sampling, groups=groups), table_notes=(*pool.table_notes, note)
    )


def _groups_of_copies(votes: Votes) -> Ints | None:
    """Groups of rows, if rows recur far more than the members' habits explain, side by side or anywhere."""
    truth, codes = votes.truth[:_ROWS], votes.codes[:_MEMBERS, :_ROWS]
    # Rows where everyone is right would make any table look repetitive.
    telling = np.flatnonzero(((codes != truth) & (codes >= 0)).any(axis=0))
    if len(telling) < 30:
        return None
    cells = _salted_cells(votes, _ROWS)
    keys = np.sum(cells, axis=0)
    sizes = np.unique(keys[telling], return_counts=True)[1]
    runs = np.unique(_runs(keys)[telling], return_counts=True)[1]
    rng = np.random.default_rng(0)
    shuffled = [own[telling[np.lexsort((rng.random(len(telling)), truth[telling]))]] for own in cells]
    alone_by_chance = np.mean(np.unique(np.sum(shuffled, axis=0), return_counts=True)[1] == 1)
    # In a table that is merely sorted, many runs have one row, or each kind is one run of any length.
    are_even = runs.max() <= 6 * np.median(runs) <= 60 and (len(runs) > len(sizes) or alone_by_chance > 0.4)
    if len(runs) >= 12 and np.mean(runs == 1) < 0.25 and (are_even or len(runs) >= 1.5 * len(sizes)):
        return _cut(_runs(np.sum(_salted_cells(votes), axis=0)), round(np.quantile(runs, 0.9)))
    if len(sizes) >= 8 and alone_by_chance > 0.4 and np.mean(sizes == 1) < alone_by_chance / 4:
        # Where rows are often equal by chance, the larger kinds hold several questions.
        size = np.quantile(sizes, 0.9 if alone_by_chance > 0.99 else 0.5)
        return _cut(np.sum(_salted_cells(votes), axis=0), round(size))
    return None


def _salted_cells(votes: Votes, rows: int | None = None) -> list[Ints]:
    """The truth, and each member's answer with its confidence. A row's sum is its hash."""
    rng, columns = np.random.default_rng(0), [votes.truth[:rows].astype(np.int64)]
    for own in map(votes.answers, range(min(len(votes.codes), _MEMBERS))):
        detail = own.confidence if own.probabilities is None else own.probabilities[:, 0]
        bits = 0 if detail is None else detail[:rows].astype(np.float32).view(np.int32).astype(np.int64)
        columns.append(own.values[:rows].astype(np.int64) + (bits << 24))
    # Copies of a member would make any table look repetitive.
    distinct = {column.tobytes(): column for column in columns}.values()
    return [column * rng.integers(2**62) for column in distinct]


def _runs(keys: Ints) -> Ints:
    return np.cumsum(np.diff(keys, prepend=0) != 0)


def _cut(keys: Ints, size: int) -> Ints:
    """Groups of up to so many rows with one key. Different questions may get the same answers too."""
    _, kinds, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    # Each row's number among those of its kind.
    ranks = np.argsort(np.argsort(kinds, kind="stable")) - (np.cumsum(sizes) - sizes)[kinds]
    return np.unique(kinds * len(kinds) + ranks // size, return_inverse=True)[1]
