"""The rows to ask about. All are read and checked before the first call is paid for."""

import zlib
from array import array
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from votesack._calling.rows import ID, PROMPT, TRUTH, Row, Truths, as_text, plain, usual_title
from votesack._calling.spool import Spool
from votesack._data import limits
from votesack._data.text import words
from votesack._data.types import Ints
from votesack._formats.tables.opening import open_table
from votesack._formats.tables.table import Expected, TableSource
from votesack._formats.writing import unguarded
from votesack._plugin.errors import VotesackError, listed, quoted


class _EveryColumn(Container[str]):
    def __contains__(self, title: object) -> bool:
        return True


class Dataset:
    """
    Attributes:
        titles: As the table spells them, except for `prompt`, `truth` and `id`.
    """

    def __init__(
        self, source: TableSource, spool: Spool, needed: Sequence[str], labels: Sequence[str] | None
    ) -> None:
        """`needed` are the columns that it must have. Each truth must be one of the `labels`, or blank."""
        self._spool = spool
        self._truths = Truths(labels)
        self._hashes = array("L")
        known = {*map(words, needed), PROMPT, TRUTH, ID}
        with open_table(source, Expected("data", known, limits.VOTE_CELLS, whole=_EveryColumn())) as table:
            header = table.header
            self.source = header.source
            try:
                header.places(needed)
            except VotesackError as error:
                raise VotesackError(f"{error}. The config's templates need {listed(needed)}") from None
            places = {usual_title(title): header.place(title) for title in header.titles if title}
            if len(set(map(words, places))) < sum(map(bool, header.titles)):
                raise VotesackError(f"{self.source}: two columns differ only in their spelling; rename one")
            self.titles = list(places)
            for block in table.blocks():
                columns = [block.values(place) for place in places.values()]
                for row_number, *values in zip(block.row_numbers, *columns, strict=True):
                    self._add(row_number, values)
        if not len(self):
            raise VotesackError(f"{self.source}: there are no rows below the header")

    def __len__(self) -> int:
        return len(self._hashes)

    def __getitem__(self, number: int) -> Row:
        return Row(self._spool.get(number))

    def shuffled(self) -> Ints:
        """The rows' numbers. Data is often sorted, and a run that stops early should leave a fair sample.

        The order goes by the rows' content, so that it stays as more rows are added.
        """
        return np.argsort(self._hashes, kind="stable")

    def _add(self, row_number: int, values: Sequence[Any]) -> None:
        row = {}
        for title, value in zip(self.titles, values, strict=True):
            try:
                row[title] = self._checked(title, unguarded(plain(value)))
            except (TypeError, RecursionError) as error:
                raise VotesackError(
                    f"{self.source}, row {row_number}, column {quoted(title)}: {error}"
                ) from None
        self._spool.put(len(self), row)
        content = row.get(PROMPT) or as_text([value for title, value in row.items() if title != TRUTH])
        self._hashes.append(zlib.crc32(content.encode(errors="replace")))

    def _checked(self, title: str, value: Any) -> Any:
        if title == PROMPT:
            return checked_prompt(value)
        return self._truths.spelt(value) if title == TRUTH else value


def checked_prompt(value: Any) -> str:
    """Raises TypeError."""
    if isinstance(value, list | dict):
        raise TypeError(f"it should be text, not {quoted(value)}")
    if not (prompt := as_text(value)).strip():
        raise TypeError("it is empty")
    # As reading a text file does.
    return prompt.replace("\r\n", "\n")
