"""Lays joined answers out as the members table and the wide votes table."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import TypeAlias

from votesack._data import limits
from votesack._formats.logs.joining import Joined
from votesack._formats.logs.prices import Costs
from votesack._interfaces.reader import Entry
from votesack._plugin.errors import VotesackError, quoted

Columns: TypeAlias = dict[str, list[str]]


def members_table(joined: Joined, costs: Mapping[str, Costs]) -> Columns:
    columns = {"name": list(joined.entries)}
    if costs:
        columns["cost"] = _figures(costs[member].mean for member in joined.entries)
    if all(joined.truths):
        columns["accuracy"] = _figures(
            fmean(entry.answer.label == truth for entry, truth in zip(own, joined.truths, strict=True))
            for own in joined.entries.values()
        )
    return columns


def votes_table(joined: Joined, costs: Mapping[str, Costs]) -> Columns:
    columns = {"id": joined.examples, "truth": joined.truths}
    for member, entries in joined.entries.items():
        for title, cells in _own_columns(member, entries, costs.get(member)):
            if title in columns:
                raise VotesackError(f"the member {quoted(member)} clashes with the column {quoted(title)}")
            columns[title] = cells
            limits.LOGGED_CELLS.check(len(columns) * len(cells), "the joined votes")
    return columns


def _own_columns(
    member: str, entries: Sequence[Entry], costs: Costs | None
) -> Iterator[tuple[str, list[str]]]:
    answers = [entry.answer for entry in entries]
    yield member, [answer.label for answer in answers]
    if any(answer.confidence is not None for answer in answers):
        yield f"{member}_confidence", _figures(answer.confidence for answer in answers)
    # Beside a blank label, probabilities would be read as an answer that the verdict has ruled out.
    chances = [
        {} if entry.correct is False and not entry.answer.label else entry.answer.probabilities or {}
        for entry in entries
    ]
    labels = dict.fromkeys(label for own in chances for label in own if label)
    limits.CLOSED_LABELS.check(len(labels), f"the member {quoted(member)}")
    for label in labels:
        yield f"{member}_p_{label}", _figures(own.get(label) for own in chances)
    if costs and costs.calls:
        yield f"{member}_cost", _figures(costs.calls)


def _figures(values: Iterable[float | None]) -> list[str]:
    return ["" if value is None else f"{value:.12g}" for value in values]
