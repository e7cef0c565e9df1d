"""Opens any source of a table."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from votesack.errors import VotesackError, printable
from votesack.io.files import is_gzipped, open_text, plain_name, reading, unpacked_size
from votesack.io.tables import delimited, frames, json_lines
from votesack.io.tables import frames as parquet
from votesack.io.tables import frames as workbook
from votesack.io.tables.table import Expected, Table, TableSource

_PARQUET, _WORKBOOKS = (".parquet", ".pq"), (".xlsx", ".xlsm")
_UNREADABLE = (".xls", ".xlsb", ".ods", ".numbers", ".gz", ".zip", ".tar")


@contextmanager
def open_table(source: TableSource, expected: Expected) -> Iterator[Table]:
    if not isinstance(source, str | os.PathLike):
        yield frames.from_frame(source, expected)
        return
    path = Path(source)
    name = printable(str(path))
    with reading(path):
        size, suffix = unpacked_size(path, name), plain_name(path).suffix.lower()
        if suffix in _UNREADABLE or (is_gzipped(path) and suffix in _PARQUET + _WORKBOOKS):
            raise VotesackError(
                f"{name}: cannot read {suffix}{'.gz' * is_gzipped(path)} files; "
                "save the table as CSV, JSON, xlsx or Parquet"
            )
        if suffix in _PARQUET:
            yield parquet.from_parquet(path, name, expected)
        elif suffix in _WORKBOOKS:
            yield workbook.from_workbook(path, name, expected)
        else:
            read = (
                json_lines.from_json_lines
                if suffix in (*json_lines.SUFFIXES, ".json")
                else delimited.from_text
            )
            with open_text(path) as stream:
                yield read(stream, path, size, name, expected)
