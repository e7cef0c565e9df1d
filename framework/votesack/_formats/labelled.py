"""A labelled table to train on: numeric features, and a column of class labels."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from votesack._data import limits
from votesack._data.labels import label_of
from votesack._data.text import fold
from votesack._data.types import Floats
from votesack._formats.tables.opening import open_table
from votesack._formats.tables.table import Expected
from votesack._plugin.errors import VotesackError, quoted, suggestion

_BUNDLED = ("breast_cancer", "digits", "iris", "wine")


@dataclass(frozen=True, eq=False)
class Labelled:
    features: Floats
    labels: NDArray[np.str_]


def read_labelled(data: str, target: str, ignore: tuple[str, ...], folder: Path) -> Labelled:
    """`data` is a path from `folder`, or `sklearn:NAME` for a table that ships with scikit-learn."""
    if data.startswith("sklearn:"):
        from sklearn import datasets

        if (name := data.removeprefix("sklearn:")) not in _BUNDLED:
            raise VotesackError(f"data: unknown table {quoted(name)}; {suggestion(name, _BUNDLED)}")
        features, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
        return Labelled(features, labels.astype(str))

    with open_table(folder / data, Expected("data", {fold(target)}, limits.LABELLED_CELLS)) as table:
        skipped = table.header.places([target, *ignore])
        sheet = table.sheet()
    labels = [label_of(cell) for cell in sheet.text(target)]
    sheet.refuse(target, [not label for label in labels], "is empty; fill it in or remove the row")
    # A column without a title is a saved index, which must not be learned from.
    titles = [title for place, title in enumerate(sheet.header) if title and place not in skipped]
    if not titles or len(set(labels)) < 2:
        raise VotesackError(f"{sheet.source}: it needs a column of features, and at least two classes")
    if len(labels) >= 20 and 2 * len(set(labels)) > len(labels) + 1:
        raise VotesackError(
            f"{sheet.source}: the column {quoted(target)} has {len(set(labels)):,} values in {len(labels):,} "
            "rows, so it holds measurements or ids; name a column of classes as `target`"
        )
    try:
        return Labelled(np.column_stack([sheet.numbers(title) for title in titles]), np.array(labels))
    except VotesackError as error:
        raise VotesackError(f"{error} (if the column is no feature, list it under `ignore`)") from None
