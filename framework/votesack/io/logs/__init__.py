"""From evaluation logs to a pool: `collect`, the prices, and the two tables that it writes.

`files` reads each log into the `ledger`. `join` keeps one answer for each member and example, and settles
whether they are votes or scores.
"""

import gc
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias, cast

import numpy as np

from votesack import defaults
from votesack.data import limits
from votesack.data.call import Tokens, bill
from votesack.data.examples import Inputs
from votesack.data.pool import Pool
from votesack.data.sheet import Expected
from votesack.data.types import Floats
from votesack.errors import VotesackError, listed, quoted, suggestion
from votesack.io.inputs import column_of
from votesack.io.logs.files import read_logs
from votesack.io.logs.join import Joined, Judgement, judge
from votesack.io.logs.ledger import Ledger, LoggedRun
from votesack.io.outputs import PoolFolder, lossless_csv, storable
from votesack.io.pool import read_members, read_pool
from votesack.io.table import TableSource, open_table
from votesack.plugin.answer_format import Matching
from votesack.plugin.reader import Reader

PriceSource: TypeAlias = TableSource | Mapping[str, float]
_Columns: TypeAlias = dict[str, list[str] | Floats]
_Bills: TypeAlias = Mapping[str, float | Floats]
"""By member: the price of every call, or each call's own with NaN where it is unknown."""

_NAME_TITLES = ("name", "model", "member")
_TOKENS_IN_UNIT = {"million": 1e6, "token": 1.0}
_SIDES = ("input", "output", "cached_input")
_PRICE_TITLES = ("cost", *(f"{side}_per_{unit}" for unit in _TOKENS_IN_UNIT for side in _SIDES))
# About three lines of a terminal.
_LONGEST_NOTE = 300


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
    sources = _paths(paths)
    folder = None if out is None else PoolFolder(Path(out))
    price_files = [Path(costs)] if isinstance(costs, str | os.PathLike) else []
    prices = None if costs is None else _PriceTable(costs)
    if folder:
        folder.check()
        for path in filter(folder.holds, [*sources, *price_files]):
            raise VotesackError(f"out: the pool would overwrite its own input, {quoted(str(path))}")

    def is_ours(path: Path) -> bool:
        return any(map(path.samefile, price_files)) or bool(folder and folder.holds(path))

    readers = Reader.without_options() if reader is None else [Reader.of(reader)]
    with _without_garbage_collection():
        for ids_within_tasks in (False, True):
            ledger = Ledger(ids_within_tasks=ids_within_tasks)
            read_logs(ledger, sources, readers, _names(names), is_ours)
            if not ledger.reuses_ids:
                break
        pool, members, votes = _pool_and_tables(Joined(ledger), prices, scores)
    # The tables share the logs' texts, and the rest can go before they are written.
    del ledger
    if folder:
        folder.write(lossless_csv(members), lossless_csv(votes))
    return pool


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


class _PriceTable:
    """The user's prices, by call or by token. An unknown price is never taken for zero."""

    def __init__(self, source: PriceSource) -> None:
        if isinstance(source, Mapping) and all(isinstance(price, Real) for price in source.values()):
            source = {"name": list(source), "cost": list(source.values())}
        expected = Expected("costs", {*_NAME_TITLES, *_PRICE_TITLES}, limits.MEMBERS, counts_cells=False)
        with open_table(cast(TableSource, source), expected) as table:
            self._sheet = sheet = table.sheet()
        self._title = next(filter(sheet.has, _NAME_TITLES), "name")
        self._rows: dict[str, int] = {}
        for row, name in enumerate(sheet.text(self._title)):
            if self._rows.setdefault(name, row) != row:
                raise sheet.mistake(self._title, row, "has a price in an earlier row")
        self._prices: dict[str, Floats] = {}
        for title in filter(sheet.has, _PRICE_TITLES):
            self._prices[title] = sheet.numbers(title, blanks=True)
            sheet.refuse(title, self._prices[title] < 0, "is negative")

    def bills(self, joined: Joined) -> _Bills:
        counts = [joined.by_member(kind) for kind in Tokens._fields]
        return {
            title: self._bill(name, joined.runs[title][0].model, *(own.get(title, np.nan) for own in counts))
            for name, titles in joined.titles.items()
            for title in titles
        }

    def _bill(self, name: str, model: str | None, read: Any, written: Any, cached: Any) -> float | Floats:
        """What a member's calls cost. One without a price of its own has its model's."""
        if (row := self._rows.get(name, self._rows.get(model or name))) is None:
            hint = suggestion(name, self._rows).replace("choose from", "it lists")
            raise VotesackError(f"{self._sheet.source}: there is no price for {quoted(name)}; {hint}")
        given = {title: prices[row] for title, prices in self._prices.items() if not math.isnan(prices[row])}
        if list(given) == ["cost"]:
            return float(given["cost"])
        problem = f"has {listed(given)}" if given else "has no price"
        problem += "; give `cost` for a call, or `input_per_million` and `output_per_million` for tokens"
        for unit, tokens_in_unit in _TOKENS_IN_UNIT.items():
            reading, writing, rereading = (f"{side}_per_{unit}" for side in _SIDES)
            if given.keys() - {rereading} == {reading, writing}:
                prices = Tokens(given[reading], given[writing], given.get(rereading, given[reading]))
                bills: Floats = bill(read, written, np.minimum(np.nan_to_num(cached), read), prices)
                if not np.isnan(bills).all():
                    return bills / tokens_in_unit
                problem = "is priced by token, but its log counts none, or those of several models; "
                problem += "give `cost` for a call"
        raise self._sheet.mistake(self._title, row, problem)


def _logged_bills(joined: Joined) -> _Bills:
    """The bills in the logs, which must have them for every member or for none."""
    bills = joined.by_member("bill")
    if bills and (lacking := [name for name in joined.names if name not in bills]):
        raise VotesackError(
            f"costs: the logs have a cost for {listed(bills)}, but none for {listed(lacking)}; "
            "give a table of prices as `costs`"
        )
    return bills


def _pool_and_tables(
    joined: Joined, prices: _PriceTable | None, wants_scores: bool | None
) -> tuple[Pool, _Columns, _Columns]:
    """The pool, and the members table and votes table that it is read from."""
    judged = judge(joined, wants_scores)
    bills = prices.bills(joined) if prices else _logged_bills(joined)
    members: _Columns = {"name": list(joined.titles)}
    if bills:
        by_sample = ([bills[title] for title in titles] for titles in joined.titles.values())
        members["cost"] = _rounded(np.nanmean(np.hstack(own)) for own in by_sample)
    votes = _votes_table(joined, judged, bills)
    unknown = 0 if judged.truths is None else int((judged.truths < 0).sum())
    firsts = np.cumsum([0, *map(len, joined.titles.values())])[:-1]
    has_unasked = (joined.rows[firsts] < 0).any()
    pool = read_pool(members, votes, infer_truth=unknown > 0, missing="unasked" if has_unasked else "abstain")

    form = Matching(pool.reading.match).format
    if joined.ledger.objects and not (pool.scores or (form and form.extracts and form.strict)):
        raise VotesackError(
            f"{joined.ledger.objects[0]}, and not all answers and truths are; take the label out of it, or "
            "score each answer"
        )

    notes = [f"Found {listed(joined.titles, 40)}, with {len(joined.ids):,} examples.", *judged.notes]
    if sampled := [f"{quoted(name)} {len(own)}" for name, own in joined.titles.items() if len(own) > 1]:
        notes.append(f"Repeats, such as epochs, are taken as samples: {', '.join(sampled[:40])}.")
    if unknown:
        notes.append(f"{unknown:,} examples have no truth, so it is inferred; select with `infer_truth`.")
    else:
        are_shares = not pool.scores or pool.scores.are_marks
        members["accuracy" if are_shares else "score"] = _rounded(pool.accuracy[firsts])
        accuracy = dict(zip(joined.names, pool.accuracy, strict=True))
        for name, (title, *_) in joined.titles.items():
            if title in judged.scored_members:
                notes += _figure_notes(name, joined.runs[title], accuracy[title], are_shares)
    if has_unasked:
        notes.append('Not every member was asked about every example; select with `missing="unasked"`.')
    forms = list(_returns(joined, is_scored=judged.scores is not None))
    returns = [forms[first] for first in firsts]
    members["returns"] = list(map(storable, returns))
    notes += [*joined.ledger.notes, *_returns_notes(list(joined.titles), returns)]
    if joined.inputs and not pool.sparse:
        notes.append(f"To route by what is known beforehand, name {listed(joined.inputs)} in `inputs`.")
    pool = replace(
        pool,
        sheet=read_members(members).with_samples(list(map(len, joined.titles.values()))).sheet,
        table_notes=(*notes, *pool.table_notes),
        carried_inputs=_inputs(joined),
    )
    return pool, members, votes


def _rounded(figures: Iterable[Any]) -> list[str]:
    """The figures without the last digits' noise, for a table that people read."""
    return [f"{figure:.12g}" for figure in figures]


def _votes_table(joined: Joined, judged: Judgement, bills: _Bills) -> _Columns:
    texts = joined.ledger.texts
    table: _Columns = {"id": joined.ids, **joined.inputs}
    if judged.truths is not None:
        table["truth"] = texts.spelt(judged.truths)
    answers = joined.labels if judged.scores is None else joined.replies()
    confidences = joined.by_member("confidence")
    probabilities = joined.probabilities()
    for member, name in enumerate(joined.names):
        columns: _Columns = {}
        if judged.scores is None or (answers[member] >= 0).any():
            columns[name] = texts.spelt(answers[member])
        if name in confidences:
            columns[f"{name}_confidence"] = confidences[name]
        if judged.scores is None:
            limits.CLOSED_LABELS.check(len(probabilities[name]), f"the member {quoted(name)}")
            columns |= {f"{name}_p_{label}": chances for label, chances in probabilities[name].items()}
        else:
            # A table of scores has no use for probabilities, but the highest is a confidence.
            if probabilities[name] and name not in confidences:
                columns[f"{name}_confidence"] = np.fmax.reduce(list(probabilities[name].values()))
            columns[f"{name}_score"] = judged.scores[member]
        if isinstance(by_call := bills.get(name), np.ndarray):
            columns[f"{name}_cost"] = by_call
        if clash := next((title for title in columns if title in table or title == "truth"), None):
            raise VotesackError(
                f"the member {quoted(name)} clashes with the column {quoted(clash)}; rename it with `names`"
            )
        table |= columns
        limits.LOGGED_CELLS.check(len(table) * len(joined.ids), "the joined votes")
    return table | {
        title: seconds
        for name, seconds in joined.by_member("seconds").items()
        if (title := f"{name}_seconds") not in table
    }


def _inputs(joined: Joined) -> Inputs | None:
    kinds = {"prompt": defaults.FEATURIZER_FOR_TEXT}
    columns = {name: column_of(cells, "text", name, ()) for name, cells in joined.inputs.items()}
    featurizers = {name: {"kind": kinds.get(name, defaults.FEATURIZER_FOR_CATEGORIES)} for name in columns}
    return Inputs(columns, featurizers) if columns else None


def _figure_notes(name: str, runs: list[LoggedRun], in_pool: float, is_share: bool) -> Iterator[str]:
    """A note if a member's figure in the pool is not the mean of all its logged scores."""
    scores = np.concatenate([run["score"] for run in runs])
    scores = scores[~np.isnan(scores)]
    if not math.isclose(scores.mean(), in_pool):
        style = ".2%" if is_share else ".4g"
        yield (
            f"{quoted(name)} scores {scores.mean():{style if scores.max() <= 1 else '.4g'}} on the "
            f"{len(scores):,} answers in its log, and {in_pool:{style}} here."
        )


def _returns(joined: Joined, *, is_scored: bool) -> Iterator[str]:
    """What each member must return when it is served, for its replies to be like its answers in the pool."""
    tasks = np.array(joined.tasks, dtype=object)
    for runs, rows in zip(joined.runs.values(), joined.rows, strict=True):
        tasks_by_form: dict[str, set[str]] = defaultdict(set)
        for run in runs:
            if answered := set(tasks[(run.rows.start <= rows) & (rows < run.rows.stop)]):
                tasks_by_form[_form_of(run, is_scored)] |= answered
        yield "; or ".join(
            f"{form} on {listed(sorted(names), len(names))}"
            if any(names) and len(tasks_by_form) > 1
            else form
            for form, names in tasks_by_form.items()
        )


def _form_of(run: LoggedRun, is_scored: bool) -> str:
    """What the answers of a run are in the pool, in words."""
    setup = run.setup
    label = "its whole reply" if is_scored and run.replies else setup.returns or "its answer as logged"
    extras = []
    if "confidence" in run.columns:
        extras.append(f"{setup.confidence} as the confidence" if setup.confidence else "its confidence")
    if run.labels_with_probabilities and not setup.returns:
        if not is_scored:
            extras.append("its probabilities")
        elif not extras:
            extras.append("its highest probability as the confidence")
    return f"{label}, in a votesack.Answer with {' and '.join(extras)}" if extras else label


def _returns_notes(names: list[str], returns: list[str]) -> Iterator[str]:
    members = defaultdict(list)
    for name, form in zip(names, returns, strict=True):
        members[form].append(name)
    for form, alike in members.items():
        is_short = len(form) <= _LONGEST_NOTE
        shown = form if is_short else "what the members' column 'returns' says for each task"
        yield f"When served, {'each member' if len(members) == 1 else listed(alike, 6)} must return {shown}."
