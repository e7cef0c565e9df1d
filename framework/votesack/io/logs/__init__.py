"""From evaluation logs to a pool."""

import gc
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from votesack import defaults
from votesack.data.examples import Inputs
from votesack.data.pool import Pool
from votesack.errors import VotesackError, listed, quoted
from votesack.io.inputs import column_of
from votesack.io.logs.files import read_logs
from votesack.io.logs.join import Joined, join
from votesack.io.logs.layout import (
    Cells,
    Prices,
    PriceSource,
    logged_costs,
    members_table,
    returns_notes,
    returns_of,
    rounded,
    votes_table,
)
from votesack.io.logs.verdicts import figures_apart, judge
from votesack.io.members import read_members
from votesack.io.outputs import PoolFolder, lossless_csv, storable
from votesack.io.pool import read_pool
from votesack.plugin.reader import Reader
from votesack.plugin.registry import plugins


def collect(
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    costs: PriceSource | None = None,
    *,
    reader: Reader | str | Mapping[str, Any] | None = None,
    out: str | os.PathLike[str] | None = None,
    scores: bool | None = None,
    names: Mapping[str, str] | Mapping[os.PathLike[str], str] | None = None,
) -> Pool:
    """Join logs or tables by example id. The pool's `notes` say what was found, and how to serve it.

    Args:
        paths: Files, or folders to search.
        costs: A table of prices by call or by token, or a mapping from names to the price of a call.
            Without it, costs are those in the logs.
        reader: A kind, a mapping of options or an instance. By default, whichever claims each file.
        out: A folder for members.csv and votes.csv.
        scores: True for a scored pool, and False for votes. By default it is votes where comparing the
            answers with the truths gives the tool's own verdicts.
        names: From a file or a folder among the paths to the name of the member whose logs it holds.
    """
    if scores is not None and not isinstance(scores, bool):
        raise VotesackError(f"scores: should be True, False or None, not {quoted(scores)}")
    sources, folder = _paths(paths), None if out is None else PoolFolder(Path(out))
    price_files = [Path(costs)] if isinstance(costs, str | os.PathLike) else []
    prices = None if costs is None else Prices(costs)
    if folder:
        folder.check()
        for path in filter(folder.holds, [*sources, *price_files]):
            raise VotesackError(f"out: the pool would overwrite its own input, {quoted(str(path))}")

    def is_ours(path: Path) -> bool:
        return any(map(path.samefile, price_files)) or bool(folder and folder.holds(path))

    with _without_garbage_collection():
        joined = join(read_logs(sources, _readers(reader), _names(names), is_ours))
        pool, members, votes = _pool_and_tables(joined, prices, scores)
    # The tables share the logs' texts, and the rest can go before they are written.
    del joined
    if folder:
        folder.write(lossless_csv(members), lossless_csv(votes))
    return pool


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Parsed JSON holds no cycles, and searching its millions of lists for them takes a fifth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _pool_and_tables(
    joined: Joined, prices: Prices | None, wants_scores: bool | None
) -> tuple[Pool, dict[str, Cells], dict[str, Cells]]:
    judged = judge(joined, wants_scores)
    if prices:
        costs = {name: prices.costs(name, member) for name, member in joined.members.items()}
    else:
        costs = logged_costs(joined.members)
    members, votes = members_table(list(joined.members), costs), votes_table(joined, judged, costs)
    unknown = 0 if judged.truths is None else int((judged.truths < 0).sum())
    pool = read_pool(
        members, votes, infer_truth=bool(unknown), missing="unasked" if joined.has_unasked else "abstain"
    )

    notes = [f"Found {listed(pool.names, 40)}, with {len(joined.ids):,} examples.", *judged.notes]
    if unknown:
        notes.append(f"{unknown:,} examples have no truth, so it is inferred; select with `infer_truth`.")
    else:
        are_shares = not pool.scores or pool.scores.are_marks
        members["accuracy" if are_shares else "score"] = rounded(pool.accuracy)
        notes += figures_apart(joined, judged, pool.accuracy, are_shares=are_shares)
    if joined.has_unasked:
        notes.append('Not every member was asked about every example; select with `missing="unasked"`.')
    returns = returns_of(joined, is_scored=judged.scores is not None)
    members["returns"] = list(map(storable, returns.values()))
    notes += [*joined.notes, *returns_notes(returns)]
    if joined.inputs and not pool.sparse:
        notes.append(f"To route by what is known beforehand, name {listed(joined.inputs)} in `inputs`.")
    pool = replace(
        pool,
        sheet=read_members(members).sheet,
        table_notes=(*notes, *pool.table_notes),
        carried_inputs=_inputs(joined),
    )
    return pool, members, votes


def _inputs(joined: Joined) -> Inputs | None:
    kinds = {"prompt": defaults.FEATURIZER_FOR_TEXT}
    columns = {name: column_of(cells, "text", name, ()) for name, cells in joined.inputs.items()}
    featurizers = {name: {"kind": kinds.get(name, defaults.FEATURIZER_FOR_CATEGORIES)} for name in columns}
    return Inputs(columns, featurizers) if columns else None


def _paths(paths: object) -> list[Path]:
    given: list[Any] = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    if not given or not all(isinstance(path, str | os.PathLike) and path for path in given):
        raise VotesackError(f"paths: should be one or more files or folders, not {quoted(paths)}")
    return list(map(Path, given))


def _names(names: object) -> dict[Path, str]:
    given = {} if names is None else names
    if not isinstance(given, Mapping) or not all(
        isinstance(path, str | os.PathLike) and path and isinstance(name, str) and name.strip()
        for path, name in given.items()
    ):
        raise VotesackError(f"names: should map files or folders to members' names, not {quoted(names)}")
    return {Path(path): name for path, name in given.items()}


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
