"""Lays joined answers out as the members table and the wide votes table."""

from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np

from votesack._data import limits
from votesack._data.types import Floats
from votesack._formats.logs.joining import Joined, Member
from votesack._formats.logs.judging import Judged
from votesack._formats.logs.ledger import Texts, as_texts
from votesack._formats.logs.prices import Costs
from votesack._plugin.errors import VotesackError, quoted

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
