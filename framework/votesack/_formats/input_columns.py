"""The columns of a table that are known before anyone is asked."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from votesack._data import limits
from votesack._data.inputs import InputColumn, Inputs, column_name
from votesack._data.reading import Reading
from votesack._data.sheet import Header
from votesack._data.text import words
from votesack._data.types import Ints
from votesack._formats.input_cells import column_of, guessed_kind
from votesack._formats.tables.opening import open_table
from votesack._formats.tables.table import Block, Expected, TableSource
from votesack._interfaces.featurizer import Featurizer
from votesack._plugin import defaults
from votesack._plugin.errors import VotesackError, quoted

PARTS = ""
"""The name, among the inputs, of the column that `by` names."""


def input_titles(reading: Reading) -> set[str]:
    """As `words`."""
    return {words(column_name(spec)) for spec in reading.inputs or ()}


def specs_of(featurizers: Mapping[str, Featurizer]) -> list[dict[str, str]] | None:
    """The option `inputs` that reads the columns of these featurizers."""
    return [{"column": name, "kind": own.kind} for name, own in featurizers.items()] or None


class InputsReader:
    def __init__(self, header: Header, reading: Reading) -> None:
        self._header = header
        self._options = {
            column_name(spec): {} if isinstance(spec, str) else dict(spec) for spec in reading.inputs or ()
        }
        if reading.summary and header.has(reading.summary):
            self._options = {name: own for name, own in self._options.items() if header.has(name)}
            self._options[reading.summary] = {"kind": defaults.FEATURIZER_FOR_VECTORS}
        self.places = dict(
            zip(self._options, header.places(list(self._options), "input column"), strict=True)
        )
        self._all_places = dict(self.places)
        if reading.by:
            self._all_places[PARTS] = header.place(reading.by, "column for `by`,")
            self._options[PARTS] = {"kind": defaults.FEATURIZER_FOR_CATEGORIES}
        self._cells: dict[str, list[Any]] = {name: [] for name in self._options}
        self._row_numbers: list[int] = []
        self._texts: dict[str, str] = {}
        self.notes: list[str] = []

    def refuse(self, outcomes: Collection[int | None]) -> None:
        """`outcomes` are the places of the truth, the members' columns, and the like."""
        for name, place in self.places.items():
            if place in outcomes:
                raise VotesackError(
                    f"inputs: {quoted(name)} is not known before a member is asked, so it cannot be an input"
                )

    def add(self, block: Block) -> None:
        self._row_numbers += block.row_numbers if self._cells else []
        # A long table repeats each prompt for every member.
        shared = self._texts.setdefault
        for name, place in self._all_places.items():
            values = block.values(place)
            self._cells[name] += [shared(cell, cell) if type(cell) is str else cell for cell in values]

    def inputs(self, examples: Ints | None = None) -> Inputs | None:
        """In a long table, `examples` says which example each row belongs to, or −1 for none."""
        columns, featurizers, guesses = {}, {}, []
        for name, cells in self._cells.items():
            options = {key: value for key, value in self._options[name].items() if key != "column"}
            where = f"{self._header.source}, column {quoted(self._header.titles[self._all_places[name]])}"
            if "kind" not in options:
                one_each = cells if examples is None else [cells[row] for row in _first_rows(examples)]
                options["kind"] = guessed_kind(name, one_each)
                guesses.append(f"{quoted(name)} as {options['kind']}")
            featurizers[name] = options
            column = column_of(cells, Featurizer.of(options).takes, where, self._row_numbers)
            columns[name] = column if examples is None else self._by_example(column, examples, where)
        if guesses:
            self.notes.append(f"The inputs are read by their content: {', '.join(guesses)}.")
        return Inputs(columns, featurizers) if columns else None

    def _by_example(self, column: InputColumn, examples: Ints, where: str) -> InputColumn:
        """An input may stand in any or all of its task's rows."""
        is_given = (column != "" if column.ndim == 1 else ~np.isnan(column).all(axis=1)) & (examples >= 0)
        given = np.flatnonzero(is_given)[::-1]
        sources = _first_rows(examples)
        sources[examples[given]] = given
        theirs, ours = column[sources[examples[given]]], column[given]
        if column.ndim == 1:
            for place in np.flatnonzero(theirs != ours):
                theirs[place], ours[place] = theirs[place].casefold(), ours[place].casefold()
        differs = (
            ((theirs != ours) & (ours == ours)).reshape(len(given), -1).any(axis=1) if given.size else given
        )
        if differs.any():
            row = self._row_numbers[given[differs].min()]
            raise VotesackError(f"{where}: row {row} differs from an earlier row of its task")
        return column[sources]


def _first_rows(examples: Ints) -> Ints:
    numbers, first = np.unique(examples, return_index=True)
    return first[numbers >= 0]


def read_inputs(
    source: TableSource | Sequence[Mapping[str, Any]] | None,
    featurizers: Mapping[str, Featurizer],
    examples: int,
) -> Inputs:
    """From a table with a row for each example, or a list of such rows."""
    if source is None:
        raise _missing(next(iter(featurizers)))
    if isinstance(source, Sequence) and not isinstance(source, str):
        source = {name: [_value_in(row, name) for row in source] for name in featurizers}
    reading = Reading(inputs=specs_of(featurizers))
    titles = input_titles(reading)
    with open_table(source, Expected("inputs", titles, limits.VOTE_CELLS, whole=titles)) as table:
        reader = InputsReader(table.header, reading)
        for block in table.blocks(keep_empty=True):
            reader.add(block)
    inputs = reader.inputs()
    assert inputs is not None
    if (rows := len(next(iter(inputs.columns.values())))) != examples:
        raise VotesackError(f"inputs: the table has {rows:,} rows, for {examples:,} examples")
    return inputs


def example_inputs(given: Any, featurizers: Mapping[str, Featurizer]) -> Inputs:
    """From one example's values by name, as in a dict or a row of a frame."""
    return Inputs(
        {
            name: column_of([_value_in(given, name)], featurizer.takes, f"inputs, {quoted(name)}", [1])
            for name, featurizer in featurizers.items()
        }
    )


def _value_in(given: Any, name: str) -> Any:
    if given is not None and not hasattr(given, "keys"):
        raise VotesackError(f"inputs: should be a mapping from names to values, not {quoted(given)}")
    keys: Sequence[Any] = () if given is None else list(given.keys())
    key = name if name in keys else next((key for key in keys if words(str(key)) == words(name)), None)
    if key is None:
        raise _missing(name)
    return given[key]


def _missing(name: str) -> VotesackError:
    return VotesackError(f"inputs: this ensemble reads {quoted(name)}, which was not given; it may be blank")
