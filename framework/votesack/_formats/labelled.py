"""A labelled table to train on: numeric features, and a column of class labels."""

import logging
import re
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

_log = logging.getLogger("votesack")
_SAVED_INDEX = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__|__null_dask_index__")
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
    # A saved index must not be learned from: in a table sorted by class, it gives the class away.
    skipped += sheet.columns.index
    titles = [
        title
        for place, title in enumerate(sheet.header)
        if place not in skipped and not _SAVED_INDEX.fullmatch(title)
    ]
    if not titles or len(set(labels)) < 2:
        raise VotesackError(f"{sheet.source}: it needs a column of features, and at least two classes")
    if len(labels) >= 20 and 2 * len(set(labels)) > len(labels) + 1:
        raise VotesackError(
            f"{sheet.source}: the column {quoted(target)} has {len(set(labels)):,} values in {len(labels):,} "
            "rows, so it holds measurements or ids; name a column of classes as `target`"
        )
    try:
        features = np.column_stack([sheet.numbers(title) for title in titles])
    except VotesackError as error:
        raise VotesackError(f"{error} (if the column is no feature, list it under `ignore`)") from None
    for title, steps in zip(titles, np.diff(features, axis=0).T, strict=True):
        if len(labels) >= 20 and ((steps > 0).all() or (steps < 0).all()):
            message = "%s: the column %s follows the rows' order; if it is an id, list it under `ignore`"
            _log.warning(message, sheet.source, quoted(title))
    return Labelled(features, np.array(labels))
