"""Reads recorded answers, in whichever form the table has."""

import logging
import os
from collections.abc import Sequence

import numpy as np

from votesack._data import limits
from votesack._data.examples import Points, SparseVotes, Votes
from votesack._data.labels import ABSTAIN, LabelCodes
from votesack._data.pool import Pool
from votesack._data.reading import Reading
from votesack._data.sheet import Sheet
from votesack._data.text import fold, words
from votesack._data.types import Floats
from votesack._formats.long_form import TITLES, is_long, read_long
from votesack._formats.tables.opening import open_table
from votesack._formats.tables.table import Expected, TableSource
from votesack._formats.wide_form import Transcript, Truths, read_wide
from votesack._plugin.errors import VotesackError, listed

_log = logging.getLogger("votesack")


def expected_votes(names: Sequence[str]) -> Expected:
    endings = ("", "_x", "_y", "_confidence")
    titles = {fold(name) + ending for name in ("truth", *names) for ending in endings}
    titles.update(
        name + ending for name in map(words, ("truth", *names)) for ending in ("", " x", " confidence")
    )
    return Expected("votes", {*titles, *TITLES}, limits.VOTE_CELLS)


def with_recorded(
    pool: Pool,
    source: TableSource,
    truth: TableSource | None,
    reading: Reading,
    truths: Truths,
    coder: LabelCodes,
) -> tuple[Pool, Transcript | None]:
    """The pool with this table's examples, and its labels as they were read. A blank truth is −1."""
    names = pool.names
    with open_table(source, expected_votes(names)) as table:
        header = table.header
        if is_long(header, names):
            found = read_long(table, names, coder, reading, truths, truth)
        elif truth is not None:
            raise VotesackError(f"{header.source}: a truth table goes with the columns {listed(TITLES)}")
        elif not header.has("truth") and any(header.has(f"truth{gap}x") for gap in "_."):
            for option in reading.given:
                raise VotesackError(f"{option}: it applies to votes on labels, and these are points")
            sheet = table.sheet()
            true_points = np.stack([sheet.numbers("truth_x"), sheet.numbers("truth_y")], axis=-1)
            points = Points(_points(sheet, names), true_points)
            titles = [f"{name}_{part}" for name in names for part in ("confidence", "cost")]
            unused = listed(filter(header.has, titles))
            notes = (f"{header.source}: votes on points make no use of {unused}",) if unused else ()
            return Pool(names, pool._sheet, points=points, _notes=notes), None
        else:
            found = read_wide(table, names, coder, reading, truths)
    known = np.full(found.codes.shape[1], ABSTAIN, dtype=coder.dtype) if found.truth is None else found.truth
    answered = found.sparse or Votes(found.codes, known, tuple(coder.labels), found.detailed)
    if reading.missing == "unasked" and isinstance(answered, Votes):
        answered = SparseVotes.of(answered)
    for note in found.notes:
        _log.warning("%s", note)
    pool = Pool(
        names, pool._sheet, _notes=tuple(found.notes), _sampling=found.sampling, _source=header.source
    )._with_answers(answered)
    # An example without weight plays no part, and must not leave a fold empty.
    return pool if pool.weights is None or pool.weights.all() else pool.take(
        np.flatnonzero(pool.weights)
    ), found


def read_answers(
    source: TableSource, names: Sequence[str], coder: LabelCodes, reading: Reading
) -> Transcript:
    """Answers without a truth."""
    with open_table(source, expected_votes(names)) as table:
        transcript = (read_long if is_long(table.header, names) else read_wide)(
            table, names, coder, reading, "ignored"
        )
    # A spreadsheet leaves such rows below its data, and nothing tells them from examples.
    last_is_empty = transcript.codes.size and (transcript.codes[:, -1] == ABSTAIN).all()
    if last_is_empty and not transcript.is_long and isinstance(source, str | os.PathLike):
        transcript.notes.append(
            f"{table.header.source}: its last row has no answer, and counts as one where all abstain"
        )
    for note in transcript.notes:
        _log.warning("%s", note)
    return transcript


def read_points(source: TableSource, names: Sequence[str]) -> Floats:
    with open_table(source, expected_votes(names)) as table:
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
