"""The columns of a table that are known before anyone is asked."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import filterfalse, islice
from typing import Any

import numpy as np

from votesack import defaults
from votesack.data import limits
from votesack.data.examples import InputColumn, Inputs, Takes, column_name, label_of
from votesack.data.pool import Pool, Reading
from votesack.data.sheet import Header
from votesack.data.text import ID_TITLE, fold, parse_number, to_text, words
from votesack.data.types import Floats, Ints
from votesack.errors import VotesackError, quoted
from votesack.io.member_columns import NotNumericError, numbers_in
from votesack.io.tables import open_table
from votesack.io.tables.table import Block, Expected, TableSource
from votesack.plugin.featurizer import Featurizer

# MERGED An input column's cells as text or as numbers, and which featurizer suits them.

_BRACKETED = re.compile(r"\s*[\[({]([^\[\]]*)[\])}]\s*")
_BETWEEN_NUMBERS = re.compile(r"[\s,;]+")
# A longer value is prose, even where it recurs.
_LONGEST_CATEGORY = 60
# A column with so many numbers is one of numbers, with a few mistakes.
_NEARLY_ALL = 0.9
_CELLS_TO_JUDGE = 9


def column_of(cells: Sequence[Any], takes: Takes, where: str, row_numbers: Sequence[int]) -> InputColumn:
    if takes == "text":
        column = np.empty(len(cells), dtype=object)
        column[:] = [label_of(to_text(cell)).replace("\r\n", "\n") for cell in cells]
        return column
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
    """Ids are taken for categories, since their digits and prefixes tell nothing about new examples."""
    if ID_TITLE.fullmatch(fold(title)):
        return defaults.FEATURIZER_FOR_CATEGORIES
    if _are_vectors(cells):
        return defaults.FEATURIZER_FOR_VECTORS
    with suppress(NotNumericError):
        _single_numbers(cells, range(len(cells)))
        return defaults.FEATURIZER_FOR_NUMBERS
    texts = [text for cell in cells if (text := to_text(cell).strip())]
    if sum(parse_number(text) is not None for text in texts) >= _NEARLY_ALL * len(texts):
        # Reading them names the cell that is none.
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
    """Going by most of the first cells that are not blank, since a prompt may look like one."""
    first = list(islice(filterfalse(_is_blank, cells), _CELLS_TO_JUDGE))
    return 2 * sum(_is_cut_short(cell) or _vector(cell) is not None for cell in first) > len(first)


def _is_cut_short(cell: Any) -> bool:
    """As numpy prints a long array."""
    return isinstance(cell, str) and "..." in cell and _vector(cell.replace("...", "0")) is not None


def _vectors(cells: Sequence[Any], row_numbers: Sequence[int]) -> InputColumn:
    """In single precision, which is what embeddings come in."""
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


# MERGED Inputs that tell the truth or a score too well to have been known before anyone was asked.

# Enough to see a column that tells nearly all.
_MOST_ROWS = 5_000
_MOST_MEMBERS = 100
# Fewer pairs of neighbours can be alike by chance.
_FEWEST_PAIRS = 30
# Of the difference between two random examples: how much may be left between two with the same input.
_LITTLE_LEFT = 0.05


def giveaways(pool: Pool) -> Iterator[str]:
    """Examples with the same text, or with neighbouring numbers, are compared."""
    if pool.inputs is None or pool.replies is None:
        return
    # Shuffled, since neighbours in a sorted table are alike whatever their input.
    sample = pool.take(np.random.default_rng(0).permutation(pool.examples)[:_MOST_ROWS])
    assert sample.inputs is not None
    for name, column in sample.inputs.columns.items():
        if told := next(_told_by(column, sample), None):
            yield (
                f"The input {quoted(name)} gives away {told}. If it is filled in only after the members "
                "have answered, leave it out of `inputs`, or every figure will be too hopeful."
            )


def _told_by(column: InputColumn, pool: Pool) -> Iterator[str]:
    ones, others = _neighbours(column)
    if (votes := pool.votes) and (known := votes.truth >= 0).any():
        shares = np.bincount(votes.truth[known]) / known.sum()
        differ = (votes.truth[ones] != votes.truth[others])[known[ones] & known[others]]
        is_copy = (
            column.ndim == 1 and np.mean((np.take(votes.labels, votes.truth) != column)[known]) < _LITTLE_LEFT
        )
        # A question that is asked twice has one truth, too.
        are_few_values = len(differ) >= max(_FEWEST_PAIRS, 0.9 * known.sum())
        if is_copy or (are_few_values and differ.mean() < _LITTLE_LEFT * (1 - shares @ shares)):
            yield "the truth"
    for member, name in enumerate(pool.names[:_MOST_MEMBERS]):
        if len(ones) >= max(_FEWEST_PAIRS, 0.9 * pool.examples) and _is_told(pool.hits(member), ones, others):
            yield f"the scores of {quoted(name)}" if pool.scores else f"whether {quoted(name)} is right"


def _is_told(hits: Floats, ones: Ints, others: Ints) -> bool:
    return bool(np.mean((hits[ones] - hits[others]) ** 2) < _LITTLE_LEFT * 2 * hits.var())


def _neighbours(column: InputColumn) -> tuple[Ints, Ints]:
    """Pairs of rows; none for vectors, which have no order."""
    if column.ndim == 1:
        order = np.argsort(column, kind="stable")
        are_alike = column[order[1:]] == column[order[:-1]]
        return order[1:][are_alike], order[:-1][are_alike]
    order = np.argsort(column[:, 0], kind="stable")[: len(column) if column.shape[1] == 1 else 0]
    return order[1:], order[:-1]
