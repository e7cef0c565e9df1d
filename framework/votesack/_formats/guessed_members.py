"""The members of a votes table that comes without a members table."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice

from votesack._data.loose import loose_form
from votesack._data.reading import Reading
from votesack._data.text import fold
from votesack._formats.long_form import TITLES, workers_in
from votesack._formats.tables.opening import open_table
from votesack._formats.tables.table import Table, TableSource
from votesack._formats.votes import expected_votes
from votesack._formats.wide_form import ID_TITLE
from votesack._plugin.errors import VotesackError, listed

_SAMPLE_ROWS = 2000
_NOT_MEMBERS = re.compile(r"|truth|Unnamed: \d+|__index_level_\d+__", re.IGNORECASE)
_DETAIL = re.compile(r"(.+?)_(confidence|cost|p_.+)", re.IGNORECASE)


def members_in(source: TableSource, reading: Reading) -> tuple[list[str], str]:
    """Their names, and a note that says which they are."""
    with open_table(source, expected_votes([])) as table:
        header = table.header
        if all(map(header.has, TITLES[:2])):
            names = workers_in(table)
            return names, f"There is no members table, so the {len(names):,} workers are the members."
        spoken_for = {fold(title) for title in (reading.weights, reading.groups, reading.time) if title}
        titles = {
            place: title
            for place, title in enumerate(header.titles)
            if not (_NOT_MEMBERS.fullmatch(title) or place in header.index or fold(title) in spoken_for)
        }
        details = {place: found for place, title in titles.items() if (found := _DETAIL.fullmatch(title))}
        chances = Counter(found[1] for found in details.values() if found[2].lower().startswith("p_"))
        implied = [name for name, columns in chances.items() if columns > 1 and not header.has(name)]
        for place, found in details.items():
            if header.has(found[1]) or found[1] in implied:
                del titles[place]
        columns = _samples(table, [*titles, *([header.place("truth")] if header.has("truth") else [])])
    truth = columns.pop() if header.has("truth") else []
    names = [
        title
        for (_, title), cells in zip(titles.items(), columns, strict=True)
        if not ID_TITLE.fullmatch(fold(title)) and _holds_answers(cells, truth, columns)
    ] + implied
    if not names:
        raise VotesackError(
            f"{header.source}: no column seems to hold a member's answers; give a members table"
        )
    others = [title for title in titles.values() if title not in names]
    left_out = f" These do not seem to hold answers: {listed(others)}." * bool(others)
    return (
        names,
        f"There is no members table, so these columns are the members: {listed(names, 40)}.{left_out}",
    )


def _samples(table: Table, places: Sequence[int]) -> list[list[str]]:
    columns: list[list[str]] = [[] for _ in places]
    for block in table.blocks():
        for cells, place in zip(columns, places, strict=True):
            cells += map(_form, islice(block.cells(place), _SAMPLE_ROWS - len(cells)))
        if not columns or len(columns[0]) >= _SAMPLE_ROWS:
            break
    return columns


_form = lru_cache(maxsize=4096)(loose_form)


def _holds_answers(cells: list[str], truth: list[str], columns: list[list[str]]) -> bool:
    """Answers are mostly drawn from the truths, or at least agree now and then with some other column."""
    given, truths = [cell for cell in cells if cell], set(truth) - {""}
    if truths and 2 * sum(cell in truths for cell in given) >= len(given) > 0:
        return True
    others = (
        [truth] if all(truth) and truth else [other for other in [truth, *columns[:30]] if other is not cells]
    )
    agreed = (
        sum(bool(cell) and cell == theirs for cell, theirs in zip(cells, other, strict=False))
        for other in others
    )
    return any(count > max(0.05 * len(given), len(cells) > 10) for count in agreed)
