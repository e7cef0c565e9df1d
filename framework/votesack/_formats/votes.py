"""Reads recorded answers: a row per example, with the truth and a column per member."""

import logging
import os
from collections.abc import Sequence

import numpy as np

from votesack._data import limits
from votesack._data.examples import Points, Votes
from votesack._data.labels import ABSTAIN, LabelCodes
from votesack._data.sheet import Sheet
from votesack._data.text import fold, is_summary
from votesack._data.types import Floats, Ints
from votesack._formats.long_form import TITLES, is_long, long_votes, read_long
from votesack._formats.suspects import suspects
from votesack._formats.tables.opening import open_table
from votesack._formats.tables.table import Expected, Table, TableSource
from votesack._plugin.errors import VotesackError, listed, quoted

_log = logging.getLogger("votesack")


def _expected(names: Sequence[str]) -> Expected:
    titles = {fold(name) + axis for name in ("truth", *names) for axis in ("", "_x", "_y")}
    return Expected("votes", {*titles, *TITLES}, limits.VOTE_CELLS)


def read_recorded(
    source: TableSource, names: Sequence[str], truth: TableSource | None
) -> tuple[Votes | None, Points | None, list[str]]:
    """Also gives notes on what looks amiss."""
    with open_table(source, _expected(names)) as table:
        header = table.header
        if is_long(header, names):
            votes = long_votes(table, names, truth)
        elif truth is not None:
            raise VotesackError(f"{header.source}: a truth table goes with the columns {listed(TITLES)}")
        elif not header.has("truth") and any(header.has(f"truth{gap}x") for gap in "_ -."):
            sheet = table.sheet()
            true_points = np.stack([sheet.numbers("truth_x"), sheet.numbers("truth_y")], axis=-1)
            return None, Points(_points(sheet, names), true_points), []
        else:
            votes = _wide(table, names)
    notes = [f"{header.source}: {suspect}" for suspect in suspects(votes, names)]
    for note in notes:
        _log.warning("%s", note)
    return votes, None, notes


def read_answers(
    source: TableSource, names: Sequence[str], coder: LabelCodes
) -> tuple[list[str] | None, Ints]:
    """Answers without a truth, as members × examples codes, and the tasks if they came in long form."""
    with open_table(source, _expected(names)) as table:
        if is_long(table.header, names):
            form = read_long(table, names, coder, with_truth=False)
            if len(form.absent) == len(names):
                _log.warning("%s: it has no row for %s, so all abstain", table.header.source, listed(names))
            return form.tasks.labels, form.codes
        places = table.header.places(names, "column for the member")
        blocks = [block.codes(places, coder) for block in table.blocks(keep_empty=True)]
        codes = np.hstack([np.empty((len(names), 0), dtype=np.int8), *blocks])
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
    places = table.header.places(["truth", *names], "column for the member")
    coder, parts = LabelCodes(), []
    for block in table.blocks():
        parts.append(block.codes(places, coder))
        if (parts[-1][0] == ABSTAIN).any():
            raise VotesackError(
                f"{source}, row {block.row_numbers[parts[-1][0].argmin()]}, column 'truth': the cell "
                f"is empty; "
                "fill it in or remove the row"
            )
    if not parts:
        raise VotesackError(f"{source}: there are no rows below the header")
    codes = np.hstack(parts)
    truth, number = codes[0], block.row_numbers[-1]
    # "Total" can be a real label, but then it occurs on other rows too.
    if len(truth) > 1 and not any((answers[:-1] == truth[-1]).any() for answers in codes):
        for cell in (block.cells(0)[-1], block.cells(truth_place)[-1]):
            if is_summary(cell):
                raise VotesackError(
                    f"{source}, row {number}: {quoted(cell)} looks like a totals row; remove it"
                )
    return Votes(codes[1:], truth, tuple(coder.labels))
