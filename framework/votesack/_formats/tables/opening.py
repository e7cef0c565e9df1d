"""Opens any source of a table."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from votesack._data import limits
from votesack._formats.reading import reading
from votesack._formats.tables import delimited, frames, parquet, workbook
from votesack._formats.tables.table import Expected, Table, TableSource
from votesack._plugin.errors import VotesackError, printable


@contextmanager
def open_table(source: TableSource, expected: Expected) -> Iterator[Table]:
    if not isinstance(source, str | os.PathLike):
        yield frames.from_frame(source, expected)
        return
    path = Path(source)
    name = printable(str(path))
    with reading(path):
        limits.FILE_BYTES.check(path.stat().st_size, name)
        suffix = path.suffix.lower()
        if suffix in (".parquet", ".pq"):
            yield parquet.from_parquet(path, name, expected)
        elif suffix in (".xlsx", ".xlsm"):
            yield workbook.from_workbook(path, name, expected)
        elif suffix in (".xls", ".xlsb", ".ods", ".numbers", ".gz", ".zip", ".json", ".jsonl"):
            raise VotesackError(f"{name}: cannot read {suffix} files; save the table as CSV, xlsx or Parquet")
        else:
            with path.open(encoding="utf-8-sig", newline="") as stream:
                yield delimited.from_text(stream, path, name, expected)
