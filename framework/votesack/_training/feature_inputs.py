"""An estimator's features as the inputs of its ensemble."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from scipy import sparse

from votesack._data import limits
from votesack._data.text import words
from votesack._plugin import defaults
from votesack._plugin.errors import VotesackError, quoted, suggestion

_ALL_FEATURES = "features"


@dataclass(frozen=True)
class _Source:
    places: list[int] | None
    """The columns of the features. None where each row is one value, such as a text."""
    options: Mapping[str, Any]
    is_vector: bool = False


@dataclass(frozen=True)
class FeatureInputs:
    """By the title that each input has in the votes table."""

    sources: dict[str, _Source]

    @classmethod
    def of(cls, wanted: Any, features: Any, taken: Collection[str]) -> Self:
        """`taken` are the table's other titles."""
        if wanted is None or wanted is False:
            return cls({})
        table = _table(features)
        is_all = wanted is True or (isinstance(wanted, str) and wanted == _ALL_FEATURES)
        sources = _all_of(table) if is_all else _named(wanted, table)
        used = set(map(words, taken))
        return cls(
            {f"{title} (input)" if words(title) in used else title: own for title, own in sources.items()}
        )

    @property
    def specs(self) -> list[dict[str, Any]] | None:
        return [{**own.options, "column": title} for title, own in self.sources.items()] or None

    def columns(self, features: Any) -> dict[str, list[Any]]:
        table = _table(features) if self.sources else None
        return {title: _cells(table, own) for title, own in self.sources.items()}


def _table(features: Any) -> Any:
    if sparse.issparse(features):
        return features.tocsr()
    if hasattr(features, "columns"):
        return features
    table = np.asarray(features, dtype=None if hasattr(features, "dtype") else object)
    return table.reshape(len(table), -1) if table.ndim > 2 else table


def _all_of(table: Any) -> dict[str, _Source]:
    """The numbers together make one vector, and any other column is an input of its own."""
    if len(table.shape) == 1:
        return {_ALL_FEATURES: _Source(None, {})}
    places = range(table.shape[1])
    numeric = [place for place in places if sparse.issparse(table) or _is_numeric(_column(table, place))]
    limits.VECTOR_WIDTH.check(
        len(numeric), "inputs (reduce the features first, or give the texts themselves)"
    )
    vector = _Source(numeric, {"kind": defaults.FEATURIZER_FOR_VECTORS}, is_vector=True)
    others = {_title(table, place): _source(table, place, {}) for place in sorted({*places} - {*numeric})}
    return (
        {"numeric features" if _ALL_FEATURES in others else _ALL_FEATURES: vector} if numeric else {}
    ) | others


def _named(wanted: Any, table: Any) -> dict[str, _Source]:
    is_one = isinstance(wanted, str | Mapping) or not isinstance(wanted, Iterable)
    width = table.shape[1] if len(table.shape) > 1 else 0
    titles = list(getattr(table, "columns", ()))
    sources = {}
    for spec in [wanted] if is_one else wanted:
        options = dict(spec) if isinstance(spec, Mapping) else {"column": spec}
        column: Any = options.pop("column", None)
        if isinstance(column, Integral) and not isinstance(column, bool) and 0 <= int(column) < width:
            place = int(column)
        elif isinstance(column, str) and column in titles:
            place = titles.index(column)
        else:
            hint = suggestion(str(column), list(map(str, titles))) if titles else "give True, or positions"
            raise VotesackError(f"inputs: the features have no column {quoted(column)}; {hint}")
        sources[_title(table, place)] = _source(table, place, options)
    return sources


def _source(table: Any, place: int, options: Mapping[str, Any]) -> _Source:
    if not options and _is_categorical(_column(table, place)):
        options = {"kind": defaults.FEATURIZER_FOR_CATEGORIES}
    return _Source([place], options)


def _title(table: Any, place: int) -> str:
    title = list(table.columns)[place] if hasattr(table, "columns") else place
    return title if isinstance(title, str) and title.strip() else f"feature {place}"


def _column(table: Any, place: int) -> Any:
    if sparse.issparse(table):
        return table[:, [place]].toarray().ravel()
    return table.iloc[:, place] if hasattr(table, "iloc") else table[:, place]


def _is_categorical(column: Any) -> bool:
    return str(column.dtype).casefold().startswith(("categor", "enum"))


def _is_numeric(column: Any) -> bool:
    values = np.asarray(column)
    if _is_categorical(column) or values.ndim > 1:
        return False
    return (
        all(isinstance(value, Real) for value in values)
        if values.dtype == object
        else values.dtype.kind in "fiub"
    )


def _cells(table: Any, source: _Source) -> list[Any]:
    if source.places is None:
        return list(table)
    if not source.is_vector:
        return list(_column(table, source.places[0]))
    if sparse.issparse(table):
        return list(table.astype(np.float32).toarray())
    return list(
        np.column_stack([np.asarray(_column(table, place), dtype=np.float32) for place in source.places])
    )
