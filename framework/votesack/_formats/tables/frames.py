"""Data frames, Arrow tables and mappings of columns."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from votesack._data.sheet import Header
from votesack._data.text import fold, to_text, words
from votesack._formats.tables.columns import ColumnTable
from votesack._formats.tables.table import Expected, Table
from votesack._plugin.errors import VotesackError, listed, quoted

Named: TypeAlias = list[tuple[Any, Any]]


def from_frame(frame: Any, expected: Expected, name: str | None = None) -> Table:
    name, indexed = name or f"the {expected.what} table", []
    if isinstance(frame, Mapping):
        given = [(title, _sequence(values, title, name, expected)) for title, values in frame.items()]
        columns = _aligned(given, name)
    elif hasattr(frame, "iloc") and hasattr(frame, "columns"):
        # pandas: a named index, such as the members' names, is a column too.
        indexed = [title for title in frame.index.names if title is not None and title not in frame.columns]
        columns = [*((title, frame.index.get_level_values(title)) for title in indexed), *frame.items()]
    elif hasattr(frame, "get_columns"):
        columns = [(values.name, values) for values in frame.get_columns()]
    elif hasattr(frame, "column_names") and hasattr(frame, "columns"):
        columns = list(zip(frame.column_names, frame.columns, strict=True))
    else:
        raise VotesackError(
            f"{expected.what}: should be a path, a pandas or polars frame, or a mapping of columns, "
            f"not {type(frame).__name__}"
        )
    if not columns:
        raise VotesackError(f"{name}: there are no columns")
    first, length = columns[0][0], len(columns[0][1])
    for title, values in columns:
        if len(values) != length:
            raise VotesackError(
                f"{name}: the column {quoted(title)} has {len(values)} rows but {quoted(first)} has {length}"
            )
    expected.check(length, len(columns), name)
    header = Header(name, [to_text(title) for title, _ in columns])
    header.index = set(range(len(indexed)))
    return ColumnTable(header, [values for _, values in columns], whole=expected.whole)


def _sequence(values: Any, title: object, name: str, expected: Expected) -> Any:
    if isinstance(values, str | bytes | Mapping | set | frozenset) or not hasattr(values, "__iter__"):
        raise VotesackError(f"{name}: the column {quoted(title)} should be a sequence, not {quoted(values)}")
    if getattr(values, "ndim", 1) == 2 and words(to_text(title)) in expected.whole:
        return list(np.asarray(values))
    if getattr(values, "ndim", 1) != 1:
        raise VotesackError(f"{name}: the column {quoted(title)} should have one dimension")
    if hasattr(values, "isna") or hasattr(values, "is_null"):
        return values
    return np.asanyarray(values) if hasattr(values, "__array__") else list(values)


def _aligned(columns: Named, name: str) -> Named:
    """pandas Series are joined by their index, never by position."""
    series = {title: values for title, values in columns if hasattr(values, "iloc")}
    names = next((values for title, values in columns if fold(to_text(title)) == "name"), None)
    if names is not None and not hasattr(names, "iloc"):
        # Beside a plain list of names, an index of text can only be meant as those names.
        by_name = {
            title: values for title, values in series.items() if values.index.inferred_type == "string"
        }
        if by_name:
            return _aligned(_reindexed(columns, by_name, list(names), "the column 'name'", name), name)
    if not series:
        return columns
    first, index = next((title, values.index) for title, values in series.items())
    odd = {title: values for title, values in series.items() if not values.index.equals(index)}
    if odd and len(series) < len(columns):
        raise VotesackError(
            f"{name}: {quoted(first)} and {listed(odd)} have different indexes, and other columns have none; "
            "give them all one index, or none"
        )
    return _reindexed(columns, odd, index, f"that of {quoted(first)}", name)


def _reindexed(columns: Named, series: Mapping[Any, Any], keys: Any, whose: str, name: str) -> Named:
    for title, values in series.items():
        if not values.index.is_unique or len(values) != len(keys) or set(values.index) != set(keys):
            raise VotesackError(
                f"{name}: the index of {quoted(title)} does not match {whose}; to join by position, "
                f"pass its .values"
            )
    return [(title, values.reindex(keys).array if title in series else values) for title, values in columns]
