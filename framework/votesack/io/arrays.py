"""Votes as classifiers give them: by member, its `predict` or its `predict_proba`, with the truths apart.

They become an ordinary votes table. A probability's column is its class's place among the sorted truths, as
in scikit-learn, or among the declared `labels`.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from votesack.data.answer import label_of, sum_tolerance
from votesack.data.examples import column_name
from votesack.data.pool import Reading
from votesack.data.sheet import Column
from votesack.data.text import parse_number, to_text, words
from votesack.errors import VotesackError, quoted
from votesack.io.layout import MULTI_LABEL, splits


class Tabled(NamedTuple):
    votes: Any
    truth: Any
    labels: Sequence[str] | None
    """The classes in the order of the columns, if there were probabilities to place."""


def as_table(votes: Any, truth: Any, reading: Reading, names: Collection[str] | None) -> Tabled:
    """Any other kind of votes is left as it is. `names` are the members, if those are known."""
    is_apart = not (
        truth is None or isinstance(truth, str | os.PathLike | Mapping) or hasattr(truth, "columns")
    )
    if is_apart and hasattr(votes, "columns"):
        votes = {title: votes[title] for title in getattr(votes, "column_names", votes.columns)}
    if not isinstance(votes, Mapping):
        return Tabled(votes, truth, None)
    if is_apart:
        if "truth" in votes:
            raise VotesackError("truth: the votes have a column 'truth' too; give only one of them")
        votes, truth = {**votes, "truth": truth}, None
    if getattr(votes.get("truth"), "ndim", 1) == 2 and reading.match is None:
        raise VotesackError(f"truth: it has several columns. {MULTI_LABEL}")

    options = (reading.weights, reading.groups, reading.time, reading.by, *(reading.inputs or ()))
    others = {"truth", *(words(column_name(option)) for option in options if option)}
    table: dict[str, Any] = {}
    classes = None
    for title, values in votes.items():
        name = to_text(title)
        is_member = name in names if names is not None else words(name) not in others and not splits(name)
        chances = _probabilities(values, is_sure=is_apart or reading.is_served) if is_member else None
        if chances is not None:
            labels = reading.labels or _classes(votes.get("truth"), chances.shape[1])
            # A lone column of numbers may as well be the answers themselves.
            if np.ndim(values) == 2 or (len(labels) == 2 and not _are_fractions(labels)):
                table |= _columns_for(name, values, chances, classes := labels)
                continue
        table[title] = values
    return Tabled(table, truth, classes)


def in_sorted_order(labels: Sequence[str]) -> list[str]:
    """The labels in the order of scikit-learn's `classes_`: by value if all are numbers, and else as text."""
    numbers = {label: number.value for label in labels if (number := parse_number(label))}
    return sorted(labels, key=numbers.__getitem__) if len(numbers) == len(labels) else sorted(labels)


def _probabilities(values: Any, *, is_sure: bool) -> Any:
    """Rows × classes, if a member's values are that. With `is_sure`, a lone column is the second class's."""
    if not hasattr(values, "__array__") or (array := np.asarray(values)).dtype.kind != "f":
        return None
    if array.ndim == 1 and is_sure and (array % 1 > 0).any() and not ((array < 0) | (array > 1)).any():
        return np.column_stack([1 - array, array])
    is_off = array.ndim != 2 or (np.abs(array.sum(axis=1) - 1) > sum_tolerance(array.shape[1])).any()
    return None if is_off else array


def _classes(truth: Any, count: int) -> list[str]:
    """The truths' labels, in sorted order. Of classes that are numbered from 0, some may be absent."""
    values: list[Any] = []
    with suppress(TypeError):
        values = [] if truth is None else sorted(Column.of(truth).factorized()[0])
    labels = [label_of(to_text(value)) for value in values]
    numbered = list(map(str, range(count)))
    return numbered if labels and len(labels) < count and set(labels) <= set(numbered) else labels


def _are_fractions(labels: Sequence[str]) -> bool:
    return any(number and number.value % 1 for number in map(parse_number, labels))


def _columns_for(name: str, values: Any, chances: Any, labels: Sequence[str]) -> dict[str, Any]:
    """A frame's columns may be titled by their labels. Its index is kept, to be joined by."""
    titles = [label_of(to_text(title)) for title in getattr(values, "columns", ())]
    labels = titles if titles and set(titles) == set(labels) else labels
    if len(labels) != chances.shape[1]:
        raise VotesackError(
            f"votes: {quoted(name)} has probabilities for {chances.shape[1]} classes, but there are "
            f"{len(labels)} labels; give its `classes_` as `labels`"
        )
    columns: Any = chances.T
    if hasattr(values, "iloc"):
        series = type(values) if values.ndim == 1 else type(values.iloc[:, 0])
        columns = [series(column, index=values.index) for column in columns]
    return {f"{name}_p_{label}": column for label, column in zip(labels, columns, strict=True)}
