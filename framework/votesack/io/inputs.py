"""Inputs: the columns that are known before anyone is asked, as text or numbers for their featurizers."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import filterfalse, islice
from typing import Any

import numpy as np

from votesack import defaults
from votesack.data import limits
from votesack.data.answer import label_of
from votesack.data.examples import (
    FALLBACK_COST,
    STAYED,
    VERSION,
    InputColumn,
    Inputs,
    Takes,
    by_example,
    column_name,
    lot_titles,
    ticket_of,
)
from votesack.data.pool import Reading
from votesack.data.sheet import Expected, Header, NotNumericError, numbers_in
from votesack.data.text import ID_TITLE, fold, parse_number, to_text, words
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, quoted
from votesack.io.layout import PARTS, input_places
from votesack.io.table import TableSource, open_table
from votesack.plugin.featurizer import Featurizer

_BRACKETED = re.compile(r"\s*[\[({]([^\[\]]*)[\])}]\s*")
_BETWEEN_NUMBERS = re.compile(r"[\s,;]+")
# A longer value is prose, even where it recurs.
_LONGEST_CATEGORY = 60
# A column with so many numbers is one of numbers, with a few mistakes.
_NEARLY_ALL = 0.9
_CELLS_TO_JUDGE = 9


def inputs_from(
    header: Header,
    reading: Reading,
    cells: Mapping[int, Any],
    row_numbers: Sequence[int],
    examples: Ints | None,
) -> tuple[Inputs, list[str]]:
    """The inputs from a table's `cells`, which are by place; and a note on any whose kind was guessed.

    In a long table, `examples` has each row's example, or −1. An input may be in any or all of its rows.
    """
    specs = {column_name(spec): {} if isinstance(spec, str) else spec for spec in reading.inputs or ()}
    specs[PARTS] = specs[STAYED] = specs[VERSION] = {"kind": defaults.FEATURIZER_FOR_CATEGORIES}
    specs[FALLBACK_COST] = {"kind": defaults.FEATURIZER_FOR_NUMBERS}
    if reading.summary:
        specs[reading.summary] = {"kind": defaults.FEATURIZER_FOR_VECTORS}
    numbers, first_rows = np.unique(
        range(len(row_numbers)) if examples is None else examples, return_index=True
    )
    first_rows = first_rows[numbers >= 0]
    columns, featurizers, guesses = {}, {}, []
    for name, place in input_places(header, reading).items():
        featurizers[name] = options = {key: value for key, value in specs[name].items() if key != "column"}
        if "kind" not in options:
            options["kind"] = guessed_kind(name, [cells[place][row] for row in first_rows])
            guesses.append(f"{quoted(name)} as {options['kind']}")
        where = header.where(place)
        columns[name] = column = column_of(cells[place], Featurizer.of(options).takes, where, row_numbers)
        if examples is not None:
            columns[name], differing = by_example(column, examples, len(first_rows))
            for row in differing:
                if column.ndim > 1 or column[row].casefold() != columns[name][examples[row]].casefold():
                    problem = f"row {row_numbers[row]} differs from an earlier row of its task"
                    raise VotesackError(f"{where}: {problem}")
    notes = [f"The inputs are read by their content: {', '.join(guesses)}."] if guesses else []
    return Inputs(columns, featurizers), notes


def read_inputs(
    source: TableSource | Sequence[Mapping[str, Any]] | None,
    featurizers: Mapping[str, Featurizer],
    examples: int,
) -> Inputs:
    """The inputs from a table with a row for each example, or a list of such rows."""
    if source is None:
        raise _missing(next(iter(featurizers)))
    if isinstance(source, Sequence) and not isinstance(source, str):
        source = {name: [_value_in(row, name) for row in source] for name in featurizers}
    reading = Reading(inputs=specs_of(featurizers))
    titles = set(map(words, featurizers))
    with open_table(source, Expected("inputs", titles, limits.VOTE_CELLS, whole=titles)) as table:
        cells: dict[int, list[Any]] = {place: [] for place in input_places(table.header, reading).values()}
        row_numbers: list[int] = []
        for block in table.blocks(keep_empty=True):
            row_numbers += block.row_numbers
            for place, column in cells.items():
                column += block.values(place)
    _refuse_other_length(len(row_numbers), examples)
    return inputs_from(table.header, reading, cells, row_numbers, None)[0]


def example_inputs(given: Any, featurizers: Mapping[str, Featurizer]) -> Inputs:
    """The inputs from one example's values by name, as in a dict or a row of a frame."""
    return Inputs(
        {
            name: column_of([_value_in(given, name)], featurizer.takes, f"inputs, {quoted(name)}", [1])
            for name, featurizer in featurizers.items()
        }
    )


def ticket_in(row: Any) -> float:
    """The `ticket_of` an example whose values are given by name. It is NaN for anything else."""
    return ticket_of(row[title] for title in lot_titles(row.keys() if hasattr(row, "keys") else ()))


def tickets_in(source: TableSource | Sequence[Mapping[str, Any]] | None, examples: int) -> Floats | None:
    """The `ticket_of` each example in a table of inputs, or in a list of rows."""
    if source is None:
        return None
    if not isinstance(source, Sequence) or isinstance(source, str):
        with open_table(source, Expected("inputs", {"prompt", "id"}, limits.VOTE_CELLS)) as table:
            sheet = table.sheet(keep_empty=True)
        columns = [sheet.text(title) for title in lot_titles(sheet.header)]
        tickets = [ticket_of(cells[row] for cells in columns) for row in range(len(sheet.row_numbers))]
    else:
        tickets = list(map(ticket_in, source))
    _refuse_other_length(len(tickets), examples)
    return np.array(tickets)


def _refuse_other_length(rows: int, examples: int) -> None:
    if rows != examples:
        raise VotesackError(f"inputs: the table has {rows:,} rows, for {examples:,} examples")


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


def specs_of(featurizers: Mapping[str, Featurizer]) -> list[dict[str, str]] | None:
    """The option `inputs` that reads the columns of these featurizers."""
    return [{"column": name, "kind": featurizer.kind} for name, featurizer in featurizers.items()] or None


def column_of(cells: Sequence[Any], takes: Takes, where: str, row_numbers: Sequence[int]) -> InputColumn:
    """The cells in the form that a featurizer takes."""
    if takes == "text":
        return np.array([label_of(to_text(cell)).replace("\r\n", "\n") for cell in cells], dtype=object)
    if all(map(_is_blank, cells)):
        return np.full((len(cells), 1), np.nan)
    try:
        numbers = _vectors(cells, row_numbers) if _are_vectors(cells) else _single_numbers(cells, row_numbers)
    except NotNumericError as error:
        raise VotesackError(f"{where}: {error}; mend it, or give the input another `kind`") from None
    limits.VECTOR_WIDTH.check(numbers.shape[1], where)
    if (endless := np.isinf(numbers).any(axis=1)).any():
        raise VotesackError(f"{where}: row {row_numbers[int(endless.argmax())]} has an infinite number")
    return numbers


def guessed_kind(title: str, cells: Sequence[Any]) -> str:
    """The featurizer that suits a column. Ids are categories, as their digits tell nothing of new rows."""
    if ID_TITLE.fullmatch(fold(title)):
        return defaults.FEATURIZER_FOR_CATEGORIES
    if _are_vectors(cells):
        return defaults.FEATURIZER_FOR_VECTORS
    with suppress(NotNumericError):
        _single_numbers(cells, range(len(cells)))
        return defaults.FEATURIZER_FOR_NUMBERS
    texts = [text for cell in cells if (text := to_text(cell).strip())]
    if sum(parse_number(text) is not None for text in texts) >= _NEARLY_ALL * len(texts):
        # Reading the column will then name the cell that is not a number.
        return defaults.FEATURIZER_FOR_NUMBERS
    distinct = set(map(str.casefold, texts))
    recur = 2 * len(distinct) <= len(texts) and np.median(list(map(len, distinct))) <= _LONGEST_CATEGORY
    are_codes = all(
        text.isascii() and " " not in text and len(text) <= _LONGEST_CATEGORY for text in distinct
    )
    return defaults.FEATURIZER_FOR_CATEGORIES if recur or are_codes else defaults.FEATURIZER_FOR_TEXT


def _single_numbers(cells: Sequence[Any], row_numbers: Sequence[int]) -> InputColumn:
    texts = list(map(to_text, cells))
    return numbers_in(texts, row_numbers, {"true": 1, "false": 0})[0][:, np.newaxis]


def _are_vectors(cells: Sequence[Any]) -> bool:
    """Whether most of the first filled cells are vectors. One is too few, as a prompt may look like one."""
    first = list(islice(filterfalse(_is_blank, cells), _CELLS_TO_JUDGE))
    return 2 * sum(_is_cut_short(cell) or _vector(cell) is not None for cell in first) > len(first)


def _is_cut_short(cell: Any) -> bool:
    """Whether it is a vector with an ellipsis, as numpy prints a long array."""
    return isinstance(cell, str) and "..." in cell and _vector(cell.replace("...", "0")) is not None


def _vectors(cells: Sequence[Any], row_numbers: Sequence[int]) -> InputColumn:
    """Rows × width, in single precision, which is what embeddings come in."""
    vectors = None
    for place, cell in enumerate(cells):
        if _is_blank(cell):
            continue
        if (vector := _vector(cell)) is None:
            if _is_cut_short(cell):
                raise NotNumericError(
                    f"the vector in row {row_numbers[place]} was cut short, as numpy prints long ones"
                )
            raise NotNumericError(f"{quoted(cell)} in row {row_numbers[place]} is not a list of numbers")
        if vectors is None:
            vectors = np.full((len(cells), len(vector)), np.nan, dtype=np.float32)
        if len(vector) != vectors.shape[1]:
            raise NotNumericError(
                f"row {row_numbers[place]} has {len(vector)} numbers, but others have {vectors.shape[1]}"
            )
        vectors[place] = vector
    assert vectors is not None
    return vectors


def _is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.strip() in ("", "[]")
    return not len(cell) if _is_sequence(cell) else not to_text(cell)


def _is_sequence(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0 or hasattr(cell, "to_list")


def _vector(cell: Any) -> InputColumn | None:
    if isinstance(cell, str) and (found := _BRACKETED.fullmatch(cell)):
        cell = _BETWEEN_NUMBERS.split(found[1].strip())
    if not _is_sequence(cell):
        return None
    try:
        with np.errstate(over="ignore"):
            vector = np.asarray(cell, dtype=np.float32).squeeze()
    except (TypeError, ValueError):
        return None
    return np.atleast_1d(vector) if vector.ndim <= 1 else None
