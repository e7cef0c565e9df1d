"""Votes as classifiers give them: by member, its `predict` or its `predict_proba`, with the truths apart.

They become an ordinary votes table. A probability's column is its class's place among the sorted truths, as
in scikit-learn, or among the declared `labels`.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np

from votesack.data.answer import label_of, sum_tolerance
from votesack.data.examples import column_name
from votesack.data.pool import Reading
from votesack.data.sheet import Column
from votesack.data.text import parse_number, to_text, words
from votesack.errors import VotesackError, listed, quoted
from votesack.io.layout import MULTI_LABEL, splits


def as_table(
    votes: Any, truth: Any, reading: Reading, names: Collection[str] | None, soft: Collection[str] = ()
) -> tuple[Any, Any, Sequence[str] | None]:
    """The votes as a table, any table of truths, and the classes if probabilities were placed by them.

    `names` are the members, if those are known. The `soft` ones are known to give probabilities.
    Any other kind of votes is left as it is.
    """
    is_apart = not (
        truth is None or isinstance(truth, str | os.PathLike | Mapping) or hasattr(truth, "columns")
    )
    as_given = votes, truth, None
    if hasattr(votes, "columns") and (is_apart or _has_float_members(votes, names or ())):
        votes = {title: votes[title] for title in getattr(votes, "column_names", votes.columns)}
    if not isinstance(votes, Mapping):
        return as_given
    if is_apart:
        if "truth" in votes:
            raise VotesackError("truth: the votes have a column 'truth' too; give only one of them")
        votes, truth = {**votes, "truth": truth}, None
    if getattr(votes.get("truth"), "ndim", 1) == 2 and reading.match is None:
        votes = {**votes, "truth": _one_column(np.asarray(votes["truth"]))}

    options = (reading.weights, reading.groups, reading.time, reading.by, *(reading.inputs or ()))
    others = {"truth", *(words(column_name(option)) for option in options if option)}
    parts = [part for title in votes for part in splits(to_text(title))]
    has_details = {part.name for part in parts if part.part in ("p", "confidence", "score")}
    classes_of = cache(partial(_classes, votes.get("truth")))
    # In a table whose members are not known, a lone column of numbers may be anything.
    is_sure = is_apart or names is not None
    table: dict[str, Any] = {}
    classes = None
    for title, values in votes.items():
        name = to_text(title)
        is_member = name in names if names is not None else words(name) not in others and not splits(name)
        if (array := _floats(values) if is_member and name not in has_details else None) is not None:
            labels = reading.labels or classes_of(array.shape[1] if array.ndim == 2 else 2)
            if (chances := _probabilities(name, array, labels if is_sure else (), name in soft)) is not None:
                table |= _columns_for(name, values, chances, classes := labels)
                continue
        # Such as the probabilities of a member that was not chosen.
        if is_member or words(name) in others or getattr(values, "ndim", 1) == 1:
            table[title] = values
    is_changed = classes or is_apart or isinstance(as_given[0], Mapping)
    return (table, truth, classes) if is_changed else as_given


def _has_float_members(frame: Any, names: Collection[str]) -> bool:
    types = zip(frame.columns, frame.dtypes, strict=True) if hasattr(frame, "to_numpy") else ()
    return any(to_text(title) in names and "float" in str(own).lower() for title, own in types)


def _one_column(truth: Any) -> Any:
    if truth.shape[1] == 1:
        return truth[:, 0]
    is_one_hot = truth.dtype.kind in "biuf" and (truth.sum(axis=1) == 1).all()
    advice = "If they mark one label each, give `truth.argmax(axis=1)`" if is_one_hot else MULTI_LABEL
    raise VotesackError(f"truth: it has several columns. {advice}")


def in_sorted_order(labels: Sequence[str]) -> list[str]:
    """The labels in the order of scikit-learn's `classes_`: by value if all are numbers, and else as text."""
    numbers = {label: number.value for label in labels if (number := parse_number(label))}
    return sorted(labels, key=numbers.__getitem__) if len(numbers) == len(labels) else sorted(labels)


def _floats(values: Any) -> Any:
    """A member's values as an array, if they are floats: rows × classes, or else one for each row."""
    first = values[0] if isinstance(values, list) and values else None
    if hasattr(values, "__array__") or isinstance(first, float | list | np.ndarray):
        with suppress(ValueError):
            if (array := np.asanyarray(values)).dtype.kind == "f" and array.ndim in (1, 2):
                array = np.asarray(np.ma.filled(array, np.nan))
                return array[:, 0] if array.shape[1:] == (1,) else array
    return None


def _probabilities(name: str, array: Any, labels: Sequence[str], is_soft: bool) -> Any:
    """Rows × classes, if the floats are that. Of two `labels`, a lone column is the second one's."""
    given = array[~np.isnan(array)]
    if array.ndim == 2 and not (np.abs(array.sum(axis=1) - 1) > sum_tolerance(array.shape[1])).any():
        return array
    numbers = [number.value if (number := parse_number(label)) else np.nan for label in labels]
    is_per_label = len(labels) == (array.shape[1] if array.ndim == 2 else 2)
    if not (is_per_label and given.size) or (np.array(numbers) % 1 > 0).any():
        return None
    if array.ndim == 2 or given.min() < 0 or given.max() > 1:
        if np.mean(given != given.round()) > 0.5:
            raise VotesackError(
                f"votes: {quoted(name)} has neither labels nor probabilities. Turn logits or a "
                "`decision_function` into those with scipy's `expit` or `softmax`"
            )
        return None
    # Between the labels 1 and 2, a 1 would be the first as a label, and the second as a probability.
    is_ambiguous = numbers[0] == 1 or numbers[1] == 0
    if np.isin(given, numbers).all() and (is_ambiguous or not is_soft):
        return None
    if is_ambiguous:
        raise VotesackError(
            f"votes: between the labels {listed(labels)}, one column of probabilities could be taken for "
            f"labels; give both columns of {quoted(name)}"
        )
    return np.column_stack([1 - array, array])


def _classes(truth: Any, count: int) -> list[str]:
    """The truths' labels, in sorted order. Of classes that are numbered from 0, some may be absent."""
    values: list[Any] = []
    with suppress(TypeError):
        values = [] if truth is None else sorted(Column.of(truth).factorized()[0])
    labels = [label_of(to_text(value)) for value in values]
    numbered = list(map(str, range(count)))
    return numbered if labels and len(labels) < count and set(labels) <= set(numbered) else labels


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
