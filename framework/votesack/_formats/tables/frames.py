"""Tables that come column by column: data frames, mappings and Parquet files."""

import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from votesack._data.sheet import Header
from votesack._data.text import fold, to_text
from votesack._formats.tables.table import Expected, Row, Table
from votesack._plugin.errors import VotesackError, printable, quoted

_CELLS_AT_ONCE = 1_000_000
_TRIAL_READ = "import sys, polars; polars.scan_parquet(sys.stdin.buffer).collect()"


def from_frame(frame: Any, expected: Expected, name: str | None = None) -> Table:
    name = name or f"the {expected.what} table"
    if isinstance(frame, Mapping):
        columns = [(title, _sliceable(values, title, name)) for title, values in frame.items()]
    elif hasattr(frame, "iloc") and hasattr(frame, "columns"):
        # pandas: a named index, such as the members' names, is a column too.
        indexed = [title for title in frame.index.names if title is not None and title not in frame.columns]
        columns = [(title, frame.index.get_level_values(title)) for title in indexed]
        columns += [(title, values.array) for title, values in frame.items()]
    elif hasattr(frame, "get_columns"):
        columns = [(values.name, values) for values in frame.get_columns()]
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
    titles = [to_text(title) for title, _ in columns]
    return Table(Header(name, titles), _rows([values for _, values in columns], length))


def from_parquet(path: Path, name: str, expected: Expected) -> Table:
    import polars as pl

    try:
        # An open file, so that polars never takes the name for a pattern or an address.
        with path.open("rb") as stream:
            scan = pl.scan_parquet(stream)
            titles = scan.collect_schema().names()
            expected.check(scan.select(pl.len()).collect().item(), len(titles), name)
            # A damaged page can make polars abort, so another process reads the pages first.
            stream.seek(0)
            trial = subprocess.run(
                [sys.executable, "-P", "-c", _TRIAL_READ], stdin=stream, capture_output=True
            )
            if trial.returncode:
                raise VotesackError(
                    f"{name}: it is not a readable Parquet file; its data is damaged or too large"
                )
            return from_frame(scan.collect(), expected, name)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise VotesackError(f"{name}: it is not a readable Parquet file ({printable(str(error))})") from None


def _sliceable(values: Any, title: object, name: str) -> Any:
    if isinstance(values, str | bytes | Mapping | set) or not hasattr(values, "__iter__"):
        raise VotesackError(f"{name}: the column {quoted(title)} should be a sequence, not {quoted(values)}")
    if isinstance(values, np.ndarray):
        if values.ndim != 1:
            raise VotesackError(f"{name}: the column {quoted(title)} should have one dimension")
        return values
    return list(values)


def _rows(columns: Sequence[Any], length: int) -> Iterator[Row]:
    step = max(256, _CELLS_AT_ONCE // len(columns))
    for start in range(0, length, step):
        texts = [_texts(values[start : start + step]) for values in columns]
        yield from enumerate(zip(*texts, strict=True), start + 1)


def _texts(values: Any) -> list[str]:
    if fold(str(getattr(values, "dtype", ""))) == "float32":
        # Widened to a Python float, 0.1 would turn into 0.10000000149.
        values = np.asarray(values, dtype=np.float32)
    elif hasattr(values, "to_list"):
        values = values.to_list()
    elif hasattr(values, "tolist"):
        values = values.tolist()
    return list(map(to_text, values))
