"""Lays joined answers out as the members table and the wide votes table."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import TypeAlias, cast

import numpy as np

from votesack.data import limits
from votesack.data.call import Tokens, bill
from votesack.data.sheet import Sheet
from votesack.data.types import Floats
from votesack.errors import VotesackError, listed, quoted, suggestion
from votesack.io.logs.join import Joined, Member
from votesack.io.logs.ledger import TOKENS, Run, Texts, as_texts
from votesack.io.logs.verdicts import Judged
from votesack.io.tables import open_table
from votesack.io.tables.table import Expected, TableSource

# MERGED What each member and each call costs. An unknown price is never taken for zero.

PriceSource: TypeAlias = TableSource | Mapping[str, float]

_NAMES = ("name", "model", "member")
_TOKENS_IN_UNIT = {"million": 1e6, "token": 1.0}
_SIDES = ("input", "output", "cached_input")
_PRICES = ("cost", *(f"{side}_per_{unit}" for unit in _TOKENS_IN_UNIT for side in _SIDES))
_HINT = "give `cost` for a call, or `input_per_million` and `output_per_million` for tokens"


@dataclass(frozen=True)
class Costs:
    mean: float
    calls: Floats | None = None
    """None if all cost the same, and NaN for a call whose own cost is unknown."""

    @classmethod
    def of(cls, calls: Floats | None) -> "Costs | None":
        return None if calls is None or np.isnan(calls).all() else cls(float(np.nanmean(calls)), calls)


def logged_costs(members: Mapping[str, Member]) -> dict[str, Costs]:
    """For every member, or for none."""
    found = {name: Costs.of(member.figures.get("cost")) for name, member in members.items()}
    known = {member: costs for member, costs in found.items() if costs}
    if 0 < len(known) < len(found):
        raise VotesackError(
            f"costs: the logs have a cost for {listed(known)}, but none for "
            f"{listed(member for member in found if member not in known)}; give a table of prices as `costs`"
        )
    return known


class Prices:
    def __init__(self, source: PriceSource) -> None:
        if isinstance(source, Mapping) and all(isinstance(price, Real) for price in source.values()):
            source = {"name": list(source), "cost": list(source.values())}
        expected = Expected("costs", {*_NAMES, *_PRICES}, limits.MEMBERS, counts_cells=False)
        with open_table(cast(TableSource, source), expected) as table:
            self._sheet = sheet = table.sheet()
        self._title = next(filter(sheet.has, _NAMES), _NAMES[0])
        self._rows: dict[str, int] = {}
        for row, name in enumerate(sheet.text(self._title)):
            if self._rows.setdefault(name, row) != row:
                raise sheet.mistake(self._title, row, "has a price in an earlier row")
        self._prices = {title: _amounts(sheet, title) for title in _PRICES if sheet.has(title)}

    def costs(self, name: str, member: Member) -> Costs:
        """A member without a price of its own has its model's."""
        row = self._rows.get(name, self._rows.get(member.runs[0].model or name))
        if row is None:
            hint = suggestion(name, self._rows).replace("choose from", "it lists")
            raise VotesackError(f"{self._sheet.source}: there is no price for {quoted(name)}; {hint}")
        given = {title: prices[row] for title, prices in self._prices.items() if not math.isnan(prices[row])}
        if list(given) == ["cost"]:
            return Costs(given["cost"])
        for unit, tokens_in_unit in _TOKENS_IN_UNIT.items():
            reading, writing, rereading = (f"{side}_per_{unit}" for side in _SIDES)
            if given.keys() - {rereading} == {reading, writing}:
                prices = Tokens(given[reading], given[writing], given.get(rereading, given[reading]))
                if costs := Costs.of(_bills(member, prices) / tokens_in_unit):
                    return costs
                raise self._sheet.mistake(
                    self._title,
                    row,
                    "is priced by token, but its log counts none, or those of several models; "
                    "give `cost` for a call",
                )
        problem = f"has {listed(given)}" if given else "has no price"
        raise self._sheet.mistake(self._title, row, f"{problem}; {_HINT}")


def _bills(member: Member, prices: Tokens) -> Floats:
    read, written, cached = (member.figures.get(name, np.full(len(member.rows), np.nan)) for name in TOKENS)
    return bill(read, written, np.minimum(np.nan_to_num(cached), read), prices)


def _amounts(sheet: Sheet, title: str) -> list[float]:
    amounts = sheet.numbers(title, blanks=True)
    sheet.refuse(title, amounts < 0, "is negative")
    return list(amounts.tolist())


Cells: TypeAlias = list[str] | Floats


def members_table(names: list[str], costs: Mapping[str, Costs]) -> dict[str, Cells]:
    columns: dict[str, Cells] = {"name": names}
    if costs:
        columns["cost"] = rounded([costs[name].mean for name in names])
    return columns


def rounded(figures: list[float] | Floats) -> list[str]:
    """Without the last digits' noise, for a table that people read."""
    return [f"{figure:.12g}" for figure in figures]


def votes_table(joined: Joined, judged: Judged, costs: Mapping[str, Costs]) -> dict[str, Cells]:
    columns: dict[str, Cells] = {"id": joined.ids, **joined.inputs}
    if judged.truths is not None:
        columns["truth"] = joined.labels.spelt(judged.truths)
    for place, (name, member) in enumerate(joined.members.items()):
        if judged.scores is None:
            own = dict(_vote_columns(name, member, joined.labels))
        else:
            own = {**dict(_reply_columns(name, member, joined.labels)), f"{name}_score": judged.scores[place]}
        if name in costs and (calls := costs[name].calls) is not None:
            own[f"{name}_cost"] = calls
        if title := next((title for title in own if title in columns or title == "truth"), None):
            raise VotesackError(
                f"the member {quoted(name)} clashes with the column {quoted(title)}; rename it with `names`"
            )
        columns |= own
        limits.LOGGED_CELLS.check(len(columns) * len(joined.ids), "the joined votes")
    return columns


def _vote_columns(name: str, member: Member, labels: Texts) -> Iterator[tuple[str, Cells]]:
    yield name, labels.spelt(member.labels)
    if "confidence" in member.figures:
        yield f"{name}_confidence", member.figures["confidence"]
    limits.CLOSED_LABELS.check(len(member.probabilities), f"the member {quoted(name)}")
    for label, chances in member.probabilities.items():
        yield f"{name}_p_{labels.texts[label]}", chances


def _reply_columns(name: str, member: Member, labels: Texts) -> Iterator[tuple[str, Cells]]:
    """A table of scores has no use for probabilities, but the highest is a confidence."""
    whole = [
        run.labels if run.replies is None else labels.codes(as_texts(run.replies())[0]) for run in member.runs
    ]
    if any(replies := labels.spelt(np.concatenate([*whole, [-1]])[member.rows])):
        yield name, replies
    if "confidence" in member.figures:
        yield f"{name}_confidence", member.figures["confidence"]
    elif member.probabilities:
        yield f"{name}_confidence", np.fmax.reduce(list(member.probabilities.values()))


# MERGED What each member must return when it is served, for its replies to be like its answers in the pool.

# About three lines of a terminal.
_LONGEST_NOTE = 300


def returns_of(joined: Joined, *, is_scored: bool) -> dict[str, str]:
    """By member."""
    tasks = np.array(joined.tasks, dtype=object)
    return {name: _by_task(member, tasks, is_scored) for name, member in joined.members.items()}


def _by_task(member: Member, tasks: np.ndarray, is_scored: bool) -> str:
    run_of = np.searchsorted(np.cumsum([len(run.examples) for run in member.runs]), member.rows, side="right")
    forms: dict[str, set[str]] = defaultdict(set)
    for place in np.unique(run_of[member.rows >= 0]).tolist():
        forms[_form(member.runs[place], is_scored)].update(tasks[run_of == place])
    if len(forms) == 1:
        return next(iter(forms))
    return "; or ".join(
        f"{form} on {listed(sorted(own), len(own))}" if any(own) else form for form, own in forms.items()
    )


def _form(run: Run, is_scored: bool) -> str:
    setup = run.setup
    label = "its whole reply" if is_scored and run.replies else setup.returns or "its answer as logged"
    extras = []
    if "confidence" in run.figures:
        extras.append(f"{setup.confidence} as the confidence" if setup.confidence else "its confidence")
    if run.probabilities and not setup.returns:
        if not is_scored:
            extras.append("its probabilities")
        elif not extras:
            extras.append("its highest probability as the confidence")
    return f"{label}, in a votesack.Answer with {' and '.join(extras)}" if extras else label


def returns_notes(returns: Mapping[str, str]) -> Iterator[str]:
    members = defaultdict(list)
    for name, form in returns.items():
        members[form].append(name)
    for form, names in members.items():
        shown = (
            form if len(form) <= _LONGEST_NOTE else "what the members' column 'returns' says for each task"
        )
        yield f"When served, {'each member' if len(members) == 1 else listed(names, 6)} must return {shown}."
