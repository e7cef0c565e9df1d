"""Reads recorded answers: a row per example, with the truth and a column per member."""

import logging
import os
import unicodedata
from collections.abc import Iterator, Sequence
from operator import itemgetter

import numpy as np

from votesack._data import limits
from votesack._data.examples import Points, Votes
from votesack._data.labels import ABSTAIN, LabelCodes
from votesack._data.sheet import Sheet
from votesack._data.text import clean, fold, is_summary
from votesack._data.types import Floats, Ints
from votesack._formats.long_form import TITLES, is_long, long_votes, read_long
from votesack._formats.tables.opening import open_table
from votesack._formats.tables.table import Expected, Table, TableSource
from votesack._plugin.errors import VotesackError, listed, quoted

_log = logging.getLogger("votesack")


def _expected(names: Sequence[str]) -> Expected:
    titles = {fold(name) + axis for name in ("truth", *names) for axis in ("", "_x", "_y")}
    return Expected("votes", {*titles, *TITLES}, limits.VOTE_CELLS)


def read_recorded(
    source: TableSource, names: Sequence[str], truth: TableSource | None
) -> tuple[Votes | None, Points | None]:
    with open_table(source, _expected(names)) as table:
        header = table.header
        if is_long(header, names):
            votes = long_votes(table, names, truth)
        elif truth is not None:
            raise VotesackError(f"{header.source}: a truth table goes with the columns {listed(TITLES)}")
        elif not header.has("truth") and any(header.has(f"truth{gap}x") for gap in "_ -."):
            sheet = table.sheet()
            true_points = np.stack([sheet.numbers("truth_x"), sheet.numbers("truth_y")], axis=-1)
            return None, Points(_points(sheet, names), true_points)
        else:
            votes = _wide(table, names)
    _warn_of_foreign_labels(votes, names, header.source)
    _warn_of_lookalikes(votes, header.source)
    return votes, None


def read_answers(
    source: TableSource, names: Sequence[str], coder: LabelCodes
) -> tuple[list[str] | None, Ints]:
    """Answers without a truth, as members × examples codes, and the tasks if they came in long form."""
    with open_table(source, _expected(names)) as table:
        if is_long(table.header, names):
            form = read_long(table, names, coder, with_truth=False)
            if len(form.absent) == len(names):
                _log.warning("%s: it has no row for %s, so all abstain", table.header.source, listed(names))
            return form.tasks, form.codes
        places = table.header.places(names, "column for the member")
        rows = ([cells[place] for place in places] for _, cells in table.rows(keep_empty=True))
        codes = coder.encode(rows, len(names))
    # A spreadsheet leaves such rows below its data, and nothing tells them from examples.
    if codes.size and (codes[:, -1] == ABSTAIN).all() and isinstance(source, str | os.PathLike):
        _log.warning(
            "%s: its last row has no answer, and counts as one where all abstain", table.header.source
        )
    return None, codes


def read_points(source: TableSource, names: Sequence[str]) -> Floats:
    with open_table(source, _expected(names)) as table:
        return _points(table.sheet(keep_empty=True), names)


def _points(sheet: Sheet, names: Sequence[str]) -> Floats:
    sheet.columns.places([name + axis for name in names for axis in ("_x", "_y")])
    points = []
    for name in names:
        x, y = (sheet.numbers(name + axis, blanks=True) for axis in ("_x", "_y"))
        sheet.refuse(f"{name}_x", np.isnan(x) & ~np.isnan(y), "is empty, but its y is not")
        sheet.refuse(f"{name}_y", np.isnan(y) & ~np.isnan(x), "is empty, but its x is not")
        points.append(np.stack([x, y], axis=-1))
    return np.array(points)


def _wide(table: Table, names: Sequence[str]) -> Votes:
    source = table.header.source
    truth_place = table.header.place("truth")
    pick = itemgetter(*table.header.places(["truth", *names], "column for the member"))
    last_row: tuple[int, Sequence[str]] = (0, ())

    def answered() -> Iterator[Sequence[str]]:
        nonlocal last_row
        for last_row in table.rows():
            number, cells = last_row
            if not clean(cells[truth_place]):
                raise VotesackError(
                    f"{source}, row {number}, column 'truth': the cell is empty; fill it in or remove the row"
                )
            yield pick(cells)

    coder = LabelCodes()
    codes = coder.encode(answered(), len(names) + 1)
    if not codes.size:
        raise VotesackError(f"{source}: there are no rows below the header")
    truth = codes[0]
    number, cells = last_row
    # "Total" can be a real label, but then it occurs on other rows too.
    if (codes[:, :-1] != truth[-1]).all() and len(truth) > 1:
        for cell in (cells[0], cells[truth_place]):
            if is_summary(cell):
                raise VotesackError(
                    f"{source}, row {number}: {quoted(cell)} looks like a totals row; remove it"
                )
    return Votes(codes[1:], truth, tuple(coder.labels))


def _warn_of_foreign_labels(votes: Votes, names: Sequence[str], source: str) -> None:
    """A member whose labels never occur as a truth most likely spells them differently."""
    is_truth = np.zeros(len(votes.labels) + 1, dtype=bool)
    is_truth[votes.truth] = True
    foreign = [
        name
        for name, answers in zip(names, votes.codes, strict=True)
        if not is_truth[answers[:64]].any() and not is_truth[answers].any() and (answers != ABSTAIN).any()
    ]
    if foreign:
        _log.warning(
            "%s: no answer of %s occurs in the column 'truth'; labels must match in spelling and letter case",
            source,
            listed(foreign),
        )


def _warn_of_lookalikes(votes: Votes, source: str) -> None:
    """Such labels stay distinct, but an answer that is wrong only by its spelling is worth a word."""

    def outline(label: str) -> str:
        return unicodedata.normalize("NFKC", label).casefold().rstrip(".")

    truths = {votes.labels[code] for code in np.unique(votes.truth)}
    by_outline = {outline(label): label for label in sorted(truths)}
    for label in votes.labels:
        if label not in truths and (truth := by_outline.get(outline(label))):
            _log.warning("%s: %s and %s count as different labels", source, quoted(label), quoted(truth))
            return
