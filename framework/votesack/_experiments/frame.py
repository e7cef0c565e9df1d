"""An experiment's runs as a data frame."""

import json
import os
from collections.abc import Iterable

import polars as pl

from votesack._experiments.records import Run
from votesack._experiments.rows import columns_of
from votesack._experiments.store import runs_in


def runs_frame(runs: str | os.PathLike[str] | Iterable[Run]) -> pl.DataFrame:
    """A polars frame with a row for each run, and the columns of results.csv.

    Args:
        runs: A folder that `run` wrote, or runs.
    """
    columns = columns_of(runs_in(runs)[0], every_value=True)
    return pl.DataFrame([_series(name, cells) for name, cells in columns.items()])


def _series(name: str, cells: list[object]) -> pl.Series:
    """Tables, and columns that mix numbers with text, become text."""
    known = [cell for cell in cells if cell is not None]
    types = set(map(type, known))
    nested = any(isinstance(part, dict) for cell in known if isinstance(cell, list) for part in cell)
    if types == {int, float}:
        return pl.Series(name, cells, pl.Float64)
    if len(types) > 1 or dict in types or nested:
        cells = [cell if cell is None or isinstance(cell, str) else json.dumps(cell) for cell in cells]
    return pl.Series(name, cells)
