"""What each member and each call costs. An unknown price is never taken for zero."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from statistics import fmean
from typing import TypeAlias, cast

from votesack._data import limits
from votesack._data.sheet import Sheet
from votesack._formats.tables.opening import open_table
from votesack._formats.tables.table import Expected, TableSource
from votesack._interfaces.reader import Entry
from votesack._plugin.errors import VotesackError, listed, quoted, suggestion

PriceSource: TypeAlias = TableSource | Mapping[str, float]

_NAMES = ("name", "model", "member")
_TOKENS_IN_UNIT = {"million": 1e6, "token": 1.0}
_PRICES = ("cost", *(f"{side}_per_{unit}" for unit in _TOKENS_IN_UNIT for side in ("input", "output")))
_HINT = "give `cost` for a call, or `input_per_million` and `output_per_million` for tokens"


@dataclass(frozen=True)
class Costs:
    mean: float
    calls: Sequence[float | None] = ()
    """Empty if all cost the same, and None for a call whose own cost is unknown."""

    @classmethod
    def of(cls, calls: Sequence[float | None]) -> "Costs | None":
        known = [cost for cost in calls if cost is not None]
        return cls(fmean(known), calls) if known else None


def logged_costs(entries: Mapping[str, Sequence[Entry]]) -> dict[str, Costs]:
    """For every member, or for none."""
    found = {member: Costs.of([entry.answer.cost for entry in own]) for member, own in entries.items()}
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

    def costs(self, member: str, entries: Sequence[Entry]) -> Costs:
        if (row := self._rows.get(member)) is None:
            hint = suggestion(member, self._rows).replace("choose from", "it lists")
            raise VotesackError(f"{self._sheet.source}: there is no price for {quoted(member)}; {hint}")
        given = {title: prices[row] for title, prices in self._prices.items() if not math.isnan(prices[row])}
        if list(given) == ["cost"]:
            return Costs(given["cost"])
        for unit, tokens in _TOKENS_IN_UNIT.items():
            if list(given) == [f"input_per_{unit}", f"output_per_{unit}"]:
                reading, writing = (price / tokens for price in given.values())
                calls = [
                    entry.tokens[0] * reading + entry.tokens[1] * writing if entry.tokens else None
                    for entry in entries
                ]
                if costs := Costs.of(calls):
                    return costs
                raise self._sheet.mistake(
                    self._title, row, "is priced by token, but its log counts none; give `cost` for a call"
                )
        problem = f"has {listed(given)}" if given else "has no price"
        raise self._sheet.mistake(self._title, row, f"{problem}; {_HINT}")


def _amounts(sheet: Sheet, title: str) -> list[float]:
    amounts = sheet.numbers(title, blanks=True)
    sheet.refuse(title, amounts < 0, "is negative")
    return list(amounts.tolist())
