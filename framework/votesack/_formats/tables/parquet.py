"""Parquet files."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from votesack._formats.tables.frames import from_frame
from votesack._formats.tables.table import Expected, Table
from votesack._plugin.errors import VotesackError, printable

_TRIAL_READ = "import sys, polars; polars.scan_parquet(sys.stdin.buffer).collect()"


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
            table = from_frame(scan.collect(), expected, name)
            stream.seek(0)
            indexes = _index_columns(pl.read_parquet_metadata(stream).get("pandas", "{}"))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise VotesackError(f"{name}: it is not a readable Parquet file ({printable(str(error))})") from None
    table.header.index = {place for place, title in enumerate(titles) if title in indexes}
    return table


def _index_columns(pandas_note: str) -> list[Any]:
    try:
        return list(json.loads(pandas_note)["index_columns"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return []
