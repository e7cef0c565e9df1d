"""From evaluation logs to a pool."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from votesack._api.reading import read_pool
from votesack._data.pool import Pool
from votesack._formats.logs.finding import read_logs
from votesack._formats.logs.layout import members_table, votes_table
from votesack._formats.logs.prices import Prices, PriceSource, logged_costs
from votesack._formats.receipts import PoolFolder
from votesack._formats.writing import lossless_csv_text
from votesack._interfaces.reader import Reader
from votesack._plugin.errors import VotesackError, listed, quoted
from votesack._plugin.registry import plugins


def collect(
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    costs: PriceSource | None = None,
    *,
    reader: Reader | str | Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Pool:
    """Join logs or tables by example id. The pool's `notes` say what was found and dropped.

    Args:
        paths: Files, or folders to search.
        costs: A table of prices by call or by token, or a mapping from names to the price of a call.
            Without it, costs are those in the logs.
        reader: A kind, a mapping of options or an instance. By default, whichever claims each file.
        out: A folder for members.csv and votes.csv.
    """
    sources, folder = _paths(paths), None if out is None else PoolFolder(Path(out))
    price_files = [Path(costs)] if isinstance(costs, str | os.PathLike) else []
    prices = None if costs is None else Prices(costs)
    if folder:
        folder.check()
        for path in filter(folder.holds, [*sources, *price_files]):
            raise VotesackError(f"out: the pool would overwrite its own input, {quoted(str(path))}")

    def is_ours(path: Path) -> bool:
        return any(map(path.samefile, price_files)) or bool(folder and folder.holds(path))

    joined = read_logs(sources, _readers(reader), is_ours).joined()
    if prices:
        priced = {member: prices.costs(member, entries) for member, entries in joined.entries.items()}
    else:
        priced = logged_costs(joined.entries)
    members, votes = members_table(joined, priced), votes_table(joined, priced)
    unknown = joined.truths.count("")
    pool = read_pool(members, votes, infer_truth=bool(unknown))
    if folder:
        folder.write(lossless_csv_text(members), lossless_csv_text(votes))
    notes = [f"Found {listed(pool.names, 40)}, with {len(joined.examples):,} examples.", *joined.notes]
    if unknown:
        notes.append(f"{unknown:,} examples have no truth, so it is inferred; select with `infer_truth`.")
    return replace(pool, _notes=(*notes, *pool._notes))


def _paths(paths: object) -> list[Path]:
    given: list[Any] = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    if not given or not all(isinstance(path, str | os.PathLike) and path for path in given):
        raise VotesackError(f"paths: should be one or more files or folders, not {quoted(paths)}")
    return list(map(Path, given))


def _readers(reader: object) -> list[Reader]:
    if reader is not None:
        return [Reader.of(reader)]
    # One that requires options can only be asked for by name.
    return [
        Reader.of(entry.kind)
        for entry in plugins().kinds
        if entry.role == Reader.role
        and not any(field.is_required() for field in entry.component.model_fields.values())
    ]
